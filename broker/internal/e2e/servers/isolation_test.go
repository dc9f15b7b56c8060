package servers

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
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

// isolationHint is in the refusal of a shared server's question, however often that was quoted.
const isolationHint = "--isolation credential"

func isolated(t *testing.T, server mcpconfig.Server) mcpconfig.Server {
	return loadConfig(t, `{"servers":{`+entryOf(server, `"isolation":"credential"`)+`}}`)[0]
}

// openLogStream opens a session's stream of log messages.
func (a elicitingSession) openLogStream() testbed.Stream {
	a.PostMCP(testbed.RPC("1", "logging/setLevel", `{"level":"debug"}`), a.session...)
	return a.OpenStream(http.MethodGet, "", a.session...)
}

func TestAServerThatServedTwoCredentialsNeitherAsksNorLogs(t *testing.T) {
	t.Parallel()
	for name, cause := range map[string]func(*scriptedServer, elicitingSession){
		"a running call": func(s *scriptedServer, a elicitingSession) { a.start(s, "1") },
		"a call that has returned": func(s *scriptedServer, a elicitingSession) {
			seen, call := a.start(s, "1")
			s.finish(call, "started")
			check.Receive(s.t, seen.Ended)
		},
		"a cancelled call": func(s *scriptedServer, a elicitingSession) {
			a.start(s, "1")
			a.PostMCP(`{"jsonrpc":"2.0","method":"notifications/cancelled","params":{"requestId":1}}`, a.session...)
			s.next("notifications/cancelled")
		},
		"a completion": func(s *scriptedServer, a elicitingSession) {
			done := testbed.Async(func() testbed.Response {
				return a.PostMCP(testbed.RPC("1", "completion/complete", "{}"), a.session...)
			})
			s.answer(s.next("completion/complete"), "{}")
			check.Receive(s.t, done)
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := newScriptedServer(t)
			b := testbed.NewBroker(t)
			s.attach(b)
			cause(s, newElicitingSession(b.Client))
			seen, slow := newElicitingSession(b.NamedToken("bystander")).start(s, "1")
			check.Lacks(t, must.Encode(b.NodeInfo("n")), isolationHint)
			s.log("secret")
			s.ask("secret")
			check.Contains(t, s.next("").line, isolationHint)
			s.finish(slow, "slept")
			seen.Await(t, "slept")
			check.Lacks(t, seen.String(), "secret")
			check.Eventually(t,
				"the warning", func() bool { return strings.Contains(must.Encode(b.NodeInfo("n")), isolationHint) })

			// A new process has served nobody.
			must.Do((*s.conn.Load()).Close())
			s.next("notifications/initialized")
			park(b.Client, s, "free again")
			check.Eventually(t,
				"no warning", func() bool { return !strings.Contains(must.Encode(b.NodeInfo("n")), isolationHint) })
		})
	}
}

func TestLogMessagesOutsideACallReachOnlyTheOneCredentialServed(t *testing.T) {
	t.Parallel()
	s := newScriptedServer(t)
	br := testbed.NewBroker(t)
	s.attach(br)
	a := newElicitingSession(br.Client)
	b := newElicitingSession(br.NamedToken("other"))
	toldA := a.openLogStream()
	toldB := b.openLogStream()
	check.Eventually(t, "a log message that nobody caused", func() bool {
		s.log("tick")
		return strings.Contains(toldA.String(), "tick") && strings.Contains(toldB.String(), "tick")
	})
	callAndThenLog := func(caller elicitingSession, text string) {
		seen, call := caller.start(s, "1")
		s.finish(call, "started")
		check.Receive(t, seen.Ended)
		s.log(text)
	}
	// Neither the other's stream nor its tool list makes it a second credential.
	b.ListTools()
	callAndThenLog(a, "secret of a")
	toldA.Await(t, "secret of a")
	callAndThenLog(b, "unknown whose")
	s.send(`"method":"notifications/prompts/list_changed"`)
	toldA.Await(t, "prompts/list_changed")
	toldB.Await(t, "prompts/list_changed")
	check.Lacks(t, toldA.String(), "unknown whose")
	check.Lacks(t, toldB.String(), "unknown whose", "secret")
}

func TestOneCredentialsSessionsDoNotGetEachOthersQuestions(t *testing.T) {
	t.Parallel()
	s := newScriptedServer(t)
	b := testbed.NewBroker(t)
	s.attach(b)
	first, _ := newElicitingSession(b.Client).start(s, "1")
	s.ask("first's")
	first.Await(t, "first's")
	// An open question holds up no other session.
	second, _ := newElicitingSession(b.Client).start(s, "1")
	s.ask("second's")
	second.Await(t, "second's")
	s.ask("either's")
	check.Contains(t, s.next("").line, "either's", unknownCause)
	check.Lacks(t, first.String(), "second's")
}

