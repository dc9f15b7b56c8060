package operations

import (
	"context"
	"crypto/tls"
	"encoding/pem"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/letsencrypt/pebble/v2/ca"
	"github.com/letsencrypt/pebble/v2/db"
	"github.com/letsencrypt/pebble/v2/va"
	"github.com/letsencrypt/pebble/v2/wfe"
	"github.com/miekg/dns"
	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

const domain = "broker.test"

// pebble is a certificate authority on loopback, for which every name is 127.0.0.1.
type pebble struct {
	brokerFlags string
	address     string // of the broker's HTTPS
	plainURL    string
	rootPEM     []byte
	rootFile    string
}

func newPebble(t *testing.T, certificateSeconds uint64) *pebble {
	httpPort := testbed.FreePort()
	tlsPort := testbed.FreePort()
	logger := log.New(check.NewTranscript(t, "pebble"), "", 0)
	store := db.NewMemoryStore()
	authority := ca.New(logger, store, "", "ecdsa", 0, 1,
		map[string]ca.Profile{"default": {ValidityPeriod: certificateSeconds}})
	validator := va.New(logger, httpPort, tlsPort, false, startDNS(t), store)
	frontEnd := wfe.New(logger, store, validator, authority, []string{"pebble.test"}, false, false, 0, 0)
	server := httptest.NewTLSServer(frontEnd.Handler())
	t.Cleanup(server.Close)

	dir := t.TempDir()
	p := &pebble{
		address: fmt.Sprint("127.0.0.1:", tlsPort), plainURL: fmt.Sprint("http://127.0.0.1:", httpPort),
		rootPEM: authority.GetRootCert(0).PEM(), rootFile: filepath.Join(dir, "root.pem"),
	}
	must.Do(os.WriteFile(p.rootFile, p.rootPEM, 0o600))
	must.Do(os.WriteFile(filepath.Join(dir, "https.pem"),
		pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw}), 0o600))
	p.brokerFlags = fmt.Sprintf(
		"--domain %s --acme-ca %s/dir --acme-ca-root %s/https.pem --listen %s --http-listen 127.0.0.1:%d",
		strings.ToUpper(domain), server.URL, dir, p.address, httpPort)
	return p
}

func startDNS(t *testing.T) string {
	listener := must.Get(net.Listen("tcp", "127.0.0.1:0"))
	started := make(chan struct{})
	server := &dns.Server{Listener: listener, NotifyStartedFunc: func() { close(started) },
		Handler: dns.HandlerFunc(func(w dns.ResponseWriter, query *dns.Msg) {
			answer := new(dns.Msg).SetReply(query)
			if question := query.Question[0]; question.Qtype == dns.TypeA {
				answer.Answer = []dns.RR{must.Get(dns.NewRR(question.Name + " 60 IN A 127.0.0.1"))}
			}
			_ = w.WriteMsg(answer)
		})}
	done := testbed.Async(server.ActivateAndServe)
	check.Receive(t, started)
	t.Cleanup(func() {
		must.Do(server.Shutdown())
		must.Do(check.Receive(t, done))
	})
	return listener.Addr().String()
}

// client trusts only the CA, and finds the domain on loopback.
func (p *pebble) client(t *testing.T, token string) testbed.Client {
	c := testbed.Client{T: t, HTTP: testbed.NewHTTPClient(t, p.rootPEM),
		URL: "https://" + strings.Replace(p.address, "127.0.0.1", domain, 1), Token: token}
	c.HTTP.Transport.(*http.Transport).DialContext = func(ctx context.Context, network, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, network, p.address)
	}
	return c
}

// serial is that of the certificate being served, or "".
func (p *pebble) serial() string {
	conn, err := tls.Dial("tcp", p.address, &tls.Config{ServerName: domain, InsecureSkipVerify: true})
	if err != nil {
		return ""
	}
	defer conn.Close()
	return conn.ConnectionState().PeerCertificates[0].SerialNumber.String()
}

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
	p := newPebble(t, 0)
	proxy, tunnels := newConnectProxy(t, p.address)
	m := testbed.NewMachine(t)
	broker, _ := m.Serve(p.brokerFlags)
	c := p.client(t, m.NewToken("all"))
	check.Eventually(t, "a certificate", func() bool { return c.Get("/readyz").Status == 200 })
	check.Equal(t, "protocol", c.Get("/healthz").Protocol, "HTTP/2.0")

	scraped := m.Sh(`cd "$NEXUS_DATA_DIR/run" && curl -sSf --unix-socket nexusd.sock http://localhost/metrics`)
	check.Contains(t, scraped, `nexusd_certificate_expiry_timestamp_seconds{source="acme"}`)

	redirect := testbed.Client{T: t, HTTP: testbed.NewHTTPClient(t, nil), URL: p.plainURL}.Get("/mcp?a=b",
		"Host", "elsewhere.example")
	check.Equal(t, "redirect",
		fmt.Sprint(redirect.Status, " ", redirect.Header.Get("Location")), "308 "+c.URL+"/mcp?a=b")

	// The node finds the domain through its proxy variable, and trusts the CA as a system root.
	m.Env = append(m.Env, "HTTPS_PROXY="+proxy, "SSL_CERT_FILE="+p.rootFile)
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

	serial := p.serial()
	broker.Stop(syscall.SIGKILL)
	m.Serve(p.brokerFlags)
	check.Equal(t, "after a restart", p.serial(), serial)
}

func TestAnAgeingCertificateIsRenewed(t *testing.T) {
	t.Parallel()
	const life = 3
	p := newPebble(t, life)
	m := testbed.NewMachine(t)
	broker, _ := m.Serve(p.brokerFlags)
	broker.Output.Await(t, "certificate obtained successfully")
	check.Eventually(t, "a certificate", func() bool { return p.serial() != "" })
	first := p.serial()
	check.Equal(t, "exit status", broker.Stop(syscall.SIGTERM), 0)

	// A running broker looks every ten minutes, and a starting one at once.
	time.Sleep(life * time.Second)
	m.Serve(p.brokerFlags)
	check.Eventually(t, "a new certificate", func() bool {
		serial := p.serial()
		return serial != "" && serial != first
	})
}

func TestTheFirstCertificateComesOnceItsStorageIsMended(t *testing.T) {
	t.Parallel()
	p := newPebble(t, 0)
	m := testbed.NewMachine(t)
	m.Sh(`mkdir -p -m 700 "$NEXUS_DATA_DIR" && touch "$NEXUS_DATA_DIR/acme"`)
	broker, _ := m.Serve(p.brokerFlags)
	broker.Output.Await(t, "the broker will try again")
	m.Sh(`rm "$NEXUS_DATA_DIR/acme"`)
	check.Eventually(t, "a certificate", func() bool { return p.serial() != "" })
}
