package broker

import (
	"maps"
	"net/http"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/platform/web"
	"github.com/nexusd/nexusd/broker/internal/service/doctor"
	"github.com/nexusd/nexusd/broker/internal/service/metrics"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
	"github.com/nexusd/nexusd/broker/internal/transport/edge"
	"github.com/nexusd/nexusd/broker/internal/transport/openapi"
)

// Operations describes routes under /v1, by tag.
type Operations = map[string][]openapi.Operation

// OpenAPI describes the broker's own routes under /v1, and those of plugins.
func OpenAPI(plugins Operations) []byte {
	all := api.Operations()
	maps.Copy(all, plugins)
	return openapi.Document(all)
}

// wireOperations makes the parts that show the owner how the broker is doing.
func (b *Broker) wireOperations() error {
	c := b.config
	b.api.Doctor = &doctor.Doctor{
		Version: c.Version, DataDir: c.DataDir, Fleet: b.nodes.Fleet, Plugins: b.plugins, Audit: b.audit,
		MaxRequest: c.Limits.RequestBytes, PluginQuota: c.Limits.PluginBytes, Resolver: c.Resolver,
		Network: doctor.Network{
			Edge: b.edge, Addr: b.edge.Listener.Addr(), OwnCA: b.edge.OwnCA,
			QUIC: b.edge.UDP != nil, Redirects: b.edge.Redirects != nil, Forwarded: edge.Forwarded, Hops: edge.Hops,
		},
	}
	b.api.OpenAPI = func() []byte { return OpenAPI(c.BundledOperations) }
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