func TestAModernClientsCallsMayAskSideBySideAndAreAskedOnce(t *testing.T) {
	t.Parallel()
	s := newScriptedServer(t)
	b := testbed.NewBroker(t)
	s.attach(b)
	call := func(more string) <-chan round {
		return testbed.Async(func() round { return callRound(b.Client, "t", `{"node_id":"n"}`, more) })
	}
	older := call("")
	olderCall := s.next("tools/call")
	newer := call("")
	newerCall := s.next("tools/call")
	s.ask("one")
	s.ask("two")
	first := check.Receive(t, older)
	second := check.Receive(t, newer)
	s.finish(newerCall, "newer done")
	s.sync()
	check.Contains(t, check.Receive(t, call(second.answered(second.Result.RequestState))).body, "newer done")
	resumed := call(first.answered(first.Result.RequestState))
	check.Contains(t, s.next("").line+s.next("").line, `"one","result"`, `"two","result"`)
	s.finish(olderCall, "older done")
	check.Contains(t, check.Receive(t, resumed).body, "older done")
}

func TestOnlyWhatComesOnACallsOwnResponseOutlastsASecondCredential(t *testing.T) {
	withEachFullServer(t, func(t *testing.T, b *testbed.Broker, _ *testbed.Node) {
		chatter := func(c testbed.Client) string {
			a := newElicitingSession(c)
			return a.PostMCP(testbed.ToolCall("1", "chatter", "{}"), a.session...).Body
		}
		check.Contains(t, chatter(b.Client), "said at error")
		other := b.NamedToken("other")
		check.Equal(t, "logs", strings.Contains(chatter(other), "said at error"), strings.HasSuffix(t.Name(), "HTTP"))
		asked := callRound(other, "ask", `{"node_id":"n"}`, "").body
		check.Equal(t, "a refused question",
			strings.Contains(asked, isolationHint), strings.HasSuffix(t.Name(), "full-legacy"))
	})
}

func TestASubscriptionCountsAsServingItsCredential(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	b.NewFullNode(mock.StdioServer("s", "full-legacy"))
	b.NamedToken("other").AtServer("n", "s").Listen(`{"resourceSubscriptions":["` + mock.NoteURI + `"]}`)
	b.AwaitCounts("subscribed 1, held 0, released 0")
	check.Contains(t, callRound(b.Client, "ask", `{"node_id":"n"}`, "").body, isolationHint)
}

func TestWithIsolationEveryCredentialsQuestionsAreAnswered(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	b.NewFullNode(isolated(t, mock.StdioServer("s", "full-legacy")))
	var done []<-chan string
	var asked [4]check.Transcript
	for i := range asked {
		name := fmt.Sprint("client", i)
		c := b.NamedToken(name)
		session := c.SDKSession([]string{mock.ModernRevision, mock.LegacyRevision}[i%2], answering(name, &asked[i]))
		for range 4 {
			done = append(done, testbed.Async(func() string {
				for range 3 {
					call := &sdk.CallToolParams{Name: "ask", Arguments: map[string]any{"node_id": "n", "from": name}}
					result, err := session.CallTool(t.Context(), call)
					if !strings.Contains(must.Encode(result), "Hello, "+name) {
						return fmt.Sprint(err, must.Encode(result))
					}
				}
				return ""
			}))
		}
		a := newElicitingSession(c)
		defer func() {
			check.Equal(t, "others' questions",
				strings.ReplaceAll(asked[i].String(), `{"from":"`+name+`"}`+"\n", ""), "")
			check.Contains(t, a.PostMCP(testbed.ToolCall("1", "chatter", "{}"), a.session...).Body, "said at error")
		}()
	}
	for _, wrong := range done {
		check.Equal(t, "a wrong result", check.Receive(t, wrong), "")
	}
	check.Lacks(t, must.Encode(b.NodeInfo("n")), isolationHint)
}

func TestAnIsolatedProcessTellsOnlyItsCredentialOfChanges(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	b.NewFullNode(isolated(t, mock.StdioServer("s", "full")))
	const filter = `{"promptsListChanged":true}`
	own := b.AtServer("n", "s").Listen(filter)
	others := b.NamedToken("other").AtServer("n", "s").Listen(filter)
	subscribed := b.AtServer("n", "s").Listen(`{"resourceSubscriptions":["` + mock.NoteURI + `"]}`)
	b.Call("secret_tool", `{"node_id":"n"}`).Text(t)
	own.Await(t, "prompts/list_changed")
	subscribed.Await(t, "resources/updated")
	check.Lacks(t, others.String(), "prompts/list_changed")
}

func serverPID(c testbed.Client, tool string) int {
	c.T.Helper()
	return must.Get(strconv.Atoi(c.Call(tool, `{"node_id":"n","do":"pid"}`).Text(c.T)))
}

