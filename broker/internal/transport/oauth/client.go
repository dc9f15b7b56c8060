package oauth

import (
	"cmp"
	"net/url"
	"slices"
	"strings"
	"time"
	"unicode"

	"github.com/zitadel/oidc/v3/pkg/oidc"
	"github.com/zitadel/oidc/v3/pkg/op"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/internal/wire"
)

const (
	maxRedirects = 16
	maxURI       = 2000
)

var (
	grantTypes  = []oidc.GrantType{oidc.GrantTypeCode, oidc.GrantTypeRefreshToken}
	authMethods = []oidc.AuthMethod{oidc.AuthMethodNone, oidc.AuthMethodPost, oidc.AuthMethodBasic}
	// editorSchemes are allowed beside those named after a domain, which RFC 8252 asks for.
	editorSchemes = []string{"cursor", "vscode", "vscode-insiders", "windsurf"}
)

// client is one that registered, or that a metadata document describes.
type client struct {
	ID        string     `json:"client_id"`
	Name      string     `json:"client_name"`
	Redirects []string   `json:"redirect_uris"`
	Secret    authn.Hash `json:"secret,omitempty"`
	Created   time.Time  `json:"created"`
	// Granted is set once the owner has consented. Until then a registration is dropped when it is old, or displaced.
	Granted bool `json:"granted,omitempty"`
	// source is the address that registered it. It is not stored.
	source string
}

// metadata is what we take of a client's own description.
type metadata struct {
	ID         string          `json:"client_id"`
	Name       string          `json:"client_name"`
	Redirects  []string        `json:"redirect_uris"`
	AuthMethod oidc.AuthMethod `json:"token_endpoint_auth_method"`
}

// parseUnambiguous refuses a URL that could mislead the owner about its host.
func parseUnambiguous(text string) (u *url.URL, ok bool) {
	u, err := url.Parse(text)
	return u, err == nil && len(text) <= maxURI && !strings.Contains(text, "#") && u.User == nil &&
		!strings.ContainsFunc(u.Host, func(r rune) bool { return r > unicode.MaxASCII })
}

func isSafeRedirect(text string) bool {
	u, ok := parseUnambiguous(text)
	if !ok {
		return false
	}
	return u.Scheme == "https" && u.Hostname() != "" || u.Scheme == "http" && wire.IsLoopback(u.Hostname()) ||
		slices.Contains(editorSchemes, u.Scheme) || strings.Contains(u.Scheme, ".")
}

// client keeps the redirect URIs that are safe, since one that is not must not keep a client from using the others.
func (m metadata) client(id string) (c client, usable bool) {
	isBlank := func(r rune) bool { return !unicode.IsGraphic(r) || unicode.IsSpace(r) }
	name := strings.Join(strings.FieldsFunc(m.Name, isBlank), " ")
	c = client{ID: id, Name: catalog.Clip(cmp.Or(name, "Unnamed client"), authn.MaxName), Created: time.Now().UTC()}
	c.Redirects = slices.DeleteFunc(slices.Clone(m.Redirects), func(uri string) bool { return !isSafeRedirect(uri) })
	return c, len(c.Redirects) > 0 && len(c.Redirects) <= maxRedirects
}

// libraryClient has the methods that the library calls on the paths that we use. The rest are OpenID Connect's.
type libraryClient struct {
	op.Client
	client
}

func (c libraryClient) GetID() string              { return c.ID }
func (c libraryClient) RedirectURIs() []string     { return c.Redirects }
func (libraryClient) GrantTypes() []oidc.GrantType { return grantTypes }
func (libraryClient) DevMode() bool                { return false }

// ApplicationType lets a loopback redirect have any port.
func (libraryClient) ApplicationType() op.ApplicationType { return op.ApplicationTypeNative }
