package access

import (
	"cmp"
	"net/http"
	"net/http/httptest"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/nexusd/nexusd/broker/internal/platform/web"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/broker/internal/transport/console"
)

// Who gets through.
const (
	admins     = firstAdmin + " " + secondAdmin
	inspectors = admins + " " + auditor
	members    = ada + " " + bob
	callers    = admins + " " + members
	signedIn   = callers + " " + auditor
	nobody     = ""
)

// roleRules has, for the people who get through, requests to every route that a sign-in opens, and for every action of
// a page's forms. Everybody else must be refused. team.make has the placeholders, and PASSWORD is the
// asker's own. A request succeeds, unless it starts with the status that it gets.
var roleRules = map[string][]string{
	signedIn: {
		"GET /v1/me", "GET /v1/users", "GET /v1/owner", "GET /v1/openapi.json", "GET /v1/audit?limit=10000",
		"GET /v1/nodes", "GET /v1/nodes/{shared}", "GET /v1/tokens", "GET /v1/grants", "GET /v1/approvals",
		"GET /v1/allowances", "GET /v1/jobs?all=true", "GET /v1/tools", "GET /v1/tools/catalog",
		"GET /v1/tools/changes", "GET /v1/me/credential", "GET /v1/me/commands", "400 DELETE /v1/me/credential",

		"GET /console/", "GET /console", "GET /console/enter", "GET /console/activity", "GET /console/activity/waiting",
		"GET /console/nodes", "GET /console/nodes/{shared}", "GET /console/tools", "GET /console/tools/echo",
		"GET /console/tool-changes", "GET /console/tool-preview", "GET /console/access", "GET /console/account",
		"GET /console/account/second-factor",
		"GET /console/account/login?{login}", "POST /console/account/login?{login} do=deny",
		"404 GET /console/account/sso", // this broker has no provider; e2e/sso has one
		"400 POST /console/account do=password&new_password=a&repeated=b",
		"400 POST /console/account/second-factor do=enable&key=%25",
		"400 POST /console/account/login?{login} do=allow&code=wrong",
		"POST /console/account do=second-factor-off&password=PASSWORD",
		"404 POST /console/account do=sso-link&password=PASSWORD",
		"409 POST /console/account do=sso-unlink&password=PASSWORD",
	},
	callers: {
		`POST /v1/tokens {"name":"{name}"}`, `POST /v1/tokens {"name":"{name}","nodes":["{shared}"]}`,
		"POST /v1/pairing-codes", `POST /v1/tools/echo/call {"node_id":"{shared}"}`,

		"GET /console/access/token", "POST /console/access/token do=create&name={name}&level=full&reach=all",
		"GET /console/pair", "POST /console/pair do=create", "GET /console/pair/arrivals",
		"GET /oauth/authorize?{authorize}", "POST /oauth/authorize?{authorize} decision=allow&level=full&reach=all",
		"POST /console/tools/echo do=call&more=%7B%22node_id%22%3A%22{shared}%22%7D",
		"GET /console/files/choose", "GET /console/tasks/choose", "GET /console/skills/choose",
		"GET /console/mcp/choose",
	},
	inspectors: {
		"GET /metrics", `POST /v1/doctor {"wait_ms":2000}`, "GET /v1/guards", "GET /v1/plugins",
		"GET /v1/plugins/{plugin}", "GET /v1/plugins/{plugin}/settings", "GET /v1/cluster",

		"GET /console/brokers",
		"GET /console/plugins", "GET /console/plugins/{plugin}", "GET /console/people", "GET /console/people/{ada}",
	},
	admins: {
		`POST /v1/users {"name":"{name}"}`, `PATCH /v1/users/{user} {"role":"admin"}`, "DELETE /v1/users/{user}",
		`PATCH /v1/users/{ada} {"role":"member"}`, `POST /v1/tokens {"name":"{name}","user":"{user}"}`,
		`POST /v1/pairing-codes {"user":"{user}"}`, `POST /v1/pairing-codes {"trust":true}`,
		`PATCH /v1/nodes/{node} {"add_tags":["t"]}`, `PATCH /v1/nodes/{node} {"allow":["{plugin}.sync"]}`,
		`PATCH /v1/nodes/{node} {"shared":false}`, `PATCH /v1/nodes/{shared} {"description":"d"}`,
		"GET /v1/nodes/{shared}/tasks", "GET /v1/nodes/{shared}/mcp", `POST /v1/nodes/{shared}/mcp/x/refresh`,
		`PATCH /v1/tools/echo {"featured":true}`, `POST /v1/tools/echo/accept {"id":"{shared-change}"}`,
		`PATCH /v1/guards {"order":["{plugin}.g"]}`, `PATCH /v1/guards/{plugin}.g {"timeout_ms":900}`,
		"GET /v1/plugins/{plugin}/logs", "POST /v1/plugins/{plugin}/enable", "PATCH /v1/plugins/{plugin}/settings {}",
		"DELETE /v1/plugins/{spare-plugin}",

		"POST /console/tools/echo do=feature", "POST /console/tool-changes do=accept&tool=echo&id={shared-change}",
		"POST /console/plugins do=edit-guard&guard={plugin}.g&timeout=1s", "POST /console/plugins/{plugin} do=enable",
		"POST /console/nodes/{shared} do=enable", "GET /console/tasks?node={shared}&wait=yes",
		"GET /console/nodes/{shared}/glance?wait=yes", "POST /console/nodes/{node} do=unshare",
		"GET /console/people/invite", "POST /console/people/invite do=invite&name={name}&role=auditor",
		"POST /console/people/{ada} do=enable", "POST /console/people/{user} do=remove",
		"POST /console/people/{user} do=disable", "POST /console/people/{user} do=invite",
		"POST /console/people/{user} do=save&was=%7B%7D&name={name}&role=auditor",
		"POST /console/tools/echo do=unfeature", "POST /console/tools/echo do=save&description={name}",
		"POST /console/tools/echo do=hide", "POST /console/tools/echo do=unhide",
		"POST /console/nodes/{spare-node} do=share", "POST /console/plugins do=move-guard&guard={plugin}.g",
		"POST /console/plugins/{plugin} do=restart", "POST /console/plugins/{spare-plugin} do=disable",
		"POST /console/plugins/{spare-plugin} do=remove",
		"POST /console/plugins/{plugin} do=nexus-settings&field.colour={name}",
		"404 POST /console/plugins/{plugin} do=nexus-settings-test", // this plugin has no such test
	},
	ada + " " + inspectors: {
		"GET /v1/users/{ada}", "GET /v1/nodes/{node}", "GET /v1/audit?user={ada}",

		"GET /console/nodes/{node}",
	},
	ada + " " + admins: {
		`PATCH /v1/nodes/{node} {"description":"d"}`, "DELETE /v1/nodes/{spare-node}",
		`PATCH /v1/tokens/{token} {"read_only":true}`, "DELETE /v1/tokens/{token}",
		`PATCH /v1/grants/{grant} {"read_only":true}`, "DELETE /v1/grants/{grant}",
		"POST /v1/approvals/{call}/allow", "POST /v1/approvals/{call}/deny", "POST /v1/approvals/{call}/allow-tool",
		"DELETE /v1/allowances/{allowance}", "POST /v1/jobs/{job}/cancel", "DELETE /v1/owner/sign-ins/{sign-in}",

		"POST /console/nodes/{spare-node} do=remove", "POST /console/access do=revoke&id={token}",
		"POST /console/access do=revoke&id={grant}", "GET /console/access/edit/{token}",
		"POST /console/access/edit/{token} do=save&was=%7B%7D&level=read&reach=all",
		"POST /console do=allow&id={call}", "POST /console/activity do=deny&id={call}",
		"POST /console/activity do=allow-tool&id={call}", "POST /console/activity do=end-allowance&id={allowance}",
		"POST /console/activity do=cancel&id={job}", "POST /console/account do=end&id={sign-in}",
		"POST /console do=deny&id={call}", "POST /console do=allow-tool&id={call}",
		"POST /console do=end-allowance&id={allowance}", "POST /console/activity do=allow&id={call}",
		"POST /console/nodes/{spare-node} do=disable", "POST /console/nodes/{spare-node} do=save&name={name}",
		"POST /console/people/{ada} do=revoke&id={token}", "POST /console/people/{ada} do=end&id={sign-in}",
	},
	ada: {
		`POST /v1/tokens {"name":"{name}","nodes":["{node}"]}`, "GET /v1/tools/preview/{token}",
		"POST /v1/tools/" + herTool + `/accept {"id":"{her-change}"}`,
		`POST /v1/tools/echo/call {"node_id":"{node}"}`, `POST /v1/nodes/discard-link {"url":"{link}"}`,
		"GET /v1/nodes/{node}/tasks", "GET /v1/nodes/{node}/tasks/x", "DELETE /v1/nodes/{node}/tasks/x",
		"GET /v1/nodes/{node}/skills", "GET /v1/nodes/{node}/skills/x", "GET /v1/nodes/{node}/skills/x/files",
		"GET /v1/nodes/{node}/skills/x/files/a/b", "GET /v1/nodes/{node}/mcp",
		`POST /v1/nodes/{node}/mcp {"name":"x","command":"c"}`, "GET /v1/nodes/{node}/mcp/x",
		"PATCH /v1/nodes/{node}/mcp/x {}", "DELETE /v1/nodes/{node}/mcp/x", "POST /v1/nodes/{node}/mcp/x/enable",
		"POST /v1/nodes/{node}/mcp/x/disable", "POST /v1/nodes/{node}/mcp/x/refresh",
		"POST /v1/nodes/{node}/mcp/x/authorize", "POST /v1/nodes/{node}/mcp/x/deauthorize",
		"GET /v1/nodes/{agentlink}/mcp/x/logs", "GET /v1/nodes/{node}/mcp/x/env",
		`PUT /v1/nodes/{node}/mcp/x/env/K {"value":"v"}`, "DELETE /v1/nodes/{node}/mcp/x/env/K",

		"GET /console/tool-preview?credential={token}", "GET /console/nodes/{node}/glance?wait=yes",
		"GET /console/files?node={agentlink}&wait=yes",
		"POST /console/files?node={agentlink} do=download&path=" + herRuntime,
		"GET /console/tasks?node={node}&wait=yes", "GET /console/tasks/task?node={node}&id=x&wait=yes",
		"POST /console/tasks/task?node={node}&id=x do=delete", "GET /console/skills?node={node}&wait=yes",
		"GET /console/skills/skill?node={node}&name=x&wait=yes", "GET /console/mcp?node={node}&wait=yes",
		"GET /console/mcp/server?node={node}&name=x&wait=yes", "POST /console/mcp/server?node={node}&name=x do=refresh",
		"GET /console/mcp/add?node={node}", "POST /console/mcp/add?node={node} do=add&name=x&command=c",
		"GET /console/mcp/edit?node={node}&name=x", "POST /console/mcp/edit?node={node}&name=x do=save&was=%7B%7D",
		"POST /console/files?node={agentlink} do=upload&path={folder}&name={name}&size=1",
		"POST /console/mcp/server?node={node}&name=x do=enable",
		"POST /console/mcp/server?node={node}&name=x do=disable",
		"POST /console/mcp/server?node={node}&name=x do=remove",
		"POST /console/mcp/server?node={node}&name=x do=authorize",
		"POST /console/mcp/server?node={node}&name=x do=auth_clear",
		"POST /console/mcp/server?node={node}&name=x do=set&key=K&value=v",
		"POST /console/mcp/server?node={node}&name=x do=unset&key=K",
	},
	nobody: {"PUT /v1/owner {}", "POST /v1/plugins x", "POST /v1/plugins/inspect x", "POST /v1/backup"},
}