func TestOnlyIsolationStartsFurtherProcesses(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	strict := mock.LegacyServer("own", mock.Definition("own"))
	strict.Env[mock.RoleVariable] = "strict"
	n := b.NewNode("n",
		testbed.WithServers(mock.LegacyServer("shared", mock.Definition("shared")), isolated(t, strict)))
	b.AwaitTools("agentdock_context own shared")
	other := b.NamedToken("other")
	check.Equal(t, "without it", serverPID(b.Client, "shared"), serverPID(other, "shared"))
	first := serverPID(b.Client, "own")
	second := serverPID(other, "own")
	check.Equal(t, "with it, the same", first == second, false)
	b.Call("own", `{"node_id":"n","do":"crash"}`).Fails(t, "OUTCOME_UNKNOWN")
	check.Equal(t, "after another's crash", serverPID(other, "own"), second)
	check.Equal(t, "after its own", serverPID(b.Client, "own") == first, false)
	n.Stop()
	check.Equal(t, "after the node", syscall.Kill(second, 0), error(syscall.ESRCH))
}

func TestWhatACallMadeAServerWriteToStderrReachesNobodyElse(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	n := b.NewNode("n", testbed.WithServers(mock.LegacyServer("s", mock.Definition("t"))))
	b.AwaitTools("agentdock_context t")
	other := b.NamedToken("other")
	b.Call("t", `{"node_id":"n","text":"secret"}`).Text(t)
	crashed := other.Call("t", `{"node_id":"n","do":"crash"}`)
	crashed.Fails(t, "OUTCOME_UNKNOWN")
	n.Log.Await(t, "is down")
	check.Lacks(t, crashed.Body+other.Call("agentdock_context", "{}").Body+must.Encode(b.NodeInfo("n"))+n.Log.String(),
		"secret")
}

func TestIsolatedProcessesAreBoundedAndOnlyIdleOnesGiveWay(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	b.NewFullNode(isolated(t, mock.StdioServer("s", "full-legacy")))
	const arguments = `{"node_id":"n"}`
	var users []testbed.Client
	var rounds []round
	for i := range 16 {
		users = append(users, b.NamedToken(fmt.Sprint("user", i)))
		rounds = append(rounds, callRound(users[i], "ask", arguments, ""))
	}
	answer := func(i int) {
		more := rounds[i].answered(rounds[i].Result.RequestState)
		check.Contains(t, callRound(users[i], "ask", arguments, more).body, "Hello, Ada")
	}
	b.Call("counts", arguments).Fails(t, "NODE_BUSY", "16", "did not run")
	answer(7)
	b.Call("counts", arguments).Text(t)
	for i := range users {
		if i != 7 {
			answer(i)
		}
	}
}

func TestAnAddedServerCanBeIsolated(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	server := mock.LegacyServer("s", mock.Definition("t"))
	b.NewNode("n", agentlink.Config{AllowRemoteManage: true})
	args := []string{
		"TOOLS=" + mock.Definition("t"), mock.RoleVariable + "=legacy", "GORACE=atexit_sleep_ms=0", server.Command,
	}
	body := func(isolation string) json.RawMessage {
		return json.RawMessage(must.Encode(map[string]any{
			"name": "s", "command": "env", "args": args, "isolation": isolation,
		}))
	}
	refusedOnNode(b, "POST mcp", body("session"), "INVALID_ARGUMENT", `"credential"`)
	b.ManageNode("POST mcp", body("credential"))
	b.AwaitTools("agentdock_context t")
	check.Equal(t, "the same process", serverPID(b.Client, "t") == serverPID(b.NamedToken("other"), "t"), false)
}

func TestTheCommandsSuggestAndAcceptIsolation(t *testing.T) {
	t.Parallel()
	m := testbed.NewMachine(t)
	_, address := m.Serve("--self-signed --listen 127.0.0.1:0")
	m.Pair("n")
	command := " -- " + strings.Replace(mock.ServerCommand(), "=sdk", "=full-legacy", 1)
	check.Contains(t, m.ShFails("agentlink run --isolation session"+command), `"credential"`)
	check.Contains(t, m.ShFails("agentlink run --isolation credential"), `after "--"`)
	node := m.Start("agentlink run" + command)
	a := m.NewClient(address, m.NewToken("a"))
	b := m.NewClient(address, m.NewToken("b"))
	ask := func(c testbed.Client) string { return callRound(c, "ask", `{"node_id":"n"}`, "").body }
	check.Eventually(t, "a question", func() bool { return strings.Contains(ask(a), "input_required") })
	check.Contains(t, ask(b), isolationHint)
	check.Eventually(t, "the warning", func() bool {
		return strings.Contains(m.Sh("nexusd node list"), `"isolation": "credential"`)
	})
	check.Contains(t, m.Sh("nexusd node list --json"), isolationHint)

	node.Stop(syscall.SIGTERM)
	m.Start("agentlink run " + isolationHint + command)
	check.Eventually(t, "a question", func() bool { return strings.Contains(ask(a), "input_required") })
	check.Contains(t, ask(b), "input_required")
}
