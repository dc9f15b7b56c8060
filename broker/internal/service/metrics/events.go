package metrics

import (
	"cmp"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/internal/fault"
)

// otherOutcome takes all that are not listed: plugins and AgentDocks make up codes of their own.
const otherOutcome = "other"

var (
	callOutcomes = []fault.Code{
		audit.OK, audit.ToolError, audit.InputRequired, fault.InvalidArgument, fault.Unauthorized, fault.Forbidden,
		fault.NotApproved, fault.UnknownTool, fault.UnknownNode, fault.NodeOffline, fault.NodeBusy, fault.RateLimited,
		fault.ServerUnavailable, fault.PluginUnavailable, fault.OutcomeUnknown, fault.ResultLost,
		fault.RequestTooLarge, fault.ResultTooLarge, fault.Cancelled, fault.Unavailable, fault.Internal,
	}
	downloadOutcomes = []fault.Code{
		audit.OK, fault.Cancelled, fault.NodeOffline, fault.NodeBusy, fault.Expired, fault.FileCorrupt,
	}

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
	onNodes, onBroker calls
	downloads         outcomes
	downloaded        prometheus.Counter
	allowed, denied   prometheus.Counter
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
	decisions := counters("nexusd_approval_decisions_total", "The owner's decisions on calls that waited.", "decision")
	downloads := counters("nexusd_downloads_total", "Downloads that have ended.", "outcome")
	downloaded := counters("nexusd_download_bytes_total", "Bytes sent by downloads that have ended.")
	return &events{
		onNodes: callsTo("node"), onBroker: callsTo("broker"),
		downloads: newOutcomes(downloads, downloadOutcomes), downloaded: downloaded.WithLabelValues(),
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
	case "download":
		e.downloads.count(r.Outcome)
		e.downloaded.Add(float64(r.ResultBytes))
	case "approval.allow":
		e.allowed.Inc()
	case "approval.deny":
		e.denied.Inc()
	}
}
