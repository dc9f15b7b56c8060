package access

import (
	"cmp"
	"fmt"
	"maps"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/nexusd/nexusd/agentlink"
	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/broker/internal/core/user"
	"github.com/nexusd/nexusd/broker/internal/service/pluginhost"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/sdk/pluginv1"
)

// routeRules has, for the credentials that open them, every route of the broker.
var routeRules = map[string][]string{
	"token access-token":        {"/mcp", "/mcp/{$}"},
	"token server-access-token": {"/nodes/{node}/{server}/mcp", "/nodes/{node}/{server}/mcp/{$}"},
	"api cookie": {
		"/v1/", "POST /v1/pairing-codes", "GET /v1/nodes", "GET /v1/nodes/{node}", "PATCH /v1/nodes/{node}",
		"DELETE /v1/nodes/{node}", "GET /v1/tokens", "POST /v1/tokens", "DELETE /v1/tokens/{token}", "GET /v1/grants",
		"DELETE /v1/grants/{grant}", "PATCH /v1/tokens/{token}", "PATCH /v1/grants/{grant}",
		"GET /v1/approvals", "POST /v1/approvals/{call}/allow", "POST /v1/approvals/{call}/deny", "GET /v1/owner",
		"POST /v1/approvals/{call}/allow-tool", "GET /v1/allowances", "DELETE /v1/allowances/{id}",
		"DELETE /v1/owner/sign-ins/{id}", "GET /v1/jobs", "POST /v1/jobs/{job}/cancel",
		"GET /v1/me/credential", "DELETE /v1/me/credential", "GET /v1/me/commands", "POST /v1/nodes/discard-link",
		"GET /v1/me", "GET /v1/users", "POST /v1/users", "GET /v1/users/{user}", "PATCH /v1/users/{user}",
		"DELETE /v1/users/{user}",
		"GET /v1/cluster", "GET /v1/guards", "PATCH /v1/guards", "PATCH /v1/guards/{guard}",
		"GET /v1/tools", "POST /v1/tools/{tool}/call", "GET /v1/audit", "GET /v1/plugins", "GET /v1/plugins/{plugin}",
		"DELETE /v1/plugins/{plugin}", "GET /v1/tools/catalog", "PATCH /v1/tools/{tool}", "GET /v1/tools/changes",
		"POST /v1/tools/{tool}/accept", "GET /v1/tools/preview/{credential}",
		"POST /v1/plugins/{plugin}/{action}", "GET /v1/plugins/{plugin}/settings",
		"GET /v1/plugins/{plugin}/command",
		"PATCH /v1/plugins/{plugin}/settings", "POST /v1/doctor", "GET /v1/openapi.json", "GET /metrics",
		"GET /v1/nodes/{node}/tasks", "GET /v1/nodes/{node}/tasks/{task}", "DELETE /v1/nodes/{node}/tasks/{task}",
		"GET /v1/nodes/{node}/skills", "GET /v1/nodes/{node}/skills/{skill}",
		"GET /v1/nodes/{node}/skills/{skill}/files", "GET /v1/nodes/{node}/skills/{skill}/files/{path...}",
		"GET /v1/nodes/{node}/mcp", "POST /v1/nodes/{node}/mcp", "GET /v1/nodes/{node}/mcp/{server}",
		"DELETE /v1/nodes/{node}/mcp/{server}", "POST /v1/nodes/{node}/mcp/{server}/enable",
		"POST /v1/nodes/{node}/mcp/{server}/disable", "POST /v1/nodes/{node}/mcp/{server}/refresh",
		"POST /v1/nodes/{node}/mcp/{server}/authorize", "POST /v1/nodes/{node}/mcp/{server}/deauthorize",
		"GET /v1/nodes/{node}/mcp/{server}/logs", "GET /v1/plugins/{plugin}/logs",
		"PATCH /v1/nodes/{node}/mcp/{server}",
		"GET /v1/nodes/{node}/mcp/{server}/env", "PUT /v1/nodes/{node}/mcp/{server}/env/{key}",
		"DELETE /v1/nodes/{node}/mcp/{server}/env/{key}",
	},
	"": {"PUT /v1/owner", "POST /v1/plugins", "POST /v1/plugins/inspect"}, // only the local socket
	"cookie": append([]string{
		"GET /console/", "GET /console/enter", "GET /console/activity/waiting", "GET /console/tools",
		"GET /console/nodes", "GET /console/pair/arrivals", "POST /console/sign-out",
		"GET /console/tasks", "GET /console/skills", "GET /console/skills/skill", "GET /console/mcp",
		"GET /console/nodes/{node}/glance", "GET /console/tasks/choose", "GET /console/skills/choose",
		"GET /console/mcp/choose", "GET /console/files/choose", "GET /console/tool-preview",
		"GET /console/account/sso",
		"GET /console/people", "GET /console/brokers",
	}, withForms(
		"/console/files", "/console/tasks/task", "/console/mcp/server", "/console/mcp/add", "/console/mcp/edit",
		"/console/tool-changes",
		"/oauth/authorize", "/console", "/console/activity", "/console/tools/{tool}", "/console/account",
		"/console/account/second-factor", "/console/account/login",
		"/console/access", "/console/access/token", "/console/access/edit/{id}", "/console/nodes/{node}",
		"/console/pair", "/console/plugins", "/console/plugins/{plugin}",
		"/console/people/invite", "/console/people/{user}",
	)...),
	"device":        {"GET /v1/nodes/link"},
	"dock":          {"GET /v1/nodes/connect"},
	"device dock":   {"GET /v1/nodes/link/status"},
	"pairing-code":  {"POST /v1/nodes/pair"},
	"download-link": {"GET /artifacts/{ticket}/{name}"},
	"upload-link":   {"GET /artifacts/upload/{ticket}/{name}", "PUT /artifacts/upload/{ticket}/{name}"},
	"nobody":        {"POST /artifacts/upload/{ticket}/{name}"}, // it only says to use PUT
	"setup-link":    {"GET /console/setup", "POST /console/setup"},
	"password":      {"POST /console/sign-in"},
	"refresh-token": {"POST /oauth/token"},
	// only a doctor at work has its secret
	"probe": {"POST /mcp/probe/{probe}", "GET /v1/nodes/link/probe/{probe}"},
	"anyone": {
		"/", "GET /{$}", "GET /health", "GET /healthz", "GET /readyz", "GET /console/sign-in",
		"POST /console/sso", "GET /console/sso/callback", "POST /console/sso/code", // e2e/sso has their refusals
		"GET /console/static/{version}/{file}", "GET /oauth/mcp/nodes/{node}/callback",
		"GET /oauth/mcp/nodes/{node}/client.json",
		"POST /oauth/register", "POST /oauth/revoke", "OPTIONS /oauth/register", "OPTIONS /oauth/revoke",
		"OPTIONS /oauth/token", "POST /oauth/device", "POST /oauth/device/token",
		"GET /.well-known/oauth-protected-resource", "GET /.well-known/oauth-protected-resource/{path...}",
		"GET /mcp/.well-known/oauth-protected-resource",
		"GET /.well-known/oauth-authorization-server", "GET /.well-known/oauth-authorization-server/{path...}",
		"GET /mcp/.well-known/oauth-authorization-server",
		"OPTIONS /.well-known/oauth-protected-resource", "OPTIONS /.well-known/oauth-protected-resource/{path...}",
		"OPTIONS /mcp/.well-known/oauth-protected-resource",
		"OPTIONS /.well-known/oauth-authorization-server", "OPTIONS /.well-known/oauth-authorization-server/{path...}",
		"OPTIONS /mcp/.well-known/oauth-authorization-server",
	},
}

