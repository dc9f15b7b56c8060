package recall

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/sdktest"
)

type args = map[string]any

// memory is the plugin on a host in memory.
type memory struct {
	*sdktest.Host
	t *testing.T
}

func newMemory(t *testing.T, others ...*sdk.Plugin) memory {
	return memory{sdktest.New(t, append(others, New())...), t}
}

// answer is a result's JSON.
type answer struct{ value any }

// at follows names and indexes that dots part.
func (a answer) at(path string) answer {
	for name := range strings.SplitSeq(path, ".") {
		switch value := a.value.(type) {
		case map[string]any:
			a.value = value[name]
		case []any:
			var index int
			if _, err := fmt.Sscan(name, &index); err != nil || index >= len(value) {
				return answer{}
			}
			a.value = value[index]
		}
	}
	return a
}

func (a answer) text(path string) string { return fmt.Sprint(a.at(path).value) }

// each returns one field of each item of a list.
func (a answer) each(list, field string) (values []string) {
	items, _ := a.at(list).value.([]any)
	for _, item := range items {
		values = append(values, answer{item}.text(field))
	}
	return values
}

func (m memory) call(tool string, arguments args) (a answer) {
	m.t.Helper()
	result, err := m.Call(sdktest.Owner, tool, arguments)
	if err == nil {
		err = json.Unmarshal(result.Structured, &a.value)
	}
	if err != nil {
		m.t.Fatalf("%s %.300v: %v", tool, arguments, err)
	}
	return a
}

func (m memory) refused(tool string, arguments args, code string, parts ...string) {
	m.t.Helper()
	_, err := m.Call(sdktest.Owner, tool, arguments)
	if sdk.Code(err) != code {
		m.t.Fatalf("%s %.300v: got %v, want %s", tool, arguments, err, code)
	}
	contains(m.t, err.Error(), parts...)
}

// edit returns the arguments of a confirmed change, with more alternating names and values.
func edit(action, path string, more ...any) args {
	arguments := args{"target": "markdown", "action": action, "path": path, "confirmed": true}
	for i := 0; i < len(more); i += 2 {
		arguments[more[i].(string)] = more[i+1]
	}
	return arguments
}

func (m memory) write(action, path string, more ...any) answer {
	m.t.Helper()
	return m.call("recall_write", edit(action, path, more...))
}

// put stores paths and contents in turn.
func (m memory) put(pairs ...string) {
	m.t.Helper()
	for i := 0; i < len(pairs); i += 2 {
		m.write("replace", pairs[i], "content", pairs[i+1])
	}
}

func (m memory) raw(path string) string {
	m.t.Helper()
	return m.call("recall_read", args{"path": path, "include_raw": true}).text("recall.raw_content")
}

// found returns the hits' paths without recall/ and .md, joined by spaces.
func (m memory) found(query string) string {
	m.t.Helper()
	paths := strings.Join(m.call("recall_search", args{"query": query}).each("results", "path"), " ")
	return strings.NewReplacer("recall/", "", ".md", "").Replace(paths)
}

func equal(t *testing.T, what string, got, want any) {
	t.Helper()
	if fmt.Sprint(got) != fmt.Sprint(want) {
		t.Fatalf("%s:\n got %.900q\nwant %.900q", what, fmt.Sprint(got), fmt.Sprint(want))
	}
}

var contains = sdktest.Contains
