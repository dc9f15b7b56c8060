package upstream

import (
	"context"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

func TestAnEntryCannotReplaceTheTransportsMediaTypes(t *testing.T) {
	server := &httpServer{respond: asJSON}
	config := serve(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Accept") != eitherType[0] || r.Header.Get("Content-Type") != jsonType[0] {
			w.WriteHeader(http.StatusNotAcceptable)
			return
		}
		server.ServeHTTP(w, r)
	}))
	config.Headers = map[string]string{"accept": "text/event-stream", "Content-Type": "text/event-stream"}
	attach(t, config).mustCall("text")
}

func TestAStatusThatAGatewayGivesAfterTheCallIsNoProofThatItDidNotRun(t *testing.T) {
	for _, status := range []int{303, 408, 424, 499} {
		for _, losesSession := range []bool{false, true} {
			server := &httpServer{}
			server.respond = func(w http.ResponseWriter, m received, answer string) {
				hasRun := server.sessions.Load() == 1 && server.calls.Load() == 1
				if hasRun && (losesSession || m.Method == mcp.CallTool) {
					w.WriteHeader(status)
					return
				}
				asJSON(w, m, answer)
			}
			_, err := attach(t, serve(t, server)).try(t.Context(), "a", "{}")
			if !fault.Is(err, fault.OutcomeUnknown) || server.calls.Load() != 1 {
				t.Errorf("%d: sent %d times, with %v", status, server.calls.Load(), err)
			}
		}
	}
}

func TestAServerThatBecomesAWebPageIsNotShownAsReady(t *testing.T) {
	var replaced atomic.Bool
	s := attach(t, serve(t, &httpServer{respond: func(w http.ResponseWriter, m received, answer string) {
		if replaced.Load() {
			answer = "<h1>Please log in</h1>"
		}
		asJSON(w, m, answer)
	}}))
	replaced.Store(true)
	<-s.start(t.Context(), "a", "{}")
	s.awaitStatus(wire.ServerFailed)
	if problem := s.State().Error; strings.Contains(problem, "call") || !strings.Contains(problem, "JSON-RPC") {
		t.Error(problem)
	}
}

func TestARunningCallDoesNotDelayTheNextSession(t *testing.T) {
	finish := make(chan struct{})
	server := &httpServer{}
	server.respond = func(w http.ResponseWriter, m received, answer string) {
		if m.Params.Arguments.Do == "await" {
			<-finish
		} else if server.sessions.Load() == 1 && server.calls.Load() > 1 {
			w.WriteHeader(http.StatusNotFound)
		}
		asJSON(w, m, answer)
	}
	s := attach(t, serve(t, server))
	long := make(chan error, 1)
	go func() {
		client := wire.Client{Credential: "b", Capabilities: mcp.Raw(`{"elicitation":{}}`)}
		_, err := s.Call(t.Context(), wire.Call{Tool: "t", Arguments: mcp.Raw(`{"do":"await"}`), Client: client}, nil)
		long <- err
	}()
	s.await("the long call", func() bool { return server.calls.Load() == 1 })
	_, err := s.try(t.Context(), "a", "{}")
	close(finish)
	if longErr := <-long; err != nil || longErr != nil {
		t.Errorf("%v; the long call: %v", err, longErr)
	}
}

func TestAServerThatRefusesAllElseDuringACallKeepsItsSession(t *testing.T) {
	t.Parallel()
	var busy atomic.Pointer[string] // the answer that is due
	server, handler := newSSEServer("messages", nil)
	server.respond = func(w http.ResponseWriter, m received, answer string) {
		switch answer = "data: " + answer + "\n\n"; {
		case busy.Load() != nil:
			w.WriteHeader(http.StatusServiceUnavailable)
		case m.Params.Arguments.Do == "await":
			busy.Store(&answer)
		default:
			server.stream <- answer
		}
	}
	s := attach(t, serve(t, handler))
	long := s.start(t.Context(), "a", `{"do":"await"}`)
	s.await("the long call", func() bool { return busy.Load() != nil })
	<-s.start(t.Context(), "b", "{}")
	s.await("a doubt", func() bool { return s.State().Status != wire.ServerReady })
	server.stream <- *busy.Swap(nil)
	if err := <-long; err != nil {
		t.Fatal(err)
	}
	if s.mustCall("text"); server.sessions.Load() != 1 {
		t.Errorf("%d sessions", server.sessions.Load())
	}
}

