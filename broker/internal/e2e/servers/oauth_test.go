package servers

import (
	"context"
	"crypto/sha256"
	"encoding/base64"
	"fmt"
	"html"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/modelcontextprotocol/go-sdk/auth"
	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/nexusd/nexusd/agentlink/mcpconfig"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/service/admin"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

// provider is an authorization server that signs anyone in, and its MCP server behind the official SDK's check.
// Its refresh tokens work once.
type provider struct {
	config mcpconfig.Server

	mu                 sync.Mutex
	asked              url.Values // the last authorization request
	issued, refreshes  int
	access, refresh    string
	expiresIn, failure int
	open               bool                // the MCP server needs no token
	before             func(*http.Request) // sees each MCP request
}

func newProvider(t *testing.T, mcpHandler http.Handler) *provider {
	p := &provider{expiresIn: 3600, before: func(*http.Request) {}}
	mux := http.NewServeMux()
	listener := httptest.NewServer(mux)
	t.Cleanup(listener.Close)
	p.config = mcpconfig.Server{Name: "s", URL: listener.URL + "/mcp"}
	document := func(pattern, body string) {
		mux.HandleFunc(pattern, func(w http.ResponseWriter, _ *http.Request) {
			fmt.Fprint(w, strings.ReplaceAll(body, "URL", listener.URL))
		})
	}
	// As the Python SDK writes them: with a slash after the origin, which is not the MCP endpoint.
	document("/metadata", `{"resource":"URL/","authorization_servers":["URL/"],"scopes_supported":["read"]}`)
	document("/.well-known/oauth-authorization-server", `{"issuer":"URL/","authorization_endpoint":"URL/authorize",
		"token_endpoint":"URL/token","registration_endpoint":"URL/register"}`)
	document("POST /register", `{"client_id":"client"}`)
	mux.HandleFunc("/authorize", func(w http.ResponseWriter, r *http.Request) {
		p.change(func() { p.asked = r.URL.Query() })
		http.Redirect(w, r, r.FormValue("redirect_uri")+"?code=the-code&state="+r.FormValue("state"), http.StatusFound)
	})
	mux.HandleFunc("POST /token", p.serveToken)
	verify := func(_ context.Context, token string, _ *http.Request) (info *auth.TokenInfo, err error) {
		p.change(func() {
			if info = (&auth.TokenInfo{Expiration: time.Now().Add(time.Hour)}); token != p.access {
				err = auth.ErrInvalidToken
			}
		})
		return info, err
	}
	options := &auth.RequireBearerTokenOptions{ResourceMetadataURL: listener.URL + "/metadata"}
	mux.HandleFunc("/mcp", func(w http.ResponseWriter, r *http.Request) {
		p.before(r)
		handler := mcpHandler
		p.change(func() {
			if !p.open {
				handler = auth.RequireBearerToken(verify, options)(mcpHandler)
			}
		})
		handler.ServeHTTP(w, r)
	})
	return p
}

func (p *provider) change(do func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	do()
}

func (p *provider) serveToken(w http.ResponseWriter, r *http.Request) {
	p.mu.Lock()
	defer p.mu.Unlock()
	w.Header().Set("Content-Type", "application/json")
	sum := sha256.Sum256([]byte(r.FormValue("code_verifier")))
	valid := r.FormValue("code") == "the-code" &&
		base64.RawURLEncoding.EncodeToString(sum[:]) == p.asked.Get("code_challenge")
	if r.FormValue("grant_type") == "refresh_token" {
		p.refreshes++
		valid = r.FormValue("refresh_token") == p.refresh
	}
	switch {
	case p.failure != 0:
		w.WriteHeader(p.failure)
	case !valid || r.FormValue("resource") != p.asked.Get("resource") || r.FormValue("client_id") != "client":
		p.access, p.refresh = "revoked", "revoked"
		w.WriteHeader(http.StatusBadRequest)
		fmt.Fprint(w, `{"error":"invalid_grant"}`)
	default:
		p.issued++
		p.access, p.refresh = fmt.Sprint("access-secret-", p.issued), fmt.Sprint("refresh-secret-", p.issued)
		fmt.Fprintf(w, `{"access_token":%q,"refresh_token":%q,"token_type":"Bearer","expires_in":%d}`,
			p.access, p.refresh, p.expiresIn)
	}
}

func (p *provider) refreshCount() (count int) {
	p.change(func() { count = p.refreshes })
	return count
}

func statelessHandler() http.Handler {
	server := mock.NewSDKServer("me")
	return sdk.NewStreamableHTTPHandler(func(*http.Request) *sdk.Server { return server },
		&sdk.StreamableHTTPOptions{Stateless: true})
}

func awaitStatus(b *testbed.Broker, status string) {
	b.T.Helper()
	check.Eventually(b.T, status, func() bool { return b.NodeInfo("n").Servers[0].Status == status })
}

// beginSignIn returns the address to which the provider sends the owner's browser back.
func beginSignIn(b *testbed.Broker) string {
	address := must.Decode[map[string]any](b.ManageNode("POST mcp/s/authorize", nil))["authorization_url"].(string)
	return b.NewWebClient().Get(address).Header.Get("Location")
}

func signIn(b *testbed.Broker) {
	b.T.Helper()
	b.WithToken("").Get(beginSignIn(b)).Contains(b.T, http.StatusOK, "You can close this page")
}

func TestTheOwnerSignsInToAServerAndOnlyTheNodeHasItsTokens(t *testing.T) {
	t.Parallel()
	sseServer := mock.NewSDKServer("me")
	for name, handler := range map[string]http.Handler{
		"Streamable": statelessHandler(),
		"SSE":        sdk.NewSSEHandler(func(*http.Request) *sdk.Server { return sseServer }, nil),
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			p := newProvider(t, handler)
			b := testbed.NewBroker(t)
			n := b.Pair("n", b.NewRelay().URL).Connect(testbed.WithServers(p.config))
			awaitStatus(b, "auth_required")
			check.Contains(t, b.NodeInfo("n").Servers[0].Error, "nexusd mcp authorize")

			callback, browser := beginSignIn(b), b.WithToken("")
			check.Contains(t, callback, b.URL+"/oauth/mcp/nodes/"+n.NodeID+"/callback?")
			stranger := b.NewNode("stranger", testbed.WithTools(mock.Echo))
			for _, wrong := range []string{callback + "x", strings.Replace(callback, n.NodeID, stranger.NodeID, 1)} {
				browser.Get(wrong).Contains(t, http.StatusBadRequest, "No node took")
			}
			browser.Get(callback).Contains(t, http.StatusOK, "You can close this page")
			browser.Get(callback).Contains(t, http.StatusBadRequest, "No node took")
			b.Manage(http.MethodDelete, "/v1/nodes/stranger", nil, nil)
			b.AwaitTools(mock.SDKTools)
			b.NamedToken("other").Call("whoami", `{"node_id":"n"}`).Text(t)

			n.Restart(n.Config)
			b.Call("whoami", `{"node_id":"n"}`).Text(t)
			files := testbed.FilesContaining(n.Config.StateDir, "refresh-secret-1")
			check.Equal(t, "the file's mode", must.Get(os.Stat(files[0])).Mode().Perm(), 0o600)
			state := b.ManageNode("GET mcp/s", nil)
			check.Contains(t, state, `"signed_in":true`, `"restarts":0`)
			check.Lacks(t, state+n.Log.String()+b.Log.String()+must.Encode(b.AuditRecords("")), "-secret-", "the-code")

			b.ManageNode("POST mcp/s/deauthorize", nil)
			awaitStatus(b, "auth_required")
			b.Call("whoami", `{"node_id":"n"}`).Fails(t, "SERVER_UNAVAILABLE", "nexusd mcp authorize")
			check.Equal(t, "files", len(must.Get(os.ReadDir(filepath.Dir(files[0])))), 0)
			b.Stop()
			check.Equal(t, "files of the broker", len(testbed.FilesContaining(b.Config.DataDir, "-secret-1")), 0)
		})
	}
}