func withForms(pages ...string) (patterns []string) {
	for _, page := range pages {
		patterns = append(patterns, "GET "+page, "POST "+page)
	}
	return patterns
}

func registeredRoutes(t *testing.T) []string {
	config := broker.DefaultConfig()
	config.DataDir = t.TempDir()
	config.Listen = "127.0.0.1:0"
	b := must.Get(broker.New(config))
	defer testbed.RunUntilStopped(t, b.Run)()
	return b.Routes()
}

// opensRoute sends a secret in every place where the route, or any other, looks for one.
func opensRoute(app testbed.OAuthClient, pattern, secret, csrf, browser string) (opened bool) {
	method, path, found := strings.Cut(pattern, " ")
	if !found {
		method = http.MethodPost
		path = pattern
	}
	path = regexp.MustCompile(`\{.*?\}`).ReplaceAllString(strings.NewReplacer("{$}", "", "{ticket}",
		cmp.Or(secret, "x"), "{name}", "f", "/nodes/{node}/{server}", "/nodes/dock/agentdock").Replace(path), "x")
	body := ""
	contentType := "application/x-www-form-urlencoded"
	switch path {
	case "/v1/nodes/pair":
		body = testbed.PairRequest(secret, "paired")
		contentType = "application/json"
	case "/oauth/token":
		body = testbed.Form("client_id", app.ID, "grant_type", "refresh_token", "refresh_token", secret).Encode()
	case "/oauth/revoke": // it answers all alike; another client's tokens must go on working
		body = testbed.Form("client_id", "https://other.example/client.json", "token", secret).Encode()
	case "/v1/doctor": // refused once it is open, which spares a run
		body = `{"wait_ms": -1}`
	case "/console/sign-in":
		body = testbed.Form("user", "admin", "password", secret).Encode()
	}
	resp := app.WithToken(secret).Do(method, path+"?"+testbed.Form("token", secret, "access_token", secret).Encode(),
		body, "Cookie", "__Host-nexusd_sign_in="+secret+"; __Host-nexusd_browser="+browser, user.CSRFHeader, csrf,
		"Content-Type", contentType)
	must.Do(resp.Err)
	switch {
	case pattern == "POST /oauth/token" || strings.HasPrefix(path, "/artifacts/"):
		return resp.Status == http.StatusOK || resp.Status == http.StatusCreated
	case pattern == "POST /v1/nodes/pair": // without a code it is 400 or 429, by what came before
		return resp.Status == http.StatusCreated
	case path == "/console/sign-out":
		return resp.Header.Get("Set-Cookie") != ""
	case resp.Status == http.StatusTooManyRequests && path != "/v1/nodes/pair":
		app.T.Fatalf("%s was throttled, so nothing is known", pattern)
	}
	return !slices.Contains([]int{401, 403, 429}, resp.Status) &&
		!strings.HasPrefix(resp.Header.Get("Location"), "/console/sign-in")
}

