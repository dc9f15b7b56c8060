package e2e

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
	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
)

func (w *world) grants() []authn.Grant {
	var list api.GrantList
	w.manage(http.MethodGet, "/v1/grants", nil, &list)
	return list.Grants
}

func TestDiscoveryAnswersWhereverClientsLook(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	const resource, server, perServer = "/.well-known/oauth-protected-resource", "/.well-known/oauth-authorization-server", "/nodes/my%20pc/git/mcp"
	stranger := w.as("")
	for _, path := range []string{"/mcp", "/mcp/", perServer} {
		challenge := `Bearer resource_metadata="` + w.url + resource + path + `", scope="mcp"`
		equal(t, path, stranger.get(path).header.Get("WWW-Authenticate"), challenge)
		equal(t, path, w.as("nxa_0").do(http.MethodPost, path, "{}").header.Get("WWW-Authenticate"),
			challenge+`, error="invalid_token"`)
		contains(t, stranger.get(resource+path).body, `"resource":"`+w.url+path+`"`,
			`"authorization_servers":["`+w.url+`"]`)
	}
	for _, path := range []string{
		resource, resource + "/", resource + "/mcp", "/mcp" + resource, server, server + "/mcp", "/mcp" + server,
		server + perServer,
	} {
		for method, status := range map[string]int{http.MethodGet: 200, http.MethodHead: 200, http.MethodOptions: 204} {
			resp := stranger.do(method, path, "", "Origin", "https://client.example")
			equal(t, method+" "+path, fmt.Sprint(resp.status, resp.header["Access-Control-Allow-Origin"]),
				fmt.Sprint(status, []string{"*"}))
		}
	}
	contains(t, stranger.get(resource).body, `"resource":"`+w.url+`/mcp"`)
	contains(t, stranger.get(server).body, `"issuer":"`+w.url+`"`, `"code_challenge_methods_supported":["S256"]`,
		`"token_endpoint_auth_methods_supported":["none"`,
		`"authorization_response_iss_parameter_supported":true`, `"client_id_metadata_document_supported":true`)
	for _, path := range []string{
		"/.well-known/openid-configuration", "/mcp/.well-known/openid-configuration", resource + "/v1",
		server + "/other",
	} {
		equal(t, path, stranger.get(path).status, 404)
	}
}

