package wire

import "net/url"

// A node has no open port, so its sign-ins to MCP servers return to the broker, under OAuthPath and the node's id.
const (
	OAuthPath = "/oauth/mcp/nodes/"
	// OAuthCallback takes the provider's answer, and OAuthDocument describes the node to a provider.
	OAuthCallback = "/callback"
	OAuthDocument = "/client.json"
)

// OAuthCallbackURL is a node's redirect URI.
func OAuthCallbackURL(publicURL, nodeID string) string {
	return publicURL + OAuthPath + nodeID + OAuthCallback
}

// OAuthClient describes a node to an OAuth provider: in a registration, or as a client ID metadata document.
type OAuthClient struct {
	ID            string   `json:"client_id,omitempty"`
	Name          string   `json:"client_name"`
	Type          string   `json:"application_type"`
	RedirectURIs  []string `json:"redirect_uris"`
	GrantTypes    []string `json:"grant_types"`
	ResponseTypes []string `json:"response_types"`
	AuthMethod    string   `json:"token_endpoint_auth_method"`
	Scope         string   `json:"scope,omitempty"`
}

// NewOAuthClient returns a node's metadata document.
func NewOAuthClient(publicURL, nodeID string) OAuthClient {
	client := OAuthClient{
		ID: publicURL + OAuthPath + nodeID + OAuthDocument, Name: "Nexusd", Type: "web", AuthMethod: "none",
		RedirectURIs: []string{OAuthCallbackURL(publicURL, nodeID)},
		GrantTypes:   []string{"authorization_code", "refresh_token"}, ResponseTypes: []string{"code"},
	}
	// OpenID providers allow a redirect to loopback only for native clients.
	if u, err := url.Parse(publicURL); err == nil && IsLoopback(u.Hostname()) {
		client.Type = "native"
	}
	return client
}
