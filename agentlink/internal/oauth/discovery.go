package oauth

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"slices"
	"strings"

	"github.com/nexusd/nexusd/internal/lazyregexp"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

const (
	maxDocument  = 1 << 20
	maxRedirects = 5
)

// challenge is what a server's WWW-Authenticate header has asked for.
type challenge struct {
	metadataURL string
	scopes      []string
	// moreScopes is set if the token was good, but did not allow enough.
	moreScopes bool
}

var challengeParam = lazyregexp.New(`(\w+)\s*=\s*(?:"((?:[^"\\]|\\.)*)"|([^\s,]+))`)

// NoteChallenge keeps what a refusal asks for, and reports whether a sign-in may help.
func (c *Client) NoteChallenge(resp *http.Response) bool {
	if c == nil {
		return false
	}
	params := map[string]string{}
	for _, match := range challengeParam.FindAllStringSubmatch(strings.Join(resp.Header["Www-Authenticate"], ","), -1) {
		params[strings.ToLower(match[1])] = match[2] + match[3]
	}
	asked := &challenge{
		params["resource_metadata"], strings.Fields(params["scope"]), resp.StatusCode == http.StatusForbidden,
	}
	if resp.StatusCode != http.StatusUnauthorized && (!asked.moreScopes || params["error"] != "insufficient_scope") {
		return false
	}
	c.challenge.Store(asked)
	return true
}

// resourceMetadata describes an MCP server (RFC 9728).
type resourceMetadata struct {
	Resource string   `json:"resource"`
	Issuers  []string `json:"authorization_servers"`
	Scopes   []string `json:"scopes_supported"`
}

// serverMetadata describes an authorization server (RFC 8414, or OpenID discovery).
type serverMetadata struct {
	Issuer           string   `json:"issuer"`
	AuthorizationURL string   `json:"authorization_endpoint"`
	TokenURL         string   `json:"token_endpoint"`
	RegistrationURL  string   `json:"registration_endpoint"`
	Scopes           []string `json:"scopes_supported"`
	AuthMethods      []string `json:"token_endpoint_auth_methods_supported"`
	ChallengeMethods []string `json:"code_challenge_methods_supported"`
	TakesDocuments   bool     `json:"client_id_metadata_document_supported"`
	SendsIssuer      bool     `json:"authorization_response_iss_parameter_supported"`
}

// discovery finds out where to sign in to one MCP server.
type discovery struct {
	server *url.URL
	// headers are the entry's. They go only to the server's own origin.
	headers map[string]string
}

func origin(u *url.URL) string {
	host := strings.TrimSuffix(u.Host, map[string]string{"http": ":80", "https": ":443"}[u.Scheme])
	return u.Scheme + "://" + strings.ToLower(host)
}

// checkURL keeps a server from sending the node, or the owner's tokens, to a plain HTTP address. The exception is
// a server that is itself on plain HTTP, as on a home network.
func (d discovery) checkURL(address string) (*url.URL, error) {
	u, err := url.Parse(address)
	if err != nil || u.Host == "" || u.Scheme != "https" && (u.Scheme != "http" || d.server.Scheme != "http") {
		return nil, fmt.Errorf("its OAuth metadata names %.200q, which is not an HTTPS URL", address)
	}
	return u, nil
}

// send returns the status and the body.
func (d discovery) send(ctx context.Context, method, address string, body io.Reader) (int, []byte, error) {
	req, err := d.newRequest(ctx, method, address, body)
	if err != nil {
		return 0, nil, err
	}
	return fetch(req)
}

func (d discovery) newRequest(ctx context.Context, method, address string, body io.Reader) (*http.Request, error) {
	u, err := d.checkURL(address)
	if err != nil {
		return nil, err
	}
	req, err := http.NewRequestWithContext(ctx, method, address, body)
	if err != nil {
		return nil, err
	}
	if origin(u) == origin(d.server) {
		for name, value := range d.headers {
			req.Header.Set(name, strings.TrimSpace(value))
		}
	}
	req.Header.Set("Accept", "application/json")
	req.Header.Set(mcp.HeaderVersion, mcp.LatestLegacy)
	if body != nil {
		req.Header.Set("Content-Type", "application/json")
	}
	return req, nil
}

