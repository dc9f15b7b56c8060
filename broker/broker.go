// Package broker wires the parts of Nexusd into a running broker. It keeps no
// global state, so one process can run several.
package broker

import (
	"context"
	"encoding/hex"
	"errors"
	"net"
	"net/http"
	"sync"
	"sync/atomic"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/core/event"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/core/link"
	"github.com/nexusd/nexusd/broker/internal/core/link/agentdock"
	"github.com/nexusd/nexusd/broker/internal/core/link/agentlink"
	"github.com/nexusd/nexusd/broker/internal/core/sso"
	"github.com/nexusd/nexusd/broker/internal/core/user"
	"github.com/nexusd/nexusd/broker/internal/platform/cluster"
	"github.com/nexusd/nexusd/broker/internal/platform/memory"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/broker/internal/platform/store/postgres"
	"github.com/nexusd/nexusd/broker/internal/platform/throttle"
	"github.com/nexusd/nexusd/broker/internal/platform/web"
	"github.com/nexusd/nexusd/broker/internal/routing/approval"
	"github.com/nexusd/nexusd/broker/internal/routing/call"
	"github.com/nexusd/nexusd/broker/internal/routing/job"
	"github.com/nexusd/nexusd/broker/internal/routing/toolset"
	"github.com/nexusd/nexusd/broker/internal/routing/transfer"
	"github.com/nexusd/nexusd/broker/internal/service/admin"
	"github.com/nexusd/nexusd/broker/internal/service/doctor"
	"github.com/nexusd/nexusd/broker/internal/service/fleettools"
	"github.com/nexusd/nexusd/broker/internal/service/members"
	"github.com/nexusd/nexusd/broker/internal/service/metrics"
	"github.com/nexusd/nexusd/broker/internal/service/monitor"
	"github.com/nexusd/nexusd/broker/internal/service/pluginhost"
	"github.com/nexusd/nexusd/broker/internal/service/trend"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
	"github.com/nexusd/nexusd/broker/internal/transport/console"
	"github.com/nexusd/nexusd/broker/internal/transport/edge"
	"github.com/nexusd/nexusd/broker/internal/transport/mcpserver"
	"github.com/nexusd/nexusd/broker/internal/transport/oauth"
	"github.com/nexusd/nexusd/internal/wire"
)

// Broker is an open broker.
type Broker struct {
	config Config
	ready  atomic.Bool
	// lifetime is the parent of every request's context.
	lifetime context.Context
	end      context.CancelCauseFunc
	// stopEvents stores the events that are left. It is nil until they flow.
	stopEvents func()
	// keepingUsage ends with lifetime, once it has stored the use of rate limits.
	keepingUsage sync.WaitGroup
	trend        *trend.Trend
	savingTrend  sync.WaitGroup
	savingFleet  sync.WaitGroup
	// keepingUsers confirms those of single sign-on, and clears up after removed ones.
	keepingUsers sync.WaitGroup

	requests web.BodyLimits
	results  *memory.Pool

	store       store.Store
	cluster     *cluster.Cluster // nil for a single broker
	unlockDir   func() error     // nil if the store has the lock
	edge        *edge.Edge
	local       net.Listener
	audit       *audit.Log
	events      *event.Bus
	throttles   *throttle.Set
	credentials *authn.Registry
	fleet       *fleet.Fleet
	nodes       agentlink.Handler
	docks       *agentdock.Hub
	transfers   *transfer.Service
	calls       *call.Pipeline
	jobs        *job.Table
	mcpServer   *mcpserver.Server
	api         *api.API
	plugins     *pluginhost.Host
	users       *user.Accounts
	approvals   *approval.Queue
	oauth       *oauth.Server
	provider    *sso.Provider
	console     *console.Console
	members     *members.Roster
	doctor      *doctor.Doctor
	monitor     *monitor.Monitor
	metrics     http.Handler
}

// New opens the data directory and binds the listeners. Run must follow: it
// serves them, and releases everything when it returns.
func New(config Config) (*Broker, error) {
	if err := config.check(); err != nil {
		return nil, err
	}
	b := &Broker{config: config, events: event.NewBus(config.Log)}
	b.lifetime, b.end = context.WithCancelCause(config.Log.WithContext(context.Background()))
	if err := b.open(); err != nil {
		return nil, errors.Join(err, b.close())
	}
	return b, nil
}

