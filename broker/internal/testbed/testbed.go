// Package testbed starts real brokers and nodes for tests, and stops them when the test ends. A whole test file is:
//
//	func TestMain(m *testing.M) { testbed.Main(m) } // once in each package
//
//	func TestAReadOnlyTokenCallsOnlyReadOnlyTools(t *testing.T) {
//		t.Parallel()
//		b := testbed.NewBroker(t)
//		b.NewNode("n", testbed.WithTools(mock.Echo, mock.Renamed(mock.Echo, "wipe", false)))
//		reader := b.ScopedToken("reader", authz.ScopeSpec{ReadOnly: true})
//
//		check.Equal(t, "the answer", reader.Call("echo", `{"node_id":"n","a":1}`).Text(t), `{"a":1}`)
//		check.Contains(t, reader.Call("wipe", `{"node_id":"n"}`).Body, "UNKNOWN_TOOL")
//	}
//
// Choose the smallest set-up that shows the behaviour:
//
//   - [Broker] and [Node] run in the test's process, and [AgentDock] is a mock of the other kind of node.
//   - [Machine] runs the real nexusd and agentlink commands, and [Daemon] is the real nexusd with its bundled plugins.
//   - [Client] speaks HTTP and MCP to either, [WebClient] uses the console, and [OAuthClient] gets grants.
//   - [Relay] is a network that a test can break.
//
// Beside it, package check has the assertions, must the set-up steps that cannot fail, mock the tools and MCP servers,
// fixture the test plugins, and browser drives Chromium. A helper that only one topic needs stays in that topic.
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

// Main is the TestMain of a package that uses the testbed. It fails the run if a test leaves a goroutine behind. In a
// process that mock.StdioServer describes, it runs that server instead of the tests.
// Main is the TestMain of a package that uses the testbed. It fails the run if a test leaves a goroutine behind. In a
// process that mock.StdioServer describes, it runs that server instead of the tests.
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

// Async runs work in a goroutine, and returns a channel for its result.
func Async[T any](work func() T) <-chan T {
	done := make(chan T, 1)
	go func() { done <- work() }()
	return done
}
