package console

import (
	"bytes"
	"strconv"
	"strings"
	"time"

	"github.com/nexusd/nexusd/internal/mcp"
)

// answer is an object from a node's runtime. Its shape varies with the node's
// version, so a member that is missing, or of another type, reads as empty.
type object mcp.Object

func (a *object) UnmarshalJSON(data []byte) error {
	*a = object(mcp.AsObject(bytes.Clone(data)))
	return nil
}

// Text is the first of these members that holds a string, a number or a truth value.
func (a object) Text(names ...string) string {
	for _, name := range names {
		if text := scalar(mcp.Object(a).Get(name)); text != "" {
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
func (a object) Number(name string) int64 {
	number, _ := strconv.ParseInt(a.Text(name), 10, 64)
	return number
}

// Milliseconds is Number for the template function of that name.
func (a object) Milliseconds(name string) float64 { return float64(a.Number(name)) }

// Time is nil unless the member holds one.
func (a object) Time(name string) *time.Time {
	if at := a.instant(name); !at.IsZero() {
		return &at
	}
	return nil
}

func (a object) instant(name string) time.Time {
	at, _ := time.Parse(time.RFC3339, a.Text(name))
	return at
}

// Object is a member that is an object.
func (a object) Object(name string) object { return object(mcp.Object(a).Object(name)) }

// List has the objects of an array.
func (a object) List(name string) (items []object) {
	for _, raw := range mcp.Object(a).Array(name) {
		if item := mcp.AsObject(raw); item != nil {
			items = append(items, object(item))
		}
	}
	return items
}

// Texts has the items of an array as text.
func (a object) Texts(name string) (texts []string) {
	for _, raw := range mcp.Object(a).Array(name) {
		texts = append(texts, scalar(raw))
	}
	return texts
}

// Label is a member such as "not_started", for people.
func (a object) Label(name string) string { return strings.ReplaceAll(a.Text(name), "_", " ") }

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
	if known, ok := states[status]; ok {
		return known
	}
	return state{Label: strings.ReplaceAll(status, "_", " ")}
}

// Status counts a server as disabled, whatever else it says.
func (a object) Status() string {
	if a.Text("enabled") == "false" {
		return "disabled"
	}
	return a.Text("status")
}

// State describes Status.
func (a object) State() state { return stateOf(a.Status()) }
