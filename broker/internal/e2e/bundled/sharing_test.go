package bundled

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/nexusd/nexusd/broker/internal/service/admin"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
)

func TestRecallIsSharedByPermission(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	const page = "/recall/library?path=" + testbed.Journal
	d.RecallEdit("create", testbed.Journal, `"content":"# Journal\n\nThe first line."`).Text(t)
	owner := d.SignInOwner()
	check.Lacks(t, owner.Get(page).Body, "by admin (")

	writer := d.NewUser("ada --role member --permission recall.write")
	reader := d.NewUser("bob --role member --permission recall.read")
	outsider := d.NewUser("cy --role member")
	adas := writer.NewToken(admin.TokenRequest{Name: "laptop"})
	bobs := reader.NewToken(admin.TokenRequest{Name: "phone"})
	cys := outsider.NewToken(admin.TokenRequest{Name: "tablet"})
	adas.RecallEdit("append", testbed.Journal, `"content":"A quince."`).Text(t)
	writer.Follow(writer.Submit("/recall/library/edit?path="+testbed.Journal, "seen", "2", "text", "# Journal\nquince"))
	history := func(path string) string {
		return bobs.Call("recall_maintain", `{"action":"history","prefix":"`+path+`"}`).Text(t)
	}
	check.Contains(t, history(testbed.Journal),
		`"user":"ada","user_id":"`+writer.ID, `"author":"laptop"`, `"user":"admin","user_id":"user_first"`)
	check.Contains(t, bobs.RecallSearch("quince"), testbed.Journal)
	// A token may have another person's name.
	writer.NewToken(admin.TokenRequest{Name: "bob"}).
		RecallEdit("create", "recall/docs/fig.md", `"content":"A fig."`).Text(t)
	check.Contains(t, bobs.RecallSearch("fig"), `"author":"ada (bob)"`)
	check.Contains(t, bobs.Call("recall_read", `{"path":"recall/docs/fig.md"}`).Text(t), `"author":"ada (bob)"`)
	reader.Get("/recall/library/history?path="+testbed.Journal).
		Contains(t, http.StatusOK, "by ada (laptop)", "by ada,", "by admin (")
	bobs.RecallEdit("append", testbed.Journal, `"content":"More."`).Fails(t, "FORBIDDEN")
	check.Lacks(t, cys.ListTools()+cys.Call("agentdock_context", "{}").Text(t), "recall_", "Journal")

	controls := []string{"New document", ">Edit<", ">Move<", ">Delete<"}
	writer.Get(page).Contains(t, http.StatusOK, controls...)
	check.Lacks(t, reader.Get(page).Body, controls...)
	for _, path := range []string{page, "/recall/cards", "/recall/transfer", "/recall/vector"} {
		reader.Get(path).Contains(t, http.StatusOK)
		check.Lacks(t, reader.Get(path).Body, "/vector/embeddings", `id="import"`)
		outsider.Get(path).Contains(t, http.StatusForbidden)
	}
	reader.Get("/recall/library/edit?path="+testbed.Journal).Contains(t, http.StatusForbidden, "recall.write")
	reader.Submit("/recall/library/delete?path="+testbed.Journal, "seen", "3").Contains(t, http.StatusForbidden)
	reader.Submit("/recall/transfer", "upload", "u", "piece", "").Contains(t, http.StatusForbidden)
	check.Contains(t, reader.Follow(reader.Submit("/recall/transfer", "do", "export")), "Exported recall-")
	check.Lacks(t, writer.Get("/recall/transfer").Body, "Exported recall-")

	const files = `{"files":[{"path":"recall/docs/new.md","content":"IyBOZXc="}]}`
	reader.API(http.MethodPost, "/v1/recall/export", "{}").Contains(t, http.StatusOK, testbed.Journal)
	outsider.API(http.MethodPost, "/v1/recall/export", "{}").Contains(t, http.StatusForbidden)
	reader.API(http.MethodPost, "/v1/recall/import", files).Contains(t, http.StatusForbidden)
	writer.API(http.MethodPost, "/v1/recall/import", files).Contains(t, http.StatusOK, "created")
	check.Contains(t, history("recall/docs/new.md"), `"user":"ada"`)
	writer.API(http.MethodPost, "/v1/recall/purge", `{"path":"recall"}`).Contains(t, http.StatusForbidden, "admin")

	const note = `{"path":"recall/docs/inbox/n.md","content":"# Note","confirmed":true}`
	dock := func(user *testbed.User) testbed.Client {
		return d.PairAgentDock(user.NewPairingCode().Code, "dock").Client
	}
	d.Callback(dock(outsider), "POST /v1/recall/search", `{"query":"quince"}`, http.StatusForbidden, "recall.read")
	readers := dock(reader)
	d.Callback(readers, "POST /v1/recall/search", `{"query":"quince"}`, http.StatusOK, testbed.Journal)
	d.Callback(readers, "POST /v1/recall", note, http.StatusForbidden)
	d.Callback(dock(writer), "POST /v1/recall", note, http.StatusOK)
	check.Contains(t, history("recall/docs/inbox/n.md"), `"author":"dock"`, `"user":"ada"`)

	d.Sh("for name in ada bob cy; do nexusd user remove $name; done")
	owner.Get("/recall/library/history?path="+testbed.Journal).Contains(t, http.StatusOK, "by ada (laptop)")
}

