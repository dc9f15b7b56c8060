package e2e

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"log/slog"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"
)

// TestMain also plays the MCP servers that nodes start, and fails the run if any
// test leaves a goroutine behind.
func TestMain(m *testing.M) {
	if role := os.Getenv(roleVariable); role != "" {
		playServer(role)
		return
	}
	os.Exit(run(m))
}

func run(m *testing.M) int {
	for name, value := range map[string]string{
		"QUIC_GO_DISABLE_RECEIVE_BUFFER_WARNING": "true",
		"PEBBLE_VA_NOSLEEP":                      "1",
		"PEBBLE_WFE_NONCEREJECT":                 "0",
		"NO_PROXY":                               cmp.Or(os.Getenv("NO_PROXY"), os.Getenv("no_proxy")) + ",.test",
		"AGENTLINK_CODE":                         "a secret of agentlink's",
	} {
		must(os.Setenv(name, value))
	}
	slog.SetLogLoggerLevel(slog.LevelError) // as the commands do
	binDir = value(os.MkdirTemp("", "nexusd-bin-"))
	defer os.RemoveAll(binDir)
	if code := m.Run(); code != 0 {
		return code
	}
	// Pebble has no way to stop its validator.
	pebble := goleak.IgnoreTopFunction("github.com/letsencrypt/pebble/v2/va.VAImpl.processTasks")
	var err error
	for range 10 {
		if err = goleak.Find(pebble); err == nil {
			return 0
		}
	}
	fmt.Println(err)
	return 1
}

// timeout only turns a hang into a failure. No test measures speed.
const timeout = 60 * time.Second

func must(err error) {
	if err != nil {
		panic(err)
	}
}

func value[T any](v T, err error) T {
	must(err)
	return v
}

func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(timeout); !holds(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("still waiting for: %s", what)
		}
	}
}

func receive[T any](t *testing.T, c <-chan T) T {
	t.Helper()
	select {
	case v := <-c:
		return v
	case <-time.After(timeout):
		t.Fatal("nothing arrived")
		panic("unreachable")
	}
}

// async runs work beside the test.
func async[T any](work func() T) <-chan T {
	done := make(chan T, 1)
	go func() { done <- work() }()
	return done
}

func equal[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("%s: got %.600s, want %.600s", what, fmt.Sprint(got), fmt.Sprint(want))
	}
}

func contains(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Fatalf("missing %q in: %.3000s", part, text)
		}
	}
}

func lacks(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if strings.Contains(text, part) {
			t.Fatalf("found %q in: %.3000s", part, text)
		}
	}
}

func decode[T any](data string) T {
	var v T
	if err := json.Unmarshal([]byte(data), &v); err != nil {
		panic(fmt.Sprintf("%v in: %.1000s", err, data))
	}
	return v
}

func encode(v any) string { return string(value(json.Marshal(v))) }

// transcript collects output from several goroutines.
type transcript struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func newTranscript(t *testing.T, name string) *transcript {
	tr := &transcript{}
	t.Cleanup(func() {
		if text := tr.String(); t.Failed() {
			t.Logf("%s:\n%s", name, text[max(len(text)-4000, 0):])
		}
	})
	return tr
}

func (tr *transcript) Write(p []byte) (int, error) {
	tr.mu.Lock()
	defer tr.mu.Unlock()
	return tr.text.Write(p)
}

func (tr *transcript) String() string {
	tr.mu.Lock()
	defer tr.mu.Unlock()
	return tr.text.String()
}

func (tr *transcript) await(t *testing.T, text string) {
	t.Helper()
	eventually(t, "output with "+text, func() bool { return strings.Contains(tr.String(), text) })
}
