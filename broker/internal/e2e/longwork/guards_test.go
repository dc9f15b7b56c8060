package longwork

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"testing"

	"github.com/nexusd/nexusd/agentlink"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/fixture"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/internal/mcp"
)

func installGuard(b *testbed.Broker) {
	b.Install(fixture.Options{Name: "alpha", Guards: []fixture.Guard{{Name: "g", Tools: []string{"wait", "echo"}}}})
}

func TestAStoredResultPassesEachRevisionOfAGuardOnce(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t, recordSoon)
	b.NewNode("n", newWork().config())
	s := newSession(b.Client)
	start := func(text string) (id string) {
		id = s.startTask("echo", `{"a":"`+text+`"}`)
		awaitTask(t, s.task, id, `"completed"`)
		return id
	}
	early, hidden := start("secret"), start("withhold")
	passedOn := s.startTask("fleet_result", `{"handle":"`+early+`"}`)
	check.Contains(t, s.task("tasks/result", passedOn), "secret")
	installGuard(b)
	late := start("secret")
	check.Contains(t, s.task("tasks/result", hidden), "RESULT_WITHHELD")
	check.Lacks(t, s.task("tasks/result", passedOn), "secret")
	s.task("tasks/result", late)
	b.Restart()
	for _, id := range []string{early, late} {
		check.Contains(t, s.task("tasks/result", id), `:\"blue secret`)
		check.Contains(t, fetch(b.Client, id, 0).Text(t), `:\"blue secret`)
	}
	b.ConfigureAlpha(`{"colour":"red"}`)
	check.Contains(t, s.task("tasks/result", early), `:\"red secret`)
	check.Contains(t, s.task("tasks/result", late), `:\"blue red secret`)
}

func TestAResultThatAGuardCouldNotCheckIsKeptForALaterFetch(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t, recordSoon)
	w := newWork()
	b.NewNode("n", w.config())
	installGuard(b)
	handle := handleIn(t, b.Call("fleet_call", `{"tool":"wait","arguments":{"a":"secret"},"wait_seconds":0}`).Text(t))
	check.Receive(t, w.Started)
	b.ConfigureAlpha(`{"colour":"slow"}`)
	b.Manage(http.MethodPatch, "/v1/guards/alpha.g", map[string]int{"timeout_ms": 20}, nil)
	w.Release()
	unchecked := fetch(b.Client, handle, 60).Text(t)
	check.Contains(t, unchecked, "GUARD_UNAVAILABLE", "The call ran")
	check.Lacks(t, unchecked, "secret")

	b.ConfigureAlpha(`{"colour":"red"}`)
	b.Manage(http.MethodPatch, "/v1/guards/alpha.g", map[string]int{"timeout_ms": 60_000}, nil)
	check.Contains(t, fetch(b.Client, handle, 0).Text(t), "red secret")
	w.ranOnce(t)
}

func TestACallThatIsSentAnewHasTheGuardsChanges(t *testing.T) {
	t.Parallel()
	w := newWork()
	w.Release()
	b, relay, handle := loseCall(t, w, `{"g":"sign"}`, installGuard)
	relay.Cut()
	check.Receive(t, w.Started)
	check.Contains(t, fetch(b.Client, handle, 60).Text(t), `\"signed\":\"g\"`)
	w.ranOnce(t)
}

func TestAResultThatAGuardFailsOnDoesNotDecideForTheOthers(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t, recordSoon)
	for node, text := range map[string]string{"a": "poison", "b": "secret"} {
		tool := mock.Echo
		tool.Handler = func(context.Context, *agentlink.Call) (json.RawMessage, error) {
			return mcp.TextResult(text), nil
		}
		b.NewNode(node, testbed.WithTools(tool))
	}
	s := newSession(b.Client)
	id := s.startTask("fleet_call", `{"tool":"echo","nodes":"*"}`)
	s.task("tasks/result", id)
	installGuard(b)
	check.Contains(t, s.task("tasks/result", id), "GUARD_UNAVAILABLE", "blue secret")
	b.Manage(http.MethodPatch, "/v1/guards/alpha.g", map[string]string{"on_failure": "allow"}, nil)
	check.Contains(t, s.task("tasks/result", id), "poison", "blue secret")
}

func TestAGuardThatRefusesAnAnswerSaysThatTheCallHasBegun(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t, recordSoon)
	b.NewFullNode(mock.StdioServer("s", "full"))
	s, e := newSession(b.Client), extension{b.Client}
	id := s.startTask("ask", "{}")
	awaitTask(t, e.task, id, "inputRequests")
	b.Install(fixture.Options{Name: "alpha", Guards: []fixture.Guard{{Name: "refuse"}}})
	b.Restart()
	awaitTask(t, e.task, id, "inputRequests")
	e.post("tasks/update", id, fmt.Sprintf(`"taskId":%q,"inputResponses":{"who":%s}`, id, accepted))
	awaitTask(t, e.task, id, "refused the call, which may have run in part")
}
