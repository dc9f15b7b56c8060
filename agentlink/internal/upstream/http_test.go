package upstream

import (
	"compress/gzip"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"testing/iotest"

	"pgregory.net/rapid"

	"github.com/nexusd/nexusd/agentlink/mcpconfig"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

// httpServer is a legacy server without an SDK. respond decides how an answer travels.
type httpServer struct {
	respond         func(w http.ResponseWriter, m received, answer string)
	stream          chan string // if set, a GET carries these events
	sessions, calls atomic.Int32
}

func (h *httpServer) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	var m received
	_ = json.NewDecoder(r.Body).Decode(&m)
	result := map[string]string{"tools/list": oneTool, "ping": "{}", mcp.CallTool: `{"text":"é"}`}[m.Method]
	switch {
	case r.Method == http.MethodGet && h.stream != nil && r.Header.Get("Accept") == "text/event-stream":
		w.Header().Set("Content-Type", "text/event-stream")
		for event := ""; r.Context().Err() == nil; {
			fmt.Fprint(w, event)
			w.(http.Flusher).Flush()
			select {
			case event = <-h.stream:
			case <-r.Context().Done():
			}
		}
		return
	case r.Method != http.MethodPost:
		w.WriteHeader(http.StatusMethodNotAllowed)
		return
	case m.ID == nil:
		w.WriteHeader(http.StatusAccepted)
		return
	case m.Method == "initialize":
		w.Header().Set(mcp.HeaderSession, fmt.Sprint(h.sessions.Add(1)))
		result = `{"protocolVersion":"2025-06-18","capabilities":{"tools":{}}}`
	case m.Method == mcp.CallTool:
		h.calls.Add(1)
	}
	h.respond(w, m, fmt.Sprintf(`{"jsonrpc":"2.0","id":%s,"result":%s}`, m.ID, result))
}

func serve(t *testing.T, handler http.Handler) mcpconfig.Server {
	listener := httptest.NewServer(handler)
	t.Cleanup(listener.Close)
	return mcpconfig.Server{Name: "s", URL: listener.URL + "/mcp"}
}

func answerWith(contentType, format string) func(http.ResponseWriter, received, string) {
	return func(w http.ResponseWriter, _ received, answer string) {
		w.Header().Set("Content-Type", contentType)
		fmt.Fprintf(w, format, answer)
	}
}

var asJSON = answerWith("application/json", "%s")

func TestAnAnswerMayTravelInEveryWayThatTheOfficialClientTakes(t *testing.T) {
	stream := make(chan string, 10)
	for name, server := range map[string]*httpServer{
		"in an array":             {respond: answerWith("application/json", `[{"jsonrpc":"2.0","method":"x"},%s]`)},
		"after a BOM":             {respond: answerWith("application/json; charset=utf-8", "\ufeff%s")},
		"in an event after a BOM": {respond: answerWith("text/event-stream", "\ufeffdata:%s\n\n")},
		"with CR line ends":       {respond: answerWith("Text/Event-Stream", "event: message\rdata: %s\r\r")},
		"after other events": {
			respond: answerWith("text/event-stream", "event: ping\ndata: {oops\n\ndata: [DONE]\n\ndata: %s\n\n"),
		},
		"compressed": {respond: func(w http.ResponseWriter, _ received, answer string) {
			w.Header().Set("Content-Encoding", "gzip")
			compressor := gzip.NewWriter(w)
			defer compressor.Close()
			fmt.Fprint(compressor, answer)
		}},
		"on the other stream": {stream: stream, respond: func(w http.ResponseWriter, m received, answer string) {
			if m.Method == "initialize" {
				asJSON(w, m, answer)
				return
			}
			w.WriteHeader(http.StatusAccepted)
			stream <- "data: " + answer + "\n\n"
		}},
	} {
		t.Run(name, func(t *testing.T) {
			if got := attach(t, serve(t, server)).mustCall("text"); got != "é" {
				t.Error(got)
			}
		})
	}
}

func TestAServerOnAUnixSocketIsReached(t *testing.T) {
	dir, err := os.MkdirTemp("", "mcp") // a test's own folder is too long for a socket
	if err != nil {
		t.Fatal(err)
	}
	defer os.RemoveAll(dir)
	socket := filepath.Join(dir, "s")
	listener, err := net.Listen("unix", socket)
	if err != nil {
		t.Fatal(err)
	}
	mux := http.NewServeMux()
	mux.Handle("/a/mcp", &httpServer{respond: asJSON})
	server := &httptest.Server{Listener: listener, Config: &http.Server{Handler: mux}}
	server.Start()
	t.Cleanup(server.Close)
	if got := attach(t, mcpconfig.Server{Name: "s", URL: "unix://" + socket + "#/a/mcp"}).mustCall("text"); got != "é" {
		t.Error(got)
	}
}

func TestALostSessionIsReplacedHoweverTheServerSaysSo(t *testing.T) {
	for _, status := range []int{200, 400, 401, 403, 404, 410, 500, 503} {
		for _, body := range []string{`gone %s`, `{"jsonrpc":"2.0","id":%s,"error":{"code":-32000,"message":"gone"}}`} {
			if status == http.StatusOK && body[0] != '{' {
				continue // that is a malformed answer, and says nothing of the session
			}
			server := &httpServer{}
			var forgotten atomic.Int32
			server.respond = func(w http.ResponseWriter, m received, answer string) {
				if m.Method != "initialize" && server.sessions.Load() == forgotten.Load() {
					w.WriteHeader(status)
					answer = fmt.Sprintf(body, m.ID)
				}
				asJSON(w, m, answer)
			}
			s := attach(t, serve(t, server))
			forgotten.Store(1)
			_, err := s.try(t.Context(), "a", "{}")
			sent := server.calls.Load()
			if repeats := status/100 == 4; repeats != (err == nil) || repeats != (sent == 2) ||
				fault.Is(err, fault.OutcomeUnknown) != (status/100 == 5) {
				t.Errorf("%d %.5s: sent %d times, with %v", status, body, sent, err)
			}
			s.mustCall("text")
			sessions, failures := server.sessions.Load(), s.History().Failures()
			if sessions != 2 || failures.Restarts != 1 {
				t.Errorf("%d %.5s: %d sessions, %+v", status, body, sessions, failures)
			}
		}
	}
}

