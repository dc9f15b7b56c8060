package oauth

import (
	"fmt"
	"net/http"
	"net/url"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/platform/throttle"
	"github.com/nexusd/nexusd/broker/internal/platform/web"
	"github.com/nexusd/nexusd/broker/internal/routing/call"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

// NodeCallbackPattern is the redirect URI that a node gives the OAuth provider of one of its MCP servers.
const NodeCallbackPattern = "GET " + wire.OAuthPath + "{node}" + wire.OAuthCallback

// NodeDocumentPattern is a node's client id at a provider that registers no clients.
const NodeDocumentPattern = "GET " + wire.OAuthPath + "{node}" + wire.OAuthDocument

// NodeDocument serves that client ID metadata document. Whether the node exists is not told.
func NodeDocument(publicURL string) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		web.JSON(w, http.StatusOK, wire.NewOAuthClient(publicURL, url.PathEscape(r.PathValue("node"))))
	}
}

const maxCallback = 16 << 10

// errNotAccepted is the one answer to an anonymous client, who learns nothing of the node from it.
var errNotAccepted = fault.New(fault.InvalidArgument,
	"No node took this sign-in. It may have expired, or its node is offline. Start it again.")

// NodeCallback passes a provider's answer to the node, which checks its state and exchanges the code itself.
func NodeCallback(nodes *fleet.Fleet, calls *call.Pipeline, throttles *throttle.Set) http.HandlerFunc {
	tries := throttles.Get("node callbacks", 10, 6*time.Second)
	relay := func(r *http.Request) error {
		answer := map[string]string{}
		for _, name := range []string{"state", "code", "iss", "error", "error_description"} {
			if text := r.URL.Query().Get(name); text != "" {
				answer[name] = text
			}
		}
		body := mcp.Encode(answer)
		node, _ := nodes.Find(r.PathValue("node"))
		switch {
		case answer["state"] == "" || answer["code"]+answer["error"] == "" || len(body) > maxCallback:
			return fault.New(fault.InvalidArgument,
				"This address takes an OAuth provider's answer: a state, and a code or an error, within %d KiB.",
				maxCallback>>10)
		case !tries.Allow(throttle.Source(r)):
			return fault.New(fault.RateLimited,
				"Too many sign-ins have come from this address. Load this page again in a few seconds.")
		case node == nil || node.ID != r.PathValue("node"):
			return errNotAccepted
		}
		anonymous := authn.NewPrincipal(r.Context(), "public", "", "OAuth callback",
			authz.OnlyNode(node.Record().Authz()))
		result, err := calls.CallRuntime(r.Context(), anonymous, call.RuntimeRequest{
			Node: node.ID, Method: http.MethodPost, Target: "/internal/runtime/mcp/oauth/callback", Body: body,
		})
		if err != nil || !mcp.AsObject(result).Flag("accepted") {
			return errNotAccepted
		}
		tries.Reset(throttle.Source(r)) // it knew the state
		if failure := mcp.AsObject(result).Text("failure"); failure != "" {
			return fault.New(fault.InvalidArgument, "The sign-in failed: %.500s. Start it again.", failure)
		}
		return nil
	}
	return func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "text/plain; charset=utf-8")
		w.Header().Set("Cache-Control", "no-store")
		w.Header().Set("Referrer-Policy", "no-referrer")
		w.Header().Set("X-Content-Type-Options", "nosniff")
		if err := relay(r); err != nil {
			status, failure := web.Explain(w, r, err)
			http.Error(w, failure.Message, status)
			return
		}
		fmt.Fprintln(w, "The node has the provider's answer. You can close this page.")
	}
}
