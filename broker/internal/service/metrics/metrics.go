// Package metrics shows a broker to Prometheus. No label takes its values from a client
// or a node, so the number of series does not grow with the fleet or its use.
package metrics

import (
	"crypto/x509"
	"net/http"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/routing/approval"
	"github.com/nexusd/nexusd/broker/internal/routing/transfer"
	"github.com/nexusd/nexusd/broker/internal/service/pluginhost"
	"github.com/nexusd/nexusd/internal/diag"
)

// Options are the parts that are measured.
type Options struct {
	Version, DataDir string
	Audit            *audit.Log
	Certificate      func() (*x509.Certificate, diag.CertificateSource)
	Fleet            *fleet.Fleet
	Downloads        *transfer.Service
	Approvals        *approval.Queue
	Plugins          *pluginhost.Host
}

// New starts counting, and returns the handler of a scrape. The caller must guard it.
func New(opts Options) http.Handler {
	registry := prometheus.NewRegistry()
	registry.MustRegister(collectors.NewGoCollector(),
		collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}), state(opts))
	opts.Audit.Observe(newEvents(registry).count)
	return promhttp.HandlerFor(registry, promhttp.HandlerOpts{ErrorHandling: promhttp.ContinueOnError})
}