// triedApart are the routes that roleRules cannot describe, each with the test that tries every role on it.
var triedApart = map[string]func(*testing.T){
	"POST /console/sign-out":           TestEachRoleSignsOnlyItselfOut,
	"GET /v1/plugins/{plugin}/command": TestEachRoleOnEachCommandOfAPlugin,
}

// expectation splits a rule into the status that it names, or 0, and its request.
func expectation(rule string) (status int, request string) {
	first, rest, _ := strings.Cut(rule, " ")
	if status, err := strconv.Atoi(first); err == nil {
		return status, rest
	}
	return 0, rule
}

func TestEachRouteOfASignInHasARuleForTheRoles(t *testing.T) {
	t.Parallel()
	routes, ruled := http.NewServeMux(), map[string]bool{}
	patterns := registeredRoutes(t)
	for _, pattern := range patterns {
		routes.Handle(pattern, http.NotFoundHandler())
	}
	for _, rules := range roleRules {
		for _, rule := range rules {
			_, request := expectation(rule)
			words := strings.Fields(placeholders.ReplaceAllString(request, "x"))
			_, pattern := routes.Handler(httptest.NewRequest(words[0], words[1], nil))
			ruled[pattern] = true
			if len(words) > 2 {
				action, _, _ := strings.Cut(words[2], "&")
				ruled[pattern+" "+action] = true
			}
		}
	}
	withoutSignIn := map[string]bool{}
	for kinds, listed := range routeRules {
		for _, pattern := range listed {
			withoutSignIn[pattern] = kinds != "" && !slices.Contains(strings.Fields(kinds), "cookie")
		}
	}
	for _, pattern := range patterns {
		if !ruled[pattern] && !withoutSignIn[pattern] && triedApart[pattern] == nil {
			t.Errorf("the route %q has no rule in roleRules", pattern)
		}
	}
	var pages web.Mux
	console.New(console.Options{}).Register(&pages)
	check.Equal(t, "there are actions", len(pages.Actions) > 0, true)
	for _, action := range pages.Actions {
		if !ruled[action] {
			t.Errorf("the form %q has no rule in roleRules", action)
		}
	}
}

