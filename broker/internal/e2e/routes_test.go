package e2e

import (
	"cmp"
	"fmt"
	"maps"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/broker/internal/core/owner"
	"github.com/nexusd/nexusd/broker/internal/service/pluginhost"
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
		"DELETE /v1/owner/sign-ins/{id}",
		"GET /v1/tools", "POST /v1/tools/{tool}/call", "GET /v1/audit", "GET /v1/plugins", "GET /v1/plugins/{plugin}",
		"DELETE /v1/plugins/{plugin}",
		"POST /v1/plugins/{plugin}/{action}", "GET /v1/plugins/{plugin}/settings",
		"PATCH /v1/plugins/{plugin}/settings", "POST /v1/doctor", "GET /v1/openapi.json", "GET /metrics",
		"GET /v1/nodes/{node}/tasks", "GET /v1/nodes/{node}/tasks/{task}", "DELETE /v1/nodes/{node}/tasks/{task}",
		"GET /v1/nodes/{node}/skills", "GET /v1/nodes/{node}/skills/{skill}",
		"GET /v1/nodes/{node}/skills/{skill}/files", "GET /v1/nodes/{node}/skills/{skill}/files/{path...}",
		"GET /v1/nodes/{node}/mcp", "POST /v1/nodes/{node}/mcp", "GET /v1/nodes/{node}/mcp/{server}",
		"DELETE /v1/nodes/{node}/mcp/{server}", "POST /v1/nodes/{node}/mcp/{server}/enable",
		"POST /v1/nodes/{node}/mcp/{server}/disable", "POST /v1/nodes/{node}/mcp/{server}/refresh",
		"POST /v1/nodes/{node}/mcp/{server}/authorize",
		"GET /v1/nodes/{node}/mcp/{server}/env", "PUT /v1/nodes/{node}/mcp/{server}/env/{key}",
		"DELETE /v1/nodes/{node}/mcp/{server}/env/{key}",
	},
	"": {"PUT /v1/owner", "POST /v1/plugins"}, // only the local socket
	"cookie": append([]string{
		"GET /console/", "GET /console/enter", "GET /console/activity/waiting", "GET /console/tools",
		"GET /console/nodes", "GET /console/pair/arrivals", "GET /console/plugins", "POST /console/sign-out",
		"GET /console/tasks", "GET /console/skills", "GET /console/skills/skill", "GET /console/mcp",
		"GET /console/nodes/{node}/glance", "GET /console/tasks/choose", "GET /console/skills/choose",
		"GET /console/mcp/choose",
	}, withForms(
		"/console/tasks/task", "/console/mcp/server", "/console/mcp/add",
		"/oauth/authorize", "/console", "/console/activity", "/console/tools/{tool}", "/console/account",
		"/console/account/second-factor",
		"/console/access", "/console/access/token", "/console/access/edit/{id}", "/console/nodes/{node}",
		"/console/pair", "/console/plugins/{plugin}",
	)...),
	"device":        {"GET /v1/nodes/link"},
	"dock":          {"GET /v1/nodes/connect"},
	"device dock":   {"GET /v1/nodes/link/status"},
	"pairing-code":  {"POST /v1/nodes/pair"},
	"download-link": {"GET /artifacts/{ticket}/{name}"},
	"setup-link":    {"GET /console/setup", "POST /console/setup"},
	"password":      {"POST /console/sign-in"},
	"refresh-token": {"POST /oauth/token"},
	// only a doctor at work has its secret
	"probe": {"POST /mcp/probe/{probe}", "GET /v1/nodes/link/probe/{probe}"},
	"anyone": {
		"/", "GET /{$}", "GET /health", "GET /healthz", "GET /readyz", "GET /console/sign-in",
		"GET /console/static/{version}/{file}", "GET /oauth/mcp/nodes/{node}/callback",
		"POST /oauth/register", "POST /oauth/revoke", "OPTIONS /oauth/register", "OPTIONS /oauth/revoke",
		"OPTIONS /oauth/token",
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
	config.DataDir, config.Listen = t.TempDir(), "127.0.0.1:0"
	b := value(broker.New(config))
	defer runUntilStopped(t, b.Run)()
	return b.Routes()
}

