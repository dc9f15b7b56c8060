package diag

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/nexusd/nexusd/internal/wire"
)

// maxAddresses bounds those of one name that are tried.
const maxAddresses = 8

// Resolver is the part of a net.Resolver that the checks use.
type Resolver interface {
	LookupNetIP(ctx context.Context, network, host string) ([]netip.Addr, error)
}

// Route is the network path to a broker, which is checked step by step: Resolve, Connect, and then the rest.
type Route struct {
	URL *url.URL
	// Proxy, if set, is the HTTP proxy that is dialled instead of the URL's host.
	Proxy *url.URL
	// Resolver defaults to the system's.
	Resolver Resolver
	Wait     time.Duration

	addresses []netip.Addr
	reached   netip.Addr // the first that took a connection
}

func (r *Route) firstHop() *url.URL { return cmp.Or(r.Proxy, r.URL) }

func (r *Route) port() string {
	const socksPort = "1080"
	return cmp.Or(r.firstHop().Port(), map[string]string{"http": "80", "https": "443"}[r.firstHop().Scheme], socksPort)
}

func (r *Route) address() string { return net.JoinHostPort(r.reached.String(), r.port()) }

// Resolve looks the host up.
func (r *Route) Resolve(ctx context.Context) Finding {
	host := r.firstHop().Hostname()
	if address, err := netip.ParseAddr(host); err == nil {
		r.addresses = []netip.Addr{address}
		return DNS.Passed("%s is an address, and needs no look-up.", host)
	}
	ctx, cancel := context.WithTimeout(ctx, StepTimeout(r.Wait))
	defer cancel()
	found, err := cmp.Or[Resolver](r.Resolver, net.DefaultResolver).LookupNetIP(ctx, "ip", host)
	failure, _ := errors.AsType[*net.DNSError](err)
	switch {
	case err != nil && (failure == nil || !failure.IsNotFound):
		return DNS.Failed("Check this machine's network and its DNS servers.", "%s cannot be looked up: %v.", host, err)
	case len(found) == 0:
		return DNS.Failed("Check its spelling, and give it an A or AAAA record with the server's address.",
			"DNS has no address for %s.", host)
	}
	var texts []string
	for _, address := range found[:min(len(found), maxAddresses)] {
		r.addresses = append(r.addresses, address.Unmap())
		texts = append(texts, address.Unmap().String())
	}
	return DNS.Passed("%s is %s.", host, strings.Join(texts, ", "))
}

// Connect tries every address, since a client may pick any. open is the fix if none answers.
func (r *Route) Connect(ctx context.Context, open string) Finding {
	failures := make([]error, len(r.addresses))
	dialer := net.Dialer{Timeout: StepTimeout(r.Wait)}
	var dials sync.WaitGroup
	for i, address := range r.addresses {
		dials.Go(func() {
			conn, err := dialer.DialContext(ctx, "tcp", net.JoinHostPort(address.String(), r.port()))
			failures[i] = err
			if err == nil {
				_ = conn.Close() // never used
			}
		})
	}
	dials.Wait()
	r.reached = netip.Addr{}
	var all, dead []string
	for i, err := range failures {
		if err == nil {
			r.reached = cmp.Or(r.reached, r.addresses[i])
			continue
		}
		all = append(all, fmt.Sprintf("%s (%s)", r.addresses[i], Cause(err)))
		// A machine without IPv6 learns nothing about an AAAA record.
		if !errors.Is(err, syscall.ENETUNREACH) && !errors.Is(err, syscall.EADDRNOTAVAIL) {
			dead = append(dead, all[len(all)-1])
		}
	}
	switch {
	case !r.reached.IsValid() && r.Proxy != nil:
		return Port.Failed("Start that proxy, or correct HTTPS_PROXY.",
			"The HTTP proxy takes no connection on TCP port %s of %s.", r.port(), strings.Join(all, ", "))
	case !r.reached.IsValid():
		return Port.Failed(open, "No connection to TCP port %s of %s.", r.port(), strings.Join(all, ", "))
	case len(dead) > 0 && !wire.IsLoopback(r.firstHop().Hostname()):
		return Port.Warned("Remove the DNS record of each such address, or open the port there too.",
			"TCP port %s is open on %s, but not on %s.", r.port(), r.reached, strings.Join(dead, ", "))
	case r.Proxy != nil:
		return Port.Passed("The HTTP proxy at %s takes connections.", r.address())
	}
	return Port.Passed("%s takes connections.", r.address())
}

