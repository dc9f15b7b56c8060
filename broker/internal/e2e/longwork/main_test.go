// Package longwork tests calls that outlive their connection, their link and their broker: handles, tasks and resumed
// streams.
package longwork

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"regexp"
	"testing"
	"time"

	"github.com/nexusd/nexusd/agentlink"
	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

func TestMain(m *testing.M) { testbed.Main(m) }

// recordSoon has calls recorded almost at once, and a stop wait for none.
func recordSoon(c *broker.Config) {
	testbed.FastHeartbeat(c)
	c.Timing.RecordAfter = 20 * time.Millisecond
	c.Timing.Drain = 0
}

// work is a gate whose tool "wait" reports each step that it is given as progress.
type work struct {
	*mock.Gate
	steps chan int
}

func newWork() work { return work{mock.NewGate(), make(chan int)} }

func (w work) config() agentlink.Config {
	tool := w.Tool()
	wait := tool.Handler
	tool.Handler = func(ctx context.Context, call *agentlink.Call) (json.RawMessage, error) {
		ctx, cancel := context.WithCancel(ctx)
		reported := testbed.Async(func() bool {
			for {
				select {
				case step := <-w.steps:
					call.Progress(float64(step), 0, fmt.Sprint("step ", step))
				case <-ctx.Done():
					return true
				}
			}
		})
		defer func() { <-reported }()
		defer cancel()
		return wait(ctx, call)
	}
	return testbed.WithTools(tool, mock.Echo)
}

// ranOnce expects that no call has started besides those that the test has taken from Started.
func (w work) ranOnce(t *testing.T) {
	t.Helper()
	check.Equal(t, "further starts", len(w.Started), 0)
	check.Equal(t, "cancels", len(w.Cancelled), 0)
}

// marked is the result of "wait" with the arguments {"mark":1}, inside JSON.
const marked = `{\"mark\":1}`

func find(t *testing.T, pattern, text string) string {
	t.Helper()
	found := regexp.MustCompile(pattern).FindAllStringSubmatch(text, -1)
	if found == nil {
		t.Fatalf("no %s in %s", pattern, text)
	}
	return found[len(found)-1][1]
}

func handleIn(t *testing.T, text string) string {
	t.Helper()
	return find(t, `(job_[0-9a-f]+)`, text)
}

// startHandle starts "wait" through fleet_call, and returns its handle.
func startHandle(c testbed.Client) string {
	c.T.Helper()
	return handleIn(c.T, c.Call("fleet_call", `{"tool":"wait","arguments":{"mark":1},"wait_seconds":0}`).Text(c.T))
}

func fetch(c testbed.Client, handle string, seconds int) testbed.CallResult {
	return c.Call("fleet_result", fmt.Sprintf(`{"handle":%q,"wait_seconds":%d}`, handle, seconds))
}

type listed struct{ Handle, Tool, Status string }

func list(c testbed.Client) []listed {
	c.T.Helper()
	return must.Decode[struct{ Jobs []listed }](c.Call("fleet_result", "{}").Text(c.T)).Jobs
}

func awaitListed(c testbed.Client, status string) (handle string) {
	c.T.Helper()
	check.Eventually(c.T, "one job that is "+status, func() bool {
		jobs := list(c)
		if len(jobs) == 1 && jobs[0].Status == status {
			handle = jobs[0].Handle
		}
		return handle != ""
	})
	return handle
}

// session is a client of 2025-11-25 that takes streams and questions.
type session struct {
	testbed.Client
	headers []string
}

func newSession(c testbed.Client) session {
	return session{c, c.Initialize(`{"elicitation":{}}`)}
}

func (s session) post(id, method, params string) string {
	return s.PostMCP(testbed.RPC(id, method, params), s.headers[:2]...).Body
}

// stream is a response that the test can break.
type stream struct {
	testbed.Stream
	cut func()
}

func (s session) open(method, body string, headers ...string) stream {
	s.T.Helper()
	ctx, cancel := context.WithCancel(s.T.Context())
	opened := s.OpenStreamContext(ctx, method, body, append(headers, s.headers...)...)
	return stream{opened, func() {
		cancel()
		check.Receive(s.T, opened.Ended)
	}}
}

const waitCall = `{"name":"wait","arguments":{"mark":1},"_meta":{"progressToken":"p"}}`

// startCall returns once the call is recorded, which its first event id says.
func (s session) startCall(params string) stream {
	s.T.Helper()
	opened := s.open(http.MethodPost, testbed.RPC("1", "tools/call", params))
	opened.Await(s.T, "data: \n\n")
	return opened
}

func (s session) resume(broken stream) stream {
	s.T.Helper()
	return s.open(http.MethodGet, "", "Last-Event-ID", broken.lastID(s.T))
}

func (s stream) lastID(t *testing.T) string {
	t.Helper()
	return find(t, `(?m)^id: (.+)\n`, s.String())
}