// fetch follows redirects only within the request's origin.
func fetch(req *http.Request) (status int, body []byte, err error) {
	transport := http.DefaultTransport.(*http.Transport).Clone()
	transport.DisableKeepAlives = true // requests are minutes apart
	client := http.Client{Transport: transport, Timeout: requestTimeout}
	client.CheckRedirect = func(next *http.Request, earlier []*http.Request) error {
		if len(earlier) > maxRedirects || origin(next.URL) != origin(req.URL) {
			return wire.NoRedirects(next, earlier)
		}
		return nil
	}
	resp, err := client.Do(req)
	if err != nil {
		// Without the URL, which may hold a secret.
		return 0, nil, fmt.Errorf("%s cannot be reached: %w", req.URL.Host, errors.Unwrap(err))
	}
	defer resp.Body.Close()
	body, err = io.ReadAll(io.LimitReader(resp.Body, maxDocument))
	return resp.StatusCode, body, err
}

// firstDocument returns the first of addresses that has a complete document, or nil if none has.
func firstDocument[T any](ctx context.Context, d discovery, complete func(*T) bool, addresses []string) (*T, error) {
	var failure error
	for _, address := range slices.Compact(addresses) {
		status, data, err := d.send(ctx, http.MethodGet, address, nil)
		document := new(T)
		if err == nil && status == http.StatusOK && json.Unmarshal(data, document) == nil && complete(document) {
			return document, nil
		}
		failure = cmp.Or(failure, err)
	}
	return nil, failure
}

// findResource returns the server's metadata, which is empty for one from before 2025-06-18.
func (d discovery) findResource(ctx context.Context, announced string) (resourceMetadata, error) {
	root := origin(d.server) + "/.well-known/oauth-protected-resource"
	addresses := []string{root + strings.TrimSuffix(d.server.EscapedPath(), "/"), root}
	if named, err := d.server.Parse(announced); err == nil && announced != "" {
		addresses = append([]string{named.String()}, addresses...)
	}
	found, err := firstDocument(ctx, d, func(m *resourceMetadata) bool { return m.Resource != "" }, addresses)
	if found == nil {
		return resourceMetadata{}, err
	}
	// Otherwise a server could ask for a token that opens another.
	covered, err := url.Parse(found.Resource)
	if err != nil || origin(covered) != origin(d.server) ||
		!strings.HasPrefix(d.server.Path+"/", strings.TrimSuffix(covered.Path, "/")+"/") {
		return resourceMetadata{}, fmt.Errorf("its OAuth metadata is that of another server, %.200q", found.Resource)
	}
	return *found, nil
}

// findServer returns the authorization server. Without metadata, that is the MCP server's origin, with fixed paths.
func (d discovery) findServer(ctx context.Context, resource resourceMetadata) (*serverMetadata, error) {
	named := len(resource.Issuers) > 0
	issuer := origin(d.server)
	if named {
		issuer = resource.Issuers[0]
	}
	u, err := d.checkURL(issuer)
	if err != nil {
		return nil, err
	}
	root, path := origin(u), strings.TrimSuffix(u.EscapedPath(), "/")
	found, err := firstDocument(ctx, d, func(m *serverMetadata) bool { return m.AuthorizationURL != "" }, []string{
		root + "/.well-known/oauth-authorization-server" + path,
		root + "/.well-known/openid-configuration" + path,
		root + path + "/.well-known/openid-configuration",
	})
	switch {
	case err != nil:
		return nil, err
	case found == nil:
		return &serverMetadata{
			Issuer: issuer, AuthorizationURL: root + "/authorize", TokenURL: root + "/token",
			RegistrationURL: root + "/register",
		}, nil
	case named && strings.TrimSuffix(found.Issuer, "/") != strings.TrimSuffix(issuer, "/"):
		return nil, fmt.Errorf("the OAuth metadata of %.200q names another issuer, %.200q", issuer, found.Issuer)
	case len(found.ChallengeMethods) > 0 && !slices.Contains(found.ChallengeMethods, "S256"):
		return nil, errors.New("its OAuth provider lacks PKCE with S256")
	}
	_, authorizationErr := d.checkURL(found.AuthorizationURL)
	_, tokenErr := d.checkURL(found.TokenURL)
	return found, cmp.Or(authorizationErr, tokenErr)
}
