package workflow

import (
	"encoding/json"
	"maps"
	"reflect"
	"strings"
	"testing"

	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/sdktest"
)

type args = map[string]any

// answer has the fields of every action's result.
type answer struct {
	OK                  bool              `json:"ok"`
	Template            template          `json:"template"`
	Summary             summary           `json:"template_summary"`
	Templates           []json.RawMessage `json:"templates"`
	Total               int               `json:"total"`
	NextOffset          int               `json:"next_offset"`
	Replaced            string            `json:"retired_version"`
	Ignored             []string          `json:"ignored_fields"`
	CompositionRequired bool              `json:"composition_required"`
	Available           bool              `json:"vector_index_available"`
	Dimension           int               `json:"dimension"`
	matching
}

// listed returns "id@version status" of each template, joined by commas.
func (a answer) listed() string {
	var names []string
	for _, raw := range a.Templates {
		s := parse[summary](raw)
		names = append(names, s.ID+"@"+s.Version+" "+s.Status)
	}
	return strings.Join(names, ", ")
}

func parse[T any](raw []byte) (value T) {
	if err := json.Unmarshal(raw, &value); err != nil {
		panic(err)
	}
	return value
}

type fixture struct {
	*sdktest.Host
	t testing.TB
}

func newFixture(t testing.TB, others ...*sdk.Plugin) fixture {
	return fixture{sdktest.New(t, append(others, New())...), t}
}

func (f fixture) do(arguments args) answer {
	f.t.Helper()
	result, err := f.Call(sdktest.Owner, toolName, arguments)
	if err != nil {
		f.t.Fatal(err)
	}
	return parse[answer](result.Structured)
}

func (f fixture) refuses(arguments args, code string, parts ...string) {
	f.t.Helper()
	_, err := f.Call(sdktest.Owner, toolName, arguments)
	equal(f.t, sdk.Code(err), code)
	contains(f.t, err.Error(), parts...)
}

// publishing returns the arguments that publish a valid template, with these fields replaced.
func publishArgs(id, version string, fields args) args {
	t := args{
		"id": id, "version": version, "title": "Title of " + id, "completion_conditions": []string{"Done"},
		"steps": []args{{"id": "run", "title": "Run", "phase": "execute"}},
	}
	maps.Copy(t, fields)
	return args{"action": "publish", "template": t}
}

func retireArgs(id, version string) args {
	return args{"action": "retire", "template_id": id, "template_version": version}
}

func equal[T any](t testing.TB, got, want T) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Fatalf("got %+v, want %+v", got, want)
	}
}

var contains = sdktest.Contains
