// Package pebble runs an ACME certificate authority on loopback, for which every name is 127.0.0.1.
package pebble

import (
	"context"
	"crypto/tls"
	"encoding/pem"
	"fmt"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/letsencrypt/pebble/v2/ca"
	"github.com/letsencrypt/pebble/v2/db"
	"github.com/letsencrypt/pebble/v2/va"
	"github.com/letsencrypt/pebble/v2/wfe"
	"github.com/miekg/dns"

	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

const domain = "broker.test"

// CA is a running authority.
type CA struct {
	// It sends TLS-ALPN challenges to TLSAddress, and HTTP challenges to HTTPAddress.
	TLSAddress, HTTPAddress string
	// RootFile has the root of its certificates.
	RootFile string
	// Paused holds its requests back while it is locked.
	Paused sync.RWMutex
	// Issued counts the orders that were finalized.
	Issued atomic.Int32

	flags string
}

// New starts a CA whose certificates last so many seconds, or years for 0.
func New(t *testing.T, certificateSeconds uint64) *CA {
	httpPort, tlsPort, dir := testbed.FreePort(), testbed.FreePort(), t.TempDir()
	p := &CA{
		TLSAddress: fmt.Sprint("127.0.0.1:", tlsPort), HTTPAddress: fmt.Sprint("127.0.0.1:", httpPort),
		RootFile: filepath.Join(dir, "root.pem"),
	}
	logger := log.New(check.NewTranscript(t, "pebble"), "", 0)
	store := db.NewMemoryStore()
	authority := ca.New(logger, store, "", "ecdsa", 0, 1,
		map[string]ca.Profile{"default": {ValidityPeriod: certificateSeconds}})
	validator := va.New(logger, httpPort, tlsPort, false, startDNS(t), store)
	frontEnd := wfe.New(logger, store, validator, authority, []string{"pebble.test"}, false, false, 0, 0)
	routes := frontEnd.Handler()
	server := httptest.NewTLSServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		p.Paused.RLock()
		defer p.Paused.RUnlock()
		if strings.HasPrefix(r.URL.Path, "/finalize-order/") {
			p.Issued.Add(1)
		}
		routes.ServeHTTP(w, r)
	}))
	t.Cleanup(server.Close)

	must.Do(os.WriteFile(p.RootFile, authority.GetRootCert(0).PEM(), 0o600))
	must.Do(os.WriteFile(filepath.Join(dir, "https.pem"),
		pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw}), 0o600))
	p.flags = fmt.Sprintf("--domain %s --acme-ca %s/dir --acme-ca-root %s/https.pem",
		strings.ToUpper(domain), server.URL, dir)
	return p
}

// Flags are those of a broker that asks this CA, and listens at these addresses.
func (p *CA) Flags(tlsAddress, httpAddress string) string {
	return fmt.Sprintf("%s --listen %s --http-listen %s", p.flags, tlsAddress, httpAddress)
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

// Client trusts only the CA, and finds the domain at TLSAddress.
func (p *CA) Client(t *testing.T, token string) testbed.Client {
	c := testbed.Client{T: t, HTTP: testbed.NewHTTPClient(t, must.Get(os.ReadFile(p.RootFile))),
		URL: "https://" + strings.Replace(p.TLSAddress, "127.0.0.1", domain, 1), Token: token}
	c.HTTP.Transport.(*http.Transport).DialContext = func(ctx context.Context, network, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, network, p.TLSAddress)
	}
	return c
}

// Serial is that of the certificate being served at an address, or "".
func Serial(address string) string {
	conn, err := tls.Dial("tcp", address, &tls.Config{ServerName: domain, InsecureSkipVerify: true})
	if err != nil {
		return ""
	}
	defer conn.Close()
	return conn.ConnectionState().PeerCertificates[0].SerialNumber.String()
}