func (b *Broker) open() (err error) {
	c := b.config
	if err := b.openStore(); err != nil {
		return err
	}
	if err := upgrade(b.backupSource(), b.cluster, c.Bundled, c.Log); err != nil {
		return err
	}
	home := edge.Home{DataDir: c.DataDir, Store: b.store, Cluster: b.cluster}
	if b.edge, err = edge.Open(c.Network, home, c.Log); err != nil {
		return err
	}
	b.provider = sso.New(c.OIDC, b.URL())
	retention := audit.Retention{Age: c.Timing.AuditAge, Bytes: c.Limits.AuditBytes}
	retention.ManagementBytes = max(retention.Bytes, audit.ManagementBytes)
	if b.audit, err = audit.Join(b.store, b.cluster, c.DataDir, retention, c.Log); err != nil {
		return err
	}
	b.throttles = throttle.NewSet(b.cluster)
	if b.credentials, err = authn.OpenShared(b.store, b.cluster, b.audit, c.AuthToken); err != nil {
		return err
	}
	b.users, err = user.Open(user.Options{
		Store: b.store, Credentials: b.credentials, Audit: b.audit, PublicURL: b.URL(), LinkTTL: c.Timing.SetUpLinkTTL,
		Memory: c.Limits.Memory, PasswordKiB: c.PasswordKiB, Provider: b.provider, SSOMaxAge: c.OIDC.MaxAge,
		Cluster: b.cluster, Throttles: b.throttles,
	})
	if err != nil {
		return err
	}
	b.users.Settle(c.Log) // before any request, since time has passed while the broker was stopped
	b.keepingUsage.Go(func() { b.credentials.KeepUsage(b.lifetime, c.Log) })
	b.keepingUsage.Go(func() { b.users.KeepSeen(b.lifetime) })
	b.nodes.QUIC = b.edge.UDP != nil
	b.requests = web.BodyLimits{
		Bytes: c.Limits.RequestBytes, Depth: c.Limits.JSONDepth, Pool: memory.NewPool(c.Limits.requestPool()),
	}
	b.results = memory.NewPool(c.Limits.resultPool())
	links := link.NewHost(link.Options{
		Timing: c.Timing.Timing, ReconnectWait: c.Timing.ReconnectWait, PublicURL: b.URL(), Log: c.Log,
		MaxCalls: c.Limits.NodeCalls, MaxRequest: c.Limits.RequestBytes, MaxResult: c.Limits.ResultBytes,
		Results: b.results, Manifests: memory.NewPool(c.Limits.requestPool()),
		Cluster: b.cluster, PeerSilence: c.Timing.PeerSilence,
	})
	b.nodes.Hub = agentlink.NewHub(links)
	b.docks = &agentdock.Hub{Host: links}
	b.fleet, err = fleet.Open(fleet.Options{
		Store: b.store, Audit: b.audit, NewLink: b.newLink, PairingTTL: c.Timing.PairingTTL, Log: c.Log,
		Users: b.credentials, Cluster: b.cluster, Mark: links.Directory.Mark,
		Catalog: &catalog.Catalog{
			Reserved: b.reservedTools(), MaxTools: c.Limits.NodeTools, HoldChanged: c.HoldChangedTools,
		},
	})
	if err != nil {
		return err
	}
	b.nodes.Fleet = b.fleet
	b.nodes.BorrowLanes()
	b.docks.ServePeers(b.fleet)
	links.ServeChunks(b.fleet, c.Limits.DownloadBuffer)
	b.savingFleet.Go(func() { b.fleet.Run(b.lifetime) })
	if err := b.wireCalls(); err != nil {
		return err
	}
	b.wireMonitoring()
	if err := b.wireEvents(); err != nil {
		return err
	}
	if err := b.wireManagement(); err != nil {
		return err
	}
	b.keepingUsers.Go(func() { b.users.KeepConfirmed(b.lifetime, c.Log) })
	b.local, err = edge.ListenLocal(c.DataDir)
	return err
}

func (b *Broker) newLink(node *fleet.Node) fleet.Link {
	if node.Record().Kind == wire.NodeKind {
		return b.nodes.Hub.NewLink(node)
	}
	return b.docks.NewLink(node)
}

