package longwork

import (
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
)

func (s session) startTask(tool, arguments string) (id string) {
	s.T.Helper()
	created := s.post("1", "tools/call", fmt.Sprintf(`{"name":%q,"arguments":%s,"task":{}}`, tool, arguments))
	check.Contains(s.T, created, `"result":{"task":{"taskId":`, `"status":"working"`, `"ttl":86400000`,
		`"pollInterval":`)
	return handleIn(s.T, created)
}

func (s session) task(method, id string) string {
	return s.post("2", method, fmt.Sprintf(`{"taskId":%q}`, id))
}

// extension is a modern client that declares the tasks extension.
type extension struct{ testbed.Client }

func (e extension) post(method, name, members string) string {
	meta := strings.Replace(testbed.ModernMeta, "{}",
		`{"elicitation":{},"extensions":{"io.modelcontextprotocol/tasks":{}}}`, 1)
	return e.PostMCP(testbed.RPC("1", method, "{"+members+","+meta+"}"), testbed.ModernHeaders(method, name)...).Body
}

func (e extension) call(tool, arguments string) string {
	return e.post("tools/call", tool, fmt.Sprintf(`"name":%q,"arguments":%s`, tool, arguments))
}

func (e extension) task(method, id string) string {
	return e.post(method, id, fmt.Sprintf(`"taskId":%q`, id))
}

func awaitTask(t *testing.T, task func(method, id string) string, id, text string) (got string) {
	t.Helper()
	check.Eventually(t, "a task with "+text, func() bool {
		got = task("tasks/get", id)
		return strings.Contains(got, text)
	})
	return got
}

func atEachEndpoint(t *testing.T, test func(*testing.T, *testbed.Broker, work, testbed.Client)) {
	t.Parallel()
	for _, endpoint := range []string{"fleet", "server"} {
		t.Run(endpoint, func(t *testing.T) {
			t.Parallel()
			b := testbed.NewBroker(t, recordSoon)
			w := newWork()
			b.NewNode("n", w.config())
			c := b.Client
			if endpoint == "server" {
				c = c.AtServer("n", "agentlink")
			}
			test(t, b, w, c)
		})
	}
}

func TestALegacyTaskOutlivesItsSessionAndTheBroker(t *testing.T) {
	atEachEndpoint(t, func(t *testing.T, b *testbed.Broker, w work, c testbed.Client) {
		s := newSession(c)
		id := s.startTask("wait", `{"mark":1}`)
		check.Receive(t, w.Started)
		w.steps <- 1
		awaitTask(t, s.task, id, `"statusMessage":"step 1"`)
		s.Do(http.MethodDelete, "/mcp", "", s.headers...)
		b.Restart()

		s = newSession(c)
		stranger := newSession(c.WithToken(b.NamedToken("other").Token))
		for _, method := range []string{"tasks/get", "tasks/result", "tasks/cancel"} {
			check.Equal(t, method, stranger.task(method, id), stranger.task(method, "job_0"))
			check.Contains(t, stranger.task(method, id), "-32602")
		}
		check.Contains(t, stranger.post("3", "tasks/list", "{}"), `"tasks":[]`)
		check.Contains(t, s.post("3", "tasks/list", "{}"), id)
		result := testbed.Async(func() string { return s.task("tasks/result", id) })
		w.Release()
		check.Contains(t, check.Receive(t, result), marked, `"io.modelcontextprotocol/related-task":{"taskId":"`+id)
		check.Contains(t, s.task("tasks/get", id), `"status":"completed"`)
		check.Contains(t, s.task("tasks/cancel", id), "-32602")
		check.Contains(t, fetch(b.Client, id, 0).Text(t), marked)
		w.ranOnce(t)
	})
}

func TestTheExtensionMakesATaskOfALongCallOnly(t *testing.T) {
	atEachEndpoint(t, func(t *testing.T, b *testbed.Broker, w work, c testbed.Client) {
		e := extension{c}
		created := e.call("wait", `{"mark":1}`)
		check.Contains(t, created, `"resultType":"task"`, `"ttlMs":86400000`, `"pollIntervalMs":`)
		id := handleIn(t, created)
		check.Receive(t, w.Started)
		b.Config.Timing.RecordAfter = time.Hour
		b.Restart()
		check.Contains(t, e.call("echo", `{"mark":1}`), marked, `"resultType":"complete"`)
		check.Contains(t, e.task("tasks/get", id), `"status":"working"`)
		w.Release()
		check.Contains(t, awaitTask(t, e.task, id, `"status":"completed"`), marked)
		check.Contains(t, e.task("tasks/result", id)+e.task("tasks/list", id), "-32601")
		check.Contains(t, e.post("tasks/get", "another", fmt.Sprintf(`"taskId":%q`, id)), "-32020")
		check.Contains(t, extension{c.WithToken(b.NamedToken("other").Token)}.task("tasks/get", id), "-32602")
		undeclared := testbed.RPC("1", "tasks/get", fmt.Sprintf(`{"taskId":%q,%s}`, id, testbed.ModernMeta))
		check.Contains(t, c.PostMCP(undeclared, testbed.ModernHeaders("tasks/get", id)...).Body, "-32021")
		w.ranOnce(t)
	})
}

