package sdktest

import (
	"io"
	"net/http"
	"strings"

	"github.com/nexusd/nexusd/internal/hostcore"
	"github.com/nexusd/nexusd/sdk/protocol"
)

const dockTokenPrefix = "sdktest-dock:" //nolint:gosec // opens only a host in memory

// NodeToken returns the bearer token of an AgentDock node with this name, the id node_NAME, and these permissions.
func NodeToken(name string, permissions ...string) string {
	return dockTokenPrefix + name + ":" + strings.Join(permissions, " ")
}

func nodeOf(secret string) (hostcore.Caller, bool) {
	rest, isNode := strings.CutPrefix(secret, dockTokenPrefix)
	name, permissions, _ := strings.Cut(rest, ":")
	return hostcore.Caller{
		Kind: protocol.Node, ID: "node_" + name, Name: name, Permissions: strings.Fields(permissions),
	}, isNode
}

// CallBack sends a request, such as "GET /v1/hello", as the AgentDock node "dock",
// with the id node_dock and these permissions, each as PLUGIN.NAME.
func (h *Host) CallBack(request, body string, permissions ...string) (status int, answer string) {
	h.t.Helper()
	method, target, _ := strings.Cut(request, " ")
	r, err := http.NewRequestWithContext(h.t.Context(), method, h.URL+target, strings.NewReader(body))
	if err != nil {
		h.t.Fatal(err)
	}
	r.Header.Set("Authorization", "Bearer "+NodeToken("dock", permissions...))
	resp, err := http.DefaultTransport.RoundTrip(r) // a node follows no redirect
	if err != nil {
		h.t.Fatal(err)
	}
	defer resp.Body.Close()
	read, err := io.ReadAll(resp.Body)
	if err != nil {
		h.t.Fatal(err)
	}
	return resp.StatusCode, string(read)
}
