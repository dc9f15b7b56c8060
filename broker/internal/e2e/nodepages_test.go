package e2e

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
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
)

// withDock has an owner, and a working AgentDock named "studio".
func withDock(t *testing.T) (*world, *visitor, *dockRuntime) {
	w := newWorld(t, func(c *broker.Config) { c.Timing.PageTimeout = timeout })
	d := w.newWorkingDock(w.newCode().Code, "studio")
	d.connect()
	return w, w.newOwner(), d
}

// part gets a page as the script does for a late region.
func (v *visitor) part(target string) response {
	return v.do(http.MethodGet, target, "", "X-Console-Part", "1")
}

// linkIn finds where the link with these words leads.
func linkIn(t *testing.T, page, words string) string {
	t.Helper()
	found := regexp.MustCompile(`href="([^"]+)"[^>]*>(?:<strong>)?` + regexp.QuoteMeta(words)).FindStringSubmatch(page)
	equal(t, "a link "+words, found != nil, true)
	return html.UnescapeString(found[1])
}

func TestTheChosenNodePersistsAndAFormKeepsItsOwn(t *testing.T) {
	t.Parallel()
	w, v, d := withDock(t)
	n := w.newNode("laptop", agentlink.Config{})
	leads := func(from string) string { return v.get(from).header.Get("Location") }
	equal(t, "before a choice", leads("/console/skills"), "/console/skills/choose")
	found := v.get("/console/skills/choose?q=stu").body
	lacks(t, found, "laptop")
	contains(t, v.get(linkIn(t, found, "studio")).body, "Asking studio")
	equal(t, "on another page", leads("/console/tasks?status=active"), "/console/tasks?node="+d.id+"&status=active")
	equal(t, "requests for pages without their late parts", d.requests(), 0)

	task := leads("/console/tasks/task?id=tsk_db")
	contains(t, v.follow(v.get("/console/tasks?node=Laptop")), "runs agentlink, which has no tasks or Skills")
	v.part(task).says(t, http.StatusOK, `value="delete"`)
	equal(t, "after a link, and another tab's update", leads("/console/mcp"), "/console/mcp?node="+n.NodeID)
	w.change("studio", fleet.Change{Name: new("attic")})
	w.change("laptop", fleet.Change{Name: new("studio")})
	contains(t, v.follow(v.submit(task, "do", "delete")), "The task is deleted", "Asking attic")
	contains(t, d.asked.String(), "DELETE /tasks/tsk_db")
	v.submit("/console/tasks/task?id=tsk_db", "do", "delete").says(t, http.StatusBadRequest, "The form is damaged")

	servers := "/console/mcp?node=" + n.NodeID
	n.stop()
	w.awaitOnline(n.NodeID, false)
	contains(t, v.get(servers).body, "studio is offline", `id="reading" data-live="3"`)
	w.change(n.NodeID, fleet.Change{Enabled: new(false)})
	contains(t, v.part(servers).body, "studio is disabled")
	w.manage(http.MethodDelete, "/v1/nodes/"+n.NodeID, nil, nil)
	v.get("/console/skills").says(t, http.StatusNotFound, "may have been removed", "/console/skills/choose")
	v.submit("/console/mcp/server?name=s&node="+n.NodeID, "do", "remove").says(t, http.StatusNotFound,
		"may have been removed")
}

