package e2e

import (
	"encoding/json"
	"fmt"
	"net/http"
	"strconv"
	"strings"
	"syscall"
	"testing"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/nexusd/nexusd/agentlink"
	"github.com/nexusd/nexusd/agentlink/mcpconfig"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
)

// remedy is in the refusal of a shared server's question, however often that was quoted.
const remedy = "--isolation credential"

func isolated(t *testing.T, server mcpconfig.Server) mcpconfig.Server {
	return loadConfig(t, `{"servers":{`+entryOf(server, `"isolation":"credential"`)+`}}`)[0]
}

func (w *world) named(name string) client { return w.newToken(api.TokenRequest{Name: name}) }

// hearing opens a session's stream of log messages.
func (a asker) hearing() stream {
	a.post(rpc("1", "logging/setLevel", `{"level":"debug"}`), a.session...)
	return a.stream(http.MethodGet, "", a.session...)
}

func TestAServerThatServedTwoCredentialsNeitherAsksNorLogs(t *testing.T) {
	t.Parallel()
	for name, cause := range map[string]func(*puppet, asker){
		"a running call": func(p *puppet, a asker) { a.start(p, "1") },
		"a call that has returned": func(p *puppet, a asker) {
			seen, call := a.start(p, "1")
			p.finish(call, "started")
			receive(p.t, seen.ended)
		},
		"a cancelled call": func(p *puppet, a asker) {
			a.start(p, "1")
			a.post(`{"jsonrpc":"2.0","method":"notifications/cancelled","params":{"requestId":1}}`, a.session...)
			p.next("notifications/cancelled")
		},
		"a completion": func(p *puppet, a asker) {
			done := async(func() response { return a.post(rpc("1", "completion/complete", "{}"), a.session...) })
			p.answer(p.next("completion/complete"), "{}")
			receive(p.t, done)
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			p, w := newPuppet(t), newWorld(t)
			p.attach(w)
			cause(p, newAsker(w.client))
			seen, slow := newAsker(w.named("bystander")).start(p, "1")
			lacks(t, encode(w.info("n")), remedy)
			p.log("secret")
			p.ask("secret")
			contains(t, p.next("").line, remedy)
			p.finish(slow, "slept")
			seen.await(t, "slept")
			lacks(t, seen.String(), "secret")
			eventually(t, "the warning", func() bool { return strings.Contains(encode(w.info("n")), remedy) })

			// A new process has served nobody.
			must((*p.conn.Load()).Close())
			p.next("notifications/initialized")
			w.park(p, "free again")
			eventually(t, "no warning", func() bool { return !strings.Contains(encode(w.info("n")), remedy) })
		})
	}
}

func TestLogMessagesOutsideACallReachOnlyTheOneCredentialServed(t *testing.T) {
	t.Parallel()
	p, w := newPuppet(t), newWorld(t)
	p.attach(w)
	a, b := newAsker(w.client), newAsker(w.named("other"))
	toldA, toldB := a.hearing(), b.hearing()
	eventually(t, "a log message that nobody caused", func() bool {
		p.log("tick")
		return strings.Contains(toldA.String(), "tick") && strings.Contains(toldB.String(), "tick")
	})
	callAndThenLog := func(caller asker, text string) {
		seen, call := caller.start(p, "1")
		p.finish(call, "started")
		receive(t, seen.ended)
		p.log(text)
	}
	// Neither the other's stream nor its tool list makes it a second credential.
	b.list()
	callAndThenLog(a, "secret of a")
	toldA.await(t, "secret of a")
	callAndThenLog(b, "unknown whose")
	p.say(`"method":"notifications/prompts/list_changed"`)
	toldA.await(t, "prompts/list_changed")
	toldB.await(t, "prompts/list_changed")
	lacks(t, toldA.String(), "unknown whose")
	lacks(t, toldB.String(), "unknown whose", "secret")
}

func TestOneCredentialsSessionsDoNotGetEachOthersQuestions(t *testing.T) {
	t.Parallel()
	p, w := newPuppet(t), newWorld(t)
	p.attach(w)
	first, _ := newAsker(w.client).start(p, "1")
	p.ask("first's")
	first.await(t, "first's")
	// An open question holds up no other session.
	second, _ := newAsker(w.client).start(p, "1")
	p.ask("second's")
	second.await(t, "second's")
	p.ask("either's")
	contains(t, p.next("").line, "either's", unknownCause)
	lacks(t, first.String(), "second's")
}

