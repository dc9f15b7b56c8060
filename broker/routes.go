package broker

import (
	"fmt"
	"net/http"

	"github.com/nexusd/nexusd/agentlink/fault"
	"github.com/nexusd/nexusd/agentlink/wire"
	"github.com/nexusd/nexusd/broker/internal/access"
	"github.com/nexusd/nexusd/broker/internal/api"
	"github.com/nexusd/nexusd/broker/internal/download"
	"github.com/nexusd/nexusd/broker/internal/web"
)

// reservedPlaces are where the broker has routes, or keeps room for them.
func reservedPlaces() []string {
	return append(api.Places(), "/mcp", "/artifacts", "/health", "/healthz", "/readyz", "/nodes", "/metrics", "/console", "/oauth", "/.well-known")
}

// publicRoutes lists every route by the one credential that opens it.
func (b *Broker) publicRoutes() http.Handler {
	mux := http.NewServeMux()

	// An MCP token.
	for _, end := range []string{"", "/{$}"} {
		mux.HandleFunc("/mcp"+end, b.serveMCP)
		mux.HandleFunc("/nodes/{node}/{server}/mcp"+end, b.serveMCP)
	}

	// The API token.
	owner := func(r *http.Request) (*access.Principal, error) { return b.access.AuthenticateAPI(web.Bearer(r)) }
	mux.Handle("/v1/", b.api.Management(owner))

	// A pairing code.
	mux.Handle("POST "+wire.PairPath, b.api.Pair())

	// A device token.
	mux.HandleFunc("GET "+wire.LinkPath, b.nodes.ServeLink)
	mux.HandleFunc("GET "+wire.StatusPath, b.nodes.ServeStatus)

	// The link's signature.
	mux.Handle(download.Pattern, b.downloads)

	// None.
	mux.HandleFunc("GET /health", serveHealth)
	mux.HandleFunc("GET /healthz", serveHealth)
	mux.HandleFunc("GET /readyz", b.serveReadiness)
	mux.HandleFunc("GET /{$}", func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprintf(w, "This is a Nexusd broker. Its MCP endpoint is %s/mcp\n", b.URL())
	})
	mux.HandleFunc("/", func(w http.ResponseWriter, r *http.Request) {
		web.Error(w, r, fault.New(fault.NotFound, "There is nothing here. The MCP endpoint is %s/mcp.", b.URL()))
	})

	// Whichever each route of a plugin names.
	return b.edge.Guard(b.plugins.Routes(owner, mux))
}

// localRoutes are for whoever can open the socket in the data directory.
func (b *Broker) localRoutes() http.Handler {
	owner := func(*http.Request) (*access.Principal, error) { return b.access.Local(), nil }
	return b.plugins.Routes(owner, b.api.Management(owner))
}

func (b *Broker) serveMCP(w http.ResponseWriter, r *http.Request) {
	caller, err := b.access.AuthenticateMCP(web.Bearer(r))
	switch node := r.PathValue("node"); {
	case err != nil:
		web.Error(w, r, err)
	case node != "":
		b.gateway.ServeServer(w, r, caller, node, r.PathValue("server"))
	default:
		b.gateway.Serve(w, r, caller)
	}
}

func serveHealth(w http.ResponseWriter, _ *http.Request) {
	web.JSON(w, http.StatusOK, map[string]bool{"ok": true})
}

func (b *Broker) serveReadiness(w http.ResponseWriter, r *http.Request) {
	if !b.ready.Load() || !b.plugins.BundledStarted() {
		web.Error(w, r, fault.New(fault.Unavailable, "The broker is starting or stopping."))
		return
	}
	serveHealth(w, r)
}
