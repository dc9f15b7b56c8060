//go:build compat

package link

import (
	"context"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/broker/internal/platform/store/storetest"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/internal/testservers"
)

func TestReleasedNodeKeepsItsCallsWhileItMovesBetweenBrokers(t *testing.T) {
	database := must.Get(testservers.StartPostgres(testservers.PostgresOptions{}))
	t.Cleanup(func() { must.Do(database.Close()) })
	t.Setenv(storetest.ServerVariable, database.URL)
	brokers := testbed.NewCluster(t, 3, func(c *broker.Config) { c.Timing.Drain = time.Minute })
	first, second, entry := brokers[0], brokers[1], brokers[2]
	relay, server := first.NewRelay(), newCountingServer(t)
	awaitCounts := (&mixedBuilds{Daemon: &testbed.Daemon{T: t}, server: server}).awaitCounts

	share := t.TempDir()
	content := strings.Repeat("0123456789", 500_000) // enough for lanes
	must.Do(os.WriteFile(filepath.Join(share, "file"), []byte(content), 0o600))
	m := testbed.NewMachine(t, "PATH="+releasedBin(t)+":"+os.Getenv("PATH"))
	m.Sh(fmt.Sprintf("agentlink pair --name n --endpoint %s --code %s",
		strings.Replace(relay.URL, "https", "http", 1), first.NewPairingCode().Code))
	m.WriteFile("mcp.json", fmt.Sprintf(`{"mcpServers":{"s":{"url":%q}}}`, server.url))
	node := m.Start("agentlink run --mcp-config mcp.json --share " + share)
	check.Eventually(t, "the tool", func() bool {
		return strings.Contains(entry.PostMCP(testbed.RPC("1", "tools/list", "{}")).Body, `"wait"`)
	})

	// With a hop: a result in pieces, a download and a cancel.
	large := entry.Call("read_file", `{"node_id":"n","path":"file","max_bytes":2000000}`)
	check.Contains(t, large.Text(t), content[:2_000_000])
	download := strings.TrimPrefix(entry.Publish("file").URL, first.URL)
	entry.Get(download).Equals(t, http.StatusOK, content)
	ctx, cancel := context.WithCancel(t.Context())
	cancelled := testbed.Async(func() testbed.Response { return entry.CallModern(ctx, "wait", `{"node_id":"n"}`) })
	awaitCounts(1, 0)
	cancel()
	check.Receive(t, cancelled)
	awaitCounts(1, 1)

	// A call of each broker runs while the link is cut, and while its next broker stops and hands the node over.
	var calls []<-chan testbed.CallResult
	for _, b := range brokers {
		calls = append(calls, b.CallAsync("wait", `{"node_id":"n","text":"`+content[:100_000]+`"}`))
	}
	awaitCounts(4, 1)
	relay.Point(second.Config.Listen)
	relay.Cut()
	second.Log.Await(t, "node linked")
	relay.Point(entry.Config.Listen)
	stopped := testbed.Async(func() bool { second.Stop(); return true })
	entry.Log.Await(t, "node linked")
	close(server.release)
	for _, called := range calls {
		check.Contains(t, check.Receive(t, called).Text(t), content[:100_000])
	}
	check.Receive(t, stopped)
	awaitCounts(4, 1)
	first.Get(download).Equals(t, http.StatusOK, content)
	check.Lacks(t, node.Output.String(), "protocol violation")
}
