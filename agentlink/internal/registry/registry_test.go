package registry

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/nexusd/nexusd/agentlink/internal/upstream"
	"github.com/nexusd/nexusd/agentlink/mcpconfig"
	"github.com/nexusd/nexusd/internal/fault"
)

func testOptions(dir string, allowManage bool, local ...mcpconfig.Server) Options {
	return Options{Dir: dir, AllowManage: allowManage, Local: local, Upstream: upstream.Options{Changed: func() {}}}
}

// open does not call Start, and the tests enable no server, so no process runs.
func open(t *testing.T, opts Options) *Registry {
	t.Helper()
	r, err := Open(opts)
	if err != nil {
		t.Fatal(err)
	}
	return r
}

func addDisabled(t *testing.T, r *Registry, name string) error {
	_, err := r.Add(t.Context(), mcpconfig.Dynamic{Name: name, Command: "server", Enabled: new(false)})
	return err
}

func wantCode(t *testing.T, err error, code fault.Code) {
	t.Helper()
	if got, ok := errors.AsType[*fault.Error](err); !ok || got.Code != code {
		t.Errorf("got %v, want %s", err, code)
	}
}

func TestChangesThatCouldRunAProgramNeedPermission(t *testing.T) {
	dir := t.TempDir()
	if err := addDisabled(t, open(t, testOptions(dir, true)), "added"); err != nil {
		t.Fatal(err)
	}
	r := open(t, testOptions(dir, false, mcpconfig.Server{Name: "own", Command: "server"}))
	wantCode(t, addDisabled(t, r, "another"), fault.Forbidden)
	wantCode(t, r.SetVariable(t.Context(), "own", "NODE_OPTIONS", "x"), fault.Forbidden)
	_, err := r.SetEnabled(t.Context(), "added", true)
	wantCode(t, err, fault.Forbidden)

	_, err = r.SetEnabled(t.Context(), "own", false)
	if err := errors.Join(err, r.Remove("added")); err != nil {
		t.Errorf("stopping and removing need no permission: %v", err)
	}
}

func TestChangesSurviveARestart(t *testing.T) {
	opts := testOptions(t.TempDir(), true)
	r := open(t, opts)
	err := errors.Join(addDisabled(t, r, "kept"), addDisabled(t, r, "removed"),
		r.SetVariable(t.Context(), "kept", "KEY", "value"), r.Remove("removed"))
	if err != nil {
		t.Fatal(err)
	}
	r = open(t, opts)
	if list := r.List(); len(list) != 1 || list[0].Name != "kept" || list[0].Enabled {
		t.Errorf("the servers are %+v", list)
	}
	if variables, err := r.Variables("kept"); err != nil || !slices.Equal(variables, []Variable{{"KEY", true}}) {
		t.Errorf("the variables are %v: %v", variables, err)
	}
}

func TestTheUsersOwnServerCannotBeReplacedAndShowsNoSecret(t *testing.T) {
	own := mcpconfig.Server{Name: "own", URL: "https://user:secret@example.com/secret?key=secret"}
	r := open(t, testOptions(t.TempDir(), true, own))
	wantCode(t, addDisabled(t, r, "own"), fault.Conflict)
	wantCode(t, r.Remove("own"), fault.Conflict)
	if _, definition, err := r.Inspect("own"); err != nil || definition.URL != "https://example.com" {
		t.Errorf("the URL is shown as %q: %v", definition.URL, err)
	}
}

func TestAnUnreadableRecordStopsTheStart(t *testing.T) {
	for content, want := range map[string]string{
		`{"format":2,"name":"a"}`: "newer agentlink",
		`{"format":1,"name":"b"}`: "damaged",
		`{"format":1,"na`:         "damaged",
	} {
		dir := t.TempDir()
		if err := os.WriteFile(filepath.Join(dir, record{Name: "a"}.file()), []byte(content), 0o600); err != nil {
			t.Fatal(err)
		}
		if _, err := Open(testOptions(dir, true)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", content, err, want)
		}
	}
}
