//go:build browser

package console

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/browser"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
)

const logRotation = `{"action":"publish","template":{"id":"rotate-logs","version":%q,"title":"Rotate and prune logs",
	"description":"Frees a full disk without losing the last week of logs.","match":{"keywords":["logs","rotate","disk",
		"journald"],"type":"ops","devices":["nas"]},
	"completion_conditions":["Disk use < 80%%","Each service still writes its log"],
	"contract":{"inputs":["The machine"],"outputs":["Space freed, by service"],
		"authority":["Delete logs older than a week"],"forbidden_changes":["Restarting a database"],
		"validation":["df -h"]},
	"steps":[{"id":"a","title":"Find the largest logs","phase":"check"},
		{"id":"b","title":"Rotate and compress them","phase":"execute"},
		{"id":"c","title":"Measure the disk again","phase":"verify"}]}}`

const lesson = `{"operation_id":"op_00000001","expected_revision":0,"policy_version":"v1","next_state":%q,
	"record":{"evolution_id":"evo_%016x","title":%q,"statement":%q,
	"type":"operational_lesson","scope":"project","project":"homelab","tags":["backup","nfs"],"support_count":1,
		"contradict_count":1,"evidence":[
	{"ref":"task:t41:review:r1:fact:0","relation":"support","task_id":"t41",
		"rationale":"The copy went to the root disk, and filled it.","recorded_at":"2026-09-01T08:00:00Z"},
	{"ref":"task:t57:review:r2:risk:1","relation":"contradict","task_id":"t57",
		"rationale":"With automount it was not needed.","recorded_at":"2026-09-03T08:00:00Z"}]}}`

func TestInABrowserTheOwnerUsesWhatTheFleetShares(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	for _, version := range []string{"1.0.0", "1.1.0"} {
		d.Call("workflow_template_manage", fmt.Sprintf(logRotation, version)).Text(t)
	}
	d.Call("workflow_template_manage",
		`{"action":"publish","template":{"id":"replace-disk","version":"2.0.0","title":"Replace a failing disk",`+
			`"match":{"keywords":["disk","smart","raid"]},"completion_conditions":["The pool is healthy"],`+
			`"steps":[{"id":"a","title":"Resilver","phase":"execute"}]}}`).Text(t)
	d.Call("private_note_manage", `{"action":"write","confirmed":true,"title":"Registrar","category":"accounts",`+
		`"summary":"Recovery codes for the domain","tags":["dns"],"content":"1111"}`).Text(t)
	ad := d.NewAgentDock("studio", "")
	d.Callback(ad.Client, "POST /internal/recall/lifecycle/transition", fmt.Sprintf(lesson, "active", 1,
		"Mount before a backup", "Check that /mnt/nas is mounted before a backup starts."), 200)
	d.Callback(ad.Client, "POST /internal/recall/lifecycle/transition",
		fmt.Sprintf(lesson, "provisional", 2, "", "Restart the proxy after its certificate is renewed."), 200)
	ad.Tools["evolve"] = ad.Tools["echo"]
	ad.ServeRuntime(map[string]string{
		"GET /tasks": `{"tasks":[]}`, "POST /evolve": `{"changed":true,"evolution_id":"evo_0000000000000002"}`,
	})
	ad.Connect()

	tab := browser.NewOwnersTab(d)
	matchAndRetireATemplate(tab)
	keepAPrivateNote(tab)
	check.Contains(t, d.Sh("nexusd audit --action notes"), "notes.read", "notes.delete")
	check.Lacks(t, d.Sh("nexusd audit --json --limit 1000")+d.Process.Output.String(), "hunter", "router", "Router")
	tab.Menu("AI & Vector")
	setUpEmbeddings(tab)
	runStage3(tab)

	tab.Press("Evolution records")
	tab.Shows("The lessons that", "Mount before a backup", "provisional")
	tab.Fill("[name=q]", "mounted")
	tab.Press("Filter")
	check.Lacks(t, tab.Text("main"), "Restart the proxy")
	tab.Press("Mount before a backup")
	tab.Shows("Remove this record", "Contradicts", "filled it")
	tab.Confirm("Remove", "There is no undo")
	tab.Await("The record is removed", "Restart the proxy")
}

func matchAndRetireATemplate(tab browser.Tab) {
	tab.Menu("Workflow")
	tab.Fill("[name=goal]", "The disk is full of old logs", "[name=type]", "ops")
	tab.Press("Match")
	tab.Shows("Try a goal", "Use the template", "110 points", "+25 The goal has the keyword “disk”", "Retired (1)")
	tab.Press("Rotate and prune logs")
	tab.Shows("Matching rules", "Find the largest logs", "1.0.0")
	tab.Confirm("Retire", "Retire rotate-logs 1.1.0?")
	tab.Await("The version is retired")
}

func keepAPrivateNote(tab browser.Tab) {
	tab.Menu("Private notes")
	tab.Press("New note")
	tab.Fill("[name=title]", "Router", "[name=summary]", "The admin page at home", "[name=tags]", "home, network",
		"[name=text]", "\nuser: admin\npassword: <hunter2>")
	tab.Shows("Put secrets in the text")
	tab.Press("Save")
	tab.Await("The note is saved")
	tab.Press("Edit")
	tab.Set("[name=summary]", "The admin page in the hall")
	tab.Press("Save")
	tab.Await("in the hall", "It is hidden")
	check.Lacks(tab.T, tab.Text("main"), "hunter2")
	tab.Press("Reveal")
	tab.Shows("Hide", "Text\n\nuser: admin\npassword: <hunter2>")
	tab.Press("All notes")
	tab.Shows("Passwords, keys", "Registrar", "network")
	tab.Press("Router")
	tab.Confirm("Delete", "Delete “Router”?")
	tab.Await("The note is deleted")
}

func setUpEmbeddings(tab browser.Tab) {
	model := mock.NewEmbeddings(tab.T)
	tab.Fill(`[name="field.endpoint"]`, model.URL, `[name="field.model"]`, "tiny", `[name="field.api_key"]`, "typed")
	tab.Click("Test the connection")
	tab.Await("tiny gave 3 dimensions", "not saved yet")
	tab.Shows("Test the connection", "Save settings")
	tab.Press("Save settings")
	tab.Await("1 of 1 embedded", "Remove the stored API key")
	model.Down.Store(true)
	tab.Confirm("Rebuild", "Delete these vectors")
	tab.Shows("With an embedding model", "0 of 1 embedded", "HTTP 503")
	model.Down.Store(false)
	tab.Await("1 of 1 embedded")
}

func runStage3(tab browser.Tab) {
	held, release := context.WithCancel(tab.T.Context())
	defer release()
	model := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		<-held.Done()
		fmt.Fprintf(w, `{"choices":[{"message":{"content":%q}}]}`,
			`{"candidates":[{"type":"runbook","statement":"Reload the proxy."},{"type":"gossip","statement":"No."}]}`)
	}))
	tab.T.Cleanup(model.Close)
	tab.Press("Stage 3")
	tab.Fill(`[name="field.endpoint"]`, model.URL, `[name="field.model"]`, "small-chat")
	tab.Press("Save settings")
	tab.Press("Run now")
	tab.Await("Running")
	release()
	tab.Await("completed")
	tab.Click("2 candidates")
	tab.Shows("Recent runs", "proposed on studio", "rejected")
}