func TestAModernClientsCallsMayAskSideBySideAndAreAskedOnce(t *testing.T) {
	t.Parallel()
	p, w := newPuppet(t), newWorld(t)
	p.attach(w)
	call := func(more string) <-chan round {
		return async(func() round { return w.round("t", `{"node_id":"n"}`, more) })
	}
	older, olderCall := call(""), p.next("tools/call")
	newer, newerCall := call(""), p.next("tools/call")
	p.ask("one")
	p.ask("two")
	first, second := receive(t, older), receive(t, newer)
	p.finish(newerCall, "newer done")
	p.settle()
	contains(t, receive(t, call(second.answered(second.Result.RequestState))).body, "newer done")
	resumed := call(first.answered(first.Result.RequestState))
	contains(t, p.next("").line+p.next("").line, `"one","result"`, `"two","result"`)
	p.finish(olderCall, "older done")
	contains(t, receive(t, resumed).body, "older done")
}

func TestOnlyWhatComesOnACallsOwnResponseOutlastsASecondCredential(t *testing.T) {
	withEachRichServer(t, func(t *testing.T, w *world, _ *node) {
		chatter := func(c client) string {
			a := newAsker(c)
			return a.post(toolCall("1", "chatter", "{}"), a.session...).body
		}
		contains(t, chatter(w.client), "said at error")
		other := w.named("other")
		equal(t, "logs", strings.Contains(chatter(other), "said at error"), strings.HasSuffix(t.Name(), "HTTP"))
		asked := other.round("ask", `{"node_id":"n"}`, "").body
		equal(t, "a refused question", strings.Contains(asked, remedy), strings.HasSuffix(t.Name(), "rich-legacy"))
	})
}

func TestASubscriptionCountsAsServingItsCredential(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.newRichNode(child("s", "rich-legacy"))
	w.named("other").at("n", "s").listen(`{"resourceSubscriptions":["` + noteURI + `"]}`)
	w.awaitCounts("subscribed 1, held 0, released 0")
	contains(t, w.round("ask", `{"node_id":"n"}`, "").body, remedy)
}

func TestWithIsolationEveryCredentialsQuestionsAreAnswered(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.newRichNode(isolated(t, child("s", "rich-legacy")))
	var done []<-chan string
	var asked [4]transcript
	for i := range asked {
		name := fmt.Sprint("client", i)
		c := w.named(name)
		session := c.sdkSession([]string{modernEra, legacyEra}[i%2], answering(name, &asked[i]))
		for range 4 {
			done = append(done, async(func() string {
				for range 3 {
					call := &sdk.CallToolParams{Name: "ask", Arguments: map[string]any{"node_id": "n", "from": name}}
					result, err := session.CallTool(t.Context(), call)
					if !strings.Contains(encode(result), "Hello, "+name) {
						return fmt.Sprint(err, encode(result))
					}
				}
				return ""
			}))
		}
		a := newAsker(c)
		defer func() {
			equal(t, "others' questions", strings.ReplaceAll(asked[i].String(), `{"from":"`+name+`"}`+"\n", ""), "")
			contains(t, a.post(toolCall("1", "chatter", "{}"), a.session...).body, "said at error")
		}()
	}
	for _, wrong := range done {
		equal(t, "a wrong result", receive(t, wrong), "")
	}
	lacks(t, encode(w.info("n")), remedy)
}

func TestAnIsolatedProcessTellsOnlyItsCredentialOfChanges(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.newRichNode(isolated(t, child("s", "rich")))
	const wishes = `{"promptsListChanged":true}`
	own, others := w.at("n", "s").listen(wishes), w.named("other").at("n", "s").listen(wishes)
	subscribed := w.at("n", "s").listen(`{"resourceSubscriptions":["` + noteURI + `"]}`)
	w.call("secret_tool", `{"node_id":"n"}`).text(t)
	own.await(t, "prompts/list_changed")
	subscribed.await(t, "resources/updated")
	lacks(t, others.String(), "prompts/list_changed")
}

func (c client) pid(tool string) int {
	c.t.Helper()
	return value(strconv.Atoi(c.call(tool, `{"node_id":"n","do":"pid"}`).text(c.t)))
}

