package testbed

import (
	"cmp"
	"fmt"
	"log/slog"
	"os"
	"testing"

	"go.uber.org/goleak"

	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

// Main also plays the MCP servers that nodes start, and fails the run if any
// test leaves a goroutine behind.
func Main(m *testing.M) {
	if role := os.Getenv(mock.RoleVariable); role != "" {
		mock.Serve(role)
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
		must.Do(os.Setenv(name, value))
	}
	slog.SetLogLoggerLevel(slog.LevelError) // as the commands do
	BinDir = must.Get(os.MkdirTemp("", "nexusd-bin-"))
	defer os.RemoveAll(BinDir)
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

// Async runs work beside the test.
func Async[T any](work func() T) <-chan T {
	done := make(chan T, 1)
	go func() { done <- work() }()
	return done
}
