package upstream

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/tasktest"
	"github.com/nexusd/nexusd/internal/wire"
)

const designVariable = "UPSTREAM_TEST_TASKS"

// taskServer is an attached tasktest.Server.
type taskServer struct {
	attached
	legacy bool
	log    *History
}

// intercept may answer a request in the server's place.
type intercept func(w http.ResponseWriter, m mcp.Message) (answered bool)

func attachTasksOverHTTP(t *testing.T, legacy bool, first intercept) taskServer {
	log := &History{}
	server := &tasktest.Server{Legacy: legacy, Log: log}
	t.Cleanup(server.Close)
	config := serve(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		r.Body = io.NopCloser(bytes.NewReader(body))
		if m, _ := mcp.ParseMessage(body); first == nil || !first(w, m) {
			server.ServeHTTP(w, r)
		}
	}))
	return taskServer{attach(t, config), legacy, log}
}

func inEachDesign(t *testing.T, test func(t *testing.T, legacy bool)) {
	t.Parallel()
	for _, design := range []string{"legacy", "modern"} {
		t.Run(design, func(t *testing.T) {
			t.Parallel()
			test(t, design == "legacy")
		})
	}
}

func withEachTaskServer(t *testing.T, test func(*testing.T, taskServer)) {
	inEachDesign(t, func(t *testing.T, legacy bool) {
		t.Run("http", func(t *testing.T) { test(t, attachTasksOverHTTP(t, legacy, nil)) })
		t.Run("stdio", func(t *testing.T) {
			config := withHabits("")
			delete(config.Env, habitsVariable)
			config.Env[designVariable] = map[bool]string{true: "legacy", false: "modern"}[legacy]
			s := attach(t, config)
			test(t, taskServer{s, legacy, s.History()})
		})
	})
}

func (s taskServer) count(method string) int {
	text, _ := s.log.Log()
	return strings.Count(text, method+"\n")
}

func (s taskServer) awaitCount(method string, count int) {
	s.t.Helper()
	s.await(method, func() bool { return s.count(method) >= count })
}

func taskCall(credential, tool, arguments string) wire.Call {
	client := wire.Client{Credential: credential, Capabilities: mcp.Raw(`{"elicitation":{}}`)}
	return wire.Call{Tool: tool, Arguments: mcp.Raw(arguments), Client: client}
}

// round returns a call's result, or its error's text.
func (s taskServer) round(call wire.Call, notify wire.Notify) string {
	ctx, cancel := context.WithTimeout(s.t.Context(), time.Minute)
	defer cancel()
	result, err := s.Call(ctx, call, notify)
	if failure, coded := errors.AsType[*fault.Error](err); coded {
		return string(failure.Code) + " " + failure.Message
	} else if err != nil {
		return err.Error()
	}
	return string(result)
}

// answer replies to the questions in a result, each with what reply makes of its message.
func (s taskServer) answer(call wire.Call, asking string, reply func(message string) string) string {
	result := mcp.AsObject(mcp.Raw(asking))
	var responses mcp.Object
	for _, request := range result.Object("inputRequests") {
		responses.Set(request.Name, mcp.Raw(reply(mcp.AsObject(request.Value).Object("params").Text("message"))))
	}
	call.Extra = mcp.Encode(map[string]mcp.Raw{
		"requestState": result.Get("requestState"), "inputResponses": responses.JSON(),
	})
	return s.round(call, nil)
}

// finish answers every question with its message in capitals.
func (s taskServer) finish(call wire.Call, result string) string {
	for strings.Contains(result, mcp.InputRequired) {
		result = s.answer(call, result, func(message string) string {
			return `{"action":"accept","content":{"name":"` + strings.ToUpper(message) + `"}}`
		})
	}
	return result
}

func contains(t *testing.T, got string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(got, part) {
			t.Errorf("%q lacks %q", got, part)
		}
	}
}

func equal[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}

