package bundled

import (
	"net/http"
	"regexp"
	"testing"

	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/service/admin"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
)

var allowNotes = fleet.Change{Allow: []string{"notes.private"}}

func connectDock(d *testbed.Daemon, name string, dock *testbed.AgentDock) *testbed.AgentDock {
	dock.ServeRuntime(map[string]string{"GET /tasks": `{"tasks":[]}`, "POST /mcp": `{"ok":true}`})
	dock.Connect()
	check.Eventually(d.T, "the node is online", func() bool {
		return regexp.MustCompile(`(?m)^` + name + ` .*online`).MatchString(d.Sh("nexusd node list"))
	})
	return dock
}

func callDock(c testbed.Client, dock *testbed.AgentDock) testbed.CallResult {
	return c.Call("echo", `{"node_id":"`+dock.ID+`"}`)
}

func searchNotes(d *testbed.Daemon, dock *testbed.AgentDock, status int, parts ...string) {
	d.T.Helper()
	d.Callback(dock.Client, "POST /v1/private-notes/search", `{"query":"x"}`, status, parts...)
}

func TestANodeThatMayReadPrivateNotesServesOnlyItsUsersOwnCredentials(t *testing.T) {
	t.Parallel()
	d := newDaemonOnFixedPort(t)
	d.InitOwner()
	dock := connectDock(d, "dock", d.NewAgentDock("dock", "--trust"))
	ed, ada := d.NewUser("ed --role admin"), d.NewUser("ada --role member --all-nodes")
	guests := []testbed.Client{
		ed.NewToken(admin.TokenRequest{Name: "eds"}), ada.NewToken(admin.TokenRequest{Name: "adas"}),
		ed.NewToken(admin.TokenRequest{Name: "made", User: "admin"}),
	}
	own := d.WithToken(d.NewToken("own"))
	expectPrivate := func() {
		for _, guest := range guests {
			check.Contains(t, callDock(guest, dock).Body, "UNKNOWN_TOOL")
			check.Lacks(t, guest.ListTools()+guest.Call("agentdock_context", "{}").Text(t), dock.ID, "task_manage")
		}
		ed.API("GET", "/v1/nodes/dock/tasks", nil).Contains(t, http.StatusForbidden, "private data")
		ed.API("POST", "/v1/tokens", object{"name": "n", "nodes": []string{"dock"}}).
			Contains(t, http.StatusForbidden, "private data")
		ed.Get("/console/nodes/"+dock.ID).Contains(t, http.StatusOK, "only their own credentials use it")
		callDock(own, dock).Text(t)
		searchNotes(d, dock, http.StatusOK)
	}
	expectPrivate()
	check.Contains(t, d.Sh("nexusd node list --json"), `"private": true`)
	d.CrashAndRestart()
	connectDock(d, "dock", dock)
	expectPrivate()

	// Taking the permission away for a while is no way to the token.
	ed.Manage("PATCH", "/v1/nodes/dock", fleet.Change{Disallow: allowNotes.Allow}, nil)
	ed.API("GET", "/v1/nodes/dock/tasks", nil).Contains(t, http.StatusOK)
	d.Sh("nexusd node allow dock notes.private && nexusd node allow dock notes.private --remove")
	callDock(guests[0], dock).Text(t)
	d.CrashAndRestart()
	check.Contains(t, d.ShFails("nexusd node allow dock notes.private"), "pair it again")
	check.Lacks(t, d.Sh("nexusd node allow dock --all --json"), "notes.private")
	check.Contains(t, d.Sh("nexusd audit"), "close to private data")
	searchNotes(d, dock, http.StatusForbidden)
}

func TestOnlyAMemberOpensTheirNotesToTheirNode(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	d.InitOwner()
	ada := d.NewUser("ada --role member")
	pair := func(name string) *testbed.AgentDock {
		return connectDock(d, name, d.PairAgentDock(ada.NewPairingCode().Code, name))
	}
	dock, used := pair("dock"), pair("used")
	made := d.WithToken(d.NewToken("made --user ada"))

	check.Contains(t, d.ShFails("nexusd node allow dock notes.private"), "only they can grant it")
	check.Lacks(t, d.Sh("nexusd node allow dock --all --json"), "notes.private")
	d.Sh("nexusd node allow dock --all --remove")
	page := "/console/nodes/" + dock.ID
	ada.Get(page).Contains(t, http.StatusOK, `value="notes.private"`)
	check.Lacks(t, ada.Get(page).Body, "recall.write")
	ada.Follow(ada.Submit(page, "do", "save", "name", "dock", "permission", "notes.private"))
	searchNotes(d, dock, http.StatusOK)
	callDock(made, dock).Fails(t, "UNKNOWN_NODE")
	callDock(ada.NewToken(admin.TokenRequest{Name: "own"}), dock).Text(t)
	searchNotes(d, dock, http.StatusOK)

	callDock(made, used).Text(t)
	ada.API("PATCH", "/v1/nodes/used", allowNotes).Contains(t, http.StatusForbidden, "pair it again")
	check.Lacks(t, ada.Get("/console/nodes/"+used.ID).Body, "notes.private")

	d.Sh("nexusd node share dock")
	searchNotes(d, dock, http.StatusForbidden, "someone else")
	callDock(d.Client, dock).Text(t)
}