func TestPagesReadADocksTasksAndSkills(t *testing.T) {
	t.Parallel()
	_, v, d := withDock(t)
	tasks := v.get("/console/tasks?wait=yes&node=" + d.id).body
	equal(t, "the latest first", strings.Join(regexp.MustCompile(`tsk_\w+`).FindAllString(tasks, -1), " "),
		"tsk_db tsk_docs tsk_tls tsk_old")
	filtered := v.part("/console/tasks?status=active&q=+USERS&node=" + d.id).body
	contains(t, filtered, "release notes", "0 of 4")
	lacks(t, filtered, "tsk_db", "data-live=\"0\"")
	contains(t, d.asked.String(), "status=active")
	contains(t, v.part(linkIn(t, tasks, "Move the")).body, "no row is lost", "Switch over", "The row counts match",
		"/srv/fast is missing", "96% full")
	v.part(linkIn(t, tasks, "Rotate")).says(t, http.StatusNotFound, "The node says: no such route", "Try again")
	v.part("/console/tasks/task?id=..&node="+d.id).says(t, http.StatusBadRequest, "A name or id")

	skill := v.part(linkIn(t, v.part("/console/skills?node="+d.id).body, "deploy")).body
	contains(t, skill, "<pre><code>name: deploy", "<h3>Deploying</h3>", "<strong>then</strong>")
	contains(t, v.part(linkIn(t, skill, "scripts/ship.sh")).body, "# **as it is**", "only the start")
	contains(t, d.asked.String(), "GET /skills/deploy/files/scripts/ship.sh skill_ref=skill%3A%2F%2Fmanaged%2Fdeploy")
	checklist := linkIn(t, skill, "the checklist")
	contains(t, v.part(checklist).body, "no such route", "scripts/ship.sh")
	d.answers.Store("GET /skills/deploy/files/references/check list.md",
		encode(map[string]any{"file": map[string]string{
			"content": "<script>1</script> [back](../SKILL.md) [run](javascript:1) [out](/console/sign-out) " +
				"![x](https://other.example/x.png)",
		}}))
	shown := v.part(checklist).body
	contains(t, linkIn(t, shown, "back"), "file=SKILL.md")
	lacks(t, shown, "<script>1", `href="javascript`, `href="/console/sign-out`, `src="https://other`)

	d.answers.Store("GET /skills/old", `{"name":"old","version":"1.2.0"}`)
	d.answers.Store("GET /skills/old/files", `{"files":[{"path":"SKILL.md"},{"path":"notes.txt"}]}`)
	d.answers.Store("GET /skills/old/files/SKILL.md", `{"file":{"content":"*Older*"}}`)
	contains(t, v.part("/console/skills/skill?name=old&node="+d.id).body, "1.2.0", "notes.txt", "<em>Older</em>")
}

func TestAnyShapeOfANodesAnswerMakesAPageOfText(t *testing.T) {
	t.Parallel()
	_, v, d := withDock(t)
	random := rand.New(rand.NewPCG(9, 9))
	leaves := []string{
		`"<i x=\"1\">"`, `"javascript:1"`, `null`, `-1`, `1e99`, `false`, `""`, `[]`, `{}`, `[1,null,"<i x=\"1\">",{}]`,
		`{"<i x=\"1\">":[]}`,
	}
	var mangle func(any) any
	mangle = func(sound any) any {
		switch sound := sound.(type) {
		case map[string]any:
			for _, name := range slices.Sorted(maps.Keys(sound)) {
				sound[name] = mangle(sound[name])
			}
		case []any:
			for i := range sound {
				sound[i] = mangle(sound[i])
			}
		default:
			return decode[any](leaves[max(random.IntN(2*len(leaves))-len(leaves), 0)])
		}
		if random.IntN(8) == 0 {
			return decode[any](leaves[random.IntN(len(leaves))])
		}
		return sound
	}
	for _, c := range [][2]string{
		{"GET /tasks", "tasks?"}, {"GET /tasks/tsk_db", "tasks/task?id=tsk_db&"}, {"GET /skills", "skills?"},
		{"GET /skills/deploy", "skills/skill?name=deploy&"},
		{"GET /mcp", "mcp?"}, {"POST /mcp env_list wiki", "mcp/server?name=wiki&"},
		{"GET /mcp/wiki", "mcp/server?name=wiki&"},
	} {
		sound, _ := d.answers.Load(c[0])
		pages := ""
		for range 12 {
			answer := decode[map[string]any](sound.(string))
			mangle(answer)
			d.answers.Store(c[0], encode(answer))
			shown := v.part("/console/" + c[1] + "node=" + d.id)
			equal(t, "the status for "+encode(answer), shown.status, http.StatusOK)
			pages += shown.body
		}
		contains(t, pages, "&lt;i x=")
		lacks(t, pages, "<i x", `href="javascript`, "ZgotmplZ")
	}
}