func TestManyCallsShareOneRefreshWhoseTokenIsSaved(t *testing.T) {
	t.Parallel()
	p := newProvider(t, statelessHandler())
	b := testbed.NewBroker(t)
	n := b.NewNode("n", testbed.WithServers(isolated(t, p.config)))
	signIn(b)
	b.AwaitTools(mock.SDKTools)
	callers := []testbed.Client{b.Client, b.NamedToken("other")}
	for round := 1; round <= 2; round++ {
		p.change(func() { p.access = "revoked" })
		var calls []<-chan testbed.CallResult
		for i := range 20 {
			calls = append(calls, callers[i%2].CallAsync("whoami", `{"node_id":"n"}`))
		}
		for _, call := range calls {
			check.Receive(t, call).Text(t)
		}
		check.Equal(t, "refreshes", p.refreshCount(), round)
		n.Restart(n.Config)
		awaitStatus(b, "ready")
	}
}

func TestATokenIsRefreshedWhenItExpiresAndAnOutageCostsNoSignIn(t *testing.T) {
	t.Parallel()
	p := newProvider(t, statelessHandler())
	p.expiresIn = 1
	b := testbed.NewBroker(t)
	b.NewNode("n", testbed.WithServers(p.config))
	signIn(b)
	b.AwaitTools(mock.SDKTools)
	works := func() bool { return b.Call("whoami", `{"node_id":"n"}`).Succeeded() }
	check.Eventually(t, "a refresh", func() bool {
		check.Equal(t, "a call meanwhile", works(), true)
		return p.refreshCount() > 0
	})

	p.change(func() { p.access, p.failure = "revoked", http.StatusServiceUnavailable })
	b.Call("whoami", `{"node_id":"n"}`).Fails(t, "cannot be refreshed", "503", "did not run")
	p.change(func() { p.failure = 0 })
	check.Eventually(t, "the provider's return", works)

	p.change(func() { p.access, p.refresh = "revoked", "revoked" })
	check.Eventually(t, "the end of the grant", func() bool { return !works() })
	awaitStatus(b, "auth_required")
	signIn(b)
	check.Eventually(t, "the new grant", works)
}