func (b *Broker) id() string { return hex.EncodeToString(b.store.Keyring().Key("public id")[:8]) }

// wireCalls makes the parts that a call goes through.
func (b *Broker) wireCalls() (err error) {
	c := b.config
	b.approvals = &approval.Queue{
		Audit: b.audit, Events: b.events, Timeout: c.Timing.Approval, Cluster: b.cluster, Credentials: b.credentials,
	}
	b.approvals.Start()
	b.transfers = transfer.New(transfer.Options{
		Fleet: b.fleet, Credentials: b.credentials, Audit: b.audit, Cluster: b.cluster, Log: c.Log,
		Key: b.store.Keyring().Key("download links"), PublicURL: b.URL(), PerNode: c.Limits.NodeDownloads,
		Buffer: c.Limits.DownloadBuffer, Linger: c.Timing.Heartbeat,
	})
	tools := toolset.New(toolset.Options{
		Fleet: b.fleet, MaxListed: c.Limits.ListedTools, Builtins: fleettools.Definitions,
	})
	b.jobs = job.Open(job.Options{
		Store: b.store, Credentials: b.credentials, Fleet: b.fleet, Events: b.events, Log: c.Log,
		Cluster: b.cluster, Results: b.results, MaxResult: c.Limits.ResultBytes, MaxSize: c.Limits.keptByJobs(),
		RecordAfter: c.Timing.RecordAfter, ResumeWithin: 4 * c.Timing.retry(),
	})
	b.calls = call.New(call.Options{
		Fleet: b.fleet, Tools: tools, Approvals: b.approvals, Transfers: b.transfers, Audit: b.audit, Log: c.Log,
		Jobs: b.jobs, Results: b.results, ArgumentCopies: memory.NewPool(c.Limits.requestPool()),
		MaxResult: c.Limits.ResultBytes, MaxDepth: c.Limits.JSONDepth,
		Sealer: b.store.Keyring().Sealer("request states"), StateTTL: c.Timing.RequestState,
		LinkKey: b.store.Keyring().Key("resource links"), Tracer: c.tracer(), Cluster: b.cluster,
	})
	fleettools.Register(b.calls)
	b.mcpServer, err = mcpserver.Open(mcpserver.Options{
		Calls: b.calls, Limits: b.requests, Store: b.store, Credentials: b.credentials,
		Version: c.Version, BrokerID: b.id(), KeepAlive: c.Timing.KeepAlive, Retry: c.Timing.retry(),
		MaxOpen: c.Limits.openRequests(), Cluster: b.cluster,
	})
	if err != nil {
		return err
	}
	b.plugins, err = pluginhost.Open(pluginhost.Options{
		DataDir: c.DataDir, PublicURL: b.URL(), Store: b.store, Credentials: b.credentials, Fleet: b.fleet,
		Calls: b.calls, Audit: b.audit, Events: b.events, Log: c.Log,
		Bundled: c.Bundled, ReservedTools: toolset.BuiltinNames(), ReservedPaths: reservedPaths(),
		ReservedCommands: c.ReservedCommands, Cluster: b.cluster, PeerSilence: c.Timing.PeerSilence,
		Quota: c.Limits.PluginBytes, Timeout: c.Timing.PluginTimeout, Requests: b.requests,
		MaxResult: c.Limits.ResultBytes, OwnCA: b.edge.OwnCA,
		BackUp: func(outdated string) error { return backUpFirst(b.backupSource(), store.Format(), outdated, c.Log) },
		ServeMCP: func(w http.ResponseWriter, r *http.Request, caller *authn.Principal, endpoint string) {
			b.mcpServer.At(endpoint).Serve(w, r, caller)
		},
	})
	return err
}

