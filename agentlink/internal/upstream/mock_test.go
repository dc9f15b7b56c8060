package upstream

import (
	"bufio"
	"context"
	"encoding/json"
	"flag"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/nexusd/nexusd/agentlink/mcpconfig"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/tasktest"
	"github.com/nexusd/nexusd/internal/wire"
)

const habitsVariable = "UPSTREAM_TEST_HABITS"

func TestMain(m *testing.M) {
	if habits, isServer := os.LookupEnv(habitsVariable); isServer {
		serveStdio(strings.Fields(habits))
		return
	}
	if design, isServer := os.LookupEnv(designVariable); isServer {
		(&tasktest.Server{Legacy: design == "legacy", Log: os.Stderr}).ServeStdio(os.Stdin, os.Stdout)
		return
	}
	_ = flag.Set("rapid.seed", "1") // the command line can still choose another
	os.Exit(m.Run())
}

type received struct {
	ID     json.RawMessage
	Method string
	Params struct {
		Capabilities json.RawMessage
		Cursor       *string
		Arguments    struct{ Do, File string }
		Meta         map[string]json.RawMessage `json:"_meta"`
	}
}

const oneTool = `{"tools":[{"name":"t","inputSchema":{"type":"object"}}]}`

// serveStdio is a single-threaded server without an SDK. It writes each method that it reads to stderr.
func serveStdio(habits []string) {
	has := func(habit string) bool { return slices.Contains(habits, habit) }
	hang := func() { time.Sleep(time.Hour) }
	version, era, forgot := "2025-11-25", "", false
	if has("old") {
		version = "2024-11-05"
	}
	for in := bufio.NewScanner(os.Stdin); in.Scan(); {
		var m received
		_ = json.Unmarshal(in.Bytes(), &m)
		fmt.Fprint(os.Stderr, m.Method, " ")
		respell := func(id json.RawMessage) string {
			if has("float-ids") {
				return string(id) + ".0"
			} else if has("string-ids") {
				return `"` + string(id) + `"`
			}
			return string(id)
		}
		answer := func(result string) {
			fmt.Printf(`{"jsonrpc":"2.0","id":%s,"result":%s}`+"\n", respell(m.ID), result)
		}
		refuse := func(code int) {
			fmt.Printf(`{"jsonrpc":"2.0","id":%s,"error":{"code":%d,"message":"no"}}`+"\n", respell(m.ID), code)
		}
		switch {
		case m.Method == mcp.Cancelled && has("stops-at-cancel"):
			hang()
		case m.ID == nil:
		case forgot && m.Method != "ping" || m.Params.Arguments.Do == "refuse" || m.Params.Arguments.Do == "forget":
			forgot = forgot || m.Params.Arguments.Do == "forget"
			refuse(mcp.CodeInvalidParams)
		case m.Method == "initialize" && (has("modern-only") || has("strict") && string(m.Params.Capabilities) != "{}"):
			refuse(mcp.CodeInvalidParams)
		case m.Method == "initialize" && has("prompts-only"):
			answer(`{"protocolVersion":"2024-11-05","capabilities":{"prompts":{}}}`)
		case m.Method == "initialize":
			era = "legacy"
			answer(`{"protocolVersion":"` + version + `","capabilities":{"tools":{}}}`)
		case m.Method == "server/discover" && has("both-eras") && era == "legacy":
			refuse(mcp.CodeInvalidRequest)
		case m.Method == "server/discover" && (has("both-eras") || has("modern-only")):
			era = "modern"
			answer(`{"supportedVersions":["2026-07-28"],"capabilities":{"tools":{}}}`)
		case m.Method == "tools/list" && (has("prompts-only") || m.Params.Cursor != nil):
			refuse(mcp.CodeInternal)
		case m.Method == "tools/list" && has("empty-cursor"):
			answer(`{"nextCursor":"",` + oneTool[1:])
		case m.Method == "tools/list":
			answer(oneTool)
		case m.Method == "ping" && has("ignores-ping"):
		case m.Method == "ping":
			answer("{}")
		case m.Method == mcp.CallTool && m.Params.Arguments.Do == "nothing":
		case m.Method == mcp.CallTool:
			if token := m.Params.Meta["progressToken"]; token != nil {
				fmt.Printf(`{"jsonrpc":"2.0","method":%q,"params":{"progressToken":%s}}`+"\n", mcp.Progress,
					respell(token))
			}
			runTool(m.Params.Arguments.Do, m.Params.Arguments.File)
			answer(fmt.Sprintf(`{"era":%q,"pid":%d}`, era, os.Getpid()))
		case has("hangs-at-unknown"):
			hang()
		case has("exits-at-unknown"):
			os.Exit(1)
		default:
			refuse(mcp.CodeMethodNotFound)
		}
	}
}

func runTool(do, file string) {
	if do == "crash" {
		fmt.Fprintln(os.Stderr, "fatal: cannot use", os.Getenv("API_KEY"))
		os.Exit(7)
	}
	for do == "await" {
		if _, err := os.Stat(file); err == nil {
			return
		}
		time.Sleep(5 * time.Millisecond)
	}
}

func withHabits(habits string) mcpconfig.Server {
	program, _ := os.Executable()
	env := map[string]string{habitsVariable: habits + " ", "API_KEY": "sk-very-secret", "GORACE": "atexit_sleep_ms=0"}
	return mcpconfig.Server{Name: "s", Command: program, Env: env}
}

// attached is a running Server.
type attached struct {
	*Server
	t *testing.T
}

func attach(t *testing.T, config mcpconfig.Server) attached {
	return attachWith(t, config, 2*time.Second)
}

func attachWith(t *testing.T, config mcpconfig.Server, pingTimeout time.Duration) attached {
	opts := Options{Changed: func() {}, MaxResult: func() int64 { return 1 << 20 }, pingTimeout: pingTimeout}
	s := New(config, opts)
	ctx, stop := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() { s.Run(ctx) })
	t.Cleanup(func() {
		stop()
		running.Wait()
	})
	s.AwaitStart(t.Context())
	return attached{s, t}
}

func (s attached) try(ctx context.Context, credential, arguments string) (mcp.Object, error) {
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	call := wire.Call{Tool: "t", Arguments: mcp.Raw(arguments), Client: wire.Client{Credential: credential}}
	result, err := s.Call(ctx, call, nil)
	return mcp.AsObject(result), err
}

// mustCall returns a member of the result.
func (s attached) mustCall(member string) string {
	s.t.Helper()
	result, err := s.try(s.t.Context(), "a", "{}")
	if err != nil {
		s.t.Fatalf("%v; the state is %+v", err, s.State())
	}
	return strings.Trim(string(result.Get(member)), `"`)
}

// start returns the outcome of a call that runs in the background.
func (s attached) start(ctx context.Context, credential, arguments string) <-chan error {
	done := make(chan error, 1)
	go func() {
		_, err := s.try(ctx, credential, arguments)
		done <- err
	}()
	return done
}

func (s attached) stderr() string {
	text, _ := s.History().Log()
	return text
}

func (s attached) await(what string, holds func() bool) {
	s.t.Helper()
	for deadline := time.Now().Add(time.Minute); !holds(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			s.t.Fatalf("still waiting for %s; the state is %+v", what, s.State())
		}
	}
}

func (s attached) awaitStatus(status string) {
	s.t.Helper()
	s.await(status, func() bool { return s.State().Status == status })
}

func (s attached) awaitCalls(count int) {
	s.t.Helper()
	s.await("a call to arrive", func() bool { return strings.Count(s.stderr(), mcp.CallTool) >= count })
}
