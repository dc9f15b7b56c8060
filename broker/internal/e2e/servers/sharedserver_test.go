package servers

import (
	"io"
	"net/http"
	"regexp"
	"testing"

	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

const unknownCause = "unknown whom to ask"

// elicitingSession is a legacy session at the scripted server's endpoint that takes questions.
type elicitingSession struct {
	testbed.Client
	session []string
}

func newElicitingSession(c testbed.Client) elicitingSession {
	c = c.AtServer("n", "s")
	return elicitingSession{c, c.Initialize(`{"elicitation":{}}`)}
}

// start returns once the server has the call.
func (a elicitingSession) start(s *scriptedServer, id string) (testbed.Stream, message) {
	a.T.Helper()
	read := &check.Transcript{}
	ended := testbed.Async(func() struct{} {
		resp, err := a.Open(a.T.Context(), http.MethodPost, "/mcp", testbed.ToolCall(id, "t", "{}"), a.session...)
		if err == nil {
			defer resp.Body.Close()
			_, _ = io.Copy(read, resp.Body) // the tests check what arrived
		}
		return struct{}{}
	})
	return testbed.Stream{Transcript: read, Ended: ended}, s.next("tools/call")
}

// park leaves a modern client's call with an open question.
func park(c testbed.Client, s *scriptedServer, question string) {
	c.T.Helper()
	asked := testbed.Async(func() round { return callRound(c, "t", `{"node_id":"n"}`, "") })
	s.next("tools/call")
	s.ask(question)
	first := check.Receive(c.T, asked)
	check.Contains(c.T, first.body, "input_required", question)
}

func TestAnUnansweredQuestionBlocksNeitherItsCredentialNorOutlivesIt(t *testing.T) {
	t.Parallel()
	s := newScriptedServer(t)
	b := testbed.NewBroker(t)
	s.attach(b)
	leaver := b.NamedToken("leaver")
	park(leaver, s, "first")
	park(leaver, s, "second")
	b.Manage(http.MethodDelete, "/v1/tokens/leaver", nil, nil)
	check.Contains(t, s.next("").line+s.next("").line, `"first"`, `"second"`, "did not answer")
}

func TestAQuestionThatTheServerGivesUpIsTakenBack(t *testing.T) {
	t.Parallel()
	s := newScriptedServer(t)
	b := testbed.NewBroker(t)
	s.attach(b)
	for _, withdraws := range []bool{true, false} {
		seen, call := newElicitingSession(b.Client).start(s, "1")
		s.ask("quick")
		seen.Await(t, "quick")
		if withdraws {
			s.send(`"method":"notifications/cancelled","params":{"requestId":"quick"}`)
			seen.Await(t, "notifications/cancelled")
		}
		s.finish(call, "went on")
		seen.Await(t, "went on")
		check.Equal(t, "forms shown and taken back",
			[2]int{seen.Count("elicitation/create"), seen.Count("notifications/cancelled")}, [2]int{1, 1})
	}
}

func TestAQuestionMovesOnWhenTheCallThatCarriesItEnds(t *testing.T) {
	t.Parallel()
	s := newScriptedServer(t)
	b := testbed.NewBroker(t)
	s.attach(b)
	a := newElicitingSession(b.Client)
	older, _ := a.start(s, "1")
	newer, call := a.start(s, "2")
	s.ask("whose")
	newer.Await(t, "whose")
	s.finish(call, "not held back")
	newer.Await(t, "not held back")
	older.Await(t, "whose")
	id := regexp.MustCompile(`"id":("job_[^"]+")`).FindStringSubmatch(older.String())[1]
	a.PostMCP(`{"jsonrpc":"2.0","id":`+id+`,"result":{"action":"decline"}}`, a.session...)
	check.Contains(t, s.next("").line, `"whose"`, "decline")
}

func TestQuestionsInALegacyResultMakeASealedRound(t *testing.T) {
	t.Parallel()
	s := newScriptedServer(t)
	b := testbed.NewBroker(t)
	s.attach(b)
	asked := testbed.Async(func() round { return callRound(b.Client, "t", `{"node_id":"n"}`, "") })
	s.answer(s.next("tools/call"),
		`{"content":[],"inputRequests":{"k":{"method":"elicitation/create","params":{}}},"requestState":"own-state"}`)
	first := check.Receive(t, asked)
	check.Contains(t, first.body, "input_required")
	check.Lacks(t, first.body, "own-state")
	asked = testbed.Async(func() round {
		return callRound(b.Client, "t", `{"node_id":"n"}`, first.answered(first.Result.RequestState))
	})
	call := s.next("tools/call")
	check.Contains(t, call.line, `"requestState":"own-state"`, `"inputResponses":{"k":`)
	s.finish(call, "done")
	check.Contains(t, check.Receive(t, asked).body, "done")
}

func TestAStreamsLogLevelReachesTheServerAlsoAfterItsRestart(t *testing.T) {
	t.Parallel()
	s := newScriptedServer(t)
	b := testbed.NewBroker(t)
	s.attach(b)
	a := newElicitingSession(b.Client)
	told := a.OpenStream(http.MethodGet, "", a.session...)
	a.PostMCP(testbed.RPC("1", "logging/setLevel", `{"level":"debug"}`), a.session...)
	check.Contains(t, s.next("logging/setLevel").line, "debug")
	must.Do((*s.conn.Load()).Close())
	check.Contains(t, s.next("logging/setLevel").line, "debug")
	told.Await(t, "prompts/list_changed")
}

func TestInitializeWaitsForAServersFirstStart(t *testing.T) {
	t.Parallel()
	s := newScriptedServer(t)
	b := testbed.NewBroker(t)
	s.config.Servers = append(s.config.Servers, mock.StdioServer("broken", "broken"))
	b.NewNode("n", s.config)
	initialized := testbed.Async(func() testbed.Response {
		return b.AtServer("n", "s").PostMCP(testbed.RPC("1", "initialize", "{}"))
	})
	check.Equal(t, "one that never came up",
		b.AtServer("n", "broken").PostMCP(testbed.RPC("1", "initialize", "{}")).Status, http.StatusServiceUnavailable)
	close(s.ready)
	check.Contains(t, check.Receive(t, initialized).Body, `"prompts":`, `"logging":`)
}

func TestAStreamPastACredentialsShareOfANodeIsRefused(t *testing.T) {
	t.Parallel()
	s := newScriptedServer(t)
	b := testbed.NewBroker(t)
	s.attach(b)
	for range 256 {
		b.AtServer("n", "s").Listen(`{"promptsListChanged":true}`)
	}
	late := newElicitingSession(b.NamedToken("late"))
	for range 128 {
		late.Listen(`{"promptsListChanged":true}`).Await(t, "acknowledged")
	}
	late.Listen(`{"promptsListChanged":true}`).Await(t, "128 streams open")
	check.Equal(t, "a legacy stream", late.Get("/mcp", late.session...).Status, http.StatusTooManyRequests)
}