func TestOnlyIsolationStartsFurtherProcesses(t *testing.T) {
	t.Parallel()
	w, touchy := newWorld(t), legacy("own", definition("own"))
	touchy.Env[roleVariable] = "touchy"
	n := w.newNode("n", attaching(legacy("shared", definition("shared")), isolated(t, touchy)))
	w.awaitNames("agentdock_context own shared")
	other := w.named("other")
	equal(t, "without it", w.pid("shared"), other.pid("shared"))
	first, second := w.pid("own"), other.pid("own")
	equal(t, "with it, the same", first == second, false)
	w.call("own", `{"node_id":"n","do":"crash"}`).fails(t, "OUTCOME_UNKNOWN")
	equal(t, "after another's crash", other.pid("own"), second)
	equal(t, "after its own", w.pid("own") == first, false)
	n.stop()
	equal(t, "after the node", syscall.Kill(second, 0), error(syscall.ESRCH))
}

func TestWhatACallMadeAServerWriteToStderrReachesNobodyElse(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	n := w.newNode("n", attaching(legacy("s", definition("t"))))
	w.awaitNames("agentdock_context t")
	other := w.named("other")
	w.call("t", `{"node_id":"n","text":"secret"}`).text(t)
	crashed := other.call("t", `{"node_id":"n","do":"crash"}`)
	crashed.fails(t, "OUTCOME_UNKNOWN")
	n.log.await(t, "is down")
	lacks(t, crashed.body+other.call("agentdock_context", "{}").body+encode(w.info("n"))+n.log.String(), "secret")
}

func TestIsolatedProcessesAreBoundedAndOnlyIdleOnesGiveWay(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.newRichNode(isolated(t, child("s", "rich-legacy")))
	const arguments = `{"node_id":"n"}`
	var users []client
	var rounds []round
	for i := range 16 {
		users = append(users, w.named(fmt.Sprint("user", i)))
		rounds = append(rounds, users[i].round("ask", arguments, ""))
	}
	answer := func(i int) {
		more := rounds[i].answered(rounds[i].Result.RequestState)
		contains(t, users[i].round("ask", arguments, more).body, "Hello, Ada")
	}
	w.call("counts", arguments).fails(t, "NODE_BUSY", "16", "did not run")
	answer(7)
	w.call("counts", arguments).text(t)
	for i := range users {
		if i != 7 {
			answer(i)
		}
	}
}

func TestAnAddedServerCanBeIsolated(t *testing.T) {
	t.Parallel()
	w, server := newWorld(t), legacy("s", definition("t"))
	w.newNode("n", agentlink.Config{AllowRemoteManage: true})
	args := []string{"TOOLS=" + definition("t"), roleVariable + "=legacy", "GORACE=atexit_sleep_ms=0", server.Command}
	body := func(isolation string) json.RawMessage {
		return json.RawMessage(encode(map[string]any{
			"name": "s", "command": "env", "args": args, "isolation": isolation,
		}))
	}
	w.refusedOnNode("POST mcp", body("session"), "INVALID_ARGUMENT", `"credential"`)
	w.onNode("POST mcp", body("credential"))
	w.awaitNames("agentdock_context t")
	equal(t, "the same process", w.pid("t") == w.named("other").pid("t"), false)
}

func TestTheCommandsShowAndTakeTheRemedy(t *testing.T) {
	t.Parallel()
	m := newMachine(t)
	_, address := m.serve("--self-signed --listen 127.0.0.1:0")
	m.pair("n")
	command := " -- " + strings.Replace(serverCommand(), "=sdk", "=rich-legacy", 1)
	contains(t, m.refused("agentlink run --isolation session"+command), `"credential"`)
	contains(t, m.refused("agentlink run --isolation credential"), `after "--"`)
	node := m.start("agentlink run" + command)
	a, b := m.client(address, m.newToken("a")), m.client(address, m.newToken("b"))
	ask := func(c client) string { return c.round("ask", `{"node_id":"n"}`, "").body }
	eventually(t, "a question", func() bool { return strings.Contains(ask(a), "input_required") })
	contains(t, ask(b), remedy)
	eventually(t, "the warning", func() bool {
		return strings.Contains(m.sh("nexusd node list"), `"isolation": "credential"`)
	})
	contains(t, m.sh("nexusd node list --json"), remedy)

	node.end(syscall.SIGTERM)
	m.start("agentlink run " + remedy + command)
	eventually(t, "a question", func() bool { return strings.Contains(ask(a), "input_required") })
	contains(t, ask(b), "input_required")
}