func TestATaskEndsAsAPlainCallWould(t *testing.T) {
	withEachTaskServer(t, func(t *testing.T, s taskServer) {
		equal(t, "a listed tool needs a task", bytes.Contains(mcp.Array(s.State().Tools), []byte("required")), false)
		equal(t, "a tool's error", s.round(taskCall("a", "failing_job", "{}"), nil),
			`{"content":[{"type":"text","text":"The job failed."}],"isError":true}`)
		contains(t, s.round(taskCall("a", "protocol_error_job", "{}"), nil), "The job crashed.", "-32603")
		contains(t, s.round(taskCall("a", "cancelled_job", "{}"), nil), "CANCELLED", "The queue was emptied.")
		equal(t, "cancels", s.count(mcp.CancelTask), 0)
	})
}

func TestOnlyAClientThatTakesTasksHearsOfThem(t *testing.T) {
	withEachTaskServer(t, func(t *testing.T, s taskServer) {
		for _, c := range []struct {
			tool                string
			takesTasks, isATask bool
		}{
			{"greet", true, false},
			{"slow_compute", false, false},
			{"slow_compute", true, !s.legacy},
			{"failing_job", false, true},
			{"failing_job", true, true},
		} {
			call := taskCall("a", c.tool, "{}")
			call.Tasks = c.takesTasks
			before := s.count(mcp.GetTask) + s.count(mcp.TaskResult)
			notices := make(chan string, 10)
			contains(t, s.round(call, func(method string, _ mcp.Raw) { notices <- method }), `"content"`)
			if c.isATask {
				s.await("a poll", func() bool { return s.count(mcp.GetTask)+s.count(mcp.TaskResult) > before })
			}
			equal(t, fmt.Sprint(c, " is announced"), len(notices) == 1 && <-notices == wire.TaskStarted,
				c.isATask && c.takesTasks)
			equal(t, "other notices", len(notices), 0)
		}
	})
}

func TestATaskReportsItsStatusAndIsCancelledWithItsCall(t *testing.T) {
	withEachTaskServer(t, func(t *testing.T, s taskServer) {
		call := taskCall("a", "endless_job", `{"status":"Linking"}`)
		call.WantProgress = true
		ctx, cancel := context.WithCancel(t.Context())
		notices, done := make(chan string, 100), make(chan error, 1)
		go func() {
			_, err := s.Call(ctx, call, func(method string, params mcp.Raw) { notices <- method + string(params) })
			done <- err
		}()
		s.awaitCount(mcp.GetTask, 3)
		s.await("progress", func() bool { return len(notices) > 0 })
		cancel()
		equal(t, "the error", <-done, context.Canceled)
		s.awaitCount(mcp.CancelTask, 1)
		equal(t, "the progress", <-notices, mcp.Progress+`{"progress":0.001,"message":"Linking"}`)
		equal(t, "further notices", len(notices), 0)
	})
}

func TestATaskThatIsCancelledWhileItStartsDoesNotRunOn(t *testing.T) {
	t.Parallel()
	ctx, cancel := context.WithCancel(t.Context())
	returned := make(chan struct{})
	s := attachTasksOverHTTP(t, true, func(_ http.ResponseWriter, m mcp.Message) bool {
		if m.Method == mcp.CallTool {
			cancel()
			<-returned
		}
		return false
	})
	_, err := s.Call(ctx, taskCall("a", "endless_job", "{}"), nil)
	close(returned)
	equal(t, "the error", err, context.Canceled)
	s.awaitCount(mcp.CancelTask, 1)
}

func TestATaskThatIsCancelledWhileCallsAreHeldNeverStarts(t *testing.T) {
	t.Parallel()
	s := attachTasksOverHTTP(t, true, nil)
	session, _ := s.current()
	session.holdCalls()
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	r := request{version: session.version, method: mcp.CallTool, client: &client{}}
	_, err := session.callInteractive(ctx, r, true)
	equal(t, "the error", errors.Is(err, context.Canceled), true)
	session.releaseCalls()
	session.calls.Wait()
	equal(t, "calls", s.count(mcp.CallTool), 0)
}

func TestAHungServerIsRestartedThoughATaskWaitsForIt(t *testing.T) {
	t.Parallel()
	s := attach(t, withHabits("stops-at-cancel"))
	before := s.mustCall("pid")
	session, _ := s.current()
	s.cancelACall()
	session.tools.Store(&toolFacts{taskOnly: map[string]bool{"t": true}})
	equal(t, "the same process answers", s.mustCall("pid") == before, false)
}

