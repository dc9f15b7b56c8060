package operations

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/broker/internal/testbed/pebble"
)

const domain = "broker.test"

// newConnectProxy is an HTTP proxy that takes every CONNECT to target.
func newConnectProxy(t *testing.T, target string) (url string, tunnels *atomic.Int32) {
	tunnels = new(atomic.Int32)
	var copying sync.WaitGroup
	proxy := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		far, err := net.Dial("tcp", target)
		if err != nil {
			w.WriteHeader(http.StatusBadGateway)
			return
		}
		tunnels.Add(1)
		copying.Add(1) // now, since Close does not wait for a handler once it has hijacked its connection
		defer copying.Done()
		near, _, err := http.NewResponseController(w).Hijack()
		must.Do(err)
		fmt.Fprint(near, "HTTP/1.1 200 OK\r\n\r\n")
		for _, ends := range [][2]net.Conn{{near, far}, {far, near}} {
			copying.Go(func() {
				_, _ = io.Copy(ends[0], ends[1])
				_ = ends[0].Close()
			})
		}
	}))
	t.Cleanup(func() {
		proxy.Close()
		copying.Wait()
	})
	return proxy.URL, tunnels
}

func TestACertificateFromACMEServesAClientAndANode(t *testing.T) {
	t.Parallel()
	p := pebble.New(t, 0)
	proxy, tunnels := newConnectProxy(t, p.TLSAddress)
	m := testbed.NewMachine(t)
	broker, _ := m.Serve(p.Flags(p.TLSAddress, p.HTTPAddress))
	c := p.Client(t, m.NewToken("all"))
	check.Eventually(t, "a certificate", func() bool { return c.Get("/readyz").Status == 200 })
	check.Equal(t, "protocol", c.Get("/healthz").Protocol, "HTTP/2.0")

	scraped := m.Sh(`cd "$NEXUS_DATA_DIR/run" && curl -sSf --unix-socket nexusd.sock http://localhost/metrics`)
	check.Contains(t, scraped, `nexusd_certificate_expiry_timestamp_seconds{source="acme"}`)

	plain := testbed.Client{T: t, HTTP: testbed.NewHTTPClient(t, nil), URL: "http://" + p.HTTPAddress}
	redirect := plain.Get("/mcp?a=b", "Host", "elsewhere.example")
	check.Equal(t, "redirect",
		fmt.Sprint(redirect.Status, " ", redirect.Header.Get("Location")), "308 "+c.URL+"/mcp?a=b")

	// The node finds the domain through its proxy variable, and trusts the CA as a system root.
	m.Env = append(m.Env, "HTTPS_PROXY="+proxy, "SSL_CERT_FILE="+p.RootFile)
	m.Pair("n")
	node := m.Start("agentlink run --transport quic -- " + mock.ServerCommand())
	m.AwaitOnline()
	c.AwaitTools(testbed.WithBundledTools(mock.SDKTools))
	check.Contains(t, node.Output.String(), "QUIC would go around it")
	check.Equal(t, "connections through the proxy", tunnels.Load() >= 2, true)
	session := c.SDKSession("2026-07-28", nil)
	check.Contains(t,
		testbed.SDKText(t, session, &sdk.CallToolParams{Name: "whoami", Arguments: map[string]any{"node_id": "n"}}),
		"2026-07-28")

	serial := pebble.Serial(p.TLSAddress)
	broker.Stop(syscall.SIGKILL)
	m.Serve(p.Flags(p.TLSAddress, p.HTTPAddress))
	check.Equal(t, "after a restart", pebble.Serial(p.TLSAddress), serial)
}

func TestAnAgeingCertificateIsRenewed(t *testing.T) {
	t.Parallel()
	const life = 3
	p := pebble.New(t, life)
	m := testbed.NewMachine(t)
	broker, _ := m.Serve(p.Flags(p.TLSAddress, p.HTTPAddress))
	broker.Output.Await(t, "certificate obtained successfully")
	check.Eventually(t, "a certificate", func() bool { return pebble.Serial(p.TLSAddress) != "" })
	first := pebble.Serial(p.TLSAddress)
	check.Equal(t, "exit status", broker.Stop(syscall.SIGTERM), 0)

	// A running broker looks every ten minutes, and a starting one at once.
	time.Sleep(life * time.Second)
	m.Serve(p.Flags(p.TLSAddress, p.HTTPAddress))
	check.Eventually(t, "a new certificate", func() bool {
		serial := pebble.Serial(p.TLSAddress)
		return serial != "" && serial != first
	})
}

func TestTheFirstCertificateComesOnceItsStorageIsMended(t *testing.T) {
	t.Parallel()
	p := pebble.New(t, 0)
	m := testbed.NewMachine(t)
	m.Sh(`mkdir -p -m 700 "$NEXUS_DATA_DIR" && touch "$NEXUS_DATA_DIR/acme"`)
	broker, _ := m.Serve(p.Flags(p.TLSAddress, p.HTTPAddress))
	broker.Output.Await(t, "the broker will try again")
	m.Sh(`rm "$NEXUS_DATA_DIR/acme"`)
	check.Eventually(t, "a certificate", func() bool { return pebble.Serial(p.TLSAddress) != "" })
}