// Cause is what went wrong, without the layers that only repeat the address, or hold a secret path.
func Cause(err error) string {
	if timeout, ok := errors.AsType[net.Error](err); ok && timeout.Timeout() {
		return "no answer in time"
	}
	if errno, ok := errors.AsType[syscall.Errno](err); ok {
		return errno.Error()
	}
	if request, ok := errors.AsType[*url.Error](err); ok {
		err = request.Err
	}
	return fmt.Sprintf("%.300s", strings.TrimSuffix(err.Error(), "."))
}

// PassUpgrades is the fix for a proxy that lets no WebSocket through.
const PassUpgrades = `Let the proxy in front of the broker pass WebSockets. In nginx: "proxy_http_version 1.1; ` +
	`proxy_set_header Upgrade $http_upgrade; proxy_set_header Connection $http_connection;"`

// Client makes its requests to the address that Connect has reached, and follows no redirect.
func (r *Route) Client(trust *tls.Config) *http.Client {
	return &http.Client{CheckRedirect: wire.NoRedirects, Timeout: StepTimeout(r.Wait), Transport: &http.Transport{
		Proxy: http.ProxyURL(r.Proxy), TLSClientConfig: trust, DisableKeepAlives: true,
		TLSHandshakeTimeout: StepTimeout(r.Wait), ExpectContinueTimeout: r.Wait,
		DialContext: func(ctx context.Context, network, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, network, r.address())
		},
	}}
}

// Handshake checks the certificate at the URL, and returns it even if it is refused. It sends no
// credential. renew is the fix for an old certificate, and unknownCA the finding for an untrusted one.
func (r *Route) Handshake(
	ctx context.Context, trust *tls.Config, renew string, unknownCA func(issuer string) Finding,
) (*x509.Certificate, Finding) {
	if r.URL.Scheme != "https" {
		return nil, TLS.Skipped("The URL is plain HTTP, on loopback.")
	}
	req, err := http.NewRequestWithContext(ctx, http.MethodHead, r.URL.String()+"/healthz", nil)
	var resp *http.Response
	if err == nil {
		resp, err = r.Client(trust).Do(req)
	}
	if err == nil {
		defer resp.Body.Close()
		return resp.TLS.PeerCertificates[0], TLS.Lifetime(resp.TLS.PeerCertificates[0], renew)
	}
	refused, ok := errors.AsType[*tls.CertificateVerificationError](err)
	if !ok {
		return nil, TLS.Failed("Serve HTTPS on that port: start the broker with --domain, --tls-cert or "+
			"--self-signed, or give its proxy a certificate. "+
			"With --domain, handshakes fail until the CA has issued one.",
			"No HTTPS at %s: %s.", r.URL.Host, Cause(err))
	}
	leaf, host := refused.UnverifiedCertificates[0], r.URL.Hostname()
	if dates := TLS.Lifetime(leaf, renew); dates.Level == Fail {
		return leaf, dates
	}
	if err := leaf.VerifyHostname(host); err != nil {
		return leaf, TLS.Failed("Serve a certificate for "+host+", or point that name at the right server.",
			"The certificate is for another name: %s.", Cause(err))
	}
	return leaf, unknownCA(leaf.Issuer.String())
}

// QUIC makes a handshake, and leaves before it would have to show a token. UDP is optional, so it only warns.
func (r *Route) QUIC(ctx context.Context, trust *tls.Config) Finding {
	ctx, cancel := context.WithTimeout(ctx, r.Wait)
	defer cancel()
	trust = trust.Clone()
	trust.ServerName = r.URL.Hostname()
	session, address, err := wire.DialQUICAny(ctx, r.addresses, r.port(), trust) // as a node does
	if err != nil {
		return UDP.Warned("Open UDP port "+r.port()+" in each firewall and router on the way. "+
			"Only nodes with --transport quic need it, and they use TCP meanwhile.",
			"No QUIC handshake with %s: %s.", net.JoinHostPort(r.URL.Hostname(), r.port()), Cause(err))
	}
	_ = session.Close() // never used
	return UDP.Passed("%s answers QUIC.", address)
}
