//go:build compat

package link

import (
	"context"
	"crypto/rand"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

func releasedBin(t *testing.T) string {
	released := os.Getenv("RELEASED_BIN")
	if released == "" {
		t.Fatal("RELEASED_BIN is not set: run scripts/compat")
	}
	return released
}

func TestReleasedProgramsWorkWithThese(t *testing.T) {
	released := releasedBin(t)
	for _, transport := range []string{"tcp", "quic"} {
		t.Run("released node over "+transport, func(t *testing.T) {
			t.Parallel()
			testMixedBuilds(t, testbed.BinDir, released, transport)
		})
		t.Run("released broker over "+transport, func(t *testing.T) {
			t.Parallel()
			testMixedBuilds(t, released, testbed.BinDir, transport)
		})
	}
}

// countingServer is an MCP server whose tool "wait" counts its runs and cancels, and answers when it is released.
type countingServer struct {
	url           string
	runs, cancels atomic.Int32
	release       chan struct{}
}

func newCountingServer(t *testing.T) *countingServer {
	s := &countingServer{release: make(chan struct{})}
	server := sdk.NewServer(&sdk.Implementation{Name: "counting", Version: "1"}, nil)
	tool := &sdk.Tool{Name: "wait", InputSchema: map[string]string{"type": "object"}}
	server.AddTool(tool, func(ctx context.Context, r *sdk.CallToolRequest) (*sdk.CallToolResult, error) {
		s.runs.Add(1)
		select {
		case <-s.release:
		case <-ctx.Done():
			s.cancels.Add(1)
		case <-t.Context().Done():
		}
		return mock.TextResult(string(r.Params.Arguments)), nil
	})
	listener := httptest.NewServer(sdk.NewStreamableHTTPHandler(func(*http.Request) *sdk.Server {
		return server
	}, &sdk.StreamableHTTPOptions{Stateless: true, PropagateRequestCancellation: true}))
	t.Cleanup(listener.Close)
	s.url = listener.URL
	return s
}

// testMixedBuilds links a node to a broker of another build. Each directory has both programs of one build.
func testMixedBuilds(t *testing.T, brokerBin, nodeBin, transport string) {
	server := newCountingServer(t)
	m := testbed.NewMachine(t, "PATH="+brokerBin+":"+os.Getenv("PATH"))
	broker, address := m.Serve("--self-signed --listen 127.0.0.1:0")
	c := m.NewClient(address, m.NewToken("everything"))
	r := (&testbed.Broker{Client: c}).NewRelay()

	pairing := must.Decode[map[string]any](m.Sh("nexusd pair --json"))
	m.Sh(fmt.Sprintf("%s/agentlink pair --name n --endpoint %s --code %s --ca-pin %s",
		nodeBin, r.URL, pairing["code"], pairing["ca_pin"]))

	share := t.TempDir()
	content := strings.Repeat(rand.Text(), 400_000) // 10 MB, for which a TCP link opens lanes
	must.Do(os.WriteFile(filepath.Join(share, "file"), []byte(content), 0o600))
	config := filepath.Join(t.TempDir(), "mcp.json")
	must.Do(os.WriteFile(config, fmt.Appendf(nil, `{"mcpServers":{"s":{"url":%q}}}`, server.url), 0o600))
	awaitNode := func(part string) {
		t.Helper()
		check.Eventually(t, "a node with "+part, func() bool {
			return strings.Contains(strings.Join(strings.Fields(m.Sh("nexusd node list --json")), ""), part)
		})
	}
	startNode := func(bin string) *testbed.Process {
		node := m.Start(fmt.Sprintf("%s/agentlink run --transport %s --share %s --mcp-config %s",
			bin, transport, share, config))
		awaitNode(`"online":true,"transport":"` + transport + `"`)
		return node
	}
	node := startNode(nodeBin)
	awaitNode(`"wait"`)

	// Calls, and a result that travels in pieces.
	check.Contains(t, c.Call("list_dir", `{"node_id":"n"}`).Text(t), `"file"`)
	large := c.Call("read_file", `{"node_id":"n","path":"file","max_bytes":2000000}`)
	check.Contains(t, large.Text(t), content[:2_000_000])

	// Downloads. The second finds the lanes open.
	link := c.Publish("file").URL
	c.Get(link).Equals(t, http.StatusOK, content)
	if transport == "tcp" || brokerBin == testbed.BinDir { // the released broker asks no QUIC node for lanes
		const releasedLanes = 4
		check.Eventually(t, "the lanes", func() bool { return len(r.LiveFlows()) >= 1+releasedLanes })
	}
	c.Get(link).Equals(t, http.StatusOK, content)
	check.Equal(t, "links before the cut", strings.Count(broker.Output.String(), "node linked"), 1)

	// A call that travels in pieces, and whose link is cut while it runs.
	called := c.CallAsync("wait", `{"node_id":"n","text":"`+content[:100_000]+`"}`)
	check.Eventually(t, "the call to start", func() bool { return server.runs.Load() > 0 })
	r.Cut()
	close(server.release)
	check.Contains(t, check.Receive(t, called).Text(t), content[:100_000])
	check.Equal(t, "runs", server.runs.Load(), 1)
	check.Eventually(t, "a new link", func() bool { return strings.Count(broker.Output.String(), "node linked") > 1 })

	// The other build takes over the state directory, and hands it back: its identity, files and server records.
	m.Sh("nexusd mcp disable n s")
	for _, bin := range []string{brokerBin, nodeBin} {
		check.Equal(t, "the node's exit status", node.Stop(syscall.SIGTERM), 0)
		awaitNode(`"online":false`)
		node = startNode(bin)
		c.Get(link).Equals(t, http.StatusOK, content)
		check.Contains(t, m.Sh("nexusd mcp list n"), "disabled")
		link = c.Publish("file").URL
	}
	check.Lacks(t, broker.Output.String(), "protocol violation")
}