func TestPagesManageAnAgentlinksServers(t *testing.T) {
	t.Parallel()
	w := newWorld(t, func(c *broker.Config) { c.Timing.PageTimeout = timeout })
	n, v := w.newNode("n", agentlink.Config{AllowRemoteManage: true, Tools: []agentlink.Tool{echo}}), w.newOwner()
	list, add := "/console/mcp?node="+n.NodeID, "/console/mcp/add?node="+n.NodeID
	contains(t, v.part(list).body, "It has no MCP servers", "Add a server")

	added := v.submit(add, "do", "add", "name", " s ", "command", `"C:\Program Files\s.exe" \`+"\r\n"+
		` --dir='a b' "it's" ""`, "sources", "\r\nALIAS = KEY\r\n", "timeout", "1.5", "disabled", "yes")
	server := added.header.Get("Location")
	contains(t, v.follow(added), "The server is added")
	contains(t, w.onNode("GET mcp/s", nil),
		`"command":"C:\\Program Files\\s.exe","args":["--dir=a b","it's",""],"env_from_env":{"ALIAS":"KEY"},"enabled":false,"timeout_ms":1500`)
	contains(t, v.part(server).body, "Disabled", "Not set", `name="key" value="KEY"`)
	contains(t, v.submit(add, "do", "add", "name", "s", "command", "kept").body, "already has", ">kept</textarea>")
	contains(t, v.submit(add, "do", "add", "name", "t", "command", "say 'this").body, "not closed")

	remote := newHTTPServer(t, nil).config
	refused := v.submit(add+"&by=url", "do", "add", "name", "web", "url", remote.URL, "sources",
		"A=B\nAuthorization: Bearer planted\nplanted-too").body
	contains(t, refused, "Each line needs", "A=B\nAuthorization=\n</textarea>")
	web := v.submit(add+"&by=url", "do", "add", "name", "web", "url", remote.URL, "sources",
		"Authorization: AUTH").header.Get("Location")
	shown := refused + v.follow(v.submit(web, "do", "set", "key", "AUTH", "value", "Bearer the-servers-own\r\n"))
	eventually(t, "the server's tools", func() bool { return strings.Contains(w.names(), "whoami") })
	contains(t, v.follow(v.submit(web, "do", "refresh")), "listed its tools again")
	for _, key := range []string{"KEY=planted", "planted/x", ""} {
		misplaced := v.submit(server, "do", "set", "key", key, "value", "planted")
		misplaced.says(t, http.StatusBadRequest, "Nothing was sent: a variable")
		shown += misplaced.body
	}
	for _, typed := range [][2]string{{"", " \r\n"}, {"planted", "planted"}} {
		unclear := v.submit(web, "do", "set", "key", "AUTH", "value", typed[0], "lines", typed[1])
		unclear.says(t, http.StatusBadRequest, "type the value into one of the two fields")
	}
	contains(t, v.follow(v.submit(web, "do", "set", "key", "PEM", "lines", "planted\r\nlines")), "The variable is set")
	tooLong := v.submit(server, "do", "set", "key", "OTHER", "value", strings.Repeat("planted", 5000)).body
	again := v.part(html.UnescapeString(
		regexp.MustCompile(`id="reading"[^>]* data-from="([^"]+)"`).FindStringSubmatch(tooLong)[1])).body
	contains(t, tooLong+again, "at most 32 KiB", `name="key" value="OTHER"`)
	lacks(t, shown+tooLong+again+v.part(web).body+v.part(list).body+v.get("/console/activity").body, "planted",
		"the-servers-own")

	for _, page := range []string{"/console", "/console/nodes/" + n.NodeID} {
		card := v.get(page).body
		equal(t, "the card's link", linkIn(t, card, "web"), web)
		contains(t, card, `href="`+list+`"`)
		lacks(t, card, "name=agentlink", "glance")
	}
	v.follow(v.submit(web, "do", "unset", "key", "AUTH"))
	contains(t, v.part(list).body, "Failing", "needs the variable AUTH")

	n.restartWith(attaching(remote))
	locked := v.part(list).body + v.part(web).body
	contains(t, locked, "This agentlink runs without <code>--allow-remote-manage")
	lacks(t, locked, "Add a server", "Set variable")
	lacks(t, v.part(server).body, `value="remove"`) // the node's own "s" now hides the added one
	v.submit(add, "do", "add", "name", "t", "command", "c").says(t, http.StatusForbidden, "--allow-remote-manage")
	contains(t, v.follow(v.submit(web, "do", "remove")), "The server is removed")
	lacks(t, w.onNode("GET mcp", nil), "web")
}

