// Package doctor finds what is wrong with a broker, and says how to fix it. It
// contacts nothing but the broker's own public address, its nodes, its sign-on provider and its cluster.
package doctor

import (
	"cmp"
	"context"
	"crypto/x509"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/core/sso"
	"github.com/nexusd/nexusd/broker/internal/platform/cluster"
	"github.com/nexusd/nexusd/broker/internal/platform/store/badger"
	"github.com/nexusd/nexusd/broker/internal/platform/store/postgres"
	"github.com/nexusd/nexusd/broker/internal/routing/toolset"
	"github.com/nexusd/nexusd/broker/internal/service/members"
	"github.com/nexusd/nexusd/broker/internal/service/pluginhost"
	"github.com/nexusd/nexusd/internal/diag"
	"github.com/nexusd/nexusd/internal/disk"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/wire"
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
	toolCheck        diag.Check = "tools"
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
	// Tools returns those of a credential for everything.
	Tools func() toolset.Set
	// Provider is nil while single sign-on is off.
	Provider *sso.Provider
	// Resolver defaults to the system's.
	Resolver diag.Resolver
	// Key signs the secrets of probes.
	Key []byte
	// These are nil for a single broker.
	Cluster  *cluster.Cluster
	Members  *members.Roster
	Database *postgres.Store

	// probe belongs to the run in progress, and is nil between runs.
	probe atomic.Pointer[probe]
}

// Run makes every check, and changes nothing. wait bounds the checks whose only symptom is silence.
func (d *Doctor) Run(ctx context.Context, wait time.Duration) (diag.Report, error) {
	p := d.newProbe(ctx)
	defer p.end()
	if !d.probe.CompareAndSwap(nil, p) {
		return diag.Report{}, fault.New(fault.RateLimited, "The doctor is already at work. Try again in a few seconds.")
	}
	defer d.probe.Store(nil)

	var nodes *survey
	var calling sync.WaitGroup
	calling.Go(func() { nodes = callNodes(ctx, d.Fleet.Nodes(), wait) })
	var provider findings
	calling.Go(func() { provider = checkProvider(ctx, d.Provider) })
	var stored stores
	calling.Go(func() { stored = d.checkStores(ctx) })
	brokers := d.Members.List(ctx)
	outside := d.checkPublicURL(ctx, p, brokers, wait)
	calling.Wait()
	shared := slices.DeleteFunc(slices.Clone(d.Fleet.Nodes()), func(n *fleet.Node) bool { return n.Record().Personal })
	return diag.NewReport(
		findings{d.describe(), checkCertificate(d.Network)}, outside, provider,
		checkMembers(brokers), stored.findings, checkClock(stored.lastWrite, nodes.offsets),
		checkPlugins(d.Plugins.List(), d.PluginQuota), nodes.findings(),
		checkToolLists(d.Tools()), checkToolChanges(fleet.ToolChangesOn(shared)),
	), ctx.Err()
}

// stores is what was found where the broker keeps its data.
type stores struct {
	findings  findings
	lastWrite time.Time
}

func (d *Doctor) checkStores(ctx context.Context) stores {
	if d.Database == nil {
		return stores{findings{checkDisk(d.DataDir)}, lastWrite(d.Audit)}
	}
	found := stores{findings: findings{checkDatabase(ctx, d.Database.Health), checkCacheDisk(d.DataDir)}}
	if found.findings[0].Level != diag.Fail { // a read would wait for it
		found.lastWrite = lastWrite(d.Audit)
	}
	return found
}

// renewalFixes say how to replace an old certificate.
var renewalFixes = map[diag.CertificateSource]string{
	diag.FromACME: "Let the CA reach ports 80 and 443 at the domain's address. " +
		"The broker keeps trying, and a restart tries at once.",
	diag.FromFiles: "Put a renewed pair in the files of --tls-cert and --tls-key. " +
		"A running broker reads them again by itself.",
	diag.FromOwnCA: "Restart the broker, which then issues a new one.",
}

func publicURL(e Edge) *url.URL {
	public, _ := url.Parse(e.PublicURL()) // the edge has checked it
	return public
}

func (d *Doctor) describe() diag.Finding {
	listen := d.Network.Addr.(*net.TCPAddr)
	public := publicURL(d.Network)
	local := wire.IsLoopback(public.Hostname())
	switch {
	case local && !listen.IP.IsLoopback():
		return brokerCheck.Warned("Start it with --public-url, set to the address that clients and nodes use.",
			"nexusd %s listens on %s, but refuses other machines, because its public URL is %s.", d.Version, listen,
			public)
	case local:
		return brokerCheck.Passed("nexusd %s runs at %s, which only this machine can reach.", d.Version, public)
	}
	return brokerCheck.Passed("nexusd %s runs at %s, and listens on %s.", d.Version, public, listen)
}

func checkCertificate(e Edge) diag.Finding {
	leaf, source := e.Certificate()
	problem := e.RenewalProblem()
	renew := renewalFixes[source]
	switch {
	case source == diag.NoTLS:
		return certificateCheck.Skipped("The broker serves plain HTTP, and has no certificate of its own.")
	case leaf == nil && problem != nil:
		return certificateCheck.Failed(renew, "There is no certificate: %.600s.", problem)
	case leaf == nil:
		return certificateCheck.Failed("Give it a minute. "+renew, "The CA has issued no certificate yet.")
	}
	finding := certificateCheck.Lifetime(leaf, renew)
	if problem == nil {
		return finding
	}
	if finding.Level != diag.Fail {
		finding.Level = diag.Warn
	}
	finding.Summary += fmt.Sprintf(" Its renewal fails: %.600s.", problem)
	finding.Fix = renew
	return finding
}