func TestEachRoleOnEachRoute(t *testing.T) {
	t.Parallel()
	for who, rules := range roleRules {
		t.Run(cmp.Or(who, "nobody"), func(t *testing.T) {
			t.Parallel()
			w := newTeam(t)
			for _, rule := range rules {
				w.try(rule, strings.Fields(who))
			}
		})
	}
}

// try has those who must be refused go first. That the others then succeed on the same objects shows that these were
// real, and were left alone.
func (w *team) try(rule string, allowed []string) {
	status, request := expectation(rule)
	ask := func(person, request string) testbed.Response {
		password := testbed.UserPassword
		if person == firstAdmin {
			password = testbed.OwnerPassword
		}
		resp := send(w.web[person], strings.ReplaceAll(request, "PASSWORD", url.QueryEscape(password)))
		must.Do(resp.Err)
		for _, word := range unseen[person] {
			if strings.Contains(resp.Body, word) && !strings.Contains(request, word) {
				w.T.Errorf("%s: %s is shown %q", rule, person, word)
			}
		}
		return resp
	}
	for _, person := range people {
		if slices.Contains(allowed, person) {
			continue
		}
		resp := ask(person, w.fill(request))
		if !refused(resp) || resp.Status == status {
			w.T.Errorf("%s: %s is not refused, and gets %d", rule, person, resp.Status)
		}
		if absent := hers.Replace(request); person == bob && absent != request {
			if other := ask(bob, w.fill(absent)); other.Status != resp.Status {
				w.T.Errorf("%s: bob gets %d, but %d where there is no such thing", rule, resp.Status, other.Status)
			}
		}
	}
	for _, person := range allowed {
		resp := ask(person, w.fill(request))
		if status != 0 && resp.Status != status || status == 0 && (refused(resp) || resp.Status >= 400) {
			w.T.Errorf("%s: %s gets %d %.200s", rule, person, resp.Status, problemOf(resp))
		}
		if !strings.HasPrefix(request, http.MethodGet) {
			w.spend(request)
		}
	}
}

// hers replaces ada's objects with ones that do not exist.
var hers = strings.NewReplacer("{node}", "x", "{spare-node}", "x", "{agentlink}", "x", "{token}", "x", "{grant}", "x",
	"{call}", "x", "{allowance}", "x", "{job}", "x", "{sign-in}", "x", "{ada}", "x", "{her-change}", "x",
	"{link}", "x")

// problemOf returns the text of an answer, without the frame of a page.
func problemOf(resp testbed.Response) string {
	if _, problem, isPage := strings.Cut(resp.Body, `class="problem" role="alert">`); isPage {
		return problem
	}
	return resp.Body
}

func TestEachRoleSignsOnlyItselfOut(t *testing.T) {
	t.Parallel()
	w := newTeam(t)
	for _, person := range people {
		check.Equal(t, person+" is signed in", !refused(send(w.web[person], "GET /v1/me")), person != stranger)
		send(w.web[person], "POST /console/sign-out")
		check.Equal(t, person+" is signed out", refused(send(w.web[person], "GET /v1/me")), true)
	}
}
