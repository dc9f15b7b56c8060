package operations

import (
	"cmp"
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/netip"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/internal/diag"
)

// fakeResolver is a resolver that knows only its own names.
type fakeResolver map[string][]string

func (z fakeResolver) LookupNetIP(_ context.Context, _, host string) (addresses []netip.Addr, err error) {
	for _, text := range z[host] {
		addresses = append(addresses, netip.MustParseAddr(text))
	}
	if addresses == nil {
		err = &net.DNSError{Name: host, Err: "no such host", IsNotFound: true}
	}
	return addresses, err
}

var onLoopback = fakeResolver{domain: {"127.0.0.1"}}

const day = 24 * time.Hour

// certificateFor is valid between two times from now. With no issuer it signs itself.
func certificateFor(host string, from, until time.Duration, issuer *tls.Certificate) *tls.Certificate {
	key := must.Get(ecdsa.GenerateKey(elliptic.P256(), rand.Reader))
	template := &x509.Certificate{
		Subject: pkix.Name{CommonName: host}, DNSNames: []string{host}, NotBefore: time.Now().Add(from),
		NotAfter: time.Now().Add(until),
	}
	issuer = cmp.Or(issuer, &tls.Certificate{Leaf: template, PrivateKey: key})
	der := must.Get(x509.CreateCertificate(rand.Reader, template, issuer.Leaf, key.Public(), issuer.PrivateKey))
	return &tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key}
}

func saveCertificate(dir string, pair *tls.Certificate) (certFile, keyFile string) {
	certFile = filepath.Join(dir, "cert.pem")
	keyFile = filepath.Join(dir, "key.pem")
	for path, block := range map[string]*pem.Block{
		certFile: {Type: "CERTIFICATE", Bytes: pair.Certificate[0]},
		keyFile:  {Type: "PRIVATE KEY", Bytes: must.Get(x509.MarshalPKCS8PrivateKey(pair.PrivateKey))},
	} {
		must.Do(os.WriteFile(path+".new", pem.EncodeToMemory(block), 0o600))
		must.Do(os.Rename(path+".new", path))
	}
	return certFile, keyFile
}

// proxiedBroker is a reverse proxy that ends TLS at a broker's public URL, and whose faults a test chooses.
type proxiedBroker struct {
	*testbed.Broker
	publicURL string
	ca        tls.Certificate
	fault     atomic.Pointer[proxyFault]
}

// proxyFault is what is wrong with a reverse proxy. The zero value is no fault.
type proxyFault struct {
	certificate *tls.Certificate
	// request changes what is passed on.
	request func(*httputil.ProxyRequest)
	// answer may answer in the broker's place.
	answer func(w http.ResponseWriter, r *http.Request, broker http.Handler)
}

func newProxiedBroker(t *testing.T, trusted ...string) *proxiedBroker {
	testbed.NeedsOneBroker(t, "it puts a faulty proxy of its own in front of the listener")
	b := &proxiedBroker{}
	server := httptest.NewUnstartedServer(nil)
	b.publicURL = "https://" + strings.Replace(server.Listener.Addr().String(), "127.0.0.1", domain, 1)
	b.Broker = testbed.NewBroker(t, func(c *broker.Config) {
		c.PublicURL = b.publicURL
		c.TrustedProxies = trusted
		c.Resolver = onLoopback
	})
	b.ca = must.Get(tls.LoadX509KeyPair(filepath.Join(b.Config.DataDir, "tls", "ca.pem"),
		filepath.Join(b.Config.DataDir, "tls", "ca.key")))
	b.fault.Store(&proxyFault{})
	valid := certificateFor(domain, -day, 89*day, &b.ca)
	quiet := log.New(io.Discard, "", 0)
	behind := &tls.Config{RootCAs: b.RootCAs()}
	proxy := &httputil.ReverseProxy{ErrorLog: quiet,
		Transport: &http.Transport{TLSClientConfig: behind, DisableKeepAlives: true},
		Rewrite: func(r *httputil.ProxyRequest) {
			r.SetURL(must.Get(url.Parse(b.URL)))
			r.SetXForwarded()
			r.Out.Host = r.In.Host
			if b.fault.Load().request != nil {
				b.fault.Load().request(r)
			}
		}}
	server.Config.ErrorLog = quiet
	server.Config.Handler = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if answer := b.fault.Load().answer; answer != nil {
			answer(w, r, proxy)
		} else {
			proxy.ServeHTTP(w, r)
		}
	})
	server.TLS = &tls.Config{GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) {
		return cmp.Or(b.fault.Load().certificate, valid), nil
	}}
	server.StartTLS()
	t.Cleanup(server.Close)
	return b
}

func dropping(headers ...string) proxyFault {
	return proxyFault{request: func(r *httputil.ProxyRequest) {
		for _, header := range headers {
			r.Out.Header.Del(header)
		}
	}}
}

// refusing answers with status where it applies.
func refusing(status int, applies func(*http.Request) bool) proxyFault {
	return proxyFault{answer: func(w http.ResponseWriter, r *http.Request, broker http.Handler) {
		if applies(r) {
			w.WriteHeader(status)
		} else {
			broker.ServeHTTP(w, r)
		}
	}}
}

func always(*http.Request) bool { return true }

// unflushed holds a response back until its end.
type unflushed struct{ http.ResponseWriter }

// problems lists a report's warnings and failures, as "level check".
func problems(t *testing.T, report diag.Report, ignored ...diag.Check) string {
	t.Helper()
	var found []string
	failed := false
	for _, f := range report.Findings {
		isProblem := f.Level == diag.Warn || f.Level == diag.Fail
		check.Equal(t, "a fix for: "+f.Summary, f.Fix != "", isProblem)
		check.Lacks(t, f.Summary+f.Fix, "%!", "/probe/")
		failed = failed || f.Level == diag.Fail
		if isProblem && !slices.Contains(ignored, f.Check) {
			found = append(found, string(f.Level)+" "+string(f.Check))
		}
	}
	check.Equal(t, "ok", report.OK, !failed)
	return strings.Join(found, ", ")
}

// reported is all that a report has from one check.
func reported(report diag.Report, check diag.Check) (text string) {
	for _, f := range report.Findings {
		if f.Check == check {
			text += string(f.Level) + ": " + f.Summary + " " + f.Fix + "\n"
		}
	}
	return text
}
