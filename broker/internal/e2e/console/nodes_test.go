package console

import (
	"fmt"
	"html"
	"net/http"
	"regexp"
	"slices"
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

// refusalIn returns a page's error as "FIELD: MESSAGE".
func refusalIn(page testbed.Response) string {
	found := regexp.MustCompile(`<p class="problem" role="alert"(?: data-field="(.*?)")?>(.*?)</p>`).
		FindStringSubmatch(page.Body)
	if found == nil {
		return "none"
	}
	return html.UnescapeString(found[1] + ": " + found[2])
}

func TestATagIsTakenAsTypedOrRefusedBesideItsField(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	n := b.NewNode("n", agentlink.Config{})
	web := b.SignInOwner()
	save := func(tags string) testbed.Response {
		return web.Submit("/console/nodes/"+n.NodeID, "do", "save", "name", "n", "tags", tags)
	}
	for _, typed := range []string{"tag:lab, Home-Office", "Tag:lab,home-office,", "lab, tag: home-office, lab"} {
		web.Follow(save(typed))
		check.Equal(t, typed, strings.Join(b.NodeInfo("n").Tags, " "), "home-office lab")
	}
	check.Equal(t, "a space", refusalIn(save("lab, home office")),
		`tags: The tag "home office" has a space. Write it as home-office, or as separate tags.`)
}

func TestTheOwnersDescriptionOfANodeReachesModels(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	d.Pair("nas")
	token := d.NewToken("reader --read-only --node nas")
	context := func() string { return d.WithToken(token).Call("agentdock_context", "{}").Text(t) }
	d.Sh("nexusd node describe nas ' Holds the photos. '")
	d.CrashAndRestart()
	check.Contains(t, context(), `"name":"nas","description":"Holds the photos."`)
	d.Pair("laptop")
	stranger := d.WithToken(d.NewToken("stranger --node laptop"))
	for _, query := range []string{"{}", `{"filter":"nas"}`} {
		check.Lacks(t, stranger.Call("agentdock_context", query).Text(t), "photos")
	}
	check.Lacks(t, stranger.Get("/v1/nodes").Body+stranger.Get("/v1/nodes/nas").Body, "photos")
	check.Contains(t, d.Sh("nexusd node list"), "nas: Holds the photos.")

	web := d.SignInOwner()
	page := web.Get("/console/nodes/nas").Header.Get("Location")
	save := func(text string) testbed.Response {
		return web.Submit(page, "do", "save", "name", "nas", "description", text)
	}
	check.Contains(t, web.Follow(save("<b>Backups</b>\r\nNever reboot it.")), "&lt;b&gt;Backups")
	check.Contains(t, context(), `Backups`, `\nNever reboot it.`)
	check.Contains(t, web.Get("/console/nodes?q=reboot").Body, "Never reboot")
	check.Equal(t, "a long one", refusalIn(save(strings.Repeat("é", 501))),
		"description: A description can have 500 characters, and this one has 501.")
	check.Contains(t, refusalIn(save("\x1b[2J")), "control characters")
	d.Sh("nexusd node describe nas ''")
	check.Lacks(t, context(), "Backups")
}

// destructiveEcho needs approval.
var destructiveEcho = agentlink.Tool{Name: "echo", Handler: mock.Echo.Handler}

func TestActivityFollowsANodeThroughRenamesAndShowsNamesInOrder(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	n := b.NewNode("old", testbed.WithTools(destructiveEcho))
	web := b.SignInOwner()
	held := b.NewApprovalToken("asker").CallAsync("echo", `{"node_id":"old"}`)
	id := b.AwaitApprovals(1)[0].ID
	b.Call("echo", `{"node_id":"old"}`).Text(t)
	b.KeepAuditOrder()
	web.Follow(web.Submit("/console/activity", "do", "allow", "id", id))
	check.Receive(t, held).Text(t)
	b.ChangeNode("old", fleet.Change{Name: new("new")})

	getRegion(web, "/console/mcp?node="+n.NodeID)
	check.Equal(t, "the calls in the API", len(b.AuditRecords("node=new&action=call&outcome=ok")), 2)
	check.Contains(t, web.Get("/console/activity?node=NEW").Body, "<strong>echo</strong>", "then <bdi>old</bdi>")
	_, log, _ := strings.Cut(web.Get("/console/activity").Body, "<tbody>")
	check.Contains(t, log, "for asker")
	check.Equal(t, "an id", regexp.MustCompile(`[a-z]+_[0-9a-f]{16}`).FindString(log), "")
	check.Contains(t, log, "node.request")
	var order []string
	for _, row := range strings.Split(log, "<tr>") {
		if found := regexp.MustCompile(`(?s)"by"><bdi>(.*?)<.*(echo).*>ok<`).FindStringSubmatch(row); found != nil {
			order = append(order, found[1])
		}
	}
	check.Equal(t, "the held call, its approval and the quick call", len(order) == 3 && order[0] == "asker", true)
	times := regexp.MustCompile(`datetime="[^"]+" data-local="seconds"`).FindAllString(log, -1)
	slices.Reverse(times)
	check.Equal(t, "the times are in order", slices.IsSorted(times), true)
}

func TestAllowingACallSaysThatItsNodeIsOffline(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t, func(c *broker.Config) { c.Timing.ReconnectWait = time.Millisecond })
	n := b.NewNode("n", testbed.WithTools(destructiveEcho))
	web := b.SignInOwner()
	for _, action := range []string{"allow", "allow-tool"} {
		held := b.NewApprovalToken(action).CallAsync("echo", `{"node_id":"n"}`)
		id := b.AwaitApprovals(1)[0].ID
		n.Stop()
		b.AwaitOnline(n.NodeID, false)
		check.Contains(t, web.Get("/console/activity").Body, "Node offline")
		check.Contains(t, web.Follow(web.Submit("/console/activity", "do", action, "id", id)), "but n is offline")
		check.Contains(t, check.Receive(t, held).Body, "NODE_OFFLINE")
		n.Connect(testbed.WithTools(destructiveEcho))
	}
}

