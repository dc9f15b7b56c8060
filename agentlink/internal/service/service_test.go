//go:build unix

package service

import (
	"encoding/xml"
	"errors"
	"os"
	"os/user"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

var awkward = []string{"/opt/my $bin/100%/agentlink", "", "a b", `"q" \`, "$HOME ${X} %h", ";", "<&>'é", "one\ntwo\t\r"}

// fakeManager puts a script first on PATH, and returns what it has been asked.
func fakeManager(t *testing.T, program, script string) (calls func() string) {
	dir := t.TempDir()
	t.Setenv("PATH", dir+":"+os.Getenv("PATH"))
	must(t, os.WriteFile(filepath.Join(dir, program), []byte("#!/bin/sh\necho \"$*\" >> \"$0.calls\"\n"+script), 0o700))
	return func() string {
		text, _ := os.ReadFile(filepath.Join(dir, program+".calls")) // there may be none
		return string(text)
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func has(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Fatalf("missing %q in:\n%s", part, text)
		}
	}
}

func refused(t *testing.T, err error, cause string) {
	t.Helper()
	if err == nil {
		t.Fatalf("want a failure with %q", cause)
	}
	has(t, err.Error(), cause)
}

func systemSpec(t *testing.T) Spec {
	account, err := user.Current()
	must(t, err)
	account.Username = "alice"
	return Spec{
		Command: awkward, StateDir: t.TempDir(), User: account,
		Settings: Settings{Dir: "/work", Env: map[string]string{"KEY": "secret"}},
	}
}

func TestASystemUnitRunsAsItsUserAndKeepsArgumentsAsText(t *testing.T) {
	calls := fakeManager(t, "systemctl", "")
	manager, spec := systemd{system: true, unitDir: t.TempDir()}, systemSpec(t)
	installed, err := manager.Install(t.Context(), spec)
	must(t, err)
	unit, err := os.ReadFile(installed.Definition)
	must(t, err)
	has(t, string(unit), "\nUser=alice\n", "\nWantedBy=multi-user.target\n",
		`ExecStart="/opt/my $bin/100%%/agentlink" "" "a b" "\"q\" \\" "$$HOME $${X} %%h" ";" "<&>'é" "one\ntwo\t\r"`+
			"\n")
	kept, err := LoadSettings(spec.StateDir)
	if err != nil || kept.Env["KEY"] != "secret" || strings.Contains(string(unit), "secret") {
		t.Fatalf("variables belong in the settings alone: %v, %v", kept, err)
	}
	must(t, manager.Uninstall(t.Context()))
	has(t, calls(),
		"--system daemon-reload\n--system enable agentlink.service\n--system restart agentlink.service\n--system "+
			"disable --now agentlink.service\n")
	refused(t, manager.Uninstall(t.Context()), "removed without sudo")
}

func TestARefusedInstallWritesNothing(t *testing.T) {
	fakeManager(t, "systemctl", "echo Failed to connect to bus >&2; exit 1")
	fakeManager(t, "launchctl", "echo Could not find domain >&2; exit 112")
	dir, spec := t.TempDir(), systemSpec(t)
	for cause, manager := range map[string]Manager{
		"Failed to connect to bus. Without systemd": systemd{system: true, unitDir: dir},
		"no systemd session":                        systemd{unitDir: dir},
		"/etc/default/agentlink":                    systemd{system: true, unitDir: dir, packaged: dir},
		"not logged in at the screen":               launchd{"gui/501", dir},
	} {
		_, err := manager.Install(t.Context(), spec)
		refused(t, err, cause)
	}
	if err := errors.Join(os.Remove(dir), os.Remove(spec.StateDir)); err != nil {
		t.Fatalf("something was left: %v", err)
	}
}

func TestALaunchdJobIsReplacedOnlyOnceItHasEnded(t *testing.T) {
	// After a bootout the job is still there for one look, and a second bootstrap fails until then.
	calls := fakeManager(t, "launchctl", `case $1 in
		bootstrap) mkdir "$0.loaded" ;;
		bootout) test -d "$0.loaded" ;;
		print) rmdir "$0.loaded" ;;
	esac`)
	manager, spec := launchd{systemDomain, t.TempDir()}, systemSpec(t)
	for range 2 {
		_, err := manager.Install(t.Context(), spec)
		must(t, err)
	}
	text, err := os.ReadFile(manager.path())
	must(t, err)
	var job struct {
		Command []string `xml:"dict>array>string"`
		Values  []string `xml:"dict>string"`
	}
	must(t, xml.Unmarshal(text, &job))
	if !slices.Equal(job.Command, awkward) ||
		!slices.Equal(job.Values, []string{label, "alice", filepath.Join(spec.StateDir, "service.log")}) {
		t.Fatalf("%q", job)
	}
	has(t, calls(),
		"print system/nexusd.agentlink\nprint system/nexusd.agentlink\nenable "+
			"system/nexusd.agentlink\nbootstrap system "+manager.path())
	must(t, manager.Uninstall(t.Context()))
	refused(t, manager.Uninstall(t.Context()), "there is no")
}
