package e2e

import (
	"io"
	"net/http"
	"regexp"
	"testing"

	"github.com/nexusd/nexusd/broker/internal/transport/api"
)

const unknownCause = "unknown whom to ask"

// asker is a legacy session at the puppet's endpoint that takes questions.
type asker struct {
	client
	session []string
}

func newAsker(c client) asker {
	c = c.at("n", "s")
	return asker{c, c.begin(`{"elicitation":{}}`)}
}

// start returns once the puppet has the call.
func (a asker) start(p *puppet, id string) (stream, heard) {
	a.t.Helper()
	read := &transcript{}
	ended := async(func() struct{} {
		if resp, err := a.open(a.t.Context(), http.MethodPost, "/mcp", toolCall(id, "t", "{}"), a.session...); err == nil {
			defer resp.Body.Close()
			_, _ = io.Copy(read, resp.Body) // the tests judge what arrived
		}
		return struct{}{}
	})
	return stream{read, ended}, p.next("tools/call")
}

// park leaves a modern client's call with an open question.
func (c client) park(p *puppet, question string) {
	c.t.Helper()
	asked := async(func() round { return c.round("t", `{"node_id":"n"}`, "") })
	p.next("tools/call")
	p.ask(question)
	first := receive(c.t, asked)
	contains(c.t, first.body, "input_required", question)
}

func TestAnUnansweredQuestionBlocksNeitherItsCredentialNorOutlivesIt(t *testing.T) {
	t.Parallel()
	p, w := newPuppet(t), newWorld(t)
	p.attach(w)
	leaver := w.newToken(api.TokenRequest{Name: "leaver"})
	leaver.park(p, "first")
	leaver.park(p, "second")
	w.manage(http.MethodDelete, "/v1/tokens/leaver", nil, nil)
	contains(t, p.next("").line+p.next("").line, `"first"`, `"second"`, "did not answer")
}

func TestAQuestionThatTheServerGivesUpIsTakenBack(t *testing.T) {
	t.Parallel()
	p, w := newPuppet(t), newWorld(t)
	p.attach(w)
	for _, withdraws := range []bool{true, false} {
		seen, call := newAsker(w.client).start(p, "1")
		p.ask("quick")
		seen.await(t, "quick")
		if withdraws {
			p.say(`"method":"notifications/cancelled","params":{"requestId":"quick"}`)
			seen.await(t, "notifications/cancelled")
		}
		p.finish(call, "went on")
		seen.await(t, "went on")
		equal(t, "forms shown and taken back",
			[2]int{seen.count("elicitation/create"), seen.count("notifications/cancelled")}, [2]int{1, 1})
	}
}

func TestAQuestionMovesOnWhenTheCallThatCarriesItEnds(t *testing.T) {
	t.Parallel()
	p, w := newPuppet(t), newWorld(t)
	p.attach(w)
	a := newAsker(w.client)
	older, _ := a.start(p, "1")
	newer, call := a.start(p, "2")
	p.ask("whose")
	newer.await(t, "whose")
	p.finish(call, "not held back")
	newer.await(t, "not held back")
	older.await(t, "whose")
	id := regexp.MustCompile(`"id":("nexusd-\w+")`).FindStringSubmatch(older.String())[1]
	a.post(`{"jsonrpc":"2.0","id":`+id+`,"result":{"action":"decline"}}`, a.session...)
	contains(t, p.next("").line, `"whose"`, "decline")
}

func TestQuestionsInALegacyResultMakeASealedRound(t *testing.T) {
	t.Parallel()
	p, w := newPuppet(t), newWorld(t)
	p.attach(w)
	asked := async(func() round { return w.round("t", `{"node_id":"n"}`, "") })
	p.answer(p.next("tools/call"),
		`{"content":[],"inputRequests":{"k":{"method":"elicitation/create","params":{}}},"requestState":"own-state"}`)
	first := receive(t, asked)
	contains(t, first.body, "input_required")
	lacks(t, first.body, "own-state")
	asked = async(func() round { return w.round("t", `{"node_id":"n"}`, first.answered(first.Result.RequestState)) })
	call := p.next("tools/call")
	contains(t, call.line, `"requestState":"own-state"`, `"inputResponses":{"k":`)
	p.finish(call, "done")
	contains(t, receive(t, asked).body, "done")
}

func TestAStreamsLogLevelReachesTheServerAndItsNextLife(t *testing.T) {
	t.Parallel()
	p, w := newPuppet(t), newWorld(t)
	p.attach(w)
	a := newAsker(w.client)
	told := a.stream(http.MethodGet, "", a.session...)
	a.post(rpc("1", "logging/setLevel", `{"level":"debug"}`), a.session...)
	contains(t, p.next("logging/setLevel").line, "debug")
	must((*p.conn.Load()).Close())
	contains(t, p.next("logging/setLevel").line, "debug")
	told.await(t, "prompts/list_changed")
}

func TestAGreetingWaitsForAServersFirstStart(t *testing.T) {
	t.Parallel()
	p, w := newPuppet(t), newWorld(t)
	p.config.Servers = append(p.config.Servers, child("broken", "broken"))
	w.newNode("n", p.config)
	greeting := async(func() response { return w.at("n", "s").post(rpc("1", "initialize", "{}")) })
	equal(t, "one that never came up", w.at("n", "broken").post(rpc("1", "initialize", "{}")).status,
		http.StatusServiceUnavailable)
	close(p.awake)
	contains(t, receive(t, greeting).body, `"prompts":`, `"logging":`)
}

func TestAStreamPastACredentialsShareOfANodeIsRefused(t *testing.T) {
	t.Parallel()
	p, w := newPuppet(t), newWorld(t)
	p.attach(w)
	for range 256 {
		w.at("n", "s").listen(`{"promptsListChanged":true}`)
	}
	late := newAsker(w.newToken(api.TokenRequest{Name: "late"}))
	for range 128 {
		late.listen(`{"promptsListChanged":true}`).await(t, "acknowledged")
	}
	late.listen(`{"promptsListChanged":true}`).await(t, "128 streams open")
	equal(t, "a legacy stream", late.get("/mcp", late.session...).status, http.StatusTooManyRequests)
}