// DiskMargin is how far above the threshold a warning starts.
const DiskMargin = 1 << 30

func checkDisk(dataDir string) diag.Finding {
	space, err := badger.MeasureSpace(dataDir)
	if err == nil {
		err = disk.CheckWritable(dataDir)
	}
	if err != nil {
		return notWritable(dataDir, err)
	}
	return checkFreeSpace(dataDir, space.Free, space.Threshold)
}

func notWritable(dataDir string, err error) diag.Finding {
	return diskCheck.Failed("Mount its disk for writing, and give the folder to the user that runs the broker.",
		"%s cannot be written: %v.", dataDir, err)
}

func checkFreeSpace(dataDir string, free, threshold int64) diag.Finding {
	const fix = `Free some space, or enlarge the disk. "nexusd plugin list" shows what plugins store, ` +
		`and --audit-max-size bounds the audit log.`
	has, needs := humanize.IBytes(uint64(free)), humanize.IBytes(uint64(threshold))
	switch {
	case free < threshold:
		return diskCheck.Failed(fix, "Only %s is free under %s, and new data needs %s.", has, dataDir, needs)
	case free < threshold+DiskMargin:
		return diskCheck.Warned(fix, "%s is free under %s. New data needs %s.", has, dataDir, needs)
	}
	return diskCheck.Passed("%s is free under %s.", has, dataDir)
}

func checkPlugins(plugins []pluginhost.Info, quota int64) (found findings) {
	var running []string
	for _, p := range plugins {
		fix := fmt.Sprintf(`"nexusd plugin list" shows its last output. `+
			`Mend that and run "nexusd plugin restart %[1]s", or run "nexusd plugin disable %[1]s".`, p.Name)
		cause := cmp.Or(p.LastError, "it has just ended")
		switch {
		case p.State == pluginhost.Disabled:
			continue
		case p.State == pluginhost.CrashLoop:
			found = append(found, pluginCheck.Failed(fix, "%s keeps crashing: %.300s.", p.Name, cause))
		case p.State == pluginhost.Restarting:
			found = append(found, pluginCheck.Warned(fix, "%s is being started again: %.300s.", p.Name, cause))
		case p.State != pluginhost.Running:
			found = append(found,
				pluginCheck.Warned("Look again in a moment; its calls wait meanwhile.", "%s is %s.", p.Name, p.State))
		case p.Restarts > 0:
			running = append(running, fmt.Sprintf("%s (restarts: %d)", p.Name, p.Restarts))
		default:
			running = append(running, p.Name)
		}
		if p.StoredBytes > quota-quota/10 {
			found = append(found,
				pluginCheck.Warned("Delete some of its data, or start the broker with a larger --plugin-quota.",
					"%s stores %s, of the %s that it may.", p.Name, humanize.IBytes(uint64(p.StoredBytes)),
					humanize.IBytes(uint64(quota))))
		}
	}
	if len(running) > 0 || len(found) == 0 {
		found = slices.Insert(found, 0, pluginCheck.Passed("Running: %s.", cmp.Or(strings.Join(running, ", "), "none")))
	}
	return found
}

// clockOffset is how far a node's clock is ahead of the broker's.
type clockOffset struct {
	node string
	by   time.Duration
}

// lastWrite is the latest time that the log has seen, or zero.
func lastWrite(log *audit.Log) time.Time {
	page, _ := log.Recent(audit.Query{Limit: 1}) // a log that cannot be read tells nothing of the clock
	return time.Unix(0, page.Cursor)
}

// checkClock has no time server to ask. It goes by what was written earlier, and by the nodes' majority.
func checkClock(written time.Time, offsets []clockOffset) (found findings) {
	if ahead := time.Until(written); ahead > diag.ClockTolerance {
		found = append(found, diag.Clock.Warned("Unless the clock was wrong then and is right now, "+diag.SetClock+".",
			"The clock has gone back: the broker has written data that is dated %s from now.", diag.Span(ahead)))
	}
	var ahead, behind []clockOffset
	for _, s := range offsets {
		if s.by > diag.ClockTolerance {
			ahead = append(ahead, s)
		} else if s.by < -diag.ClockTolerance {
			behind = append(behind, s)
		}
	}
	off := slices.Concat(ahead, behind)
	majority := ahead
	if len(behind) > len(ahead) {
		majority = behind
	}
	switch {
	case len(majority) > 1 && 2*len(majority) > len(offsets):
		slices.SortFunc(majority, func(a, b clockOffset) int { return cmp.Compare(a.by, b.by) })
		return append(found, diag.Clock.Failed("On the broker's machine, "+diag.SetClock+".",
			"The broker's clock is about %s those of %d of %d nodes. Second factors and all that expires depend on it.",
			diag.Offset(-majority[len(majority)/2].by), len(majority), len(offsets)))
	case len(off) > 0:
		var group nodeGroup
		for _, s := range off {
			group.add(s.node, "its clock is "+diag.Offset(s.by)+" the broker's")
		}
		return append(found, group.warning(diag.Clock, "On the machine whose clock is wrong, "+diag.SetClock+".",
			"With another time than the broker"))
	case len(found) > 0:
		return found
	case len(offsets) == 0:
		return findings{
			diag.Clock.Passed("The clock has not gone back. No agentlink node is there to compare it with."),
		}
	}
	return findings{diag.Clock.Passed("The clock agrees with that of %s.", countNodes(len(offsets)))}
}
