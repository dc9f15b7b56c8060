package broker

import (
	"errors"
	"net/http"
	"strings"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/user"
	"github.com/nexusd/nexusd/broker/internal/platform/web"
	"github.com/nexusd/nexusd/broker/internal/routing/transfer"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
	"github.com/nexusd/nexusd/broker/internal/transport/edge"
	"github.com/nexusd/nexusd/broker/internal/transport/oauth"
	"github.com/nexusd/nexusd/internal/fault"
)

// reservedPaths are where the broker has routes, or may have them later.
func reservedPaths() []string {
	return append(api.Paths(), BackupPath, "/mcp", "/artifacts", "/health", "/healthz", "/readyz", "/nodes", "/metrics",
		"/console", "/oauth", "/.well-known")
}

var mcpPatterns = []string{"/mcp", "/nodes/{node}/{server}/mcp", "/mcp/{$}", "/nodes/{node}/{server}/mcp/{$}"}

// Routes returns the patterns of the broker's own public routes.
func (b *Broker) Routes() []string { return b.ownRoutes().Patterns }

// ownRoutes lists every route by the credential that opens it.
func (b *Broker) ownRoutes() *web.Mux {
	mux := &web.Mux{}

	// An MCP token, or a grant's access token.
	for _, pattern := range mcpPatterns {
		mux.Handle(pattern, b.serveMCP)
	}

	// The API token, or a sign-in. That of a command line opens only /v1.
	b.api.Register(mux, b.authenticateOwner)
	b.registerMetrics(mux, b.authenticateOwner)

	// A sign-in, except for the pages that lead to one.
	b.console.Register(mux)

	// A pairing code.
	mux.Handle(api.PairNode.Pattern, b.api.Pair(b.throttles))

	// A device token.
	mux.Handle(api.LinkAgentlink.Pattern, b.nodes.ServeLink)
	mux.Handle(api.GetLinkStatus.Pattern, b.nodes.ServeStatus)
	mux.Handle(api.LinkAgentDock.Pattern, b.docks.Handler(b.fleet))

	// The link's signature.
	b.transfers.Register(mux)

	// The secret of a running doctor check.
	b.doctor.Register(mux)

	// None.
	b.oauth.Register(mux)
	oauth.RegisterLogin(mux, b.users)
	mux.Handle(oauth.NodeCallbackPattern, oauth.NodeCallback(b.fleet, b.calls, b.throttles))
	mux.Handle(oauth.NodeDocumentPattern, oauth.NodeDocument(b.URL()))
	mux.Handle("GET /health", serveHealth)
	mux.Handle("GET /healthz", serveHealth)
	mux.Handle(api.Readiness.Pattern, b.serveReadiness)
	mux.Handle("/", func(w http.ResponseWriter, r *http.Request) {
		web.Error(w, r, fault.New(fault.NotFound, "There is nothing here. The MCP endpoint is %s/mcp.", b.URL()))
	})
	return mux
}

// publicRoutes adds those of plugins, each of which names its own credential.
func (b *Broker) publicRoutes() http.Handler {
	routes := b.plugins.Routes(b.authenticateOwner, b.console.ServePluginPage, b.ownRoutes())
	return b.edge.Guard(b.originAccess(), b.cluster.Routes(routes, "/health", "/healthz"))
}

// originAccess opens MCP endpoints and the links of files to the origins that the owner has listed.
func (b *Broker) originAccess() func(*http.Request) edge.Access {
	forClients := http.NewServeMux()
	// A preflight has a method of its own.
	links := []string{strings.TrimPrefix(transfer.DownloadPattern, "GET "), transfer.UploadPattern}
	for _, pattern := range append(links, mcpPatterns...) {
		forClients.Handle(pattern, http.NotFoundHandler())
	}
	return func(r *http.Request) edge.Access {
		if oauth.AllowsAnyOrigin(r.URL.Path) {
			return edge.AnyOrigin
		}
		if _, pattern := forClients.Handler(r); pattern != "" || b.plugins.IsEndpoint(r) {
			return edge.ListedOrigins
		}
		return edge.OwnPages
	}
}

// localRoutes are for whoever can open the socket in the data directory.
func (b *Broker) localRoutes() http.Handler {
	mux := &web.Mux{}
	local := func(*http.Request) (*authn.Principal, error) { return b.credentials.Local(), nil }
	b.api.Register(mux, local)
	b.registerMetrics(mux, local)
	mux.Handle(api.Readiness.Pattern, b.serveReadiness)
	b.transfers.Register(mux)
	mux.Handle("POST "+BackupPath, b.serveBackup)
	return b.plugins.Routes(local, nil, mux)
}

func (b *Broker) authenticateOwner(r *http.Request) (*authn.Principal, error) {
	if secret := web.Bearer(r); strings.HasPrefix(secret, user.LoginPrefix) && strings.HasPrefix(r.URL.Path, "/v1/") {
		return b.users.AuthenticateLogin(secret)
	}
	switch signIn, err := b.users.Authenticate(r); {
	case err == nil:
		return signIn.Principal, nil
	case !errors.Is(err, user.ErrSignedOut) && web.Bearer(r) == "":
		return nil, err
	}
	return b.credentials.AuthenticateAPI(web.Bearer(r))
}

func (b *Broker) serveMCP(w http.ResponseWriter, r *http.Request) {
	caller := b.oauth.Authenticate(w, r)
	switch node := r.PathValue("node"); {
	case caller == nil:
	case node != "":
		b.mcpServer.ServeNodeServer(w, r, caller, node, r.PathValue("server"))
	default:
		b.mcpServer.Serve(w, r, caller)
	}
}

func serveHealth(w http.ResponseWriter, _ *http.Request) {
	web.JSON(w, http.StatusOK, map[string]bool{"ok": true})
}

func (b *Broker) serveReadiness(w http.ResponseWriter, r *http.Request) {
	if err := b.cluster.Err(); err != nil {
		web.Error(w, r, err)
		return
	}
	if !b.ready.Load() || !b.plugins.Ready() {
		web.Error(w, r, fault.New(fault.Unavailable, "The broker is starting or stopping."))
		return
	}
	serveHealth(w, r)
}

func (b *Broker) registerMetrics(mux *web.Mux, authenticate func(*http.Request) (*authn.Principal, error)) {
	mux.Handle("GET /metrics", func(w http.ResponseWriter, r *http.Request) {
		caller, err := authenticate(r)
		if err == nil {
			err = caller.Actor().Check(authz.Inspect, "")
		}
		if err != nil {
			web.Error(w, r, err)
			return
		}
		w.Header().Set("Cache-Control", "no-store")
		b.metrics.ServeHTTP(w, r)
	})
}
