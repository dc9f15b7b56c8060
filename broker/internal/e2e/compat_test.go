//go:build compat

package e2e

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

	"github.com/nexusd/nexusd/internal/wire"
)

func TestReleasedProgramsWorkWithThese(t *testing.T) {
	released := os.Getenv("RELEASED_BIN")
	if released == "" {
		t.Fatal("RELEASED_BIN is not set: run scripts/compat")
	}
	built()
	for _, transport := range []string{"tcp", "quic"} {
		t.Run("released node over "+transport, func(t *testing.T) {
			t.Parallel()
			testMixedBuilds(t, binDir, released, transport)
		})
		t.Run("released broker over "+transport, func(t *testing.T) {
			t.Parallel()
			testMixedBuilds(t, released, binDir, transport)
		})
	}
}

// countingServer is an MCP server whose tool "wait" counts its runs, and answers when it is released.
type countingServer struct {
	url     string
	runs    atomic.Int32
	release chan struct{}
}

func newCountingServer(t *testing.T) *countingServer {
	s := &countingServer{release: make(chan struct{})}
	server := sdk.NewServer(&sdk.Implementation{Name: "counting", Version: "1"}, nil)
	tool := &sdk.Tool{Name: "wait", InputSchema: map[string]string{"type": "object"}}
	server.AddTool(tool, func(_ context.Context, r *sdk.CallToolRequest) (*sdk.CallToolResult, error) {
		s.runs.Add(1)
		select {
		case <-s.release:
		case <-t.Context().Done():
		}
		return sdkResult(string(r.Params.Arguments)), nil
	})
	listener := httptest.NewServer(sdk.NewStreamableHTTPHandler(func(*http.Request) *sdk.Server { return server },
		&sdk.StreamableHTTPOptions{Stateless: true}))
	t.Cleanup(listener.Close)
	s.url = listener.URL
	return s
}

// testMixedBuilds links a node to a broker of another build. Each directory has both programs of one build.
func testMixedBuilds(t *testing.T, brokerBin, nodeBin, transport string) {
	server := newCountingServer(t)
	m := newMachine(t, "PATH="+brokerBin+":"+os.Getenv("PATH"))
	broker, address := m.serve("--self-signed --listen 127.0.0.1:0")
	c := m.client(address, m.newToken("everything"))
	r := (&world{client: c}).newRelay()

	pairing := decode[map[string]any](m.sh("nexusd pair --json"))
	m.sh(fmt.Sprintf("%s/agentlink pair --name n --endpoint %s --code %s --ca-pin %s",
		nodeBin, r.url, pairing["code"], pairing["ca_pin"]))

	share := t.TempDir()
	content := strings.Repeat(rand.Text(), 400_000) // 10 MB, for which a TCP link opens lanes
	must(os.WriteFile(filepath.Join(share, "file"), []byte(content), 0o600))
	config := filepath.Join(t.TempDir(), "mcp.json")
	must(os.WriteFile(config, fmt.Appendf(nil, `{"mcpServers":{"s":{"url":%q}}}`, server.url), 0o600))
	awaitNode := func(part string) {
		t.Helper()
		eventually(t, "a node with "+part, func() bool {
			return strings.Contains(strings.Join(strings.Fields(m.sh("nexusd node list --json")), ""), part)
		})
	}
	startNode := func(bin string) *process {
		node := m.start(fmt.Sprintf("%s/agentlink run --transport %s --share %s --mcp-config %s",
			bin, transport, share, config))
		awaitNode(`"online":true,"transport":"` + transport + `"`)
		return node
	}
	node := startNode(nodeBin)
	awaitNode(`"wait"`)

	// Calls, and a result that travels in pieces.
	contains(t, c.call("list_dir", `{"node_id":"n"}`).text(t), `"file"`)
	contains(t, c.call("read_file", `{"node_id":"n","path":"file","max_bytes":2000000}`).text(t), content[:2_000_000])

	// Downloads. The second finds the lanes open.
	link := c.publish("file").URL
	c.get(link).is(t, http.StatusOK, content)
	if transport == "tcp" {
		eventually(t, "the lanes", func() bool { return len(r.live()) == 1+wire.MaxLanes })
	}
	c.get(link).is(t, http.StatusOK, content)
	equal(t, "links before the cut", strings.Count(broker.output.String(), "node linked"), 1)

	// A call that travels in pieces, and whose link is cut while it runs.
	called := c.callAsync("wait", `{"node_id":"n","text":"`+content[:100_000]+`"}`)
	eventually(t, "the call to start", func() bool { return server.runs.Load() > 0 })
	r.cut()
	close(server.release)
	contains(t, receive(t, called).text(t), content[:100_000])
	equal(t, "runs", server.runs.Load(), 1)
	equal(t, "the link was replaced", strings.Count(broker.output.String(), "node linked") > 1, true)

	// The other build takes over the state directory, and hands it back: its identity, files and server records.
	m.sh("nexusd mcp disable n s")
	for _, bin := range []string{brokerBin, nodeBin} {
		equal(t, "the node's exit status", node.end(syscall.SIGTERM), 0)
		awaitNode(`"online":false`)
		node = startNode(bin)
		c.get(link).is(t, http.StatusOK, content)
		contains(t, m.sh("nexusd mcp list n"), "disabled")
		link = c.publish("file").URL
	}
	lacks(t, broker.output.String(), "protocol violation")
}
