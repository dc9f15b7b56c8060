// Package doctor finds what is wrong with a broker, and says how to fix it. It
// contacts nothing but the broker's own public address and its nodes.
package doctor

import (
	"context"
	"crypto/x509"
	"net"
	"net/http"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/service/pluginhost"
	"github.com/nexusd/nexusd/internal/diag"
	"github.com/nexusd/nexusd/internal/fault"
)

const (
	brokerCheck      diag.Check = "broker"
	settingsCheck    diag.Check = "settings"
	listenCheck      diag.Check = "listen"
	certificateCheck diag.Check = "certificate"
	challengeCheck   diag.Check = "port-80"
	urlCheck         diag.Check = "public-url"
	oauthCheck       diag.Check = "oauth"
	streamCheck      diag.Check = "streams"
	uploadCheck      diag.Check = "uploads"
	proxyCheck       diag.Check = "proxy"
	diskCheck        diag.Check = "disk"
	pluginCheck      diag.Check = "plugins"
	nodeCheck        diag.Check = "nodes"
)

type findings = []diag.Finding

// Edge is the live state of the broker's listener.
type Edge interface {
	PublicURL() string
	Certificate() (*x509.Certificate, diag.CertificateSource)
	RenewalProblem() error
	TrustsEveryone() bool
}

// Network is how a running broker is reached.
type Network struct {
	Edge
	Addr net.Addr
	// OwnCA is a self-signed broker's CA, as PEM.
	OwnCA string
	// QUIC and Redirects report whether the UDP listener and the plain HTTP listener are open.
	QUIC, Redirects bool
	// Forwarded reports whether a trusted proxy named a request's source. Hops parses its X-Forwarded-For.
	Forwarded func(*http.Request) bool
	Hops      func(*http.Request) []netip.Addr
}

// Doctor examines the broker that it runs in.
type Doctor struct {
	Version, DataDir        string
	Network                 Network
	Fleet                   *fleet.Fleet
	Plugins                 *pluginhost.Host
	Audit                   *audit.Log
	MaxRequest, PluginQuota int64
	// Resolver defaults to the system's.
	Resolver diag.Resolver

	// probe belongs to the run in progress, and is nil between runs.
	probe atomic.Pointer[probe]
}

// Run makes every check, and changes nothing. wait bounds the checks whose only symptom is silence.
func (d *Doctor) Run(ctx context.Context, wait time.Duration) (diag.Report, error) {
	p := newProbe(ctx, d.Network)
	defer p.end()
	if !d.probe.CompareAndSwap(nil, p) {
		return diag.Report{}, fault.New(fault.RateLimited, "The doctor is already at work. Try again in a few seconds.")
	}
	defer d.probe.Store(nil)

	var nodes *survey
	var calling sync.WaitGroup
	calling.Go(func() { nodes = callNodes(ctx, d.Fleet.Nodes(), wait) })
	outside := d.checkPublicURL(ctx, p, wait)
	calling.Wait()
	return diag.NewReport(
		findings{d.describe(), checkCertificate(d.Network)}, outside,
		findings{checkDisk(d.DataDir)}, checkClock(lastWrite(d.Audit), nodes.offsets),
		checkPlugins(d.Plugins.List(), d.PluginQuota), nodes.findings(),
	), ctx.Err()
}
