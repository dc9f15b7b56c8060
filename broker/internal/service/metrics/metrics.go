// Package metrics exports a broker's metrics to Prometheus. No label takes its values from a client
// or a node, so the number of series does not grow with the fleet or its use.
package metrics

import (
	"cmp"
	"crypto/x509"
	"net/http"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/core/link/agentdock"
	"github.com/nexusd/nexusd/broker/internal/platform/cluster"
	"github.com/nexusd/nexusd/broker/internal/platform/store/badger"
	"github.com/nexusd/nexusd/broker/internal/platform/store/postgres"
	"github.com/nexusd/nexusd/broker/internal/routing/approval"
	"github.com/nexusd/nexusd/broker/internal/routing/transfer"
	"github.com/nexusd/nexusd/broker/internal/service/pluginhost"
	"github.com/nexusd/nexusd/internal/diag"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/wire"
)

// Options are the parts that are measured.
type Options struct {
	Version, DataDir string
	Audit            *audit.Log
	Certificate      func() (*x509.Certificate, diag.CertificateSource)
	Fleet            *fleet.Fleet
	Transfers        *transfer.Service
	Approvals        *approval.Queue
	Plugins          *pluginhost.Host
	// These are nil for a single broker. Links counts the nodes that are linked to this one.
	Cluster  *cluster.Cluster
	Database *postgres.Store
	Links    func() int
}

// New starts counting, and returns the handler of a scrape. The caller must guard it.
func New(opts Options) http.Handler {
	own, whole := prometheus.NewRegistry(), prometheus.NewRegistry()
	whole.MustRegister(sharedState(opts))
	var registry prometheus.Registerer = own
	all := prometheus.Gatherers{own, whole}
	if opts.Cluster != nil {
		registry, all = asMember(opts.Cluster, own), append(all, gatherPeers(opts.Cluster))
	}
	registry.MustRegister(collectors.NewGoCollector(),
		collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}), state(opts))
	opts.Audit.Observe(newEvents(registry).count)
	return promhttp.HandlerFor(all, promhttp.HandlerOpts{ErrorHandling: promhttp.ContinueOnError})
}

// state reads the broker's parts at each scrape, so they keep no count for it.
type state Options

// Describe implements prometheus.Collector. It describes nothing, since series come and go with plugins and
// certificates.
func (state) Describe(chan<- *prometheus.Desc) {}

// Collect implements prometheus.Collector.
func (s state) Collect(metrics chan<- prometheus.Metric) {
	out := scrape(metrics)
	out.gauge("nexusd_build_info", "The broker's version.", 1, prometheus.Labels{"version": s.Version})
	out.gauge("nexusd_downloads_active", "Downloads under way.", float64(s.Transfers.Active(transfer.Down)), nil)
	out.gauge("nexusd_uploads_active", "Uploads under way.", float64(s.Transfers.Active(transfer.Up)), nil)
	out.gauge("nexusd_approvals_waiting", "Calls that wait for approval.", float64(s.Approvals.Waiting()), nil)
	if leaf, source := s.Certificate(); leaf != nil {
		out.gauge("nexusd_certificate_expiry_timestamp_seconds", "When the served certificate expires.",
			float64(leaf.NotAfter.Unix()), prometheus.Labels{"source": string(source)})
	}
	if space, err := badger.MeasureSpace(s.DataDir); err == nil {
		out.gauge("nexusd_disk_free_bytes", "Free space under the data directory.", float64(space.Free), nil)
	}
	if s.Cluster != nil {
		out.gauge("nexusd_member_links", "Nodes that are linked to this member.", float64(s.Links()), nil)
		out.gauge("nexusd_member_database_lag_seconds", "For how long this member has not reached the database.",
			s.Database.Lag().Seconds(), nil)
	}
}

// sharedState is what every member of a cluster sees alike.
type sharedState Options

// Describe implements prometheus.Collector.
func (sharedState) Describe(chan<- *prometheus.Desc) {}

// Collect implements prometheus.Collector.
func (s sharedState) Collect(metrics chan<- prometheus.Metric) {
	s.collectNodes(metrics)
	s.collectPlugins(metrics)
}

func (s sharedState) collectNodes(out scrape) {
	states := map[string]float64{"online": 0, "offline": 0, "disabled": 0}
	links := map[string]float64{wire.TransportTCP: 0, wire.TransportQUIC: 0, agentdock.Transport: 0}
	for _, node := range s.Fleet.Nodes() {
		status := node.Link.Status()
		switch {
		case !node.Record().Enabled:
			states["disabled"]++
		case status.Online:
			states["online"]++
			links[status.Transport]++
		default:
			states["offline"]++
		}
	}
	for state, count := range states {
		out.gauge("nexusd_nodes", "Paired nodes.", count, prometheus.Labels{"state": state})
	}
	for transport, count := range links {
		out.gauge("nexusd_links", "Nodes that are online.", count, prometheus.Labels{"transport": transport})
	}
}

// collectPlugins uses their names as labels, since only the owner of the host can install one.
func (s sharedState) collectPlugins(out scrape) {
	for _, p := range s.Plugins.List() {
		plugin := prometheus.Labels{"plugin": p.Name}
		out.add(prometheus.CounterValue, "nexusd_plugin_restarts_total",
			"Times that a plugin has failed and been started again.", float64(p.Restarts), plugin)
		out.gauge("nexusd_plugin_stored_bytes",
			"What a plugin stores, as its quota counts it.", float64(p.StoredBytes), plugin)
		if p.State != pluginhost.Disabled {
			up := oneIf(p.State == pluginhost.Running)
			out.gauge("nexusd_plugin_up", "Whether an enabled plugin is running.", up, plugin)
		}
	}
}