func TestATaskIsCancelledIfItsServerRefusesToBringItsQuestion(t *testing.T) {
	t.Parallel()
	s := attachTasksOverHTTP(t, true, func(w http.ResponseWriter, m mcp.Message) bool {
		if m.Method == mcp.TaskResult {
			w.Header().Set("Content-Type", "application/json")
			fmt.Fprintf(w, "%s", mcp.Message{ID: m.ID, Error: mcp.Errorf(mcp.CodeInvalidParams, "Not yet.")}.JSON())
		}
		return m.Method == mcp.TaskResult
	})
	contains(t, s.round(taskCall("a", "confirm_delete", `{"filename":"f"}`), nil), "Not yet.")
	equal(t, "cancels", s.count(mcp.CancelTask), 1)
}

// The server is shared, so only a task's id can tell whose a question is.
func TestEachCredentialGetsTheQuestionsOfItsOwnTasks(t *testing.T) {
	withEachTaskServer(t, func(t *testing.T, s taskServer) {
		var callers sync.WaitGroup
		for _, name := range []string{"a", "b", "c", "d"} {
			callers.Go(func() {
				call := taskCall(name, "confirm_delete", `{"filename":"of-`+name+`"}`)
				asking := s.round(call, nil)
				contains(t, asking, `"message":"of-`+name+`"`)
				equal(t, "questions", strings.Count(asking, "elicitation/create"), 1)
				equal(t, "it names the server's task", strings.Contains(asking, "taskId"), false)
				equal(t, "the result", s.finish(call, asking),
					fmt.Sprintf(`{"content":[{"type":"text","text":"of-%s: OF-%s"}]}`, name, strings.ToUpper(name)))
			})
		}
		callers.Wait()

		call := taskCall("b", "echo_params", "{}")
		call.Extra = mcp.Raw(`{"_meta":{"kept":1,"` + mcp.MetaRelatedTask + `":{"taskId":"task-1"}}}`)
		sent := s.round(call, nil)
		contains(t, sent, "kept")
		equal(t, "a client can name a task", strings.Contains(sent, "task-1"), false)
	})
}

func TestATaskTakesItsAnswersInAnyNumberOfRounds(t *testing.T) {
	withEachTaskServer(t, func(t *testing.T, s taskServer) {
		call := taskCall("a", "multi_input", "{}")
		asking := s.answer(call, s.round(call, nil), func(message string) string {
			return map[string]string{"first": `{"action":"accept","content":{"name":"1"}}`, "second": "null"}[message]
		})
		contains(t, s.finish(call, asking), " and SECOND")
		if !s.legacy {
			call = taskCall("a", "test_tool_with_task", "{}")
			contains(t, s.finish(call, s.round(call, nil)), "Hello, USER_NAME!")
		}
	})
}

func TestATaskDoesNotWaitForAnAnswerThatWillNotCome(t *testing.T) {
	withEachTaskServer(t, func(t *testing.T, s taskServer) {
		call := taskCall("a", "confirm_delete", `{"filename":"f"}`)
		state := mcp.AsObject(mcp.Raw(s.round(call, nil))).Get("requestState")
		abandon := wire.Call{Method: wire.Abandon, Extra: mcp.Encode(map[string]mcp.Raw{"requestState": state})}
		equal(t, "abandoning", s.round(abandon, nil), "{}")
		s.awaitCount(mcp.CancelTask, 1)

		refused := s.answer(call, s.round(call, nil), func(string) string {
			return `{"` + wire.Refusal + `":{"code":-32600,"message":"no forms"}}`
		})
		if s.legacy { // where a question can be refused
			contains(t, refused, "f: refused")
		} else {
			contains(t, refused, "CANCELLED", "no forms")
			s.awaitCount(mcp.CancelTask, 2)
		}
	})
}

