package console

import (
	"fmt"
	"html"
	"maps"
	"math/rand/v2"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/nexusd/nexusd/agentlink"
	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

// setUpAgentDock has an owner, and a working AgentDock named "studio".
func setUpAgentDock(t *testing.T) (*testbed.Broker, *testbed.WebClient, *agentDockRuntime) {
	b := testbed.NewBroker(t, func(c *broker.Config) { c.Timing.PageTimeout = check.Timeout })
	ad := newAgentDockRuntime(b.Client, b.NewPairingCode().Code, "studio")
	ad.Connect()
	return b, b.SignInOwner(), ad
}

// getRegion gets a page as the script does for a late region.
func getRegion(web *testbed.WebClient, target string) testbed.Response {
	return web.Do(http.MethodGet, target, "", "X-Console-Part", "1")
}

// linkIn finds where the link with these words leads.
func linkIn(t *testing.T, page, words string) string {
	t.Helper()
	found := regexp.MustCompile(`href="([^"]+)"[^>]*>(?:<strong>)?` + regexp.QuoteMeta(words)).FindStringSubmatch(page)
	check.Equal(t, "a link "+words, found != nil, true)
	return html.UnescapeString(found[1])
}

func TestTheChosenNodePersistsAndAFormKeepsItsOwn(t *testing.T) {
	t.Parallel()
	b, web, ad := setUpAgentDock(t)
	n := b.NewNode("laptop", agentlink.Config{})
	leads := func(from string) string { return web.Get(from).Header.Get("Location") }
	check.Equal(t, "before a choice", leads("/console/skills"), "/console/skills/choose")
	found := web.Get("/console/skills/choose?q=stu").Body
	check.Lacks(t, found, "laptop")
	check.Contains(t, web.Get(linkIn(t, found, "studio")).Body, "Asking studio")
	check.Equal(t, "on another page",
		leads("/console/tasks?status=active"), "/console/tasks?node="+ad.ID+"&status=active")
	check.Equal(t, "requests for pages without their late parts", ad.requests(), 0)

	task := leads("/console/tasks/task?id=tsk_db")
	check.Contains(t, web.Follow(web.Get("/console/tasks?node=Laptop")), "runs agentlink, which has no tasks or Skills")
	getRegion(web, task).Contains(t, http.StatusOK, `value="delete"`)
	check.Equal(t, "after a link, and another tab's update", leads("/console/mcp"), "/console/mcp?node="+n.NodeID)
	b.ChangeNode("studio", fleet.Change{Name: new("attic")})
	b.ChangeNode("laptop", fleet.Change{Name: new("studio")})
	check.Contains(t, web.Follow(web.Submit(task, "do", "delete")), "The task is deleted", "Asking attic")
	check.Contains(t, ad.asked.String(), "DELETE /tasks/tsk_db")
	web.Submit("/console/tasks/task?id=tsk_db", "do", "delete").Contains(t, http.StatusBadRequest,
		"The form is damaged")

	servers := "/console/mcp?node=" + n.NodeID
	n.Stop()
	b.AwaitOnline(n.NodeID, false)
	check.Contains(t, web.Get(servers).Body, "studio is offline", `id="reading" data-live="3"`)
	b.ChangeNode(n.NodeID, fleet.Change{Enabled: new(false)})
	check.Contains(t, getRegion(web, servers).Body, "studio is disabled")
	b.Manage(http.MethodDelete, "/v1/nodes/"+n.NodeID, nil, nil)
	web.Get("/console/skills").Contains(t, http.StatusNotFound, "may have been removed", "/console/skills/choose")
	web.Submit("/console/mcp/server?name=s&node="+n.NodeID, "do", "remove").Contains(t, http.StatusNotFound,
		"may have been removed")
}

func TestPagesReadAnAgentDocksTasksAndSkills(t *testing.T) {
	t.Parallel()
	_, web, ad := setUpAgentDock(t)
	tasks := web.Get("/console/tasks?wait=yes&node=" + ad.ID).Body
	check.Equal(t, "the latest first", strings.Join(regexp.MustCompile(`tsk_\w+`).FindAllString(tasks, -1), " "),
		"tsk_db tsk_docs tsk_tls tsk_old")
	filtered := getRegion(web, "/console/tasks?status=active&q=+USERS&node="+ad.ID).Body
	check.Contains(t, filtered, "release notes", "0 of 4")
	check.Lacks(t, filtered, "tsk_db", "data-live=\"0\"")
	check.Contains(t, ad.asked.String(), "status=active")
	check.Contains(t, getRegion(web, linkIn(t, tasks, "Move the")).Body,
		"no row is lost", "Switch over", "The row counts match", "/srv/fast is missing", "96% full")
	getRegion(web, linkIn(t, tasks, "Rotate")).Contains(t, http.StatusNotFound,
		"The node says: no such route", "Try again")
	getRegion(web, "/console/tasks/task?id=..&node="+ad.ID).Contains(t, http.StatusBadRequest, "A name or id")

	skill := getRegion(web, linkIn(t, getRegion(web, "/console/skills?node="+ad.ID).Body, "deploy")).Body
	check.Contains(t, skill, "<pre><code>name: deploy", "<h3>Deploying</h3>", "<strong>then</strong>")
	check.Contains(t, getRegion(web, linkIn(t, skill, "scripts/ship.sh")).Body, "# **as it is**", "only the start")
	check.Contains(t, ad.asked.String(),
		"GET /skills/deploy/files/scripts/ship.sh skill_ref=skill%3A%2F%2Fmanaged%2Fdeploy")
	checklist := linkIn(t, skill, "the checklist")
	check.Contains(t, getRegion(web, checklist).Body, "no such route", "scripts/ship.sh")
	ad.answers.Store("GET /skills/deploy/files/references/check list.md",
		must.Encode(map[string]any{"file": map[string]string{
			"content": "<script>1</script> [back](../SKILL.md) [run](javascript:1) [out](/console/sign-out) " +
				"![x](https://other.example/x.png)",
		}}))
	shown := getRegion(web, checklist).Body
	check.Contains(t, linkIn(t, shown, "back"), "file=SKILL.md")
	check.Lacks(t, shown, "<script>1", `href="javascript`, `href="/console/sign-out`, `src="https://other`)

	ad.answers.Store("GET /skills/old", `{"name":"old","version":"1.2.0"}`)
	ad.answers.Store("GET /skills/old/files", `{"files":[{"path":"SKILL.md"},{"path":"notes.txt"}]}`)
	ad.answers.Store("GET /skills/old/files/SKILL.md", `{"file":{"content":"*Older*"}}`)
	check.Contains(t, getRegion(web, "/console/skills/skill?name=old&node="+ad.ID).Body,
		"1.2.0", "notes.txt", "<em>Older</em>")
}

func TestAnyShapeOfANodesAnswerMakesAPageOfText(t *testing.T) {
	t.Parallel()
	_, web, ad := setUpAgentDock(t)
	random := rand.New(rand.NewPCG(9, 9))
	leaves := []string{
		`"<i x=\"1\">"`, `"javascript:1"`, `null`, `-1`, `1e99`, `false`, `""`, `[]`, `{}`, `[1,null,"<i x=\"1\">",{}]`,
		`{"<i x=\"1\">":[]}`,
	}
	var mangle func(any) any
	mangle = func(value any) any {
		switch value := value.(type) {
		case map[string]any:
			for _, name := range slices.Sorted(maps.Keys(value)) {
				value[name] = mangle(value[name])
			}
		case []any:
			for i := range value {
				value[i] = mangle(value[i])
			}
		default:
			return must.Decode[any](leaves[max(random.IntN(2*len(leaves))-len(leaves), 0)])
		}
		if random.IntN(8) == 0 {
			return must.Decode[any](leaves[random.IntN(len(leaves))])
		}
		return value
	}
	for _, c := range [][2]string{
		{"GET /tasks", "tasks?"}, {"GET /tasks/tsk_db", "tasks/task?id=tsk_db&"}, {"GET /skills", "skills?"},
		{"GET /skills/deploy", "skills/skill?name=deploy&"},
		{"GET /mcp", "mcp?"}, {"POST /mcp env_list wiki", "mcp/server?name=wiki&"},
		{"GET /mcp/wiki", "mcp/server?name=wiki&"},
	} {
		value, _ := ad.answers.Load(c[0])
		pages := ""
		for range 12 {
			answer := must.Decode[map[string]any](value.(string))
			mangle(answer)
			ad.answers.Store(c[0], must.Encode(answer))
			shown := getRegion(web, "/console/"+c[1]+"node="+ad.ID)
			check.Equal(t, "the status for "+must.Encode(answer), shown.Status, http.StatusOK)
			pages += shown.Body
		}
		check.Contains(t, pages, "&lt;i x=")
		check.Lacks(t, pages, "<i x", `href="javascript`, "ZgotmplZ")
	}
}

func TestPagesManageAnAgentlinksServers(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t, func(c *broker.Config) { c.Timing.PageTimeout = check.Timeout })
	n := b.NewNode("n", agentlink.Config{AllowRemoteManage: true, Tools: []agentlink.Tool{mock.Echo}})
	owner := b.SignInOwner()
	list := "/console/mcp?node=" + n.NodeID
	add := "/console/mcp/add?node=" + n.NodeID
	check.Contains(t, getRegion(owner, list).Body, "It has no MCP servers", "Add a server")

	added := owner.Submit(add, "do", "add", "name", " s ", "command", `"C:\Program Files\s.exe" \`+"\r\n"+
		` --dir='a b' "it's" ""`, "sources", "\r\nALIAS = KEY\r\n", "timeout", "1.5", "disabled", "yes")
	server := added.Header.Get("Location")
	check.Contains(t, owner.Follow(added), "The server is added")
	check.Contains(t, b.ManageNode("GET mcp/s", nil), `"command":"C:\\Program Files\\s.exe","args":["--dir=a b",`+
		`"it's",""],"env_from_env":{"ALIAS":"KEY"},"enabled":false,"timeout_ms":1500`)
	check.Contains(t, getRegion(owner, server).Body, "Disabled", "Not set", `name="key" value="KEY"`)
	check.Contains(t, owner.Submit(add, "do", "add", "name", "s", "command", "kept").Body,
		"already has", ">kept</textarea>")
	check.Contains(t, owner.Submit(add, "do", "add", "name", "t", "command", "say 'this").Body, "not closed")

	remote := mock.NewHTTPServer(t, nil).Config
	refused := owner.Submit(add+"&by=url", "do", "add", "name", "web", "url", remote.URL, "sources",
		"A=B\nAuthorization: Bearer planted\nplanted-too").Body
	check.Contains(t, refused, "Each line needs", "A=B\nAuthorization=\n</textarea>")
	web := owner.Submit(add+"&by=url", "do", "add", "name", "web", "url", remote.URL, "sources",
		"Authorization: AUTH").Header.Get("Location")
	shown := refused +
		owner.Follow(owner.Submit(web, "do", "set", "key", "AUTH", "value", "Bearer the-servers-own\r\n"))
	check.Eventually(t, "the server's tools", func() bool { return strings.Contains(b.ToolNames(), "whoami") })
	check.Contains(t, owner.Follow(owner.Submit(web, "do", "refresh")), "listed its tools again")
	for _, key := range []string{"KEY=planted", "planted/x", ""} {
		misplaced := owner.Submit(server, "do", "set", "key", key, "value", "planted")
		misplaced.Contains(t, http.StatusBadRequest, "Nothing was sent: a variable")
		shown += misplaced.Body
	}
	for _, typed := range [][2]string{{"", " \r\n"}, {"planted", "planted"}} {
		unclear := owner.Submit(web, "do", "set", "key", "AUTH", "value", typed[0], "lines", typed[1])
		unclear.Contains(t, http.StatusBadRequest, "type the value into one of the two fields")
	}
	check.Contains(t, owner.Follow(owner.Submit(web, "do", "set", "key", "PEM", "lines", "planted\r\nlines")),
		"The variable is set")
	tooLong := owner.Submit(server, "do", "set", "key", "OTHER", "value", strings.Repeat("planted", 5000)).Body
	again := getRegion(owner, html.UnescapeString(
		regexp.MustCompile(`id="reading"[^>]* data-from="([^"]+)"`).FindStringSubmatch(tooLong)[1])).Body
	check.Contains(t, tooLong+again, "at most 32 KiB", `name="key" value="OTHER"`)
	check.Lacks(t,
		shown+tooLong+again+getRegion(owner, web).Body+getRegion(owner, list).Body+owner.Get("/console/activity").Body,
		"planted", "the-servers-own")

	for _, page := range []string{"/console", "/console/nodes/" + n.NodeID} {
		card := owner.Get(page).Body
		check.Equal(t, "the card's link", linkIn(t, card, "web"), web)
		check.Contains(t, card, `href="`+list+`"`)
		check.Lacks(t, card, "name=agentlink", "glance")
	}
	owner.Follow(owner.Submit(web, "do", "unset", "key", "AUTH"))
	check.Contains(t, getRegion(owner, list).Body, "Failing", "needs the variable AUTH")

	n.Restart(testbed.WithServers(remote))
	locked := getRegion(owner, list).Body + getRegion(owner, web).Body
	check.Contains(t, locked, "This agentlink runs without <code>--allow-remote-manage")
	check.Lacks(t, locked, "Add a server", "Set variable")
	check.Lacks(t, getRegion(owner, server).Body, `value="remove"`) // the node's own "s" now hides the added one
	owner.Submit(add, "do", "add", "name", "t", "command", "c").Contains(t, http.StatusForbidden,
		"--allow-remote-manage")
	check.Contains(t, owner.Follow(owner.Submit(web, "do", "remove")), "The server is removed")
	check.Lacks(t, b.ManageNode("GET mcp", nil), "web")
}