func oneIf(condition bool) float64 {
	if condition {
		return 1
	}
	return 0
}

type scrape chan<- prometheus.Metric

func (s scrape) gauge(name, help string, value float64, labels prometheus.Labels) {
	s.add(prometheus.GaugeValue, name, help, value, labels)
}

func (s scrape) add(kind prometheus.ValueType, name, help string, value float64, labels prometheus.Labels) {
	s <- prometheus.MustNewConstMetric(prometheus.NewDesc(name, help, nil, labels), kind, value)
}

// otherOutcome takes all that are not listed: plugins and AgentDocks make up codes of their own.
const otherOutcome = "other"

var (
	callOutcomes = []fault.Code{
		audit.OK, audit.ToolError, audit.InputRequired, fault.InvalidArgument, fault.Unauthorized, fault.Forbidden,
		fault.NotApproved, fault.UnknownTool, fault.UnknownNode, fault.NodeOffline, fault.NodeBusy, fault.RateLimited,
		fault.ServerUnavailable, fault.PluginUnavailable, fault.OutcomeUnknown, fault.ResultLost,
		fault.RequestTooLarge, fault.ResultTooLarge, fault.Cancelled, fault.Unavailable, fault.Internal,
		fault.Refused, fault.ResultWithheld, fault.GuardUnavailable,
	}
	downloadOutcomes = []fault.Code{
		audit.OK, fault.Cancelled, fault.NodeOffline, fault.NodeBusy, fault.Expired, fault.FileCorrupt,
	}
	uploadOutcomes = append([]fault.Code{fault.Conflict, fault.DiskFull}, downloadOutcomes...)

	durationBuckets = []float64{0.001, 0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 60, 300}
)

// outcomes has a counter for each from the start, so that a rate sees the first failure too.
type outcomes map[string]prometheus.Counter

func newOutcomes(counters *prometheus.CounterVec, known []fault.Code) outcomes {
	o := outcomes{otherOutcome: counters.WithLabelValues(otherOutcome)}
	for _, outcome := range known {
		o[string(outcome)] = counters.WithLabelValues(string(outcome))
	}
	return o
}

func (o outcomes) count(outcome string) {
	cmp.Or(o[outcome], o[otherOutcome]).Inc()
}

type calls struct {
	outcomes
	durations prometheus.Observer
}

// events counts audit records, which the log hands it outside the call path.
type events struct {
	onNodes, onBroker    calls
	downloads, uploads   outcomes
	downloaded, uploaded prometheus.Counter
	allowed, denied      prometheus.Counter
}

func newEvents(registry prometheus.Registerer) *events {
	metrics := promauto.With(registry)
	counters := func(name, help string, labels ...string) *prometheus.CounterVec {
		return metrics.NewCounterVec(prometheus.CounterOpts{Name: name, Help: help}, labels)
	}
	ended := counters("nexusd_calls_total", "Tool calls that have ended.", "target", "outcome")
	durations := metrics.NewHistogramVec(prometheus.HistogramOpts{
		Name: "nexusd_call_duration_seconds", Help: "How long tool calls took, with any wait for approval.",
		Buckets: durationBuckets,
	}, []string{"target"})
	callsTo := func(target string) calls {
		return calls{
			newOutcomes(ended.MustCurryWith(prometheus.Labels{"target": target}), callOutcomes),
			durations.WithLabelValues(target),
		}
	}
	decisions := counters("nexusd_approval_decisions_total", "Decisions on calls that waited.", "decision")
	downloads := counters("nexusd_downloads_total", "Downloads that have ended.", "outcome")
	downloaded := counters("nexusd_download_bytes_total", "Bytes sent by downloads that have ended.")
	uploads := counters("nexusd_uploads_total", "Uploads that have ended.", "outcome")
	uploaded := counters("nexusd_upload_bytes_total", "Bytes received by uploads that have ended.")
	return &events{
		onNodes: callsTo("node"), onBroker: callsTo("broker"),
		downloads: newOutcomes(downloads, downloadOutcomes), downloaded: downloaded.WithLabelValues(),
		uploads: newOutcomes(uploads, uploadOutcomes), uploaded: uploaded.WithLabelValues(),
		allowed: decisions.WithLabelValues("allow"), denied: decisions.WithLabelValues("deny"),
	}
}

func (e *events) count(r *audit.Record) {
	if r.Outcome == audit.Running { // another record follows
		return
	}
	switch r.Action {
	case "call":
		target := e.onNodes
		if r.NodeID == "" {
			target = e.onBroker
		}
		target.count(r.Outcome)
		target.durations.Observe(r.DurationMS / 1000)
	case string(transfer.Up):
		e.uploads.count(r.Outcome)
		e.uploaded.Add(float64(r.RequestBytes))
	case string(transfer.Down):
		e.downloads.count(r.Outcome)
		e.downloaded.Add(float64(r.ResultBytes))
	case approval.ActionAllow, approval.ActionAllowTool:
		e.allowed.Inc()
	case approval.ActionDeny:
		e.denied.Inc()
	}
}