// offers sends a secret in every place where the route, or any other, looks for one.
func (a app) offers(pattern, secret, csrf, browser string) (opened bool) {
	method, path, found := strings.Cut(pattern, " ")
	if !found {
		method, path = http.MethodPost, pattern
	}
	path = regexp.MustCompile(`\{.*?\}`).ReplaceAllString(strings.NewReplacer("{$}", "", "{ticket}",
		cmp.Or(secret, "x"), "{name}", "f", "/nodes/{node}/{server}", "/nodes/dock/agentdock").Replace(path), "x")
	body, contentType := "", "application/x-www-form-urlencoded"
	switch path {
	case "/v1/nodes/pair":
		body, contentType = pairBody(secret, "paired"), "application/json"
	case "/oauth/token":
		body = form("client_id", a.ID, "grant_type", "refresh_token", "refresh_token", secret).Encode()
	case "/oauth/revoke": // it answers all alike; another client's tokens must go on working
		body = form("client_id", "https://other.example/client.json", "token", secret).Encode()
	case "/v1/doctor": // refused once it is open, which spares a run
		body = `{"wait_ms": -1}`
	case "/console/sign-in":
		body = form("user", "admin", "password", secret).Encode()
	}
	resp := a.as(secret).do(method, path+"?"+form("token", secret, "access_token", secret).Encode(), body,
		"Cookie", "__Host-nexusd_sign_in="+secret+"; __Host-nexusd_browser="+browser, owner.CSRFHeader, csrf,
		"Content-Type", contentType)
	must(resp.err)
	switch {
	case pattern == "POST /oauth/token" || strings.HasPrefix(path, "/artifacts/"):
		return resp.status == http.StatusOK
	case pattern == "POST /v1/nodes/pair": // without a code it is 400 or 429, by what came before
		return resp.status == http.StatusCreated
	case path == "/console/sign-out":
		return resp.header.Get("Set-Cookie") != ""
	case resp.status == http.StatusTooManyRequests && path != "/v1/nodes/pair":
		a.t.Fatalf("%s was throttled, so nothing is known", pattern)
	}
	return !slices.Contains([]int{401, 403, 429}, resp.status) &&
		!strings.HasPrefix(resp.header.Get("Location"), "/console/sign-in")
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
	equal(t, "rules and routes", len(openers), len(registeredRoutes(t)))

	w := &realHost{world: newWorld(t)}
	w.mustInstall(alpha)
	dock := w.newDock("dock")
	dock.connect()
	n, _ := w.nodeWithFile(w.url, "f", 10)
	v, a := w.newOwner(), w.newApp("app")
	granted := v.grant(a)
	var recovery owner.Link
	w.manage(http.MethodPut, "/v1/owner", owner.Reset{Recover: true}, &recovery)
	cookie := func(name string) string {
		return regexp.MustCompile(name + `=([^;]+)`).FindStringSubmatch(v.cookies())[1]
	}
	credentials := map[string]string{
		"none": "", "invented": "nxm_0000", "token": w.token, "api": apiToken, "device": n.Token,
		"pairing-code":  w.newCode().Code,
		"download-link": strings.Split(w.publish("f").URL, "/")[4], "access-token": granted.Access,
		"refresh-token": granted.Refresh, "code": v.allow(a.request()), "dock": dock.token,
		"plugin":              strings.Fields(contract{pluginHost: w, t: t}.do("issue", "agent", "bot"))[1],
		"server-access-token": a.exchange(v.allow(a.request("resource", w.url+"/nodes/dock/agentdock/mcp"))).Access,
		"client-secret": w.register(`{"redirect_uris":["` + redirectURI +
			`"],"token_endpoint_auth_method":"client_secret_post"}`).Secret,
		"cookie": cookie("sign_in"), "browser-cookie": cookie("browser"), "password": ownerPassword,
		"setup-link": strings.Split(recovery.URL, "=")[1],
	}
	const last = "POST /console/sign-out"
	for _, pattern := range append(slices.DeleteFunc(slices.Sorted(maps.Keys(openers)), func(p string) bool {
		return p == last
	}), last) {
		allowed := openers[pattern]
		for kind, secret := range credentials {
			// A right password gives the browser its tries back.
			if pattern == "POST /console/sign-in" {
				a.offers(pattern, ownerPassword, v.csrf, cookie("browser"))
			}
			opened := a.offers(pattern, secret, v.csrf, cookie("browser"))
			equal(t, kind+" opens "+pattern, opened,
				slices.Contains(allowed, kind) || slices.Contains(allowed, "anyone"))
		}
	}
	for kind, secret := range credentials {
		equal(t, kind+" in the query", w.as("").do(http.MethodPost, "/mcp?access_token="+secret, "").status, 401)
		for _, w.transport = range []string{"tcp", "quic"} {
			if kind != "device" && kind != "none" {
				_, err := w.link(secret, 1)
				equal(t, fmt.Sprintf("%s on a %s link (%v)", kind, w.transport, err), fault.Is(err, fault.Unauthorized),
					true)
			}
		}
	}
}