// wireMonitoring makes the doctor and the metrics.
func (b *Broker) wireMonitoring() {
	c := b.config
	database, _ := b.store.(*postgres.Store) // nil for a single broker
	if b.cluster != nil {
		b.members = members.New(b.cluster, database, b.describe)
	}
	b.doctor = &doctor.Doctor{
		Cluster: b.cluster, Members: b.members, Database: database, Key: b.store.Keyring().Key("doctor probes"),
		Version: c.Version, DataDir: c.DataDir, Fleet: b.fleet, Plugins: b.plugins, Audit: b.audit,
		MaxRequest: c.Limits.RequestBytes, PluginQuota: c.Limits.PluginBytes, Resolver: c.Resolver,
		Provider: b.provider,
		Tools:    func() toolset.Set { return b.calls.Tools.For(b.credentials.Local()) },
		Network: doctor.Network{
			Edge: b.edge, Addr: b.edge.Listener.Addr(), OwnCA: b.edge.OwnCA,
			QUIC: b.edge.UDP != nil, Redirects: b.edge.Redirects != nil, Forwarded: edge.Forwarded, Hops: edge.Hops,
		},
	}
	b.doctor.Start()
	b.metrics = metrics.New(metrics.Options{
		Cluster: b.cluster, Database: database, Links: b.docks.Directory.Links,
		Version: c.Version, DataDir: c.DataDir, Fleet: b.fleet, Plugins: b.plugins, Audit: b.audit,
		Transfers: b.transfers, Approvals: b.approvals, Certificate: b.edge.Certificate,
	})
}

func (b *Broker) describe() members.Report {
	report := members.Report{Nodes: b.docks.Directory.Links()}
	if leaf, _ := b.edge.Certificate(); leaf != nil {
		report.Certificate = leaf.Raw
	}
	return report
}

// wireManagement makes the handlers through which users manage the broker.
func (b *Broker) wireManagement() (err error) {
	c := b.config
	b.oauth, err = oauth.Open(oauth.Options{
		Store: b.store, Credentials: b.credentials, Fleet: b.fleet, Audit: b.audit, PublicURL: b.URL(),
		Tools: b.calls.Tools, Documents: c.ClientDocuments, Throttles: b.throttles,
		TTLs: authn.TokenTTLs{Access: c.Timing.AccessTokenTTL, Grace: c.Timing.RefreshGrace},
	})
	b.trend = trend.Join(b.store, b.cluster, c.Log)
	b.audit.Observe(b.trend.Count)
	b.savingTrend.Go(func() { b.trend.Run(b.lifetime) })
	management := &admin.Service{
		Fleet: b.fleet, Credentials: b.credentials, Users: b.users, Calls: b.calls, Approvals: b.approvals,
		Plugins: b.plugins, Audit: b.audit, Trend: b.trend, Doctor: b.doctor.Run, PublicURL: b.URL(),
		CAPin: b.edge.CAPin, Members: b.members,
	}
	b.finishRemovals(management)
	b.api = &api.API{
		Admin: management, Calls: b.calls, Fleet: b.fleet, BrokerID: b.id(), Log: c.Log, Limits: b.requests,
		Transfers: b.transfers, KeepAlive: c.Timing.KeepAlive,
		OpenAPI: func() []byte { return api.Describe(b.plugins.OpenAPI()) },
	}
	b.console = console.New(console.Options{
		Admin: management, Users: b.users, OAuth: b.oauth, Edge: b.edge, Cluster: b.cluster,
		Limits: b.requests, Version: c.Version, PublicURL: b.URL(), Timeout: c.Timing.PageTimeout,
	})
	return err
}

// reservedTools are served once for the whole fleet. An AgentDock lists copies of them, which are hidden.
func (b *Broker) reservedTools() []string {
	names := toolset.BuiltinNames()
	for _, plugin := range b.config.Bundled {
		names = append(names, plugin.ToolNames()...)
	}
	return names
}

// URL is the broker's public URL, with no trailing slash.
func (b *Broker) URL() string { return b.edge.PublicURL() }

// Addr is the address that the broker listens on.
func (b *Broker) Addr() net.Addr { return b.edge.Listener.Addr() }

// close also works on a broker that failed to open.
func (b *Broker) close() error {
	b.end(nil)
	b.savingFleet.Wait()
	b.keepingUsage.Wait()
	b.keepingUsers.Wait()
	if b.calls != nil {
		b.jobs.Close()
		b.calls.Close()
	}
	if b.stopEvents != nil {
		b.stopEvents()
	}
	if b.plugins != nil {
		b.plugins.Close()
	}
	if b.edge != nil {
		b.edge.Close()
	}
	if b.audit != nil {
		b.audit.Close()
	}
	if b.trend != nil { // after the audit log, which has just passed it the last calls
		b.savingTrend.Wait()
		b.trend.Save()
	}
	return b.closeStore()
}
