package operations

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

func TestHostAndOriginAreChecked(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t, func(c *broker.Config) { c.PublicURL = "https://Nexus.Example.com:443/" })
	check.Equal(t, "endpoint", b.NewPairingCode().Endpoint, "https://nexus.example.com")
	for headers, status := range map[string]int{
		"Host nexus.example.com": 200, "Host NEXUS.example.com.:8443": 200, "Host localhost:1": 200,
		"Host [::1]:2": 200, "Host evil.example": 403, "Host localhost.evil.example": 403,
		"Host nexus.example.com.evil.example": 403, "Host evil.example X-Forwarded-Host nexus.example.com": 403,
		"Host nexus.example.com X-Forwarded-Host evil.example": 200,

		"Origin https://nexus.example.com": 200, "Origin http://localhost:6274": 200,
		"Origin https://evil.example": 403, "Origin null": 403, "Origin http://nexus.example.com": 403,
		"Origin https://nexus.example.com:444":                403,
		"Origin http://localhost:6274 Host nexus.example.com": 403,
	} {
		check.Equal(t, headers, b.PostMCP(testbed.RPC("1", "ping", "{}"), strings.Fields(headers)...).Status, status)
		check.Equal(t, headers+" on /v1",
			b.WithToken(testbed.APIToken).Get("/v1/nodes", strings.Fields(headers)...).Status, status)
	}
	for _, name := range []string{"nexus.example.com", "localhost", "::1"} {
		config := &tls.Config{ServerName: name, RootCAs: b.RootCAs()}
		must.Do(must.Get(tls.Dial("tcp", b.Config.Listen, config)).Close())
	}
}

func TestForwardedHeadersCountOnlyFromTrustedProxies(t *testing.T) {
	testbed.NeedsOneBroker(t, "it plays the proxy in front of the listener")
	t.Parallel()
	b := testbed.NewBroker(t, func(c *broker.Config) {
		c.SelfSigned = false
		c.PublicURL = "https://nexus.example.com"
		c.TrustedProxies = []string{
			"127.0.0.1", " 10.0.0.0/8",
		}
	})
	check.Equal(t, "a proxy that rewrites Host",
		b.Get("/healthz", "Host", "backend:18777", "X-Forwarded-Host", "nexus.example.com").Status, 200)
	check.Equal(t, "a foreign host through it", b.Get("/healthz", "X-Forwarded-Host", "evil.example").Status, 403)

	guess := func(forwarded string) int {
		return b.Do(http.MethodPost,
			"/v1/nodes/pair", testbed.PairRequest("guess", "x"), "X-Forwarded-For", forwarded).Status
	}
	forged := 0
	check.Eventually(t, "the client to be limited, whatever it puts on the left", func() bool {
		forged++
		return guess(fmt.Sprintf("198.51.100.%d, 192.0.2.7:4711, 10.1.1.1", forged%250)) == 429
	})
	check.Equal(t, "another client", guess("192.0.2.8"), 401)
	check.Contains(t, b.Log.String(), `"from":"192.0.2.7"`)

	b.NewNode("n", testbed.WithTools(mock.Echo)) // over plain HTTP on loopback
	b.Call("echo", `{"node_id":"n"}`).Text(t)
	check.Contains(t, b.WithToken(b.Pair("m", b.URL).Token).Get("/v1/nodes/link").Body, "pass WebSockets")
}

func TestAnAnonymousClientCannotHoldAConnectionWithAnUnsentBody(t *testing.T) {
	testbed.NeedsOneBroker(t, "it is about the listener's own connections")
	t.Parallel()
	b := testbed.NewBroker(t, func(c *broker.Config) { c.SelfSigned = false })
	conn := must.Get(net.Dial("tcp", b.Config.Listen))
	defer conn.Close()
	fmt.Fprint(conn, "POST /mcp HTTP/1.1\r\nHost: localhost\r\nContent-Length: 100\r\n\r\n")
	must.Do(conn.SetDeadline(time.Now().Add(check.Timeout)))
	check.Contains(t, string(must.Get(io.ReadAll(conn))), "401 Unauthorized")
}

func TestCertificateFilesAreReadAgainWhenTheyChange(t *testing.T) {
	testbed.NeedsOneBroker(t, "it is about the listener's own certificate")
	t.Parallel()
	// Two self-signed brokers leave two pairs of files behind.
	var pairs [2]string
	for i := range pairs {
		pairs[i] = filepath.Join(testbed.NewBroker(t).Config.DataDir, "tls")
	}
	dir := t.TempDir()
	install := func(pair int, file string) {
		must.Do(os.WriteFile(filepath.Join(dir, "new"), must.Get(os.ReadFile(filepath.Join(pairs[pair], file))), 0o600))
		must.Do(os.Rename(filepath.Join(dir, "new"), filepath.Join(dir, file)))
	}
	install(0, "ca.pem")
	install(0, "ca.key")
	b := testbed.NewBroker(t, func(c *broker.Config) {
		c.SelfSigned = false
		c.TLSCert = filepath.Join(dir, "ca.pem")
		c.TLSKey = filepath.Join(dir, "ca.key")
	})
	serves := func(pair int) bool {
		conn := must.Get(tls.Dial("tcp", b.Config.Listen, &tls.Config{InsecureSkipVerify: true}))
		defer conn.Close()
		block, _ := pem.Decode(must.Get(os.ReadFile(filepath.Join(pairs[pair], "ca.pem"))))
		return conn.ConnectionState().PeerCertificates[0].Equal(must.Get(x509.ParseCertificate(block.Bytes)))
	}
	check.Equal(t, "at first", serves(0), true)
	install(1, "ca.pem")
	check.Equal(t, "halfway through a renewal", serves(0), true)
	install(1, "ca.key")
	check.Equal(t, "after it", serves(1), true)
}

func TestABrokerWhoseUDPPortIsTakenStillServes(t *testing.T) {
	testbed.NeedsOneBroker(t, "it is about the listener's own port")
	t.Parallel()
	address := fmt.Sprint("127.0.0.1:", testbed.FreePort())
	taken := must.Get(net.ListenPacket("udp", address))
	defer taken.Close()
	b := testbed.NewBroker(t, func(c *broker.Config) { c.Listen = address })
	b.Transport = "quic"
	b.Pair("n", b.URL).Start(testbed.WithTools(mock.Echo)).AwaitLink("tcp")
	check.Contains(t, b.Log.String(), "cannot serve QUIC")
}
