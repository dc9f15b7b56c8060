package longwork

import (
	"context"
	"encoding/json"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/nexusd/nexusd/agentlink"
	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
)

func TestAResumedStreamGetsTheRestOnce(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t, recordSoon)
	w := newWork()
	b.NewNode("n", w.config())
	s := newSession(b.Client)
	first := s.startCall(waitCall)
	check.Contains(t, first.String(), "retry: 7500\n")
	w.steps <- 1
	first.Await(t, "step 1")
	first.cut()
	w.steps <- 2
	w.steps <- 3

	second := s.resume(first)
	second.Await(t, "step 3")
	check.Contains(t, second.String(), "step 2", `"progressToken":"p"`)
	check.Lacks(t, second.String(), "step 1")
	b.Restart()
	check.Receive(t, second.Ended)
	check.Lacks(t, second.String(), `"id":1`)

	for _, stranger := range []session{newSession(b.NamedToken("other")), newSession(b.Client)} {
		other := stranger.resume(second)
		check.Receive(t, other.Ended)
		check.Contains(t, other.String(), "no record of this call")
	}

	third := s.resume(second)
	b.Call("echo", "{}").Text(t) // the link is back
	w.steps <- 4
	third.Await(t, "step 4")
	w.Release()
	check.Receive(t, third.Ended)
	check.Contains(t, third.String(), `"id":1,"result"`, marked)
	check.Lacks(t, third.String(), "step 3")
	check.Equal(t, "after the last event",
		s.Get("/mcp", append([]string{"Last-Event-ID", third.lastID(t)}, s.headers...)...).Status, http.StatusNoContent)
	check.Eventually(t, "no job in the list", func() bool { return len(list(b.Client)) == 0 })

	again := s.resume(second) // as if the answer had been lost on its way
	again.Await(t, marked)
	check.Receive(t, w.Started)
	w.ranOnce(t)
}

func TestAFleetCallsStreamIsResumedToo(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t, recordSoon)
	w := newWork()
	b.NewNode("n", w.config())
	s := newSession(b.Client)
	first := s.startCall(`{"name":"fleet_call","arguments":{"tool":"wait","arguments":{"mark":1},"wait_seconds":600}}`)
	first.cut()
	b.Restart()
	second := s.resume(first)
	w.Release()
	second.Await(t, `"done":true`)
	check.Contains(t, second.String(), marked)
}

func TestTheResultOfABrokenConnectionIsListed(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t, func(c *broker.Config) { c.Timing.RecordAfter = time.Hour })
	w := newWork()
	b.NewNode("n", w.config())
	s := newSession(b.Client)
	first := testbed.Async(func() stream { return s.open(http.MethodPost, testbed.RPC("1", "tools/call", waitCall)) })
	w.steps <- 1
	broken := check.Receive(t, first)
	broken.Await(t, "step 1")
	broken.cut()
	b.Call("echo", "{}").Text(t) // on the same connection, so the broker has seen the break
	w.Release()
	handle := awaitListed(b.Client, "ok")
	check.Equal(t, "another credential's jobs", len(list(b.NamedToken("other"))), 0)
	b.Restart()
	check.Contains(t, fetch(b.Client, handle, 0).Text(t), marked)
}

func TestALegacyCancelReachesACallOfAnEarlierProcess(t *testing.T) {
	t.Parallel()
	for name, cancel := range map[string]func(session){
		"a notification":    func(s session) { s.PostMCP(testbed.CancelFirst, s.headers...) },
		"the session's end": func(s session) { s.Do(http.MethodDelete, "/mcp", "", s.headers...) },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			b := testbed.NewBroker(t, recordSoon)
			w := newWork()
			b.NewNode("n", w.config())
			s := newSession(b.Client)
			s.startCall(waitCall)
			check.Receive(t, w.Started)
			b.Restart()
			cancel(newSession(b.Client))
			awaitListed(b.Client, "running")
			cancel(s)
			check.Receive(t, w.Cancelled)
			check.Equal(t, "jobs", len(list(b.Client)), 0)
		})
	}
}

func TestAQuestionIsAskedAgainOnAResumedStream(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t, recordSoon)
	b.NewFullNode(mock.StdioServer("s", "full"))
	s := newSession(b.Client)
	first := s.open(http.MethodPost, testbed.ToolCall("1", "ask", "{}"))
	first.Await(t, "data: \n\n")
	first.Await(t, "elicitation/create")
	first.cut()
	second := s.resume(first) // it has had the question, and answers it by a POST
	s.PostMCP(`{"jsonrpc":"2.0","id":`+find(t, `"id":("job_[^"]+")`, first.String())+`,"result":`+accepted+`}`,
		s.headers...)
	second.Await(t, "Hello, Ada")
}