func TestChartsSurviveARestart(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	b.NewNode("n", testbed.WithTools(mock.Echo))
	web := b.SignInOwner()
	for round := range 2 {
		b.AwaitOnline("n", true)
		b.Call("echo", `{"node_id":"n"}`).Text(t)
		b.Call("missing", "{}")
		b.Restart()
		check.Contains(t, web.Get("/console").Body, "<small>Calls</small><strong>"+must.Encode(2*round+2)+"<",
			"<small>Errors</small><strong>"+must.Encode(round+1)+"<", "median")
	}
	check.Contains(t, web.Get("/console/tools/echo").Body, "had 2 calls")
}

func TestAnAddedServerIsEditedAndKeepsItsVariables(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	d.Pair("n")
	d.Start("agentlink run --allow-remote-manage")
	check.Eventually(t, "the node", func() bool { return strings.Contains(d.Sh("nexusd node list"), "online") })
	d.Sh("nexusd mcp add n s --disabled --call-timeout 9s --cwd / -- wrong 'two words' && " +
		"echo v | nexusd mcp env set n s WHO")
	web := d.SignInOwner()
	page := web.Get("/console/mcp/edit?node=n&name=s").Header.Get("Location")
	opened := web.Get(page).Body
	check.Contains(t, opened, "wrong &#34;two words&#34;</textarea>", `name="timeout" value="9"`)
	save := func(edits ...string) testbed.Response {
		return web.Submit(page, slices.Concat(edits, []string{"do", "save", "timeout", "9"}, asOpened(opened))...)
	}
	check.Equal(t, "a bad folder", refusalIn(save("command", "x", "cwd", "here")),
		`cwd: The MCP server "s" was not changed: its folder must be an absolute path.`)

	d.Sh("nexusd mcp add n timeout --disabled -- wrong")
	check.Contains(t, refusalIn(web.Submit(strings.Replace(page, "edit", "add", 1),
		"do", "add", "name", "timeout", "command", "x")), "name: The node already has")

	d.Sh("nexusd mcp edit n s --description 'From elsewhere'")
	check.Contains(t, web.Follow(save("command", mock.ServerCommand())), "The server is saved")
	check.Contains(t, d.Sh("nexusd mcp inspect n s"), "From elsewhere", "false", "9000")
	check.Lacks(t, d.Sh("nexusd mcp inspect n s"), "two words")
	check.Contains(t, d.Sh("nexusd mcp enable n s; nexusd mcp env list n s"), "ready", "WHO")
	check.Contains(t, getRegion(web, strings.Replace(page, "edit", "server", 1)).Body, ">whoami</a>", ">Edit</a>")
}