func TestEachCredentialOpensOnlyItsOwnRoutes(t *testing.T) {
	t.Parallel()
	openers := map[string][]string{}
	for kinds, patterns := range routeRules {
		for _, pattern := range patterns {
			openers[pattern] = strings.Fields(kinds)
		}
	}
	for _, pattern := range registeredRoutes(t) {
		if _, ruled := openers[pattern]; !ruled {
			t.Errorf("the route %q has no rule", pattern)
		}
	}
	check.Equal(t, "rules and routes", len(openers), len(registeredRoutes(t)))

	b := testbed.NewBroker(t)
	b.Install(testbed.Alpha)
	ad := b.NewAgentDock("dock")
	ad.Connect()
	n, _ := b.NewNodeWithFile(b.URL, "f", 10)
	b.NewNode("writable", agentlink.Config{WriteShares: []string{t.TempDir()}})
	upload := must.Decode[struct{ URL string }](b.Call("file_upload", `{"path":"f"}`).Text(t))
	web := b.SignInOwner()
	app := b.NewOAuthClient("app")
	granted := web.Grant(app)
	var recovery user.Link
	b.Manage(http.MethodPut, "/v1/owner", user.Reset{Recover: true}, &recovery)
	cookie := func(name string) string {
		return regexp.MustCompile(name + `=([^;]+)`).FindStringSubmatch(web.Cookies())[1]
	}
	laptop := testbed.NewLaptop(t)
	logIn := func() string {
		laptop.LogIn(web)
		return laptop.LoginToken()
	}
	credentials := map[string]string{
		"login": logIn(),
		"none":  "", "invented": "nxm_0000", "token": b.Token, "api": testbed.APIToken, "device": n.Token,
		"pairing-code":  b.NewPairingCode().Code,
		"download-link": strings.Split(b.Publish("f").URL, "/")[4], "access-token": granted.Access,
		"refresh-token": granted.Refresh, "code": web.Consent(app.AuthorizeURL()), "dock": ad.Token,
		"plugin": strings.Fields(b.CallAlphaAsOwner("issue", "agent", "bot"))[1],
		"server-access-token": app.Exchange(
			web.Consent(app.AuthorizeURL("resource", b.URL+"/nodes/dock/agentdock/mcp"))).Access,
		"client-secret": b.RegisterOAuthClient(`{"redirect_uris":["` + testbed.RedirectURI +
			`"],"token_endpoint_auth_method":"client_secret_post"}`).Secret,
		"cookie": cookie("sign_in"), "browser-cookie": cookie("browser"), "password": testbed.OwnerPassword,
		"upload-link": strings.Split(upload.URL, "/")[5],
		"setup-link":  strings.Split(recovery.URL, "=")[1],
	}
	const last = "POST /console/sign-out"
	for _, pattern := range append(slices.DeleteFunc(slices.Sorted(maps.Keys(openers)), func(p string) bool {
		return p == last
	}), last) {
		allowed := openers[pattern]
		if slices.Contains(allowed, "api") && strings.Contains(pattern, "/v1/") {
			allowed = append(slices.Clone(allowed), "login")
		}
		for kind, secret := range credentials {
			// A right password gives the browser its tries back.
			if pattern == "POST /console/sign-in" {
				opensRoute(app, pattern, testbed.OwnerPassword, web.CSRF, cookie("browser"))
			}
			opened := opensRoute(app, pattern, secret, web.CSRF, cookie("browser"))
			check.Equal(t, kind+" opens "+pattern, opened,
				slices.Contains(allowed, kind) || slices.Contains(allowed, "anyone"))
		}
		if pattern == api.LogOut.Pattern {
			credentials["login"] = logIn()
		}
	}
	for kind, secret := range credentials {
		check.Equal(t, kind+" in the query",
			b.WithToken("").Do(http.MethodPost, "/mcp?access_token="+secret, "").Status, 401)
		for _, b.Transport = range []string{"tcp", "quic"} {
			if kind != "device" && kind != "none" {
				_, err := b.OpenLink(secret, 1)
				check.Equal(t, fmt.Sprintf("%s on a %s link (%v)", kind, b.Transport, err),
					fault.Is(err, fault.Unauthorized), true)
			}
		}
	}
}

