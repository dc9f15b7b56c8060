package sdktest

import (
	"io"
	"net/http"
	"strings"

	"github.com/nexusd/nexusd/sdk/hostcore"
	"github.com/nexusd/nexusd/sdk/protocol"
)

const dockTokenPrefix = "sdktest-dock:" //nolint:gosec // opens only a host in memory

func nodeOf(secret string) (hostcore.Caller, bool) {
	permissions, isNode := strings.CutPrefix(secret, dockTokenPrefix)
	return hostcore.Caller{Kind: protocol.Node, ID: "node_dock", Name: "dock", Permissions: strings.Fields(permissions)}, isNode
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
	r.Header.Set("Authorization", "Bearer "+dockTokenPrefix+strings.Join(permissions, " "))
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