func TestEveryKnownClientRegistersAndGetsItsToken(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	v := w.newOwner()
	for name, c := range map[string]struct{ registered, more, used string }{
		"ChatGPT": {
			`"https://chatgpt.com/connector_platform_oauth_redirect"`,
			`"token_endpoint_auth_method":"private_key_jwt","jwks_uri":"https://client.example/k"`,
			"https://chatgpt.com/connector_platform_oauth_redirect",
		},
		"Claude": {
			`"https://claude.ai/api/mcp/auth_callback","https://claude.com/api/mcp/auth_callback"`,
			`"token_endpoint_auth_method":"client_secret_post","scope":"claudeai","grant_types":["authorization_code","urn:ietf:params:oauth:grant-type:jwt-bearer"]`, "https://claude.com/api/mcp/auth_callback",
		},
		"Claude Code": {
			`"http://localhost/callback"`, `"application_type":"native"`, "http://localhost:51234/callback",
		},
		"Cursor": {
			`"cursor://anysphere.cursor-mcp/oauth/callback","https://www.cursor.com/agents/mcp/oauth/callback","http://localhost:8787/callback"`,
			`"logo_uri":"https://client.example/l.png"`, "cursor://anysphere.cursor-mcp/oauth/callback",
		},
		"VS Code": {
			`"https://insiders.vscode.dev/redirect","https://vscode.dev/redirect","http://127.0.0.1/","http://127.0.0.1:33418/"`,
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
		a := w.register(fmt.Sprintf(`{"client_name":%q,"redirect_uris":[%s],%s}`, name, c.registered, c.more))
		request := a.request("redirect_uri", c.used, "resource", w.url+"/mcp", "scope", "mcp offline_access")
		contains(t, v.get(request).body, name, c.used)
		resp := v.submit(request, "decision", "allow", "level", "full", "reach", "all")
		equal(t, name+" is answered at "+resp.header.Get("Location"),
			strings.HasPrefix(resp.header.Get("Location"), strings.Split(c.used, "?")[0]+"?"), true)
		equal(t, name, resp.answer().Get("state")+" "+resp.answer().Get("iss"), "a b&c "+w.url)
		code := resp.answer().Get("code")
		if a.Secret != "" {
			equal(t, name+" without its secret", a.exchange(code, "redirect_uri", c.used).Error, "invalid_client")
		}
		fields, headers := form("grant_type", "authorization_code", "code", code, "redirect_uri", c.used,
			"code_verifier", verifier), []string(nil)
		if name == "basic" {
			headers = []string{"Authorization", "Basic " + base64.StdEncoding.EncodeToString([]byte(a.ID+":"+a.Secret))}
		} else {
			fields["client_id"], fields["client_secret"] = []string{a.ID}, []string{a.Secret}
		}
		granted := decode[tokens](a.postForm("/oauth/token", fields, headers...).body)
		equal(t, name+" "+granted.Error, w.opens(granted.Access) && granted.Refresh != "" && granted.ExpiresIn == 3600,
			true)
	}
	for _, uris := range []string{
		``, `"javascript:alert(1)"`, `"data:text/html,x"`, `"http://other.example/"`, `"https://client.example/#f"`,
		`"https://claude.ai@other.example/"`, `"/relative"`,
	} {
		contains(t, w.do(http.MethodPost, "/oauth/register", `{"redirect_uris":[`+uris+`]}`).body,
			"invalid_redirect_uri")
	}
	unknown := w.as("").postForm("/oauth/token",
		form("grant_type", "refresh_token", "refresh_token", "x", "client_id", "client_gone"))
	equal(t, "an unknown client", fmt.Sprint(unknown.status, " ", decode[tokens](unknown.body).Error),
		"401 invalid_client")
	eventually(t, "a limit on registrations", func() bool {
		return w.do(http.MethodPost, "/oauth/register", "{}").status == 429
	})
}

func TestAFaultyRequestGetsNoCode(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	v, a := w.newOwner(), w.newApp("<script>alert(1)</script>\u202e")
	lacks(t, v.get(a.request()).body, "<script>", "\u202e")
	disguised := w.register(`{"redirect_uris":["https.app://claude.ai/callback"]}`).request("redirect_uri",
		"https.app://claude.ai/callback")
	contains(t, v.get(disguised).body, `"destination">https.app:<`)
	contains(t, v.get(a.request("client_id", "https://cl\u0430ude.example/client.json")).body, "not registered")
	contains(t, w.as("").get(a.request("response_type", "token")).header.Get("Location"), "/console/sign-in?next=")

	for _, request := range []string{
		a.request("client_id", "client_unknown"), a.request("redirect_uri", ""),
		a.request("redirect_uri", redirectURI+"/more"), a.request("redirect_uri", redirectURI+"?x=1"),
		a.request("redirect_uri", "https://client.example:444/callback"),
		a.request("redirect_uri", "http://localhost/callback"), a.request() + "&redirect_uri=https://other.example/",
	} {
		resp := v.submit(request, "decision", "allow", "reach", "all")
		equal(t, request, fmt.Sprint(resp.status, resp.header["Location"]), "400 []")
	}
	for request, want := range map[string]string{
		a.request("code_challenge_method", "plain"):        "invalid_request",
		a.request("code_challenge_method", ""):             "invalid_request",
		a.request("code_challenge", ""):                    "invalid_request",
		a.request("response_type", "token"):                "unsupported_response_type",
		a.request("resource", "https://other.example/mcp"): "invalid_target",
		a.request("resource", w.url+"/v1"):                 "invalid_target",
		a.request("resource", w.url+"/nodes/none/s/mcp"):   "invalid_target",
	} {
		answer := v.submit(request, "decision", "allow", "reach", "all").answer()
		equal(t, request, fmt.Sprint(answer["error"], answer["code"], answer["iss"], answer["state"]),
			"["+want+"] [] ["+w.url+"] [a b&c]")
	}
	equal(t, "denied", v.submit(a.request(), "decision", "deny").answer().Get("error"), "access_denied")
	contains(t, v.submit(a.request(), "decision", "allow", "reach", "some").body, "at least one machine")
	contains(t, v.submit(a.request(), "decision", "allow", "reach", "all", "tools", "[").body, "not a tool name")

	code := v.allow(a.request())
	for _, change := range [][]string{
		{"code_verifier", verifier + "x"}, {"code_verifier", ""}, {"redirect_uri", redirectURI + "x"},
		{"client_id", w.newApp("other").ID}, {"resource", "https://other.example/mcp"},
	} {
		refused := a.exchange(code, change...)
		equal(t, fmt.Sprint(change), refused.Error != "" && refused.Access == "", true)
	}
	granted := a.exchange(code)
	equal(t, "the right exchange", w.opens(granted.Access), true)
	equal(t, "a code's second use", fmt.Sprint(a.exchange(code).Error, " ", w.opens(granted.Access)),
		"invalid_grant false")
}

func TestAGrantHasTheScopeAndTheEndpointThatTheOwnerChose(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	home := serving(echo, renamed(echo, "wipe", false))
	home.Servers = append(home.Servers, legacy("shell", definition("run")),
		legacy("git", definition("log"), definition("echo")))
	n := w.newNode("home", home)
	w.newNode("vault",
		agentlink.Config{Tools: []agentlink.Tool{renamed(echo, "launch", true)}, Servers: home.Servers[:1]})
	w.change("vault", fleet.Change{AddTags: []string{"safe"}})
	w.awaitNames("agentdock_context echo git_echo launch log run wipe")
	eventually(t, "the vault's server", func() bool { return w.at("vault", "shell").names() == "run" })
	v, a := w.newOwner(), w.newApp("app")
	contains(t, v.get(a.request()).body, n.NodeID, "tag:safe")
	for want, choices := range map[string][]string{
		"echo git_echo launch log run wipe": nil, "echo launch": {"level", "read"},
		"echo git_echo log run wipe": {"node", n.NodeID}, "launch run": {"reach", "some", "more_nodes", " TAG:safe ,"},
		"launch log wipe": {"tools", "l*, wipe"},
	} {
		equal(t, fmt.Sprint(choices), w.as(v.grant(a, choices...).Access).names(), "agentdock_context "+want)
	}
	v.grant(a, "life", "24h")
	var lives []time.Duration
	for _, grant := range w.grants() {
		if !grant.ExpiresAt.IsZero() {
			lives = append(lives, time.Until(grant.ExpiresAt).Round(time.Hour))
		}
	}
	equal(t, "expiries", fmt.Sprint(lives), "[24h0m0s]")

	request := a.request("resource", w.url+"/nodes/HOME/shell/mcp")
	contains(t, v.get(request).body, "<strong>shell</strong> on home")
	one, all := a.exchange(v.allow(request)), v.grant(a)
	reach := func(token string) string {
		return fmt.Sprint(w.opens(token), w.at(n.NodeID, "shell").opens(token), w.at(n.NodeID, "git").opens(token),
			w.at("vault", "shell").opens(token))
	}
	equal(t, "for one server", reach(one.Access), "false true false false")
	equal(t, "for /mcp", reach(all.Access), "true false false false")
	equal(t, "a server that is not there",
		v.get(a.request("resource", w.url+"/nodes/home/harmless/mcp")).answer().Get("error"), "invalid_target")
	twin := a.exchange(v.allow(a.request("resource", w.url+"/nodes/home/git/mcp"), "tools", "echo"))
	equal(t, "by the server's own names", w.as(twin.Access).at("home", "git").names(), "echo")
	equal(t, "widened by a refresh", a.refresh(one.Refresh, "resource", w.url+"/mcp").Error, "invalid_target")
	w.change("home", fleet.Change{Name: new("old")})
	w.change("vault", fleet.Change{Name: new("home")})
	equal(t, "after the names have moved",
		fmt.Sprint(w.at("home", "shell").opens(one.Access), w.at("old", "shell").opens(one.Access)), "false true")
}

func TestProcessesThatShareARefreshTokenKeepTheirGrant(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	a := w.newApp("app")
	first := w.newOwner().grant(a)
	held, random := []tokens{first, first, first}, rand.New(rand.NewPCG(7, 7))
	for step := range 24 {
		if step == 12 {
			w.stop()
			w.start()
		}
		i := random.IntN(len(held))
		next := a.refresh(held[i].Refresh)
		equal(t, fmt.Sprint("step ", step, " ", next.Error), next.Refresh != held[i].Refresh && next.Access != "", true)
		held[i] = next
		for _, process := range held {
			equal(t, "each one's access token", w.opens(process.Access), true)
		}
	}
	equal(t, "by another client", w.newApp("other").refresh(held[0].Refresh).Error, "invalid_grant")
	equal(t, "an access token in its place", a.refresh(held[0].Access).Error, "invalid_grant")
	equal(t, "as an access token", w.opens(held[0].Refresh) || w.opens(strings.Split(held[0].Refresh, ".")[0]), false)
	last := a.refresh(held[0].Refresh)

	w.stop()
	w.config.Timing.RefreshGrace = 0
	w.start()
	equal(t, "before the reuse", w.opens(last.Access), true)
	equal(t, "past the grace", a.refresh(first.Refresh).Error, "invalid_grant")
	equal(t, "afterwards", fmt.Sprint(w.opens(last.Access), " ", a.refresh(last.Refresh).Error, " ", len(w.grants())),
		"false invalid_grant 0")
	contains(t, encode(w.audited("action=grant.revoke")), "an old refresh token")
}

func TestRevokingAGrantEndsItsCallsStreamsAndLinks(t *testing.T) {
	t.Parallel()
	w, g := newWorld(t), newGate()
	w.nodeWithFile(w.url, "f", 10, g.tool())
	v, a := w.newOwner(), w.newApp("app")
	for how, revoke := range map[string]func(tokens){
		"the owner": func(tokens) { w.manage(http.MethodDelete, "/v1/grants/"+w.grants()[0].ID, nil, nil) },
		"its access token": func(own tokens) {
			a.postForm("/oauth/revoke", form("client_id", a.ID, "token", own.Access))
		},
		"its refresh token": func(own tokens) {
			a.postForm("/oauth/revoke", form("client_id", a.ID, "token", own.Refresh))
		},
	} {
		granted := v.grant(a)
		caller := w.as(granted.Access)
		link, call, changes := caller.publish("f").URL, caller.callAsync("wait",
			`{"node_id":"n"}`), caller.listen(`{"toolsListChanged":true}`)
		receive(t, g.started)
		equal(t, "another client's try",
			a.postForm("/oauth/revoke", form("client_id", w.newApp("other").ID, "token", granted.Access)).status, 200)
		equal(t, "the link before", w.get(link).status, 200)
		revoke(granted)
		receive(t, call).fails(t, "UNAUTHORIZED")
		receive(t, g.cancelled)
		receive(t, changes.ended)
		equal(t, "revoked by "+how, fmt.Sprint(w.get(link).status, w.opens(granted.Access), " ",
			a.refresh(granted.Refresh).Error), "410 false invalid_grant")
	}
}

func TestAnAccessTokenExpiresAndItsGrantKeepsItsLastUse(t *testing.T) {
	t.Parallel()
	w := newWorld(t, func(c *broker.Config) { c.Timing.AccessTokenTTL = 2 * time.Second })
	a := w.newApp("app")
	granted := w.newOwner().grant(a)
	created := w.grants()[0].CreatedAt
	eventually(t, "expiry", func() bool { return !w.opens(granted.Access) })
	equal(t, "refreshed", a.refresh(granted.Refresh, "resource", w.url+"/mcp/").ExpiresIn, 2)
	w.stop()
	w.start()
	grant := w.grants()[0]
	equal(t, "listed", fmt.Sprint(grant.Name, " ", value(url.Parse(grant.RedirectURI)).Host, " ",
		grant.LastUsed.After(created)), "app client.example true")
}