// bundledRules say who may call the bundled plugins' routes. They have no wildcards, so that a new route needs a rule.
var bundledRules = []struct{ pattern, callers string }{
	{`POST /v1/(recall/(import|export)|workflow/import|evolution/query)|GET /v1/evolution/records/\{id\}`, "member"},
	{`POST /v1/recall/purge|GET /v1/vector/status|POST /v1/vector/(rebuild|test)`, "owner"},
	{`POST /v1/evolution/(import|runs|test)|GET /v1/evolution/runs|DELETE /v1/evolution/records/\{id\}`, "owner"},
	{`(GET|POST) /v1/notify/receivers|DELETE /v1/notify/receivers/\{receiver\}`, "owner"},
	{`POST /v1/notify/receivers/\{receiver\}/test`, "owner"},
	{
		`(GET|POST) /v1/recall|(GET|DELETE) /v1/recall/\{path\.\.\.\}|POST /v1/recall/(search|preview|context-index)`,
		"node",
	},
	{`GET /v1/embeddings/status|POST /v1/embeddings/reindex`, "node"},
	{
		`GET /v1/workflow-templates(/vector-index|/\{id\}/\{version\})?|POST ` +
			`/v1/workflow-templates/(publish|match|\{id\}/\{version\}/retire)`, "node",
	},
	{`POST /v1/private-notes/(search|read|write|delete|status|maintenance)`, "node"},
	{`POST /internal/recall/lifecycle/(query|transition)`, "node owner"},
	{`POST /v1/notes/(export|identity|import)|GET /v1/vault|(PUT|DELETE) /v1/vault/\{name\.\.\.\}`, "member"},
	{`(GET|POST) /v1/agents|DELETE /v1/agents/\{agent\}|POST /v1/agents/\{agent\}/key`, "member"},
	{`GET /v1/chat/(changes|people|threads(/\{thread\}(/messages)?)?)|DELETE /v1/chat/threads/\{thread\}`, "member"},
	{`POST /v1/chat/(messages|threads(/\{thread\}/read)?)|(PUT|DELETE) /v1/chat/people/\{person\}`, "member"},
	{`GET /api/agents/(me|events|vault|vault/pull/\{name\.\.\.\})|POST /api/agents/presence`, "credential:agent-key"},
}

