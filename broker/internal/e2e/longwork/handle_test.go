package longwork

import (
	"net/http"
	"testing"

	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/fixture"
)

func TestAStoredResultFollowsTheScope(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t, recordSoon)
	w := newWork()
	b.NewNode("n", w.config())
	handle := startHandle(b.Client)
	w.Release()
	check.Contains(t, fetch(b.Client, handle, 60).Text(t), marked)
	b.Manage(http.MethodPatch, "/v1/tokens/everything", map[string]bool{"read_only": true}, nil)
	b.Restart()
	s := newSession(b.Client)
	for _, view := range []string{fetch(b.Client, handle, 0).Body, s.task("tasks/result", handle)} {
		check.Contains(t, view, "withheld")
		check.Lacks(t, view, "mark")
	}
	b.Manage(http.MethodPatch, "/v1/tokens/everything", map[string]bool{"read_only": false}, nil)
	check.Contains(t, fetch(b.Client, handle, 0).Text(t), marked)
}

func TestACallThatCannotBeTakenUpEndsUnknown(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t, recordSoon)
	b.Install(fixture.Options{Name: "alpha"})
	s := newSession(b.Client)
	id := s.startTask("alpha_do", `{"do":"wait"}`)
	check.Eventually(t, "the plugin's call", func() bool { return b.CallAlpha("waits").Text(t) != "0 0" })
	b.Restart()
	check.Contains(t, s.task("tasks/result", id), "OUTCOME_UNKNOWN")
}