func TestFailedPollsNeverStartATaskAgain(t *testing.T) {
	refuse := func(w http.ResponseWriter, m mcp.Message) {
		w.Header().Set("Content-Type", "application/json")
		fmt.Fprintf(w, "%s", mcp.Message{ID: m.ID, Error: mcp.Errorf(mcp.CodeInvalidParams, "It has expired.")}.JSON())
	}
	status := func(code int) func(http.ResponseWriter, mcp.Message) {
		return func(w http.ResponseWriter, _ mcp.Message) { w.WriteHeader(code) }
	}
	inEachDesign(t, func(t *testing.T, legacy bool) {
		for name, c := range map[string]struct {
			fail       func(http.ResponseWriter, mcp.Message)
			times      int32
			tool, want string
		}{
			"for a while": {status(http.StatusBadGateway), 2, "failing_job", "The job failed."},
			"for good":    {status(http.StatusTooManyRequests), 100, "endless_job", "OUTCOME_UNKNOWN"},
			"forgotten":   {refuse, 1, "endless_job", "OUTCOME_UNKNOWN"},
		} {
			t.Run(name, func(t *testing.T) {
				t.Parallel()
				var failures atomic.Int32
				s := attachTasksOverHTTP(t, legacy, func(w http.ResponseWriter, m mcp.Message) bool {
					fails := (m.Method == mcp.GetTask || m.Method == mcp.TaskResult) && failures.Add(1) <= c.times
					if fails {
						c.fail(w, m)
					}
					return fails
				})
				call := taskCall("a", c.tool, "{}")
				call.Tasks = true
				contains(t, s.round(call, func(string, mcp.Raw) {}), c.want)
				equal(t, "calls", s.count(mcp.CallTool), 1)
				equal(t, "it was cancelled", s.count(mcp.CancelTask) == 1, c.tool == "endless_job")
			})
		}
	})
}

func TestATaskWhoseServerEndsHasAnUnknownOutcome(t *testing.T) {
	withEachTaskServer(t, func(t *testing.T, s taskServer) {
		done := make(chan string)
		go func() { done <- s.round(taskCall("a", "endless_job", "{}"), nil) }()
		s.awaitCount(mcp.GetTask, 1)
		session, _ := s.current()
		session.end(notRunError{errors.New("it refused a connection")})
		contains(t, <-done, "OUTCOME_UNKNOWN")
	})
}

func TestPollIntervalsAreBounded(t *testing.T) {
	t.Parallel()
	for members, want := range map[string]time.Duration{
		`{}`: time.Second, `{"pollInterval":null}`: time.Second, `{"pollIntervalMs":"soon"}`: time.Second,
		`{"pollInterval":250}`: 250 * time.Millisecond, `{"pollIntervalMs":2e3}`: 2 * time.Second,
		`{"pollInterval":0}`: minPollInterval, `{"pollIntervalMs":-5}`: minPollInterval,
		`{"pollIntervalMs":1e300}`: maxPollInterval,
	} {
		equal(t, members, parseTask(mcp.AsObject(mcp.Raw(members))).pollInterval, want)
	}
}

// The broker drops progress that does not rise.
func TestStatusMessagesAndAServersOwnProgressRiseTogether(t *testing.T) {
	t.Parallel()
	rapid.Check(t, func(t *rapid.T) {
		var sent []float64
		call := (&session{}).newInteraction(&client{wantsProgress: true, notify: func(_ string, params mcp.Raw) {
			progress, _ := strconv.ParseFloat(string(mcp.AsObject(params).Get("progress")), 64)
			sent = append(sent, progress)
		}}, true)
		followed, own := &task{call: call}, 0.0
		steps := rapid.SliceOfN(rapid.Bool(), 0, 50).Draw(t, "is a status")
		for i, isStatus := range steps {
			if isStatus {
				followed.observe(taskState{message: strconv.Itoa(i)})
			} else {
				own += rapid.Float64Range(0.1, 1e9).Draw(t, "step")
				followed.notify(mcp.Progress, mcp.Encode(map[string]float64{"progress": own}))
			}
		}
		if len(slices.Compact(slices.Clone(sent))) != len(steps) || !slices.IsSorted(sent) {
			t.Fatalf("sent %v", sent)
		}
	})
}