func bundledRule(pattern string) string {
	for _, rule := range bundledRules {
		if regexp.MustCompile("^(" + rule.pattern + ")$").MatchString(pattern) {
			return rule.callers
		}
	}
	return "a stated rule"
}

func TestEachBundledRouteOpensOnlyByItsRule(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	web := d.SignInOwner()
	granted := web.Grant(d.NewOAuthClient("app"))
	routes := 0
	ad := d.NewAgentDock("dock", "--trust").Client
	agentlink := d.NewAgentlinkDevice("link")
	agent := d.WithToken(d.InviteAgent("create bot").Key)
	for _, plugin := range must.Decode[[]pluginhost.Info](d.Sh("nexusd plugin list --json")) {
		for _, route := range plugin.Routes {
			if slices.ContainsFunc(plugin.Pages, func(p *pluginv1.Page) bool {
				return strings.TrimSuffix(route.GetPattern(), "/") == p.GetPath()
			}) {
				for _, secret := range []string{"", d.Token, granted.Access, agentlink.Token, ad.Token} {
					check.Contains(t, d.WithToken(secret).Get(route.GetPattern()).Header.Get("Location"),
						"/console/sign-in")
				}
				check.Equal(t, "a form without its token", web.PostForm(route.GetPattern(), nil).Status, 403)
				continue
			}
			routes++
			pattern := route.GetPattern()
			rule := bundledRule(route.GetPattern())
			check.Equal(t, pattern, strings.Join(slices.Sorted(slices.Values(route.GetCallers())), " "), rule)
			method, path, _ := strings.Cut(regexp.MustCompile(`\{.*?\}`).ReplaceAllString(pattern, "x")+"?wait=0", " ")
			for _, secret := range []string{"", d.Token, granted.Access, agentlink.Token} {
				check.Equal(t, pattern, d.WithToken(secret).Do(method, path, "").Status, 401)
			}
			for caller, resp := range map[string]testbed.Response{
				"owner": web.Do(method, path, "", user.CSRFHeader, web.CSRF), "node": ad.Do(method, path, ""),
				"agent-key": agent.Do(method, path, ""),
			} {
				if !strings.Contains(strings.ReplaceAll(rule, "member", "owner"), caller) { // members include admins
					check.Equal(t, pattern+" for the "+caller, resp.Status, 401)
					continue
				}
				check.Equal(t, pattern+" opens for the "+caller, resp.Status != 401 && resp.Status != 403, true)
				check.Equal(t, "its answer is no page of ours", resp.Header.Get("Content-Security-Policy"), "sandbox")
			}
		}
	}
	check.Equal(t, "there are routes", routes > 0, true)
	check.Contains(t, d.Sh("nexusd audit --action route --limit 1000"),
		"POST /v1/recall/import", "POST /v1/recall/export", "GET /v1/recall/{path...}")

	// Private notes are the owner's to tick.
	check.Lacks(t, d.WithToken(granted.Access).ToolNames(), "private_note_manage")
	check.Contains(t, d.WithToken(web.Grant(d.NewOAuthClient("app"), "permission", "notes.private").Access).ToolNames(),
		"private_note_manage")
	consent := web.Do(http.MethodGet, d.NewOAuthClient("app").AuthorizeURL(), "").Body
	check.Contains(t, consent, "notes.private")
	check.Lacks(t, consent, "recall.reindex", "Write and delete anywhere", "Publish and retire") // those are for nodes
}