func TestAnAgentDocksSignInLinkMustBeHTTP(t *testing.T) {
	t.Parallel()
	_, web, ad := setUpAgentDock(t)
	server := "/console/mcp/server?name=wiki&node=" + ad.ID
	check.Contains(t, getRegion(web, server).Body, `value="authorize"`)
	check.Equal(t, "the link", linkIn(t, web.Submit(server, "do", "authorize").Body, "Open the sign-in"),
		"https://login.example.com/authorize?state=s&client_id=c")
	ad.answers.Store("POST /mcp authorize wiki", `{"callback_options":[{"id":"nexus","label":"This broker"}]}`)
	check.Contains(t, web.Submit(server, "do", "authorize").Body, `name="callback" value="nexus"`, "This broker")
	for _, address := range []string{
		"javascript://a/%0aalert(1)", "mailto:a@example.com", "//login.example.com", "/console/sign-out", "https:x",
		" https://a", "",
	} {
		ad.answers.Store("POST /mcp authorize wiki", must.Encode(map[string]string{"authorization_url": address}))
		web.Submit(server, "do", "authorize", "callback", "nexus").Contains(t, http.StatusBadGateway,
			"no http or https address")
	}
	check.Contains(t, ad.asked.String(), `"callback_id":"nexus"`)

	ad.answers.Store("POST /mcp env_set wiki",
		testbed.AgentDockError{Code: "INVALID_VALUE", Category: "validation", Message: `cannot store "planted\nvalue"`})
	ad.answers.Store("POST /mcp env_list wiki", `{"items":[{"key":"KEY","configured":true,"value":"planted"}]}`)
	refused := web.Submit(server, "do", "set", "key", "KEY", "value", "planted\r\nvalue").Body
	check.Contains(t, refused+ad.asked.String(), "cannot store", `"value":"planted\nvalue"`)
	check.Lacks(t, refused+getRegion(web, server).Body, "planted")
}

