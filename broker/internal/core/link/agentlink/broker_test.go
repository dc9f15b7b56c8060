package agentlink

import (
	"context"
	"encoding/pem"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"sync"
	"testing"
	"time"

	node "github.com/nexusd/nexusd/agentlink"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/core/link"
	"github.com/nexusd/nexusd/broker/internal/platform/memory"
	"github.com/nexusd/nexusd/broker/internal/testbed/fleettest"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

// hangTimeout only turns a hang into a failure.
const hangTimeout = 30 * time.Second

func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(hangTimeout); !holds(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("still waiting for %s", what)
		}
	}
}

// testBroker is the link layer of a broker, on loopback, with one node paired.
type testBroker struct {
	t      *testing.T
	fleet  *fleettest.Fleet
	server *httptest.Server
	token  string

	mu      sync.Mutex
	handler Handler // replaced by restart
}

// newTestBroker serves links with serve, such as Handler.ServeLink.
func newTestBroker(t *testing.T, serve func(Handler, http.ResponseWriter, *http.Request)) *testBroker {
	b := &testBroker{t: t, handler: Handler{Hub: newTestHub()}}
	b.fleet = fleettest.New(t, func(n *fleet.Node) fleet.Link { return b.handler.Hub.NewLink(n) })
	b.handler.Fleet = b.fleet.Fleet
	_, b.token = b.fleet.Add("n", wire.NodeKind)
	b.server = httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		serve(b.current(), w, r)
	}))
	b.server.Config.ErrorLog = log.New(io.Discard, "", 0) // nodes stop in the middle of a handshake
	b.server.StartTLS()
	t.Cleanup(b.server.Close)
	t.Cleanup(b.stop)
	return b
}

func newTestHub() *Hub {
	return NewHub(link.NewHost(link.Options{
		Timing: wire.DefaultTiming(), ReconnectWait: time.Hour, MaxCalls: 100, MaxRequest: 1 << 20, MaxResult: 8 << 20,
		Results: memory.NewPool(64 << 20), Manifests: memory.NewPool(1 << 20),
	}))
}

func (b *testBroker) current() Handler {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.handler
}

func (b *testBroker) peer() *peer { return b.current().Fleet.Nodes()[0].Link.(*peer) }

func (b *testBroker) stop() { b.current().Hub.Close(b.current().Fleet.Nodes()) }

// restart begins a new epoch on the same store.
func (b *testBroker) restart() {
	b.stop()
	b.mu.Lock()
	defer b.mu.Unlock()
	b.handler.Hub = newTestHub()
	b.fleet.Reopen()
	b.handler.Fleet = b.fleet.Fleet
}

// inEachTransport runs test with a broker that serves both, and the transport to use.
func inEachTransport(t *testing.T, test func(t *testing.T, b *testBroker, transport string)) {
	for _, transport := range []string{wire.TransportTCP, wire.TransportQUIC} {
		t.Run(transport, func(t *testing.T) {
			serve := Handler.ServeLink
			if transport == wire.TransportQUIC { // so that a node cannot fall back
				serve = func(_ Handler, w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusBadGateway) }
			}
			b := newTestBroker(t, serve)
			socket, err := net.ListenPacket("udp", b.server.Listener.Addr().String())
			for err != nil { // another process has the UDP port of that number
				b = newTestBroker(t, serve)
				socket, err = net.ListenPacket("udp", b.server.Listener.Addr().String())
			}
			defer socket.Close()
			defer must.Get(b.handler.ListenQUIC(socket, b.server.TLS)).Close()
			defer b.stop()
			test(t, b, transport)
		})
	}
}

// startNode runs a real node with one tool. cancel does not wait for its end, and wait does.
func (b *testBroker) startNode(transport string, tool node.Handler) (cancel, wait func()) {
	dir := b.t.TempDir()
	ca := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: b.server.Certificate().Raw})
	identity := node.Identity{Format: 1, Endpoint: b.server.URL, Token: b.token, CA: string(ca)}
	must.Do(os.WriteFile(filepath.Join(dir, "identity.json"), mcp.Encode(identity), 0o600))
	config := node.Config{StateDir: dir, Transport: transport, Tools: []node.Tool{{Name: "tool", Handler: tool}}}
	ctx, cancel := context.WithCancel(b.t.Context())
	var running sync.WaitGroup
	running.Go(func() { must.Do(node.Run(ctx, config)) })
	b.t.Cleanup(running.Wait)
	return cancel, running.Wait
}

// awaitLink returns the broker's end of the node's link.
func (b *testBroker) awaitLink() (c *connection) {
	b.t.Helper()
	p := b.peer()
	eventually(b.t, "a link", func() bool {
		p.mu.Lock()
		defer p.mu.Unlock()
		c = p.current
		return c != nil && c.Context().Err() == nil
	})
	return c
}

// dial opens the calls stream as a node would, for tests that send its frames themselves.
func (b *testBroker) dial(transport string) *wire.Conn {
	ctx := b.t.Context()
	client := b.server.Client().Transport.(*http.Transport)
	var session wire.Session
	if transport == wire.TransportQUIC {
		session = must.Get(wire.DialQUIC(ctx, b.server.Listener.Addr().String(), client.TLSClientConfig))
	} else {
		session = must.Get(wire.DialWebSocket(ctx, client, b.server.URL, b.token))
	}
	conn := wire.NewConn(session, must.Get(session.Open(ctx)), wire.DefaultTiming(), 1<<20)
	b.t.Cleanup(func() {
		conn.Close(nil)
		conn.Wait()
	})
	if transport == wire.TransportQUIC {
		conn.Send(wire.Frame{Kind: wire.KindAuth, Payload: mcp.Quote(b.token)})
	}
	return conn
}

func handshake(conn *wire.Conn, hello wire.Hello) (wire.Welcome, error) {
	hello.Version = wire.Version
	hello.Manifest = mcp.Raw("{}")
	conn.Send(wire.Frame{Kind: wire.KindHello, Payload: mcp.Encode(hello)})
	return wire.Expect[wire.Welcome](conn, wire.KindWelcome)
}

func toolCall(arguments mcp.Raw) wire.Call {
	return wire.Call{Server: wire.BuiltinServer, Tool: "tool", Arguments: arguments}
}