func TestARequestThatASignInOvertakesIsRepeatedWithTheToken(t *testing.T) {
	t.Parallel()
	p := newProvider(t, statelessHandler())
	waiting, signedIn := make(chan struct{}, 1), make(chan struct{})
	b := testbed.NewBroker(t)
	p.change(func() {
		p.before = func(r *http.Request) {
			if r.Header.Get("Mcp-Name") == "whoami" && r.Header.Get("Authorization") == "" {
				waiting <- struct{}{}
				<-signedIn
			}
		}
		p.open = true
	})
	b.NewNode("n", testbed.WithServers(p.config))
	b.AwaitTools(mock.SDKTools)
	call := b.CallAsync("whoami", `{"node_id":"n"}`)
	check.Receive(t, waiting)
	signIn(b)
	p.change(func() { p.open = false })
	close(signedIn)
	check.Receive(t, call).Text(t)
}

func TestTokensGoToNoOtherAddress(t *testing.T) {
	t.Parallel()
	p := newProvider(t, statelessHandler())
	b := testbed.NewBroker(t)
	n := b.NewNode("n", testbed.WithServers(p.config))
	signIn(b)
	seen := &check.Transcript{}
	other := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprintln(seen, r.URL.Path, r.Header)
		w.Header().Set("WWW-Authenticate",
			`Bearer resource_metadata="`+strings.TrimSuffix(p.config.URL, "mcp")+`metadata"`)
		w.WriteHeader(http.StatusUnauthorized)
	}))
	t.Cleanup(other.Close)
	n.Restart(testbed.WithServers(mcpconfig.Server{Name: "s", URL: other.URL}))
	awaitStatus(b, "auth_required")
	check.Lacks(t, seen.String(), "secret")
	refusedOnNode(b, "POST mcp/s/authorize", nil, "that of another server")
}