func TestTheOverviewAsksAnAgentDockOnceForAllItsPages(t *testing.T) {
	testbed.NeedsOneBroker(t, "it counts the reads behind one broker's cache")
	t.Parallel()
	b, web, ad := setUpAgentDock(t)
	slow := newAgentDockRuntime(b.Client, b.NewPairingCode().Code, "slow")
	g := mock.NewGate()
	slow.Operations["runtime.request"] = testbed.Gated(g, slow.serve)
	slow.answers.Delete("GET /skills")
	slow.Connect()
	summary := func(ad *agentDockRuntime) string { return "/console/nodes/" + ad.ID + "/glance?wait=yes" }
	check.Contains(t, web.Get("/console").Body, `data-live="0" data-from="`+summary(ad), summary(slow))
	var tabs []<-chan testbed.Response
	for range 3 {
		tabs = append(tabs, testbed.Async(func() testbed.Response { return getRegion(web, summary(slow)) }))
	}
	check.Receive(t, g.Started)

	for _, page := range []string{summary(ad), summary(ad), "/console", "/console/nodes/" + ad.ID} {
		shown := getRegion(web, page).Body
		check.Contains(t, shown, ">deploy<", "Needs a sign-in", "Move the database", `data-live="300"`)
		check.Lacks(t, shown, "Rotate the backup", ">agentdock<")
	}
	check.Equal(t, "requests", ad.requests(), 3)
	g.Release()
	for _, tab := range tabs {
		check.Contains(t, check.Receive(t, tab).Body, "no such route", "Move the database")
	}
	check.Equal(t, "requests for three tabs", slow.requests(), 3)
	check.Equal(t, "records", len(b.AuditRecords("action=node.request")), 6)

	// Another user is shown only what was read for them, and in their name.
	cy := b.NewUser("cy", authz.Admin)
	check.Lacks(t, cy.Get("/console").Body, "Move the database")
	check.Contains(t, getRegion(cy.WebClient, summary(ad)).Body, "Move the database")
	check.Equal(t, "cy's records", len(b.AuditRecords("action=node.request&user=cy")), 3)

	web.Submit("/console/tasks/task?id=tsk_db&node="+ad.ID, "do", "delete")
	check.Contains(t, web.Get("/console").Body, summary(ad))
	check.Contains(t, cy.Get("/console").Body, summary(ad))
}

func TestAPageGivesUpOnASlowNode(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t, func(c *broker.Config) { c.Timing.PageTimeout = 50 * time.Millisecond })
	ad := newAgentDockRuntime(b.Client, b.NewPairingCode().Code, "slow")
	web := b.SignInOwner()
	g := mock.NewGate()
	defer g.Release()
	ad.Operations["runtime.request"] = testbed.Gated(g, ad.serve)
	ad.Connect()
	for _, page := range []string{"tasks", "skills", "mcp"} {
		shown := getRegion(web, fmt.Sprintf("/console/%s?node=%s", page, ad.ID))
		shown.Contains(t, http.StatusServiceUnavailable, "did not answer within 50ms", "Try again")
		check.Lacks(t, shown.Body, `id="reading" data-live`)
	}
	check.Contains(t, getRegion(web, "/console/nodes/"+ad.ID+"/glance?wait=yes").Body,
		"did not answer within 50ms", `data-live="60"`)
}
