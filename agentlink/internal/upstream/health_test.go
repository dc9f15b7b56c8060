package upstream

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/nexusd/nexusd/agentlink/mcpconfig"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/wire"
)

// cancelACall has a call reach the server, and then cancels it.
func (s attached) cancelACall() {
	ctx, cancel := context.WithCancel(s.t.Context())
	done := s.start(ctx, "a", `{"do":"nothing"}`)
	s.awaitCalls(2)
	cancel()
	<-done
}

func TestAServerThatStopsReadingIsRestartedAndTheNextCallStillRuns(t *testing.T) {
	t.Parallel()
	s := attach(t, withHabits("stops-at-cancel"))
	before := s.mustCall("pid")
	s.cancelACall()
	result, err := s.try(t.Context(), "b", "{}")
	if err != nil || string(result.Get("pid")) == before {
		t.Fatalf("%s, %v", result.JSON(), err)
	}
	if failures := s.History().Failures(); failures.Restarts != 1 || failures.Last != errUnresponsive.Error() {
		t.Errorf("%+v", failures)
	}
}

func TestACancelDoesNotRestartAHealthyServer(t *testing.T) {
	t.Parallel()
	for _, habits := range []string{"", "ignores-ping", "both-eras"} {
		s := attach(t, withHabits(habits))
		before := s.mustCall("pid")
		s.cancelACall()
		if after := s.mustCall("pid"); after != before || s.State().Status != wire.ServerReady {
			t.Errorf("%q: %+v", habits, s.State())
		}
	}
}

func TestASingleThreadedServerIsLeftAloneWhileItsCallerWaits(t *testing.T) {
	t.Parallel()
	s := attach(t, withHabits(""))
	before := s.mustCall("pid")
	file := filepath.Join(t.TempDir(), "done")
	long := s.start(t.Context(), "a", fmt.Sprintf(`{"do":"await","file":%q}`, file))
	s.awaitStatus(wire.ServerUnresponsive)
	// Another credential waits, and gives up. That is longer than an idle server gets.
	impatient, cancel := context.WithTimeout(t.Context(), 2*s.opts.pingTimeout)
	defer cancel()
	<-s.start(impatient, "b", "{}")
	queued := s.start(t.Context(), "b", "{}")
	if err := os.WriteFile(file, nil, 0o600); err != nil {
		t.Fatal(err)
	}
	if longErr, queuedErr := <-long, <-queued; longErr != nil || queuedErr != nil || s.mustCall("pid") != before {
		t.Errorf("%v, %v, %+v", longErr, queuedErr, s.History().Failures())
	}
	s.awaitStatus(wire.ServerReady)
}

func TestAHungServerIsRestartedOnceItsCallerLeavesThoughOthersKeepComing(t *testing.T) {
	t.Parallel()
	s := attach(t, withHabits(""))
	ctx, leave := context.WithCancel(t.Context())
	hung := s.start(ctx, "a", `{"do":"await","file":"/never"}`)
	s.awaitStatus(wire.ServerUnresponsive)
	next := s.start(t.Context(), "b", "{}")
	leave()
	<-hung
	if err := <-next; err != nil || s.History().Failures().Restarts != 1 {
		t.Errorf("%v, %+v", err, s.History().Failures())
	}
}

func TestCrashesAreCountedAndShown(t *testing.T) {
	t.Parallel()
	for _, isolation := range []mcpconfig.Isolation{mcpconfig.IsolationNone, mcpconfig.IsolationCredential} {
		config := withHabits("old")
		config.Isolation = isolation
		s := attach(t, config)
		for crashes, want := range []string{wire.ServerReady, wire.ServerReady, wire.ServerUnstable} {
			if err := <-s.start(t.Context(), "a", `{"do":"crash"}`); !fault.Is(err, fault.OutcomeUnknown) {
				t.Fatal(err)
			}
			s.mustCall("pid")
			state, failures := s.State(), s.History().Failures()
			if state.Status != want || !strings.Contains(state.Warning, "exit status 7") ||
				failures.Restarts != crashes+1 || *failures.ExitStatus != 7 {
				t.Fatalf("%s: %s, %q, %+v", isolation, state.Status, state.Warning, failures)
			}
		}
		if !strings.Contains(s.stderr(), "fatal: cannot use $API_KEY") {
			t.Error(s.stderr())
		}
		s.History().forgetCrashes()
		if state := s.State(); state.Status != wire.ServerReady || state.Warning != "" {
			t.Errorf("after a quiet time: %+v", state)
		}
	}
}

func TestTheLogIsBoundedAndShowsNoPartOfASecret(t *testing.T) {
	const secret = "QZQZ-a-key-QZQZ"
	rapid.Check(t, func(t *rapid.T) {
		h := &History{env: map[string]string{"KEY": secret, "SHORT": "QZQZ-a"}}
		fmt.Fprint(h, strings.Repeat("x", rapid.IntRange(0, 4*LogSize).Draw(t, "before")), secret)
		after := strings.Repeat("y", LogSize+rapid.IntRange(-2*len(secret), 2).Draw(t, "after"))
		fmt.Fprint(h, after)
		text, _ := h.Log()
		if strings.ContainsAny(text, "QZ") || len(text) > LogSize+len(secret) || len(h.stderr) > 3*LogSize ||
			!strings.HasSuffix(text, after[2:]) {
			t.Fatalf("%d bytes, starting %.40q", len(text), text)
		}
	})
}

func TestTheLogHasNoColourCodes(t *testing.T) {
	h := &History{env: map[string]string{"DB": "db://user:key@host"}}
	fmt.Fprint(h, "\x1b[1;31mfatal\x1b[0m db://user:\x1b[36mkey\x1b[m@host")
	if text, _ := h.Log(); text != "fatal $DB" {
		t.Errorf("%q", text)
	}
}