func TestOnlyWhatTheNodeAllowsIsEdited(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	config := testbed.WithServers(mock.LegacyServer("own", "a"))
	n := b.NewNode("n", config)
	edit := func() string {
		return b.TryManage(http.MethodPatch, "/v1/nodes/n/mcp/own", map[string]string{"command": "x"}, nil).Error()
	}
	check.Contains(t, edit(), "--allow-remote-manage")
	config.AllowRemoteManage = true
	n.Restart(config)
	check.Contains(t, edit(), "never rewrites")
}

func TestAnAgentDockGetsItsServerBackIfItRefusesTheEdit(t *testing.T) {
	t.Parallel()
	b, _, ad := setUpAgentDock(t)
	ad.answers.Store("GET /mcp/s", `{"config":{"name":"s","description":"Old","command":"serve"}}`)
	ad.answers.Store("POST /mcp env_list s", `{"items":[]}`)
	ad.answers.Store("POST /mcp remove s", `{"removed":true}`)
	edit := func() error {
		return b.TryManage(http.MethodPatch, "/v1/nodes/studio/mcp/s", map[string]string{"description": "New"}, nil)
	}
	check.Contains(t, edit().Error(), "could not be put back")
	check.Equal(t, "what it was asked",
		strings.Join(regexp.MustCompile(`"remove"|"Old"|"New"`).FindAllString(ad.asked.String(), -1), " "),
		`"remove" "New" "Old"`)
	ad.answers.Store("POST /mcp add s", `{"server":{"name":"s"}}`)
	check.Equal(t, "an edit that it takes", edit(), nil)
}

func TestAnEditThatCouldLoseSomethingOnAnAgentDockIsRefused(t *testing.T) {
	t.Parallel()
	b, web, ad := setUpAgentDock(t)
	ad.answers.Store("POST /mcp remove s", `{"removed":true}`)
	ad.answers.Store("POST /mcp add s", `{"server":{"name":"s"}}`)
	const command, byURL = `"command":"serve"`, `"url":"http://127.0.0.1:1/mcp"`
	const unset, set = `{"items":[{"key":"KEY","configured":false}]}`, `{"items":[{"key":"KEY","configured":true}]}`
	for _, c := range []struct {
		config, status  string
		variables       any
		change, refusal string
	}{
		{command, "ready", set, "description", "the value of KEY"},
		{byURL, "error", set, "url", "the value of KEY"},
		{command, "ready", testbed.AgentDockError{Code: "BUSY", Message: "no list"}, "description", "no list"},
		{command + `,"newer":1`, "ready", unset, "description", "only on its node"},
		{byURL, "ready", unset, "description", "its sign-in"},
		{byURL, "auth_required", unset, "description", ""},
		{byURL, "ready", unset, "url", ""},
		{command, "ready", unset, "description", ""},
	} {
		ad.answers.Store("GET /mcp/s", `{"server":{"status":"`+c.status+`"},"config":{"name":"s",`+c.config+`}}`)
		ad.answers.Store("POST /mcp env_list s", c.variables)
		before := ad.asked.String()
		err := b.TryManage(http.MethodPatch, "/v1/nodes/studio/mcp/s",
			map[string]string{c.change: "http://127.0.0.1:2/mcp"}, nil)
		removed := strings.Contains(strings.TrimPrefix(ad.asked.String(), before), "remove")
		if allowed := c.refusal == ""; removed != allowed || (err == nil) != allowed ||
			!strings.Contains(fmt.Sprint(err), c.refusal) {
			t.Errorf("%+v: got %v, and removed is %v", c, err, removed)
		}
		offered := strings.Contains(getRegion(web, "/console/mcp/server?name=s&node="+ad.ID).Body, ">Edit</a>")
		check.Equal(t, "the page offers to edit", offered, c.variables != set)
	}
}

func TestActivityNamesAnAgentWithoutItsKeysID(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	d.InviteAgent("create ada")
	check.Contains(t, d.SignInOwner().Get("/console/activity?action=live.credential.issue").Body, "<small>ada</small>")
}
