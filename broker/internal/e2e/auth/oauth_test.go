package auth

import (
	"encoding/base64"
	"fmt"
	"math/rand/v2"
	"net/http"
	"net/url"
	"strings"
	"testing"
	"time"

	"github.com/nexusd/nexusd/agentlink"
	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

func TestDiscoveryAnswersWhereverClientsLook(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	const (
		resource  = "/.well-known/oauth-protected-resource"
		server    = "/.well-known/oauth-authorization-server"
		perServer = "/nodes/my%20pc/git/mcp"
	)
	anonymous := b.WithToken("")
	for _, path := range []string{"/mcp", "/mcp/", perServer} {
		challenge := `Bearer resource_metadata="` + b.URL + resource + path + `", scope="mcp"`
		check.Equal(t, path, anonymous.Get(path).Header.Get("WWW-Authenticate"), challenge)
		check.Equal(t, path, b.WithToken("nxa_0").Do(http.MethodPost, path, "{}").Header.Get("WWW-Authenticate"),
			challenge+`, error="invalid_token"`)
		check.Contains(t, anonymous.Get(resource+path).Body, `"resource":"`+b.URL+path+`"`,
			`"authorization_servers":["`+b.URL+`"]`)
	}
	for _, path := range []string{
		resource, resource + "/", resource + "/mcp", "/mcp" + resource, server, server + "/mcp", "/mcp" + server,
		server + perServer,
	} {
		for method, status := range map[string]int{http.MethodGet: 200, http.MethodHead: 200, http.MethodOptions: 204} {
			resp := anonymous.Do(method, path, "", "Origin", "https://client.example")
			check.Equal(t, method+" "+path, fmt.Sprint(resp.Status, resp.Header["Access-Control-Allow-Origin"]),
				fmt.Sprint(status, []string{"*"}))
		}
	}
	check.Contains(t, anonymous.Get(resource).Body, `"resource":"`+b.URL+`/mcp"`)
	check.Contains(t, anonymous.Get(server).Body, `"issuer":"`+b.URL+`"`, `"code_challenge_methods_supported":["S256"]`,
		`"token_endpoint_auth_methods_supported":["none"`,
		`"authorization_response_iss_parameter_supported":true`, `"client_id_metadata_document_supported":true`)
	for _, path := range []string{
		"/.well-known/openid-configuration", "/mcp/.well-known/openid-configuration", resource + "/v1",
		server + "/other",
	} {
		check.Equal(t, path, anonymous.Get(path).Status, 404)
	}
}

func TestEveryKnownClientRegistersAndGetsItsToken(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	web := b.SignInOwner()
	for name, c := range map[string]struct{ registered, more, used string }{
		"ChatGPT": {
			`"https://chatgpt.com/connector_platform_oauth_redirect"`,
			`"token_endpoint_auth_method":"private_key_jwt","jwks_uri":"https://client.example/k"`,
			"https://chatgpt.com/connector_platform_oauth_redirect",
		},
		"Claude": {
			`"https://claude.ai/api/mcp/auth_callback","https://claude.com/api/mcp/auth_callback"`,
			`"token_endpoint_auth_method":"client_secret_post","scope":"claudeai",` +
				`"grant_types":["authorization_code","urn:ietf:params:oauth:grant-type:jwt-bearer"]`,
			"https://claude.com/api/mcp/auth_callback",
		},
		"Claude Code": {
			`"http://localhost/callback"`, `"application_type":"native"`, "http://localhost:51234/callback",
		},
		"Cursor": {
			`"cursor://anysphere.cursor-mcp/oauth/callback","https://www.cursor.com/agents/mcp/oauth/callback",` +
				`"http://localhost:8787/callback"`,
			`"logo_uri":"https://client.example/l.png"`, "cursor://anysphere.cursor-mcp/oauth/callback",
		},
		"VS Code": {
			`"https://insiders.vscode.dev/redirect","https://vscode.dev/redirect","http://127.0.0.1/",` +
				`"http://127.0.0.1:33418/"`,
			`"grant_types":["authorization_code","refresh_token","urn:ietf:params:oauth:grant-type:device_code"]`,
			"http://127.0.0.1:40000/",
		},
		"Codex": {`"http://127.0.0.1:41000/callback/abc"`, `"scope":null`, "http://localhost:42000/callback/abc"},
		"Gemini CLI": {
			`"http://localhost:7777/oauth/callback"`, `"code_challenge_method":["S256"],"scope":""`,
			"http://localhost:7777/oauth/callback",
		},
		"basic": {
			`"http://other.example/unsafe","https://client.example/cb?tenant=1"`,
			`"token_endpoint_auth_method":"client_secret_basic"`, "https://client.example/cb?tenant=1",
		},
	} {
		app := b.RegisterOAuthClient(fmt.Sprintf(`{"client_name":%q,"redirect_uris":[%s],%s}`,
			name, c.registered, c.more))
		request := app.AuthorizeURL("redirect_uri", c.used, "resource", b.URL+"/mcp", "scope", "mcp offline_access")
		check.Contains(t, web.Get(request).Body, name, c.used)
		resp := web.Submit(request, "decision", "allow", "level", "full", "reach", "all")
		check.Equal(t, name+" is answered at "+resp.Header.Get("Location"),
			strings.HasPrefix(resp.Header.Get("Location"), strings.Split(c.used, "?")[0]+"?"), true)
		check.Equal(t, name, resp.RedirectQuery().Get("state")+" "+resp.RedirectQuery().Get("iss"), "a b&c "+b.URL)
		code := resp.RedirectQuery().Get("code")
		if app.Secret != "" {
			check.Equal(t, name+" without its secret",
				app.Exchange(code, "redirect_uri", c.used).Error, "invalid_client")
		}
		fields := testbed.Form("grant_type", "authorization_code", "code", code, "redirect_uri", c.used,
			"code_verifier", testbed.PKCEVerifier)
		headers := []string(nil)
		if name == "basic" {
			headers = []string{
				"Authorization", "Basic " + base64.StdEncoding.EncodeToString([]byte(app.ID+":"+app.Secret)),
			}
		} else {
			fields["client_id"] = []string{app.ID}
			fields["client_secret"] = []string{app.Secret}
		}
		granted := must.Decode[testbed.Tokens](app.PostForm("/oauth/token", fields, headers...).Body)
		check.Equal(t, name+" "+granted.Error,
			b.Accepts(granted.Access) && granted.Refresh != "" && granted.ExpiresIn == 3600, true)
	}
	for _, uris := range []string{
		``, `"javascript:alert(1)"`, `"data:text/html,x"`, `"http://other.example/"`, `"https://client.example/#f"`,
		`"https://claude.ai@other.example/"`, `"/relative"`,
	} {
		check.Contains(t, b.Do(http.MethodPost, "/oauth/register", `{"redirect_uris":[`+uris+`]}`).Body,
			"invalid_redirect_uri")
	}
	unknown := b.WithToken("").PostForm("/oauth/token",
		testbed.Form("grant_type", "refresh_token", "refresh_token", "x", "client_id", "client_gone"))
	check.Equal(t, "an unknown client",
		fmt.Sprint(unknown.Status, " ", must.Decode[testbed.Tokens](unknown.Body).Error), "401 invalid_client")
	check.Eventually(t, "a limit on registrations", func() bool {
		return b.Do(http.MethodPost, "/oauth/register", "{}").Status == 429
	})
}

func TestAFaultyRequestGetsNoCode(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	web := b.SignInOwner()
	app := b.NewOAuthClient("<script>alert(1)</script>\u202e")
	check.Lacks(t, web.Get(app.AuthorizeURL()).Body, "<script>", "\u202e")
	disguised := b.RegisterOAuthClient(`{"redirect_uris":["https.app://claude.ai/callback"]}`).
		AuthorizeURL("redirect_uri", "https.app://claude.ai/callback")
	check.Contains(t, web.Get(disguised).Body, `"destination">https.app:<`)
	check.Contains(t, web.Get(app.AuthorizeURL("client_id", "https://cl\u0430ude.example/client.json")).Body,
		"not registered")
	check.Contains(t, b.WithToken("").Get(app.AuthorizeURL("response_type", "token")).Header.Get("Location"),
		"/console/sign-in?next=")

	for _, request := range []string{
		app.AuthorizeURL("client_id", "client_unknown"),
		app.AuthorizeURL("redirect_uri",
			testbed.RedirectURI+"/more"), app.AuthorizeURL("redirect_uri", testbed.RedirectURI+"?x=1"),
		app.AuthorizeURL("redirect_uri", "https://client.example:444/callback"),
		app.AuthorizeURL("redirect_uri",
			"http://localhost/callback"), app.AuthorizeURL() + "&redirect_uri=https://other.example/",
	} {
		resp := web.Submit(request, "decision", "allow", "reach", "all")
		check.Equal(t, request, fmt.Sprint(resp.Status, resp.Header["Location"]), "400 []")
	}
	for request, want := range map[string]string{
		app.AuthorizeURL("code_challenge_method", "plain"):        "invalid_request",
		app.AuthorizeURL("code_challenge_method", ""):             "invalid_request",
		app.AuthorizeURL("code_challenge", ""):                    "invalid_request",
		app.AuthorizeURL("response_type", "token"):                "unsupported_response_type",
		app.AuthorizeURL("resource", "https://other.example/mcp"): "invalid_target",
		app.AuthorizeURL("resource", b.URL+"/v1"):                 "invalid_target",
		app.AuthorizeURL("resource", b.URL+"/nodes/none/s/mcp"):   "invalid_target",
	} {
		answer := web.Submit(request, "decision", "allow", "reach", "all").RedirectQuery()
		check.Equal(t, request, fmt.Sprint(answer["error"], answer["code"], answer["iss"], answer["state"]),
			"["+want+"] [] ["+b.URL+"] [a b&c]")
	}
	check.Equal(t, "denied",
		web.Submit(app.AuthorizeURL(), "decision", "deny").RedirectQuery().Get("error"), "access_denied")
	check.Contains(t, web.Submit(app.AuthorizeURL(), "decision", "allow", "reach", "some").Body, "at least one machine")
	check.Contains(t, web.Submit(app.AuthorizeURL(), "decision", "allow", "reach", "all", "tools", "[").Body,
		"not a tool name")

	code := web.Consent(app.AuthorizeURL())
	for _, change := range [][]string{
		{"code_verifier", testbed.PKCEVerifier + "x"},
		{"code_verifier", ""}, {"redirect_uri", testbed.RedirectURI + "x"},
		{"client_id", b.NewOAuthClient("other").ID}, {"resource", "https://other.example/mcp"},
	} {
		refused := app.Exchange(code, change...)
		check.Equal(t, fmt.Sprint(change), refused.Error != "" && refused.Access == "", true)
	}
	granted := app.Exchange(code)
	check.Equal(t, "the right exchange", b.Accepts(granted.Access), true)
	check.Equal(t, "a code's second use", fmt.Sprint(app.Exchange(code).Error, " ", b.Accepts(granted.Access)),
		"invalid_grant false")
}

func TestAGrantHasTheScopeAndTheEndpointThatTheOwnerChose(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	home := testbed.WithTools(mock.Echo, mock.Renamed(mock.Echo, "wipe", false))
	home.Servers = append(home.Servers, mock.LegacyServer("shell", mock.Definition("run")),
		mock.LegacyServer("git", mock.Definition("log"), mock.Definition("echo")))
	n := b.NewNode("home", home)
	b.NewNode("vault",
		agentlink.Config{Tools: []agentlink.Tool{mock.Renamed(mock.Echo, "launch", true)}, Servers: home.Servers[:1]})
	b.ChangeNode("vault", fleet.Change{AddTags: []string{"safe"}})
	b.AwaitTools("agentdock_context echo git_echo launch log run wipe")
	check.Eventually(t, "the vault's server", func() bool { return b.AtServer("vault", "shell").ToolNames() == "run" })
	web := b.SignInOwner()
	app := b.NewOAuthClient("app")
	check.Contains(t, web.Get(app.AuthorizeURL()).Body, n.NodeID, "tag:safe")
	for want, choices := range map[string][]string{
		"echo git_echo launch log run wipe": nil, "echo launch": {"level", "read"},
		"echo git_echo log run wipe": {"node", n.NodeID}, "launch run": {"reach", "some", "more_nodes", " TAG:safe ,"},
		"launch log wipe": {"tools", "l*, wipe"},
	} {
		check.Equal(t, fmt.Sprint(choices),
			b.WithToken(web.Grant(app, choices...).Access).ToolNames(), "agentdock_context "+want)
	}
	web.Grant(app, "life", "24h")
	var lives []time.Duration
	for _, grant := range b.Grants() {
		if !grant.ExpiresAt.IsZero() {
			lives = append(lives, time.Until(grant.ExpiresAt).Round(time.Hour))
		}
	}
	check.Equal(t, "expiries", fmt.Sprint(lives), "[24h0m0s]")

	request := app.AuthorizeURL("resource", b.URL+"/nodes/HOME/shell/mcp")
	check.Contains(t, web.Get(request).Body, "<strong>shell</strong> on home")
	one := app.Exchange(web.Consent(request))
	all := web.Grant(app)
	reach := func(token string) string {
		return fmt.Sprint(b.Accepts(token), b.AtServer(n.NodeID, "shell").Accepts(token),
			b.AtServer(n.NodeID, "git").Accepts(token), b.AtServer("vault", "shell").Accepts(token))
	}
	check.Equal(t, "for one server", reach(one.Access), "false true false false")
	check.Equal(t, "for /mcp", reach(all.Access), "true false false false")
	check.Equal(t, "a server that is not there",
		web.Get(app.AuthorizeURL("resource", b.URL+"/nodes/home/harmless/mcp")).RedirectQuery().Get("error"),
		"invalid_target")
	twin := app.Exchange(web.Consent(app.AuthorizeURL("resource", b.URL+"/nodes/home/git/mcp"), "tools", "echo"))
	check.Equal(t, "by the server's own names", b.WithToken(twin.Access).AtServer("home", "git").ToolNames(), "echo")
	check.Equal(t, "widened by a refresh", app.Refresh(one.Refresh, "resource", b.URL+"/mcp").Error, "invalid_target")
	b.ChangeNode("home", fleet.Change{Name: new("old")})
	b.ChangeNode("vault", fleet.Change{Name: new("home")})
	check.Equal(t, "after the names have moved",
		fmt.Sprint(b.AtServer("home", "shell").Accepts(one.Access), b.AtServer("old", "shell").Accepts(one.Access)),
		"false true")
}

func TestProcessesThatShareARefreshTokenKeepTheirGrant(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	app := b.NewOAuthClient("app")
	first := b.SignInOwner().Grant(app)
	held := []testbed.Tokens{first, first, first}
	random := rand.New(rand.NewPCG(7, 7))
	for step := range 24 {
		if step == 12 {
			b.Restart()
		}
		i := random.IntN(len(held))
		next := app.Refresh(held[i].Refresh)
		check.Equal(t, fmt.Sprint("step ", step, " ", next.Error),
			next.Refresh != held[i].Refresh && next.Access != "", true)
		held[i] = next
		for _, process := range held {
			check.Equal(t, "each one's access token", b.Accepts(process.Access), true)
		}
	}
	check.Equal(t, "by another client", b.NewOAuthClient("other").Refresh(held[0].Refresh).Error, "invalid_grant")
	check.Equal(t, "an access token in its place", app.Refresh(held[0].Access).Error, "invalid_grant")
	check.Equal(t, "as an access token",
		b.Accepts(held[0].Refresh) || b.Accepts(strings.Split(held[0].Refresh, ".")[0]), false)
	last := app.Refresh(held[0].Refresh)

	b.Stop()
	b.Config.Timing.RefreshGrace = 0
	b.Start()
	check.Equal(t, "before the reuse", b.Accepts(last.Access), true)
	check.Equal(t, "past the grace", app.Refresh(first.Refresh).Error, "invalid_grant")
	check.Equal(t, "afterwards",
		fmt.Sprint(b.Accepts(last.Access), " ", app.Refresh(last.Refresh).Error, " ", len(b.Grants())),
		"false invalid_grant 0")
	check.Contains(t, must.Encode(b.AuditRecords("action=grant.revoke")), "an old refresh token")
}

func TestRevokingAGrantEndsItsCallsStreamsAndLinks(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	g := mock.NewGate()
	b.NewNodeWithFile(b.URL, "f", 10, g.Tool())
	web := b.SignInOwner()
	app := b.NewOAuthClient("app")
	for how, revoke := range map[string]func(testbed.Tokens){
		"the owner": func(testbed.Tokens) { b.Manage(http.MethodDelete, "/v1/grants/"+b.Grants()[0].ID, nil, nil) },
		"its access token": func(own testbed.Tokens) {
			app.PostForm("/oauth/revoke", testbed.Form("client_id", app.ID, "token", own.Access))
		},
		"its refresh token": func(own testbed.Tokens) {
			app.PostForm("/oauth/revoke", testbed.Form("client_id", app.ID, "token", own.Refresh))
		},
	} {
		granted := web.Grant(app)
		caller := b.WithToken(granted.Access)
		link := caller.Publish("f").URL
		call := caller.CallAsync("wait", `{"node_id":"n"}`)
		changes := caller.Listen(`{"toolsListChanged":true}`)
		check.Receive(t, g.Started)
		check.Equal(t, "another client's try", app.PostForm("/oauth/revoke",
			testbed.Form("client_id", b.NewOAuthClient("other").ID, "token", granted.Access)).Status, 200)
		check.Equal(t, "the link before", b.Get(link).Status, 200)
		revoke(granted)
		check.Receive(t, call).Fails(t, "UNAUTHORIZED")
		check.Receive(t, g.Cancelled)
		check.Receive(t, changes.Ended)
		check.Equal(t, "revoked by "+how,
			fmt.Sprint(b.Get(link).Status, b.Accepts(granted.Access), " ", app.Refresh(granted.Refresh).Error),
			"410 false invalid_grant")
	}
}

func TestAnAccessTokenExpiresAndItsGrantKeepsItsLastUse(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t, func(c *broker.Config) { c.Timing.AccessTokenTTL = 2 * time.Second })
	app := b.NewOAuthClient("app")
	granted := b.SignInOwner().Grant(app)
	created := b.Grants()[0].CreatedAt
	check.Eventually(t, "expiry", func() bool { return !b.Accepts(granted.Access) })
	check.Equal(t, "refreshed", app.Refresh(granted.Refresh, "resource", b.URL+"/mcp/").ExpiresIn, 2)
	b.Restart()
	grant := b.Grants()[0]
	check.Equal(t, "listed",
		fmt.Sprint(grant.Name, " ", must.Get(url.Parse(grant.RedirectURI)).Host, " ", grant.LastUsed.After(created)),
		"app client.example true")
}