func TestWorkflowIsSharedByPermission(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	writer := d.NewUser("ada --role member --permission workflow.write")
	reader := d.NewUser("bob --role member --permission workflow.read")
	bobs := reader.NewToken(admin.TokenRequest{Name: "phone"})
	d.Call(workflowTool, workflowPublishing("logs", "1")).Text(t)
	forged := strings.Replace(workflowPublishing("logs", "2"), `"title"`, `"published_by":"bob","title"`, 1)
	writer.NewToken(admin.TokenRequest{Name: "laptop"}).Call(workflowTool, forged).Text(t)
	bobs.Call(workflowTool, workflowPublishing("logs", "3")).Fails(t, "FORBIDDEN")
	get := func(version int) string {
		arguments := fmt.Sprintf(`{"action":"get","template_id":"logs","template_version":"%d"}`, version)
		return bobs.Call(workflowTool, arguments).Text(t)
	}
	check.Contains(t, get(1), `"published_by":"admin"`, `"retired_by":"ada"`)
	check.Contains(t, get(2), `"published_by":"ada"`)

	const page = "/workflow/template?id=logs&version=2"
	reader.Get(page).Contains(t, http.StatusOK, ", by ada")
	check.Lacks(t, reader.Get(page).Body, "Retire this version")
	reader.Submit(page, "retire", "2").Contains(t, http.StatusForbidden)
	check.Contains(t, writer.Follow(writer.Submit(page, "retire", "2")), "is retired")
	check.Contains(t, get(2), `"retired_by":"ada"`)
	writer.API(http.MethodPost, "/v1/workflow/import", `{"template":{"id":"logs","version":"0","title":"Old",`+
		`"status":"retired","retired_by":"bob","completion_conditions":["Done"],`+
		`"steps":[{"id":"a","title":"Look","phase":"check"}]}}`).Contains(t, http.StatusOK, "imported")
	check.Contains(t, get(0), `"retired_by":"ada"`)
	check.Contains(t, bobs.Call(workflowTool, `{"action":"list"}`).Text(t), `"updated_by":"ada"`)

	d.Sh("for name in ada bob; do nexusd user remove $name; done")
	d.SignInOwner().Get(page).Contains(t, http.StatusOK, ", by ada", " by ada</small>")
}

func TestSettingsAndRemovalsOfBundledPluginsAreForAdmins(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	ada := d.NewUser("ada --role member --permission evolution.write --permission vector.write " +
		"--permission notify.write")
	ada.Get("/evolution/records").Contains(t, http.StatusOK, "No lesson")
	ada.API(http.MethodPost, "/v1/evolution/query", "{}").Contains(t, http.StatusOK, `"total":0`)
	ada.Submit("/evolution/records/evo_1", "do", "remove").Contains(t, http.StatusForbidden, "Only an admin")
	for _, request := range []string{
		"GET /evolution/stage3", "DELETE /v1/evolution/records/evo_1", "POST /v1/evolution/runs",
		"GET /v1/evolution/runs", "POST /internal/recall/lifecycle/query", "GET /vector/embeddings", "GET /notify",
		"GET /v1/notify/receivers",
	} {
		method, path, _ := strings.Cut(request, " ")
		ada.API(method, path, nil).Contains(t, http.StatusForbidden, "Only an admin")
	}
}

func TestAReceiverGetsThePrivateEventsOfItsAdminAlone(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	firsts, _ := addWebhook(d, "first --event live.message")
	ed, eds := d.NewUser("ed --role admin"), mock.NewReceiver(t)
	ed.Manage(http.MethodPost, "/v1/notify/receivers", map[string]string{"name": "eds", "webhook": eds.URL}, nil)
	var invited testbed.AgentInvitation
	ed.Manage(http.MethodPost, "/v1/agents", map[string]string{"name": "edsagent"}, &invited)

	// Events come in order, so a receiver that has a later one has had all that it will of the earlier.
	send := func(agent testbed.AgentInvitation) {
		check.Lacks(t, d.AgentSender(agent)(agent.Name, "Hello"), "isError")
	}
	send(invited)
	eds.Await("edsagent")
	send(d.InviteAgent("create firstsagent"))
	firsts.Await("firstsagent")
	check.Equal(t, "notices of ed's agent at the first user's receiver", len(firsts.Notices("edsagent")), 0)

	d.Sh("nexusd user edit ed --role member")
	check.Contains(t, d.Sh("nexusd notify list"), "Paused")
}
