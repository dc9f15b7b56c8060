// Package doctor finds what is wrong with a broker, and says how to mend it. It
// contacts nothing but the broker's own public address and its nodes.
package doctor

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nexusd/nexusd/agentlink/checkup"
	"github.com/nexusd/nexusd/agentlink/fault"
	"github.com/nexusd/nexusd/broker/internal/audit"
	"github.com/nexusd/nexusd/broker/internal/edge"
	"github.com/nexusd/nexusd/broker/internal/fleet"
	"github.com/nexusd/nexusd/broker/internal/pluginhost"
)

const (
	brokerCheck      checkup.Check = "broker"
	settingsCheck    checkup.Check = "settings"
	listenCheck      checkup.Check = "listen"
	certificateCheck checkup.Check = "certificate"
	challengeCheck   checkup.Check = "port-80"
	urlCheck         checkup.Check = "public-url"
	oauthCheck       checkup.Check = "oauth"
	streamCheck      checkup.Check = "streams"
	uploadCheck      checkup.Check = "uploads"
	proxyCheck       checkup.Check = "proxy"
	diskCheck        checkup.Check = "disk"
	pluginCheck      checkup.Check = "plugins"
	nodeCheck        checkup.Check = "nodes"
)

type findings = []checkup.Finding

// Doctor examines the broker that it runs in.
type Doctor struct {
	Version, DataDir        string
	Edge                    *edge.Edge
	Fleet                   *fleet.Fleet
	Plugins                 *pluginhost.Host
	Audit                   *audit.Log
	MaxRequest, PluginQuota int64
	// Resolver defaults to the system's.
	Resolver checkup.Resolver

	// probe is that of the run which is under way, or nil.
	probe atomic.Pointer[probe]
}

// Run makes every check, and changes nothing. wait is for the faults that show only as silence.
func (d *Doctor) Run(ctx context.Context, wait time.Duration) (checkup.Report, error) {
	p := newProbe(ctx)
	defer p.end()
	if !d.probe.CompareAndSwap(nil, p) {
		return checkup.Report{}, fault.New(fault.RateLimited, "The doctor is already at work. Try again in a few seconds.")
	}
	defer d.probe.Store(nil)

	var round *round
	var calling sync.WaitGroup
	calling.Go(func() { round = callNodes(ctx, d.Fleet.Nodes(), wait) })
	outside := d.newVisit(p, wait).check(ctx)
	calling.Wait()
	return checkup.NewReport(
		findings{d.describe(), checkCertificate(d.Edge)}, outside,
		findings{checkDisk(d.DataDir)}, checkClock(lastWrite(d.Audit), round.skews),
		checkPlugins(d.Plugins.List(), d.PluginQuota), round.findings(),
	), ctx.Err()
}