func TestOneFailedCallKeepsTheSessionAndIsNotRepeated(t *testing.T) {
	for _, status := range []int{401, 403, 429, 500, 503} {
		server := &httpServer{respond: func(w http.ResponseWriter, m received, answer string) {
			// This server also lacks ping.
			if m.Params.Arguments.Do == "fail" || m.Method == "ping" {
				w.WriteHeader(status)
			}
			asJSON(w, m, answer)
		}}
		s := attach(t, serve(t, server))
		_, err := s.try(t.Context(), "a", `{"do":"fail"}`)
		s.mustCall("text")
		if !strings.Contains(fmt.Sprint(err), fmt.Sprint(status)) || server.calls.Load() != 2 ||
			server.sessions.Load() != 1 {
			t.Errorf("%v; %d calls, %d sessions", err, server.calls.Load(), server.sessions.Load())
		}
	}
}

func TestAServerThatFailsEveryRequestIsNotShownAsReady(t *testing.T) {
	var broken atomic.Bool
	s := attach(t, serve(t, &httpServer{respond: func(w http.ResponseWriter, m received, answer string) {
		if broken.Load() {
			w.WriteHeader(http.StatusInternalServerError)
		}
		asJSON(w, m, answer)
	}}))
	broken.Store(true)
	<-s.start(t.Context(), "a", "{}")
	s.awaitStatus(wire.ServerFailed)
	broken.Store(false)
	s.mustCall("text")
}

// newSSEServer answers on its stream, at /sse, what is posted to endpoint.
func newSSEServer(endpoint string, events func(m received, answer string) string) (*httpServer, http.Handler) {
	server := &httpServer{stream: make(chan string, 10)}
	server.respond = func(w http.ResponseWriter, m received, answer string) {
		w.WriteHeader(http.StatusAccepted)
		server.stream <- events(m, answer)
	}
	mux := http.NewServeMux()
	mux.Handle("POST /messages", server)
	mux.HandleFunc("GET /mcp", func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "text/event-stream")
		fmt.Fprintf(w, "event: endpoint\r\ndata: %s\r\n\r\n", endpoint)
		server.ServeHTTP(w, r)
	})
	return server, mux
}

func TestOneBadEventOnASharedStreamSpoilsOnlyItsCall(t *testing.T) {
	server, handler := newSSEServer("messages?session=1", func(m received, answer string) string {
		switch m.Params.Arguments.Do {
		case "flood":
			answer = strings.Replace(answer, "é", strings.Repeat("x", wire.MaxManifest+2*wire.Slack), 1)
		case "break":
			answer = strings.Replace(answer, `"é"`, "oops", 1)
		}
		return "event: message\ndata: " + answer + "\n\n"
	})
	s := attach(t, serve(t, handler))
	for do, want := range map[string]fault.Code{"flood": fault.ResultTooLarge, "break": fault.InvalidResult} {
		if _, err := s.try(t.Context(), "a", `{"do":"`+do+`"}`); !fault.Is(err, want) {
			t.Errorf("%s: %v", do, err)
		}
	}
	if s.mustCall("text"); server.sessions.Load() != 1 || s.Transport() != mcpconfig.TransportSSE {
		t.Errorf("%d sessions over %q", server.sessions.Load(), s.Transport())
	}
}

func TestTheHeadersGoToNoOtherOrigin(t *testing.T) {
	var reached atomic.Bool
	other := serve(t, http.HandlerFunc(func(http.ResponseWriter, *http.Request) { reached.Store(true) }))
	_, withEndpoint := newSSEServer(other.URL, nil)
	for want, handler := range map[string]http.Handler{
		"another origin": withEndpoint, "HTTP 307": http.RedirectHandler(other.URL, http.StatusTemporaryRedirect),
	} {
		if state := attach(t, serve(t, handler)).State(); !strings.Contains(state.Error, want) || reached.Load() {
			t.Errorf("%+v", state)
		}
	}
}

func TestARefusedCredentialIsNoReasonToTryTheOtherTransport(t *testing.T) {
	var gets atomic.Int32
	s := attach(t, serve(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Method == http.MethodGet {
			gets.Add(1)
		}
		w.WriteHeader(http.StatusForbidden)
	})))
	if state := s.State(); !strings.Contains(state.Error, "403") || gets.Load() > 0 {
		t.Errorf("%+v after %d streams", state, gets.Load())
	}
}

func TestLineEndsAreTheSameHoweverTheStreamIsCut(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		text := rapid.StringOf(rapid.RuneFrom([]rune("a\r\n"))).Draw(t, "text")
		want := strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(text)
		for _, cut := range []func(io.Reader) io.Reader{iotest.OneByteReader, iotest.HalfReader, iotest.DataErrReader} {
			if got, _ := io.ReadAll(&lineFeeds{source: cut(strings.NewReader(text))}); string(got) != want {
				t.Fatalf("%q", got)
			}
		}
	})
}
