package api

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/nexusd/nexusd/internal/wire"
)

// Remote is a broker that a Client reaches over the network.
type Remote struct {
	URL *url.URL
	// Token is the credential of "nexusd login". It goes with the requests for /v1.
	Token string
	// BeforeChange, if set, is called before each request that may change something.
	BeforeChange func()

	transport *http.Transport
}

// NewRemote returns the broker at address. It speaks HTTP/1.1, which a WebSocket needs.
func NewRemote(address *url.URL, trusted *tls.Config) *Remote {
	return &Remote{URL: address, transport: &http.Transport{
		Proxy: http.ProxyFromEnvironment, DialContext: (&net.Dialer{Timeout: 10 * time.Second}).DialContext,
		TLSClientConfig: trusted, TLSHandshakeTimeout: 10 * time.Second, IdleConnTimeout: 5 * time.Second,
		DisableCompression: true, ExpectContinueTimeout: time.Minute,
	}}
}

// RoundTrip sends a request to the broker, whatever host it names. A redirect to another address is an error, and so
// is the answer of a proxy that cannot reach the broker.
func (r *Remote) RoundTrip(req *http.Request) (*http.Response, error) {
	req = req.Clone(req.Context())
	req.URL.Scheme, req.URL.Host, req.Host = r.URL.Scheme, r.URL.Host, ""
	if r.Token != "" && strings.HasPrefix(req.URL.Path, "/v1/") {
		req.Header.Set("Authorization", "Bearer "+r.Token)
	}
	reads := (req.Method == http.MethodGet || req.Method == http.MethodHead) && req.Header.Get("Upgrade") == ""
	if r.BeforeChange != nil && !reads {
		r.BeforeChange()
	}
	resp, err := r.transport.RoundTrip(req)
	if err != nil {
		return nil, r.explain(err)
	}
	if err := r.checkAnswered(resp); err != nil {
		_ = resp.Body.Close() // it is not wanted
		return nil, err
	}
	return resp, nil
}

func (r *Remote) explain(err error) error {
	_, untrusted := errors.AsType[x509.UnknownAuthorityError](err)
	_, plain := errors.AsType[tls.RecordHeaderError](err)
	switch {
	case untrusted && r.transport.TLSClientConfig.RootCAs != nil:
		return fmt.Errorf(`cannot trust %s: its certificate is not from the CA that your login pinned; if its admin `+
			`has changed that, run "nexusd logout --force" and log in again`, r.URL)
	case untrusted:
		return fmt.Errorf(`cannot trust %s: %w; if it is self-signed, run the "nexusd login" that `+
			`"nexusd whoami" prints on its host, which has --ca-pin`, r.URL, err)
	case plain && wire.IsLoopback(r.URL.Hostname()):
		return fmt.Errorf(`%s does not speak HTTPS; run "nexusd login http://%s"`, r.URL.Host, r.URL.Host)
	}
	return fmt.Errorf("the request to %s failed: %w", r.URL, err)
}

// checkAnswered refuses a response that came from something in front of the broker.
func (r *Remote) checkAnswered(resp *http.Response) error {
	if to, err := resp.Location(); err == nil && resp.StatusCode/100 == 3 &&
		(to.Scheme != r.URL.Scheme || to.Host != r.URL.Host) {
		return fmt.Errorf(`%s redirects to %.100q, where nexusd does not follow; if that is the broker, `+
			`give it to "nexusd login"`, r.URL, to.Scheme+"://"+to.Host)
	}
	if resp.StatusCode >= http.StatusBadGateway && resp.Header.Get("Content-Type") != "application/json" {
		return fmt.Errorf("the proxy at %s cannot reach the broker: it answered %d", r.URL, resp.StatusCode)
	}
	return nil
}
