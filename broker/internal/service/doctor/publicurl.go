package doctor

import (
	"bytes"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"slices"
	"time"

	"github.com/nexusd/nexusd/broker/internal/service/members"
	"github.com/nexusd/nexusd/internal/diag"
)

// urlChecker reaches the broker by its public URL, as a client or a node would.
type urlChecker struct {
	*Doctor
	probe *probe
	route diag.Route
	// own has the certificates that this broker and the other members serve.
	own [][]byte
	// client accepts the certificate that was found at the URL, whatever is wrong with it.
	client *http.Client
}

func (d *Doctor) checkPublicURL(ctx context.Context, p *probe, brokers []members.Info, wait time.Duration) findings {
	route := diag.Route{URL: publicURL(d.Network), Resolver: d.Resolver, Wait: wait}
	c := &urlChecker{Doctor: d, probe: p, route: route}
	if leaf, _ := d.Network.Certificate(); leaf != nil {
		c.own = append(c.own, leaf.Raw)
	}
	for _, m := range brokers {
		c.own = append(c.own, m.Report.Certificate)
	}
	found := c.run(ctx)
	order := []diag.Check{
		diag.DNS, diag.Port, diag.TLS, urlCheck, proxyCheck, oauthCheck, diag.WebSocket, streamCheck, uploadCheck,
		diag.UDP,
	}
	found = append(found, diag.Blocked(order[len(found):]...)...)
	if resolved := found[0].Level == diag.OK; resolved && c.Network.Redirects {
		found = slices.Insert(found, 1, checkChallengePort(ctx, c.route, "80"))
	}
	return found
}

// run stops at the first failure that blocks the later checks.
func (c *urlChecker) run(ctx context.Context) (found findings) {
	passes := func(finding diag.Finding) bool {
		found = append(found, finding)
		return finding.Level != diag.Fail
	}
	if !passes(c.route.Resolve(ctx)) || !passes(c.connect(ctx)) {
		return found
	}
	leaf, secured := c.handshake(ctx)
	if !passes(secured) && leaf == nil {
		return found
	}
	c.client = c.route.Client(c.trustOnly(leaf))
	arrival, reached := c.checkArrival(ctx)
	found = append(found, reached)
	if arrival == nil {
		return found
	}
	return append(found,
		c.checkProxy(ctx, arrival, c.isOwn(leaf)), c.checkOAuth(ctx), c.checkWebSocket(ctx), c.checkStream(ctx),
		c.checkUpload(ctx), c.checkUDP(ctx))
}

func (c *urlChecker) connect(ctx context.Context) diag.Finding {
	const fix = "Open that port in each firewall, and have a proxy or the router forward it to %s, where the broker " +
		"listens. If other machines do get through, the router only fails to loop back: give the name this server's " +
		"own address in /etc/hosts."
	return c.route.Connect(ctx, fmt.Sprintf(fix, c.Network.Addr))
}

func (c *urlChecker) isOwn(leaf *x509.Certificate) bool {
	return leaf != nil && slices.ContainsFunc(c.own, func(own []byte) bool { return bytes.Equal(own, leaf.Raw) })
}

func (c *urlChecker) handshake(ctx context.Context) (*x509.Certificate, diag.Finding) {
	roots, err := x509.SystemCertPool()
	if err != nil {
		roots = x509.NewCertPool()
	}
	roots.AppendCertsFromPEM([]byte(c.Network.OwnCA))
	trust := &tls.Config{MinVersion: tls.VersionTLS12, RootCAs: roots}
	trusted := true
	unknownCA := func(issuer string) diag.Finding {
		trusted = false
		return diag.TLS.Warned("Serve the whole chain (fullchain.pem, not cert.pem). "+
			"With a private CA, each client must trust it, and nodes pair with --ca-pin.",
			"The certificate is from %.200q, which this machine does not trust.", issuer)
	}
	leaf, finding := c.route.Handshake(ctx, trust, "Renew it in the proxy or CDN that serves it.", unknownCA)
	// checkCertificate reports on the dates of the broker's own certificate.
	if c.isOwn(leaf) && trusted && leaf.VerifyHostname(c.route.URL.Hostname()) == nil {
		return leaf, diag.TLS.Passed("The public URL shows the broker's own certificate.")
	}
	return leaf, finding
}

// trustOnly lets the later checks go on past a bad certificate. They send no credential. Each member of a
// cluster may show its own.
func (c *urlChecker) trustOnly(leaf *x509.Certificate) *tls.Config {
	return &tls.Config{
		MinVersion:         tls.VersionTLS12,
		InsecureSkipVerify: true, //nolint:gosec // the handshake check has examined this very certificate
		VerifyConnection: func(state tls.ConnectionState) error {
			if shown := state.PeerCertificates[0]; !shown.Equal(leaf) && (!c.isOwn(leaf) || !c.isOwn(shown)) {
				return errors.New("another certificate is shown than a moment ago")
			}
			return nil
		},
	}
}

func (c *urlChecker) checkUDP(ctx context.Context) diag.Finding {
	own, source := c.Network.Certificate()
	switch {
	case source == diag.NoTLS:
		return diag.UDP.Skipped("QUIC needs a broker that serves TLS itself. Nodes use TCP.")
	case !c.Network.QUIC:
		return diag.UDP.Warned(
			"Stop the program that holds that port, and restart the broker. Nodes use TCP meanwhile.",
			"The broker could not listen on UDP %s, so it serves no QUIC.", c.Network.Addr)
	}
	return c.route.QUIC(ctx, c.trustOnly(own))
}

// checkChallengePort only warns, since the CA can also validate on port 443.
func checkChallengePort(ctx context.Context, route diag.Route, port string) diag.Finding {
	const fix = "Open that port, and forward it to --http-listen. " +
		"Without it, certificates depend on the CA's reaching port 443, and http:// links lead nowhere."
	public := route.URL.String()
	route.URL = &url.URL{Scheme: "http", Host: net.JoinHostPort(route.URL.Hostname(), port)}
	connected := route.Connect(ctx, fix)
	if connected.Level == diag.Fail {
		return challengeCheck.Warned(fix, "%s", connected.Summary)
	}
	resp, err := send(ctx, route.Client(nil), http.MethodGet, route.URL.String(), nil)
	if err != nil {
		return challengeCheck.Warned(fix, "Port %s does not answer HTTP: %s.", port, diag.Cause(err))
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusPermanentRedirect || resp.Header.Get("Location") != public+"/" {
		return challengeCheck.Warned(fix, "Another server answers on port %s.", port)
	}
	return challengeCheck.Passed("Port %s takes the CA's challenges, and redirects the rest.", port)
}
