package diag

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"net"
	"net/http"

	"github.com/nexusd/nexusd/internal/wire"
)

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

// Handshake judges the certificate at the URL, and returns it even if it is refused. It sends no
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
			"With --domain, handshakes fail until the CA has issued one.", "No HTTPS at %s: %s.", r.URL.Host,
			Cause(err))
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
	session, err := wire.DialQUIC(ctx, r.address(), trust)
	if err != nil {
		return UDP.Warned("Open UDP port "+r.port()+" in each firewall and router on the way. "+
			"Only nodes with --transport quic need it, and they use TCP meanwhile.",
			"No QUIC handshake with %s: %s.", r.address(), Cause(err))
	}
	_ = session.Close() // never used
	return UDP.Passed("%s answers QUIC.", r.address())
}
