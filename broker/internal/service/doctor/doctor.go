// Package doctor finds what is wrong with a broker, and says how to mend it. It
// contacts nothing but the broker's own public address and its nodes.
package doctor

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/service/pluginhost"
	"github.com/nexusd/nexusd/broker/internal/transport/edge"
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

// Doctor examines the broker that it runs in.
type Doctor struct {
	Version, DataDir        string
	Edge                    *edge.Edge
	Fleet                   *fleet.Fleet
	Plugins                 *pluginhost.Host
	Audit                   *audit.Log
	MaxRequest, PluginQuota int64
	// Resolver defaults to the system's.
	Resolver diag.Resolver

	// probe is that of the run which is under way, or nil.
	probe atomic.Pointer[probe]
}

// Run makes every check, and changes nothing. wait is for the faults that show only as silence.
func (d *Doctor) Run(ctx context.Context, wait time.Duration) (diag.Report, error) {
	p := newProbe(ctx)
	defer p.end()
	if !d.probe.CompareAndSwap(nil, p) {
		return diag.Report{}, fault.New(fault.RateLimited, "The doctor is already at work. Try again in a few seconds.")
	}
	defer d.probe.Store(nil)

	var round *round
	var calling sync.WaitGroup
	calling.Go(func() { round = callNodes(ctx, d.Fleet.Nodes(), wait) })
	outside := d.newVisit(p, wait).check(ctx)
	calling.Wait()
	return diag.NewReport(
		findings{d.describe(), checkCertificate(d.Edge)}, outside,
		findings{checkDisk(d.DataDir)}, checkClock(lastWrite(d.Audit), round.skews),
		checkPlugins(d.Plugins.List(), d.PluginQuota), round.findings(),
	), ctx.Err()
}
