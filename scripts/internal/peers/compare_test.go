//go:build linux

package main

import (
	"encoding/json"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
)

func answers(t *testing.T, text string) (decoded []object) {
	t.Helper()
	if err := json.Unmarshal([]byte("["+text+"]"), &decoded); err != nil {
		t.Fatal(err)
	}
	return decoded
}

func TestCompareIgnoresOnlyWhatMustDiffer(t *testing.T) {
	echo, clock := call("echo", nil), call("get_current_time", nil)
	const early, late = `{"result":{"t":"2026-01-01T10:00:00"}}`, `{"result":{"t":"2026-01-01T10:00:07"}}`
	for _, c := range []struct {
		request        request
		direct, tunnel string
		twoSDKs        bool
		want           string
	}{
		{echo, `{"result":{"a":[1,2]}}`, `{"result":{"a":[1,3]}}`, false, "/result/a/1: 2 became 3"},
		{echo, `{"result":{"a":[1,2]}}`, `{"result":{"a":[1]}}`, false, "/result/a: [1,2] became [1]"},
		{echo, `{"result":{"a":null}}`, `{"result":{}}`, false, "/result/a: null became nothing"},
		{echo, `{"result":{}}`, `{"result":{"_meta":{"a":1}}}`, false, `/result/_meta: nothing became {"a":1}`},
		{echo, `{"error":{"code":1}}`, `{"error":{"code":2}}`, false, "/error/code: 1 became 2"},
		{echo, `{"result":{"a":{"ttlMs":1}}}`, `{"result":{"a":{}}}`, false, "/result/a/ttlMs: 1 became nothing"},
		{echo, `{"result":{}}`, `{"result":{"ttlMs":0,"_meta":{"io.modelcontextprotocol/serverInfo":{}}}}`, false, ""},
		{echo, `{"result":{"a":false}}`, `{"result":{}}`, false, "/result/a: false became nothing"},
		{echo, `{"result":{"a":false}}`, `{"result":{}}`, true, ""},
		{echo, `{"result":{"a":true}}`, `{"result":{}}`, true, "/result/a: true became nothing"},
		{echo, early, late, false, `/result/t: "2026-01-01T10:00:00" became "2026-01-01T10:00:07"`},
		{clock, early, late, false, ""},
		{
			list("tools"), `{"result":{"tools":[{"name":"b"},{"name":"a"}]}}`,
			`{"result":{"tools":[{"name":"a"},{"name":"b"},{"name":"b"}]}}`, false,
			`/result/tools/b (again): nothing became {"name":"b"}`,
		},
	} {
		found := compare([]request{c.request}, answers(t, c.direct), answers(t, c.tunnel), c.twoSDKs)
		if got := strings.TrimPrefix(strings.Join(found, "\n"), c.request.String()+" "); got != c.want {
			t.Errorf("%s against %s: got %q, want %q", c.direct, c.tunnel, got, c.want)
		}
	}
}

func TestOnlyRequestsThatAreMeantToMayFail(t *testing.T) {
	requests := []request{call("a", nil), failing(call("b", nil))}
	for text, valid := range map[string]bool{
		`{"result":{}},{"result":{"isError":true}}`: true,
		`{"result":{}},{"error":{}}`:                true,
		`{"result":{}},{"result":{}}`:               false,
		`{"error":{}},{"error":{}}`:                 false,
		`{"result":{}}`:                             false,
	} {
		if err := (outcome{Answers: answers(t, text)}).check(requests); (err == nil) != valid {
			t.Errorf("%s: got %v", text, err)
		}
	}
}

func TestAnExceptionCoversOnlyItsOwnDifferenceAndMustApply(t *testing.T) {
	known := []exception{{servers: []string{"a"}, difference: regexp.MustCompile(`^known$`)}}
	v := &verdict{excepted: map[int]bool{}}
	v.add(known, "b", "here", []string{"known"})
	if checkExceptions(known, "a", []*verdict{v}) == nil {
		t.Error("an exception that never applied was accepted")
	}
	v.add(known, "a", "there", []string{"known", "other"})
	if want := []string{"here: known", "there: other"}; !slices.Equal(v.problems, want) {
		t.Errorf("got the problems %q, want %q", v.problems, want)
	}
	if err := checkExceptions(known, "a", []*verdict{v}); err != nil {
		t.Error(err)
	}
}

func TestAStaleTableFailsUntilItIsUpdated(t *testing.T) {
	path := filepath.Join(t.TempDir(), "page.md")
	doc := func(table string) string { return "before\n" + tableStart + table + tableEnd + "\nafter\n" }
	if err := os.WriteFile(path, []byte(doc("old\n")), 0o600); err != nil {
		t.Fatal(err)
	}
	if err := checkDoc(path, "new\n", false); err == nil || !strings.Contains(err.Error(), "-old\n+new") {
		t.Errorf("a stale table gave %v", err)
	}
	if err := checkDoc(path, "new\n", true); err != nil {
		t.Fatal(err)
	}
	if got, _ := os.ReadFile(path); string(got) != doc("new\n") {
		t.Errorf("the page became %q", got)
	}
}