func TestADocksSignInIsALinkOnlyToTheWeb(t *testing.T) {
	t.Parallel()
	_, v, d := withDock(t)
	server := "/console/mcp/server?name=wiki&node=" + d.id
	contains(t, v.part(server).body, `value="authorize"`)
	equal(t, "the link", linkIn(t, v.submit(server, "do", "authorize").body, "Open the sign-in"),
		"https://login.example.com/authorize?state=s&client_id=c")
	d.answers.Store("POST /mcp authorize wiki", `{"callback_options":[{"id":"nexus","label":"This broker"}]}`)
	contains(t, v.submit(server, "do", "authorize").body, `name="callback" value="nexus"`, "This broker")
	for _, address := range []string{
		"javascript://a/%0aalert(1)", "mailto:a@example.com", "//login.example.com", "/console/sign-out", "https:x",
		" https://a", "",
	} {
		d.answers.Store("POST /mcp authorize wiki", encode(map[string]string{"authorization_url": address}))
		v.submit(server, "do", "authorize", "callback", "nexus").says(t, http.StatusBadGateway,
			"no http or https address")
	}
	contains(t, d.asked.String(), `"callback_id":"nexus"`)

	d.answers.Store("POST /mcp env_set wiki",
		dockError{Code: "INVALID_VALUE", Category: "validation", Message: `cannot store "planted\nvalue"`})
	d.answers.Store("POST /mcp env_list wiki", `{"items":[{"key":"KEY","configured":true,"value":"planted"}]}`)
	refused := v.submit(server, "do", "set", "key", "KEY", "value", "planted\r\nvalue").body
	contains(t, refused+d.asked.String(), "cannot store", `"value":"planted\nvalue"`)
	lacks(t, refused+v.part(server).body, "planted")
}

func TestTheOverviewAsksADockOnceForAllItsPages(t *testing.T) {
	t.Parallel()
	w, v, d := withDock(t)
	slow, g := w.newWorkingDock(w.newCode().Code, "slow"), newGate()
	slow.operations["runtime.request"] = held(g, slow.serve)
	slow.answers.Delete("GET /skills")
	slow.connect()
	glance := func(d *dockRuntime) string { return "/console/nodes/" + d.id + "/glance?wait=yes" }
	contains(t, v.get("/console").body, `data-live="0" data-from="`+glance(d), glance(slow))
	var tabs []<-chan response
	for range 3 {
		tabs = append(tabs, async(func() response { return v.part(glance(slow)) }))
	}
	receive(t, g.started)

	for _, page := range []string{glance(d), glance(d), "/console", "/console/nodes/" + d.id} {
		shown := v.part(page).body
		contains(t, shown, ">deploy<", "Needs a sign-in", "Move the database", `data-live="300"`)
		lacks(t, shown, "Rotate the backup", ">agentdock<")
	}
	equal(t, "requests", d.requests(), 3)
	g.release()
	for _, tab := range tabs {
		contains(t, receive(t, tab).body, "no such route", "Move the database")
	}
	equal(t, "requests for three tabs", slow.requests(), 3)
	equal(t, "records", len(w.audited("action=node.request")), 6)

	v.submit("/console/tasks/task?id=tsk_db&node="+d.id, "do", "delete")
	contains(t, v.get("/console").body, glance(d))
}

func TestAPageGivesUpOnASlowNode(t *testing.T) {
	t.Parallel()
	w := newWorld(t, func(c *broker.Config) { c.Timing.PageTimeout = 50 * time.Millisecond })
	d, v, g := w.newWorkingDock(w.newCode().Code, "slow"), w.newOwner(), newGate()
	defer g.release()
	d.operations["runtime.request"] = held(g, d.serve)
	d.connect()
	for _, page := range []string{"tasks", "skills", "mcp"} {
		shown := v.part(fmt.Sprintf("/console/%s?node=%s", page, d.id))
		shown.says(t, http.StatusServiceUnavailable, "did not answer within 50ms", "Try again")
		lacks(t, shown.body, `id="reading" data-live`)
	}
	contains(t, v.part("/console/nodes/"+d.id+"/glance?wait=yes").body, "did not answer within 50ms", `data-live="60"`)
}