// bundledRules say who may call the bundled plugins' routes. The first that matches a pattern counts.
var bundledRules = []struct{ pattern, callers string }{
	{`POST /v1/recall/(import|export|purge)`, "owner"},
	{`[A-Z]+ /v1/(vector|notes|workflow/import|evolution)(/.*)?`, "owner"},
	{
		`(GET|POST) /v1/recall|(GET|DELETE) /v1/recall/\{path\.\.\.\}|POST /v1/recall/(search|preview|context-index)`,
		"node",
	},
	{`GET /v1/embeddings/status|POST /v1/embeddings/reindex`, "node"},
	{
		`GET /v1/workflow-templates(/vector-index|/\{id\}/\{version\})?|POST /v1/workflow-templates/(publish|match|\{id\}/\{version\}/retire)`, "node",
	},
	{`POST /v1/private-notes/(search|read|write|delete|status|maintenance)`, "node"},
	{`POST /internal/recall/lifecycle/(query|transition)`, "node owner"},
	{`[A-Z]+ /v1/(agents|chat|vault)(/.*)?`, "owner"},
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
	h := newHub(t)
	h.sh("echo " + ownerPassword + " | nexusd admin init --password-stdin")
	v := h.newVisitor()
	v.signIn(ownerPassword)
	granted, routes := v.grant(h.newApp("app")), 0
	dock, agentlink := h.newDock("dock", "--trust").client, h.newAgentlinkDevice("link")
	agent := h.as(h.invite("create bot").Key)
	for _, plugin := range decode[[]pluginhost.Info](h.sh("nexusd plugin list --json")) {
		for _, route := range plugin.Routes {
			if slices.ContainsFunc(plugin.Pages, func(p *pluginv1.Page) bool {
				return strings.TrimSuffix(route.GetPattern(), "/") == p.GetPath()
			}) {
				for _, secret := range []string{"", h.token, granted.Access, agentlink.token, dock.token} {
					contains(t, h.as(secret).get(route.GetPattern()).header.Get("Location"), "/console/sign-in")
				}
				equal(t, "a form without its token", v.postForm(route.GetPattern(), nil).status, 403)
				continue
			}
			routes++
			pattern, rule := route.GetPattern(), bundledRule(route.GetPattern())
			equal(t, pattern, strings.Join(slices.Sorted(slices.Values(route.GetCallers())), " "), rule)
			method, path, _ := strings.Cut(regexp.MustCompile(`\{.*?\}`).ReplaceAllString(pattern, "x")+"?wait=0", " ")
			for _, secret := range []string{"", h.token, granted.Access, agentlink.token} {
				equal(t, pattern, h.as(secret).do(method, path, "").status, 401)
			}
			for caller, resp := range map[string]response{
				"owner": v.do(method, path, "", owner.CSRFHeader, v.csrf), "node": dock.do(method, path, ""),
				"agent-key": agent.do(method, path, ""),
			} {
				if !strings.Contains(rule, caller) {
					equal(t, pattern+" for the "+caller, resp.status, 401)
					continue
				}
				equal(t, pattern+" opens for the "+caller, resp.status != 401 && resp.status != 403, true)
				equal(t, "its answer is no page of ours", resp.header.Get("Content-Security-Policy"), "sandbox")
			}
		}
	}
	equal(t, "there are routes", routes > 0, true)
	contains(t, h.sh("nexusd audit --action route --limit 1000"), "POST /v1/recall/import", "POST /v1/recall/export",
		"GET /v1/recall/{path...}")

	// Private notes are the owner's to tick.
	lacks(t, h.as(granted.Access).names(), "private_note_manage")
	contains(t, h.as(v.grant(h.newApp("app"), "permission", "notes.private").Access).names(), "private_note_manage")
	consent := v.do(http.MethodGet, h.newApp("app").request(), "").body
	contains(t, consent, "notes.private")
	lacks(t, consent, "recall.reindex", "Write and delete anywhere", "Publish and retire") // those are for nodes
}
