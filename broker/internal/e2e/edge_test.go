package e2e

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
)

func TestHostAndOriginAreChecked(t *testing.T) {
	t.Parallel()
	w := newWorld(t, func(c *broker.Config) { c.PublicURL = "https://Nexus.Example.com:443/" })
	equal(t, "endpoint", w.newCode().Endpoint, "https://nexus.example.com")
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
		equal(t, headers, w.post(rpc("1", "ping", "{}"), strings.Fields(headers)...).status, status)
		equal(t, headers+" on /v1", w.as(apiToken).get("/v1/nodes", strings.Fields(headers)...).status, status)
	}
	for _, name := range []string{"nexus.example.com", "localhost", "::1"} {
		config := &tls.Config{ServerName: name, RootCAs: w.http.Transport.(*http.Transport).TLSClientConfig.RootCAs}
		must(value(tls.Dial("tcp", w.config.Listen, config)).Close())
	}
}

func TestForwardedHeadersCountOnlyFromTrustedProxies(t *testing.T) {
	t.Parallel()
	w := newWorld(t, func(c *broker.Config) {
		c.SelfSigned, c.PublicURL, c.TrustedProxies = false, "https://nexus.example.com", []string{
			"127.0.0.1", " 10.0.0.0/8",
		}
	})
	equal(t, "a proxy that rewrites Host",
		w.get("/healthz", "Host", "backend:18777", "X-Forwarded-Host", "nexus.example.com").status, 200)
	equal(t, "a foreign host through it", w.get("/healthz", "X-Forwarded-Host", "evil.example").status, 403)

	guess := func(forwarded string) int {
		return w.do(http.MethodPost, "/v1/nodes/pair", pairBody("guess", "x"), "X-Forwarded-For", forwarded).status
	}
	forged := 0
	eventually(t, "the client to be limited, whatever it puts on the left", func() bool {
		forged++
		return guess(fmt.Sprintf("198.51.100.%d, 192.0.2.7:4711, 10.1.1.1", forged%250)) == 429
	})
	equal(t, "another client", guess("192.0.2.8"), 401)
	contains(t, w.log.String(), `"from":"192.0.2.7"`)

	w.newNode("n", serving(echo)) // over plain HTTP on loopback
	w.call("echo", `{"node_id":"n"}`).text(t)
	contains(t, w.as(w.pair("m", w.url).Token).get("/v1/nodes/link").body, "pass WebSockets")
}

func TestAStrangerCannotHoldAConnectionWithAnUnsentBody(t *testing.T) {
	t.Parallel()
	w := newWorld(t, func(c *broker.Config) { c.SelfSigned = false })
	conn := value(net.Dial("tcp", w.config.Listen))
	defer conn.Close()
	fmt.Fprint(conn, "POST /mcp HTTP/1.1\r\nHost: localhost\r\nContent-Length: 100\r\n\r\n")
	must(conn.SetDeadline(time.Now().Add(timeout)))
	contains(t, string(value(io.ReadAll(conn))), "401 Unauthorized")
}

func TestCertificateFilesAreReadAgainWhenTheyChange(t *testing.T) {
	t.Parallel()
	// Two self-signed brokers leave two pairs of files behind.
	var pairs [2]string
	for i := range pairs {
		pairs[i] = filepath.Join(newWorld(t).config.DataDir, "tls")
	}
	dir := t.TempDir()
	install := func(pair int, file string) {
		must(os.WriteFile(filepath.Join(dir, "new"), value(os.ReadFile(filepath.Join(pairs[pair], file))), 0o600))
		must(os.Rename(filepath.Join(dir, "new"), filepath.Join(dir, file)))
	}
	install(0, "ca.pem")
	install(0, "ca.key")
	w := newWorld(t, func(c *broker.Config) {
		c.SelfSigned, c.TLSCert, c.TLSKey = false, filepath.Join(dir, "ca.pem"), filepath.Join(dir, "ca.key")
	})
	serves := func(pair int) bool {
		conn := value(tls.Dial("tcp", w.config.Listen, &tls.Config{InsecureSkipVerify: true}))
		defer conn.Close()
		block, _ := pem.Decode(value(os.ReadFile(filepath.Join(pairs[pair], "ca.pem"))))
		return conn.ConnectionState().PeerCertificates[0].Equal(value(x509.ParseCertificate(block.Bytes)))
	}
	equal(t, "at first", serves(0), true)
	install(1, "ca.pem")
	equal(t, "halfway through a renewal", serves(0), true)
	install(1, "ca.key")
	equal(t, "after it", serves(1), true)
}

func TestABrokerWhoseUDPPortIsTakenStillServes(t *testing.T) {
	t.Parallel()
	address := fmt.Sprint("127.0.0.1:", freePort())
	taken := value(net.ListenPacket("udp", address))
	defer taken.Close()
	w := newWorld(t, func(c *broker.Config) { c.Listen = address })
	w.transport = "quic"
	w.pair("n", w.url).launch(serving(echo)).awaitLink("tcp")
	contains(t, w.log.String(), "cannot serve QUIC")
}