func TestTheConsoleBeginsASignInAndARefusalIsShown(t *testing.T) {
	t.Parallel()
	p := newProvider(t, statelessHandler())
	b := testbed.NewBroker(t)
	n := b.NewNode("n", testbed.WithServers(p.config))
	awaitStatus(b, "auth_required")
	web := b.SignInOwner()
	page := "/console/mcp/server?wait=yes&name=s&node=" + n.NodeID
	web.Get(page).Contains(t, http.StatusOK, "Needs a sign-in", `value="authorize"`)
	begin := func() string {
		link := regexp.MustCompile(`href="(http://[^"]+)"`).FindStringSubmatch(web.Submit(page, "do", "authorize").Body)
		return b.NewWebClient().Get(html.UnescapeString(link[1])).Header.Get("Location")
	}
	b.WithToken("").Get(strings.Replace(begin(), "code=the-code", "error=access_denied", 1)).
		Contains(t, http.StatusBadRequest, "The sign-in failed", "access_denied")
	b.WithToken("").Get(begin()).Contains(t, http.StatusOK, "close this page")
	awaitStatus(b, "ready")
	web.Get(page).Contains(t, http.StatusOK, "Signed in", `value="auth_clear"`)

	document := b.URL + "/oauth/mcp/nodes/" + n.NodeID + "/client.json"
	b.WithToken("").Get(document).Contains(t, http.StatusOK, `"client_id":"`+document+`"`, n.NodeID+"/callback")
}

func TestAMemberSignsInToAServerOnTheirPersonalNode(t *testing.T) {
	t.Parallel()
	p, b := newProvider(t, statelessHandler()), testbed.NewBroker(t)
	ada, bob := b.NewUser("ada", authz.Member), b.NewUser("bob", authz.Member)
	b.SetReach("bob", admin.ScopeChange{AllNodes: true})
	n := b.PairWith(ada.NewPairingCode(), "n", b.URL).Connect(testbed.WithServers(p.config))
	path, browser := "/v1/nodes/"+n.NodeID+"/mcp/s", b.WithToken("")
	awaitState := func(text string) {
		check.Eventually(t, text, func() bool {
			return strings.Contains(ada.API(http.MethodGet, path, nil).Body, text)
		})
	}
	awaitState("auth_required")
	check.Equal(t, "bob's sign-in", bob.API(http.MethodPost, path+"/authorize", nil).Status, http.StatusNotFound)
	adas := ada.NewToken(admin.TokenRequest{Name: "token"})
	var begun struct {
		URL string `json:"authorization_url"`
	}
	ada.Manage(http.MethodPost, path+"/authorize", nil, &begun)
	callback := b.NewWebClient().Get(begun.URL).Header.Get("Location")

	b.EditUser("ada", admin.UserChange{Disabled: new(true)})
	browser.Get(callback).Contains(t, http.StatusBadRequest, "No node took")
	b.EditUser("ada", admin.UserChange{Disabled: new(false)})
	b.AwaitOnline(n.NodeID, true)
	browser.Get(callback).Contains(t, http.StatusOK, "You can close this page")

	_, secret, _ := strings.Cut(callback, "state=")
	check.Lacks(t, must.Encode(b.AuditRecords("")), secret, "the-code")
	adas.AwaitTools(mock.SDKTools)
	testbed.SDKText(t, adas.SDKSession("2026-07-28", nil), &sdk.CallToolParams{Name: "whoami"})
	for _, other := range []testbed.Client{b.Client, bob.NewToken(admin.TokenRequest{Name: "token"})} {
		check.Equal(t, "another user has the tool", other.HasTool("whoami"), false)
	}
}