func TestEachDesignsWordsForAFailureAndACancel(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t, recordSoon)
	gate := mock.NewGate()
	b.NewNode("n", testbed.WithTools(gate.Tool(), mock.Mirror))
	s, e := newSession(b.Client), extension{b.Client}

	failed := s.startTask("mirror",
		`{"result":"{\"isError\":true,\"content\":[{\"type\":\"text\",\"text\":\"no disk\"}]}"}`)
	check.Contains(t, awaitTask(t, s.task, failed, `"status":"failed"`), `"statusMessage":"no disk"`)
	check.Contains(t, e.task("tasks/get", failed), `"status":"completed"`, `"isError":true`)
	check.Contains(t, s.post("1", "tools/call", `{"name":"missing","task":{}}`), "-32602")

	for _, task := range []func(method, id string) string{s.task, e.task} {
		id := s.startTask("wait", "{}")
		check.Receive(t, gate.Started)
		check.Lacks(t, task("tasks/cancel", id), "error")
		check.Contains(t, task("tasks/get", id), `"status":"cancelled"`)
		check.Receive(t, gate.Cancelled)
	}
}

func TestAFleetCallIsATaskAndAHandleIsOneToo(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t, recordSoon)
	w := newWork()
	b.NewNode("n", w.config())
	s, e := newSession(b.Client), extension{b.Client}
	const arguments = `{"tool":"wait","arguments":{"mark":1}}`
	ids := []string{
		s.startTask("fleet_call", arguments), handleIn(t, e.call("fleet_call", arguments)), startHandle(b.Client),
	}
	for range ids {
		check.Receive(t, w.Started)
	}
	b.Restart()
	w.Release()
	for _, id := range ids {
		check.Contains(t, s.task("tasks/result", id), marked, `"done":true`)
		check.Contains(t, e.task("tasks/get", id), marked, `"status":"completed"`)
	}
	w.ranOnce(t)
}

func TestATasksQuestionSurvivesARestartInBothDesigns(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t, recordSoon)
	b.NewFullNode(mock.StdioServer("s", "full"))
	s, e := newSession(b.Client), extension{b.Client}
	legacy, modern := s.startTask("ask", "{}"), s.startTask("ask", "{}")
	for range 2 {
		awaitTask(t, s.task, legacy, `"status":"input_required"`)
		awaitTask(t, e.task, modern, `"inputRequests":{"who":{"method":"elicitation/create"`)
		b.Restart()
	}

	result := s.open(http.MethodPost, testbed.RPC("2", "tasks/result", fmt.Sprintf(`{"taskId":%q}`, legacy)))
	result.Await(t, "related-task")
	answer := `{"jsonrpc":"2.0","id":` + find(t, `"id":("job_[^"]+")`, result.String()) + `,"result":%s}`
	b.NamedToken("other").PostMCP(fmt.Sprintf(answer, `{"action":"accept","content":{"name":"Eve"}}`))
	s.PostMCP(fmt.Sprintf(answer, accepted), s.headers...)
	result.Await(t, "Hello, Ada in own-state")

	awaitTask(t, e.task, modern, "inputRequests")
	e.post("tasks/update", modern,
		fmt.Sprintf(`"taskId":%q,"inputResponses":{"unknown":{},"who":%s}`, modern, accepted))
	awaitTask(t, e.task, modern, "Hello, Ada in own-state")
}

func TestATaskOrAHandleWaitsForApprovalAcrossARestart(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t, recordSoon, func(c *broker.Config) { c.Timing.Approval = time.Millisecond })
	w := newWork()
	w.Release()
	b.NewNode("n", w.config())
	s := newSession(b.ScopedToken("careful", authz.ScopeSpec{Approve: true}))
	id := s.startTask("wait", `{"mark":1}`)
	awaitTask(t, s.task, id, "approv")
	b.Restart()
	waiting := b.AwaitApprovals(1)[0]
	check.Equal(t, "arguments", string(waiting.Arguments), `{"mark":1}`)
	check.Equal(t, "starts", len(w.Started), 0)
	b.Manage(http.MethodPost, "/v1/approvals/"+waiting.ID+"/allow", nil, nil)
	check.Contains(t, s.task("tasks/result", id), marked)
	check.Equal(t, "starts", len(w.Started), 1)
}

func TestAnAnswerReachesANodeThatIsAtItsLimitOfCalls(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t, recordSoon, func(c *broker.Config) { c.Limits.NodeCalls = 1 })
	b.NewFullNode(mock.StdioServer("s", "full"))
	e := extension{b.Client}
	id := newSession(b.Client).startTask("ask", "{}")
	awaitTask(t, e.task, id, "inputRequests")
	e.post("tasks/update", id, fmt.Sprintf(`"taskId":%q,"inputResponses":{"who":%s}`, id, accepted))
	check.Contains(t, awaitTask(t, e.task, id, `"status":"completed"`), "Hello, Ada")
}
