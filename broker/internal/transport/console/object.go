package console

import (
	"cmp"
	"strconv"
	"strings"
	"time"

	"github.com/nexusd/nexusd/internal/mcp"
)

// object is a JSON object from a node's runtime. Its shape varies with the node's
// version, so a member that is missing, or of another type, reads as empty.
type object mcp.Object

func asObject(raw mcp.Raw, err error) (object, error) { return object(mcp.AsObject(raw)), err }

// Text is the first of these members that holds a string, a number or a truth value.
func (o object) Text(names ...string) string {
	for _, name := range names {
		if text := scalar(mcp.Object(o).Get(name)); text != "" {
			return text
		}
	}
	return ""
}

func scalar(value mcp.Raw) string {
	switch kind := mcp.Kind(value); {
	case kind == '"':
		return mcp.Unquote(value)
	case mcp.Absent(value) || kind == '{' || kind == '[':
		return ""
	}
	return string(value)
}

// Number is a whole number, or else 0.
func (o object) Number(name string) int64 {
	number, _ := strconv.ParseInt(o.Text(name), 10, 64)
	return number
}

// Milliseconds is Number for the template function of that name.
func (o object) Milliseconds(name string) float64 { return float64(o.Number(name)) }

// Time is nil unless the member holds one.
func (o object) Time(name string) *time.Time {
	if at := o.parseTime(name); !at.IsZero() {
		return &at
	}
	return nil
}

func (o object) parseTime(name string) time.Time {
	at, _ := time.Parse(time.RFC3339, o.Text(name))
	return at
}

// Object is a member that is an object.
func (o object) Object(name string) object { return object(mcp.Object(o).Object(name)) }

// List has the objects of an array.
func (o object) List(name string) (items []object) {
	for _, raw := range mcp.Object(o).Array(name) {
		if item := mcp.AsObject(raw); item != nil {
			items = append(items, object(item))
		}
	}
	return items
}

// Texts has the items of an array as text.
func (o object) Texts(name string) (texts []string) {
	for _, raw := range mcp.Object(o).Array(name) {
		texts = append(texts, scalar(raw))
	}
	return texts
}

// Label is a member such as "not_started", for people.
func (o object) Label(name string) string { return strings.ReplaceAll(o.Text(name), "_", " ") }

// state is the status of a task, step, review or server. Tone is the class of its badge.
type state struct{ Label, Tone string }

var states = map[string]state{
	"active": {"Active", "good"}, "blocked": {"Blocked", "warn"}, "completed": {"Completed", ""},
	"pending": {"Pending", ""}, "in_progress": {"In progress", "good"}, "pass": {"Passed", "good"},
	"failed": {"Failed", "bad"},
	"ready":  {"Ready", "good"}, "idle": {"Idle", ""}, "starting": {"Starting", ""}, "error": {"Failing", "bad"},
	"disabled": {"Disabled", "warn"}, "auth_required": {"Needs a sign-in", "warn"},
	"authorizing": {"Signing in", "warn"},
}

func stateOf(status string) state {
	return cmp.Or(states[status], state{Label: strings.ReplaceAll(status, "_", " ")})
}

// Status counts a server as disabled, whatever else it says.
func (o object) Status() string {
	if o.Text("enabled") == "false" {
		return "disabled"
	}
	return o.Text("status")
}

// State describes Status.
func (o object) State() state { return stateOf(o.Status()) }
