//go:build browser

package e2e

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"testing"
)

const logRotation = `{"action":"publish","template":{"id":"rotate-logs","version":%q,"title":"Rotate and prune logs",
	"description":"Frees a full disk without losing the last week of logs.","match":{"keywords":["logs","rotate","disk","journald"],"type":"ops","devices":["nas"]},
	"completion_conditions":["Disk use < 80%%","Each service still writes its log"],
	"contract":{"inputs":["The machine"],"outputs":["Space freed, by service"],"authority":["Delete logs older than a week"],"forbidden_changes":["Restarting a database"],"validation":["df -h"]},
	"steps":[{"id":"a","title":"Find the largest logs","phase":"check"},{"id":"b","title":"Rotate and compress them","phase":"execute"},{"id":"c","title":"Measure the disk again","phase":"verify"}]}}`

const lesson = `{"operation_id":"op_00000001","expected_revision":0,"policy_version":"v1","next_state":%q,"record":{"evolution_id":"evo_%016x","title":%q,"statement":%q,
	"type":"operational_lesson","scope":"project","project":"homelab","tags":["backup","nfs"],"support_count":1,"contradict_count":1,"evidence":[
	{"ref":"task:t41:review:r1:fact:0","relation":"support","task_id":"t41","rationale":"The copy went to the root disk, and filled it.","recorded_at":"2026-09-01T08:00:00Z"},
	{"ref":"task:t57:review:r2:risk:1","relation":"contradict","task_id":"t57","rationale":"With automount it was not needed.","recorded_at":"2026-09-03T08:00:00Z"}]}}`

func TestInABrowserTheOwnerUsesWhatTheFleetShares(t *testing.T) {
	t.Parallel()
	h := newHub(t)
	for _, version := range []string{"1.0.0", "1.1.0"} {
		h.call("workflow_template_manage", fmt.Sprintf(logRotation, version)).text(t)
	}
	h.call("workflow_template_manage",
		`{"action":"publish","template":{"id":"replace-disk","version":"2.0.0","title":"Replace a failing disk",`+
			`"match":{"keywords":["disk","smart","raid"]},"completion_conditions":["The pool is healthy"],"steps":[{"id":"a","title":"Resilver","phase":"execute"}]}}`).text(t)
	h.call("private_note_manage",
		`{"action":"write","confirmed":true,"title":"Registrar","category":"accounts","summary":"Recovery codes for the domain","tags":["dns"],"content":"1111"}`).text(t)
	dock := h.newDock("studio", "")
	h.callBack(dock.client, "POST /internal/recall/lifecycle/transition", fmt.Sprintf(lesson, "active", 1,
		"Mount before a backup", "Check that /mnt/nas is mounted before a backup starts."), 200)
	h.callBack(dock.client, "POST /internal/recall/lifecycle/transition",
		fmt.Sprintf(lesson, "provisional", 2, "", "Restart the proxy after its certificate is renewed."), 200)
	dock.tools["evolve"] = dock.tools["echo"]
	dock.runtime(map[string]string{
		"GET /tasks": `{"tasks":[]}`, "POST /evolve": `{"changed":true,"evolution_id":"evo_0000000000000002"}`,
	})
	dock.connect()

	b := h.newOwnersTab()
	b.matchAndRetireATemplate()
	b.keepAPrivateNote()
	contains(t, h.sh("nexusd audit --action notes"), "notes.read", "notes.delete")
	lacks(t, h.sh("nexusd audit --json --limit 1000")+h.broker.output.String(), "hunter", "router", "Router")
	b.menu("AI & Vector")
	b.setUpEmbeddings()
	b.runStage3()

	b.press("Evolution records")
	b.shows("The lessons that", "Mount before a backup", "provisional")
	b.fill("[name=q]", "mounted")
	b.press("Filter")
	lacks(t, b.text("main"), "Restart the proxy")
	b.press("Mount before a backup")
	b.shows("Remove this record", "Contradicts", "filled it")
	b.confirm("Remove", "There is no undo")
	b.await("The record is removed", "Restart the proxy")
}

func (b tab) matchAndRetireATemplate() {
	b.menu("Workflow")
	b.fill("[name=goal]", "The disk is full of old logs", "[name=type]", "ops")
	b.press("Match")
	b.shows("Try a goal", "Use the template", "110 points", "+25 The goal has the keyword “disk”", "Retired (1)")
	b.press("Rotate and prune logs")
	b.shows("Matching rules", "Find the largest logs", "1.0.0")
	b.confirm("Retire", "Retire rotate-logs 1.1.0?")
	b.await("The version is retired")
}

func (b tab) keepAPrivateNote() {
	b.menu("Private notes")
	b.press("New note")
	b.fill("[name=title]", "Router", "[name=summary]", "The admin page at home", "[name=tags]", "home, network",
		"[name=text]", "\nuser: admin\npassword: <hunter2>")
	b.shows("Put secrets in the text")
	b.press("Save")
	b.await("The note is saved")
	b.press("Edit")
	b.set("[name=summary]", "The admin page in the hall")
	b.press("Save")
	b.await("in the hall", "It is hidden")
	lacks(b.t, b.text("main"), "hunter2")
	b.press("Reveal")
	b.shows("Hide", "Text\n\nuser: admin\npassword: <hunter2>")
	b.press("All notes")
	b.shows("Passwords, keys", "Registrar", "network")
	b.press("Router")
	b.confirm("Delete", "Delete “Router”?")
	b.await("The note is deleted")
}

func (b tab) setUpEmbeddings() {
	model := newThesaurus(b.t)
	b.fill(`[name="field.endpoint"]`, model.url, `[name="field.model"]`, "tiny")
	b.press("Save settings")
	b.await("1 of 1 embedded")
	b.press("Test the connection")
	b.await("tiny gave 3 dimensions")
	model.down.Store(true)
	b.confirm("Rebuild", "Delete these vectors")
	b.shows("With an embedding model", "0 of 1 embedded", "HTTP 503")
	model.down.Store(false)
	b.await("1 of 1 embedded")
}

func (b tab) runStage3() {
	held, release := context.WithCancel(b.t.Context())
	defer release()
	model := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		<-held.Done()
		fmt.Fprintf(w, `{"choices":[{"message":{"content":%q}}]}`,
			`{"candidates":[{"type":"runbook","statement":"Reload the proxy."},{"type":"gossip","statement":"No."}]}`)
	}))
	b.t.Cleanup(model.Close)
	b.press("Stage 3")
	b.fill(`[name="field.endpoint"]`, model.URL, `[name="field.model"]`, "small-chat")
	b.press("Save settings")
	b.press("Run now")
	b.await("Running")
	release()
	b.await("completed")
	b.click("2 candidates")
	b.shows("Recent runs", "proposed on studio", "rejected")
}