const accepted = `{"action":"accept","content":{"name":"Ada"}}`

func TestOlderRevisionsGetNoEventWithoutData(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t, recordSoon, func(c *broker.Config) { c.Timing.KeepAlive = 10 * time.Millisecond })
	w := newWork()
	b.NewNode("n", w.config())
	s := session{b.Client, []string{"Accept", "text/event-stream", "Mcp-Protocol-Version", "2025-06-18"}}
	first := s.open(http.MethodPost, testbed.RPC("1", "tools/call", waitCall))
	awaitListed(b.Client, "running")
	w.steps <- 1
	first.Await(t, "\n\n: keep-alive\n: keep-alive\n")
	first.cut()
	second := s.resume(first)
	w.Release()
	second.Await(t, marked)
	_, afterID, _ := strings.Cut(first.String(), "step 1")
	check.Lacks(t, first.String()+second.String(), "data: \n")
	check.Equal(t, "blank lines after the event", strings.Count(afterID, "\n\n"), 1)
}

func TestAStopLeavesAnOpenQuestionToTheNextProcess(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t, func(c *broker.Config) { recordSoon(c); c.Timing.KeepAlive = time.Hour })
	gate := mock.NewGate()
	ask := gate.Tool()
	wait := ask.Handler
	ask.Handler = func(ctx context.Context, call *agentlink.Call) (json.RawMessage, error) {
		_, err := wait(ctx, call)
		return json.RawMessage(`{"resultType":"input_required","inputRequests":{"who":{"method":"elicitation/create",` +
			`"params":{"message":"?","requestedSchema":{"type":"object","properties":{}}}}}}`), err
	}
	b.NewNode("n", testbed.WithTools(ask))
	s := newSession(b.Client)
	first := s.startCall(waitCall)
	gate.Release()
	first.Await(t, "elicitation/create")
	b.Restart() // which must not wait for the answer
	check.Receive(t, first.Ended)
	check.Lacks(t, first.String(), `"id":1`, "notifications/cancelled")
	s.resume(first).Await(t, "elicitation/create")
	check.Equal(t, "starts", len(gate.Started), 1)
}

func TestACallWhoseStreamWasResumedKeepsItsPlaceOnTheNode(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t, recordSoon, func(c *broker.Config) { c.Limits.NodeCalls = 1 })
	w := newWork()
	b.NewNode("n", w.config())
	s := newSession(b.Client)
	first := s.startCall(waitCall)
	first.cut()
	second := s.resume(first)
	w.steps <- 1
	second.Await(t, "step 1")
	b.Call("echo", "{}").Fails(t, "NODE_BUSY")
	second.cut()
	check.Eventually(t, "a new call to take its place", func() bool { return b.Call("echo", "{}").Succeeded() })
	check.Receive(t, w.Cancelled)
}

func TestOnlyItsOwnSessionGetsACallsNotifications(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t, recordSoon)
	w := newWork()
	b.NewNode("n", w.config())
	first := newSession(b.Client).startCall(waitCall)
	w.steps <- 1
	first.Await(t, "step 1")
	read := testbed.RPC("2", "tasks/result", `{"taskId":"`+awaitListed(b.Client, "running")+`"}`)
	other := newSession(b.Client)
	left, stayed := other.open(http.MethodPost, read), other.open(http.MethodPost, read)
	left.cut()
	b.Call("echo", "{}").Text(t) // on the same connection, so the broker has seen the break
	w.steps <- 2
	first.Await(t, "step 2")
	w.Release()
	stayed.Await(t, marked)
	check.Lacks(t, stayed.String(), "step")
}

func TestANarrowedScopeWithholdsTheMissedNotifications(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t, recordSoon)
	w := newWork()
	b.NewNode("n", w.config())
	s := newSession(b.Client)
	first := s.startCall(waitCall)
	first.cut()
	w.steps <- 1
	handle := awaitListed(b.Client, "running")
	check.Eventually(t, "its progress", func() bool {
		return strings.Contains(fetch(b.Client, handle, 0).Body, "step 1")
	})
	b.Manage(http.MethodPatch, "/v1/tokens/everything", map[string]bool{"read_only": true}, nil)
	second := s.resume(first)
	second.Await(t, "withheld")
	check.Lacks(t, second.String(), "step 1")
}
