package broker

import (
	"net/http"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/platform/web"
	"github.com/nexusd/nexusd/broker/internal/service/doctor"
	"github.com/nexusd/nexusd/broker/internal/service/metrics"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
	"github.com/nexusd/nexusd/broker/internal/transport/edge"
)

// Operations describes routes under /v1, by tag.
type Operations = api.Routes

// OpenAPI describes the broker's own routes under /v1, and those of plugins.
func OpenAPI(plugins Operations) []byte { return api.Describe(plugins) }

// wireOperations makes the parts that show the owner how the broker is doing.
func (b *Broker) wireOperations() error {
	c := b.config
	b.doctor = &doctor.Doctor{
		Version: c.Version, DataDir: c.DataDir, Fleet: b.nodes.Fleet, Plugins: b.plugins, Audit: b.audit,
		MaxRequest: c.Limits.RequestBytes, PluginQuota: c.Limits.PluginBytes, Resolver: c.Resolver,
		Network: doctor.Network{
			Edge: b.edge, Addr: b.edge.Listener.Addr(), OwnCA: b.edge.OwnCA,
			QUIC: b.edge.UDP != nil, Redirects: b.edge.Redirects != nil, Forwarded: edge.Forwarded, Hops: edge.Hops,
		},
	}
	b.metrics = metrics.New(metrics.Options{
		Version: c.Version, DataDir: c.DataDir, Fleet: b.nodes.Fleet, Plugins: b.plugins, Audit: b.audit,
		Downloads: b.downloads, Approvals: b.approvals, Certificate: b.edge.Certificate,
	})
	return nil
}

func (b *Broker) registerMetrics(mux *web.Mux, authenticate func(*http.Request) (*authn.Principal, error)) {
	mux.Handle("GET /metrics", func(w http.ResponseWriter, r *http.Request) {
		if _, err := authenticate(r); err != nil {
			web.Error(w, r, err)
			return
		}
		w.Header().Set("Cache-Control", "no-store")
		b.metrics.ServeHTTP(w, r)
	})
}