func TestABridgeThatRefusesEverythingIsRestarted(t *testing.T) {
	t.Parallel()
	s := attach(t, withHabits("old"))
	before := s.mustCall("pid")
	<-s.start(t.Context(), "a", `{"do":"refuse"}`)
	s.await("a check", func() bool { return strings.Count(s.stderr(), "tools/list") >= 2 })
	if s.mustCall("pid") != before {
		t.Fatal("it was restarted for one refusal")
	}
	<-s.start(t.Context(), "a", `{"do":"forget"}`)
	s.await("a restart", func() bool { return s.History().Failures().Restarts == 1 })
	s.mustCall("pid")
}

func TestARateLimitIsNoLostSession(t *testing.T) {
	t.Parallel()
	var lists atomic.Int32
	server := &httpServer{}
	server.respond = func(w http.ResponseWriter, m received, answer string) {
		if server.calls.Load() == 1 {
			answer = fmt.Sprintf(`{"jsonrpc":"2.0","id":%s,"error":{"code":1,"message":"Rate limit exceeded"}}`, m.ID)
		}
		if m.Method == "tools/list" {
			lists.Add(1)
		}
		asJSON(w, m, answer)
	}
	s := attach(t, serve(t, server))
	<-s.start(t.Context(), "a", "{}")
	s.await("both checks", func() bool { return lists.Load() >= 3 })
	if s.mustCall("text"); server.sessions.Load() != 1 {
		t.Errorf("%d sessions", server.sessions.Load())
	}
}

func TestAServerThatHangsWithoutACallIsNoticed(t *testing.T) {
	t.Parallel()
	server, hangs := &httpServer{respond: asJSON}, atomic.Bool{}
	s := attachWith(t, serve(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if hangs.Load() {
			<-t.Context().Done()
		}
		server.ServeHTTP(w, r)
	})), 200*time.Millisecond)
	hangs.Store(true)
	done, cancel := context.WithCancel(t.Context())
	cancel()
	_ = s.Refresh(done) // as its next poll would
	s.awaitStatus(wire.ServerFailed)
}

func TestAskingAboutTheModernEraDoesNotCostAServer(t *testing.T) {
	for _, habit := range []string{"forgets its session", "fails in that era"} {
		var forgotten atomic.Bool
		server := &httpServer{respond: func(w http.ResponseWriter, m received, answer string) {
			switch modern := m.Params.Meta[mcp.MetaVersion] != nil; {
			case m.Method == "initialize":
				forgotten.Store(false)
			case m.Method == "server/discover" && habit == "fails in that era":
				answer = fmt.Sprintf(`{"jsonrpc":"2.0","id":%s,"result":{"supportedVersions":[%q]}}`, m.ID, mcp.Modern)
			case modern || forgotten.Load():
				forgotten.Store(true)
				w.WriteHeader(http.StatusInternalServerError)
			}
			asJSON(w, m, strings.Replace(answer, "2025-06-18", mcp.LatestLegacy, 1))
		}}
		if state := attach(t, serve(t, server)).State(); state.Status != wire.ServerReady {
			t.Errorf("%s: %+v", habit, state)
		}
	}
}

func TestAScriptNeedsNoInterpreterLine(t *testing.T) {
	if runtime.GOOS == "windows" {
		t.Skip("Windows has no such scripts")
	}
	config := withHabits("old")
	config.Command, config.Args = filepath.Join(t.TempDir(), "start"), []string{config.Command}
	if err := os.WriteFile(config.Command, []byte(`exec "$1"`+"\n"), 0o700); err != nil {
		t.Fatal(err)
	}
	attach(t, config).mustCall("pid")
}
