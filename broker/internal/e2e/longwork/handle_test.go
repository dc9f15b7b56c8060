package longwork

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/fixture"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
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

func TestACallOnAnAgentDockEndsUnknownAtARestart(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t, recordSoon)
	gate := mock.NewGate()
	dock := b.NewAgentDock("dock")
	dock.Tools["echo"] = testbed.Gated(gate, dock.Tools["echo"])
	dock.Connect()
	id := newSession(b.Client).startTask("echo", "{}")
	check.Receive(t, gate.Started)
	b.Restart()
	check.Contains(t, fetch(b.Client, id, 60).Text(t), "OUTCOME_UNKNOWN")
}

func TestAResultThatWasPassedOnStaysWithinItsReaders(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t, recordSoon)
	b.Install(fixture.Options{Name: "alpha", UsesTools: []string{"fleet_result"}})
	w := newWork()
	w.Release()
	b.NewNode("n", w.config())
	s := newSession(b.Client)
	passedOn := s.startTask("fleet_result", fmt.Sprintf(`{"handle":%q}`, s.startTask("wait", `{"mark":1}`)))
	check.Contains(t, s.task("tasks/result", passedOn), "mark")

	byPlugin := b.CallAlpha("call", "fleet_result", fmt.Sprintf(`{"handle":%q}`, passedOn)).Body
	check.Contains(t, byPlugin, "no such handle")
	b.Manage(http.MethodPatch, "/v1/tokens/everything", map[string]bool{"read_only": true}, nil)
	check.Contains(t, s.task("tasks/result", passedOn), "withheld")
}

func TestAResultAtTheLimitsCanBeFetchedByItsHandle(t *testing.T) {
	t.Parallel()
	const size, depth = 100 << 10, 20
	b := testbed.NewBroker(t, recordSoon, func(c *broker.Config) {
		c.Limits.ResultBytes, c.Limits.JSONDepth = size, depth
	})
	b.NewNode("n", testbed.WithTools(mock.Mirror))
	start := `{"content":[],"deep":` + strings.Repeat("[", depth-1) + strings.Repeat("]", depth-1) + `,"text":"`
	result := start + strings.Repeat("x", size-len(start)-2) + `"}`
	id := newSession(b.Client).startTask("mirror", must.Encode(map[string]string{"result": result}))
	check.Equal(t, "it is whole", strings.Contains(fetch(b.Client, id, 60).Body, result), true)
}

func TestTheConsoleListsAndCancelsRunningWork(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t, recordSoon)
	w := newWork()
	b.NewNode("n", w.config())
	web := b.SignInOwner()
	page := func() string { return web.Get("/console/activity").Body }
	check.Lacks(t, page(), `id="jobs"`)
	handle := startHandle(b.Client)
	w.steps <- 4
	check.Eventually(t, "its progress", func() bool { return strings.Contains(page(), "step 4") })
	check.Contains(t, page(), `<li id="`+handle, "<strong>wait</strong> on <strong><bdi>n</bdi>", "everything")
	check.Lacks(t, page(), `mark&#34;`, `"mark"`)

	cancel := func() testbed.Response { return web.Submit("/console/activity", "do", "cancel", "id", handle) }
	check.Contains(t, web.Follow(cancel()), "The call is cancelled")
	check.Receive(t, w.Cancelled)
	check.Lacks(t, page(), `id="jobs"`)
	cancel().Contains(t, http.StatusConflict, "has ended already")

	s := newSession(b.Client)
	for range 22 {
		s.startTask("wait", "{}")
	}
	check.Equal(t, "jobs shown", strings.Count(page(), `<li id="job_`), 20)
	check.Contains(t, page(), "And 2 more")
}
