package e2e

import (
	"fmt"
	"html"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"time"

	"github.com/pquerna/otp/totp"

	"github.com/nexusd/nexusd/broker/internal/core/owner"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
)

// keptSince has the first format of each entry of keptRecords that format 1 lacks.
var keptSince = map[string]int{"receipts of imports": 2, "deleted sessions": 2}

// keptRecords has every kind of record: how a broker is made to store it, and how a later one proves that it still
// works. The steps run in this order. What make learns, such as a secret, reaches use through kept.notes.
// CONTRIBUTING.md says how to add one.
var keptRecords = []struct {
	name      string
	make, use func(*kept)
}{
	{"audit", func(k *kept) { k.sh("nexusd token create gone && nexusd token revoke gone") }, func(k *kept) {
		contains(k.t, k.sh("nexusd audit --action token.revoke"), "owner (local)", "gone")
	}},
	{"nodes", makeNodes, useNodes},
	{"tokens", func(k *kept) {
		k.notes["narrow token"] = k.newToken("narrow --read-only --node tag:lab --tool 'c*' --expires 876000h")
	}, func(k *kept) {
		equal(k.t, "a narrow token's tools", k.as(k.notes["narrow token"]).names(), "agentdock_context chatter counts")
		contains(k.t, k.sh("nexusd token list --json"), `"expires_at": "21`)
	}},
	{"sessions", func(k *kept) {
		session := k.at("n", "s").begin("{}")
		contains(k.t, k.at("n", "s").post(rpc("1", "resources/subscribe", `{"uri":"`+noteURI+`"}`), session...).body,
			`"result":{}`)
		k.notes["session"] = encode(session)
	}, func(k *kept) {
		k.at("n", "s").stream(http.MethodGet, "", decode[[]string](k.notes["session"])...)
		k.awaitCounts("subscribed 1, held 0, released 0")
	}},
	{"deleted sessions", func(k *kept) {
		session := k.beginSession()
		equal(k.t, "a DELETE", k.do(http.MethodDelete, "/mcp", "", session...).status, http.StatusNoContent)
		k.notes["deleted session"] = encode(session)
	}, func(k *kept) {
		equal(k.t, "a deleted session", k.sessionWorks(decode[[]string](k.notes["deleted session"])), false)
	}},
	{"owner and OAuth", makeOwner, useOwner},
	{"Recall", makeRecall, useRecall},
	{"Workflow", func(k *kept) {
		k.owns("/v1/workflow/import",
			`{"template":`+fmt.Sprintf(oldTemplate, "1.0.0", "active", "2026-01-01T00:00:00Z", "")+`}`)
		k.call("workflow_template_manage",
			`{"action":"publish","template":{"id":"rotate-logs","version":"2.0.0","title":"Wash the vehicle",`+
				`"completion_conditions":["clean"],"steps":[{"id":"a","title":"Wash","phase":"execute"}]}}`).text(k.t)
	}, func(k *kept) {
		k.answers("workflow_template_manage",
			`{"action":"get","template_id":"rotate-logs"}`, `"version":"2.0.0"`, "Wash the vehicle")
		k.answers("workflow_template_manage",
			`{"action":"get","template_id":"rotate-logs","template_version":"1.0.0"}`, `"status":"retired"`)
		contains(k.t, k.owns("/v1/workflow/import",
			`{"template":`+fmt.Sprintf(oldTemplate, "1.0.0", "active", "2026-01-01T00:00:00Z", "")+`}`), "retired here")
	}},
	{"private notes", func(k *kept) {
		k.call("private_note_manage",
			`{"action":"write","confirmed":true,"title":"Router","content":"hunter2"}`).text(k.t)
		k.owns("/v1/notes/import", importedNote)
		k.call("private_note_manage", `{"action":"delete","confirmed":true,"path":"notes/old/note.md"}`).text(k.t)
	}, func(k *kept) {
		k.answers("private_note_manage", `{"action":"search","query":"router"}`, "notes/services/router.md")
		k.answers("private_note_manage", `{"action":"read","path":"notes/services/router.md"}`, "hunter2")
		contains(k.t, k.owns("/v1/notes/import", importedNote), "kept") // its receipt says that it was deleted here
	}},
	{"vectors", makeVectors, useVectors},
	{"Evolution", func(k *kept) {
		k.owns("/v1/evolution/import", `{"record":`+oldRecord+`}`)
		k.callBack(k.as(k.notes["dock token"]), "POST /internal/recall/lifecycle/transition", keptLesson, 200)
		k.sh("nexusd plugin config evolution model=wise endpoint=http://" + keptModels + " && nexusd evolution run")
	}, func(k *kept) {
		dock := k.as(k.notes["dock token"])
		contains(k.t, k.sh("nexusd evolution show --json "+oldRecordID), `"revision": 7`)
		k.callBack(dock, "POST /internal/recall/lifecycle/query", `{"query":"briefly"}`, 200, oldRecordID)
		k.callBack(dock, "POST /internal/recall/lifecycle/transition", keptLesson, 200, `"idempotent":true`)
		contains(k.t, k.sh("nexusd evolution history --json"), `"trigger": "owner"`, `"model": "wise"`)
	}},
	{"receipts of imports", makeReceipts, useReceipts},
	{"live agents", makeLive, useLive},
	{"an installed plugin", makePlugin, usePlugin}, // last, since it leaves the broker in a migration
}

var importedNote = encode(map[string]any{"path": "notes/old/note.md", "content": []byte(oldNote)})

const keptLesson = `{"operation_id":"op_00000001","expected_revision":0,"policy_version":"v1","next_state":"active","record":` +
	`{"evolution_id":"evo_00000000000000ab","type":"runbook","statement":"Drain first.","scope":"project","project":"shop"}}`

func (k *kept) answers(tool, arguments string, parts ...string) {
	k.t.Helper()
	contains(k.t, k.call(tool, arguments).text(k.t), parts...)
}

// owns posts to one of the owner's routes.
func (k *kept) owns(path, body string) string {
	var answer any
	must(api.Client{DataDir: k.dataDir}.Do(k.t.Context(), http.MethodPost, path, strings.NewReader(body), &answer))
	return encode(answer)
}

func (k *kept) runNode() {
	server := child("s", "rich-legacy")
	config := encode(map[string]any{
		"mcpServers": map[string]any{"s": map[string]any{"command": server.Command, "env": server.Env}},
	})
	must(os.WriteFile(filepath.Join(k.home(), "mcp.json"), []byte(config), 0o600))
	k.start("agentlink run --mcp-config mcp.json")
	eventually(k.t, "a call to the node", func() bool { return k.call("counts", `{"node_id":"n"}`).succeeded() })
}

func makeNodes(k *kept) {
	k.pair("n")
	k.sh("nexusd node tag n lab")
	k.runNode()
	dock := k.newDock("dock", "--trust")
	dock.connect()
	k.notes["dock token"], k.notes["dock device"] = dock.token, dock.hello["device_id"].(string)
	k.notes["pairing code"] = decode[api.Pairing](k.sh("nexusd pair --json --trust")).Code
}

func useNodes(k *kept) {
	contains(k.t, k.names(), "counts", "task_manage") // of nodes that have not linked yet
	identity := filepath.Join(k.stateDir, "identity.json")
	must(os.WriteFile(identity,
		regexp.MustCompile(`https://127\.0\.0\.1:\d+`).ReplaceAll(value(os.ReadFile(identity)), []byte(k.url)), 0o600))
	k.runNode()
	dock := k.pairDock(k.notes["pairing code"], "late")
	k.callBack(dock.client, "POST /v1/private-notes/status", "{}", 200)
	dock.token, dock.hello["device_id"] = k.notes["dock token"], k.notes["dock device"]
	dock.connect()
	k.answers("echo", `{"node_id":"dock","say":"hello"}`, "hello")
	k.callBack(dock.client, "POST /v1/private-notes/status", "{}", 200)
}

func makeOwner(k *kept) {
	k.sh("echo " + ownerPassword + " | nexusd admin init --password-stdin")
	v := k.newVisitor()
	v.signIn(ownerPassword)
	key := html.UnescapeString(regexp.MustCompile(`name="key" value="([^"]+)"`).
		FindStringSubmatch(v.get("/console/account/second-factor").body)[1])
	secret := value(url.Parse(key)).Query().Get("secret")
	enabled := v.submit("/console/account/second-factor", "do", "enable", "key", key, "password", ownerPassword, "code",
		value(totp.GenerateCode(secret, time.Now())))
	equal(k.t, "the second factor", enabled.status, http.StatusSeeOther)
	k.notes["second factor"], k.notes["cookies"] = secret, v.cookies()
	k.notes["set-up link"] = strings.TrimPrefix(decode[owner.Link](k.sh("nexusd admin recover --json")).URL, k.url)

	a := k.register(`{"client_name":"app","redirect_uris":["` + redirectURI +
		`"],"token_endpoint_auth_method":"client_secret_post"}`)
	first := a.exchange(v.allow(a.request()), "client_secret", a.Secret)
	k.notes["app"], k.notes["app tokens"] = encode(a), encode(a.refresh(first.Refresh, "client_secret", a.Secret))
	k.notes["app without a grant"] = k.newApp("waiting").ID
}

func useOwner(k *kept) {
	cookies := []string{"Cookie", k.notes["cookies"]}
	equal(k.t, "the sign-in", k.as("").get("/console/account", cookies...).status, http.StatusOK)
	equal(k.t, "the set-up link", k.as("").get(k.notes["set-up link"]).status, http.StatusOK)
	equal(k.t, "the password alone", k.newVisitor().signIn(ownerPassword).status, http.StatusUnauthorized)
	// The present code is spent, if the data was written a moment ago.
	code := value(totp.GenerateCode(k.notes["second factor"], time.Now().Add(30*time.Second)))
	equal(k.t, "the password and a code", k.newVisitor().signIn(ownerPassword, "code", code).status,
		http.StatusSeeOther)

	a, granted := decode[app](k.notes["app"]), decode[tokens](k.notes["app tokens"])
	a.client = k.as("")
	equal(k.t, "the access token", k.opens(granted.Access), true)
	equal(k.t, "the refresh token", k.opens(a.refresh(granted.Refresh, "client_secret", a.Secret).Access), true)
	contains(k.t, a.get(app{ID: k.notes["app without a grant"]}.request(), cookies...).body, "waiting")
}

// longJournal is large enough for the value log.
var longJournal = "# Journal\n\n" + strings.Repeat("Sweep the floor. ", 100) + "\n\n## Garage\n\nOil the vehicle."

func makeRecall(k *kept) {
	k.recallEdit("create", journal, `"content":`+encode(longJournal)).text(k.t)
	k.recallEdit("append", journal, `"append":"Paint the door."`).text(k.t)
	k.recallEdit("create", "recall/pets.md", `"content":"Feed the kitten."`).text(k.t)
	k.recallEdit("delete", "recall/pets.md", `"dry_run":false`).text(k.t)
	k.callBack(k.as(k.notes["dock token"]), "POST /v1/recall", `{"content":"An idea."}`, 200)
	k.recallEdit("create", oldCard,
		`"content":"---\ncard_type: runbook\n---\n# Reload\nReload the proxy gently."`).text(k.t)
}

func useRecall(k *kept) {
	contains(k.t, k.recallRead(journal), longJournal, "Paint the door.")
	first := k.call("recall_read", `{"path":"`+journal+`","revision":1}`).text(k.t)
	equal(k.t, "the first revision", strings.Contains(first, "Oil the vehicle") && !strings.Contains(first, "Paint"),
		true)
	k.answers("recall_search", `{"query":"proxy","kind":"card"}`, oldCard)
	contains(k.t, k.recallSearch("idea"), "recall/docs/inbox/")
	k.recallEdit("undelete", "recall/pets.md", `"dry_run":false`).text(k.t)
	contains(k.t, k.recallRead("recall/pets.md"), "kitten")
	contains(k.t, k.recallEdit("append", journal, `"append":"More."`).text(k.t), `"revision":3`)
}

func makeVectors(k *kept) {
	k.sh("nexusd plugin config vector model=tiny api_key=" + vectorKey + " endpoint=http://" + keptModels +
		" && nexusd vector rebuild")
}

func useVectors(k *kept) {
	contains(k.t, k.sh("nexusd plugin config vector"), "tiny", "(secret, set)")
	eventually(k.t, "hits by meaning", func() bool {
		return strings.Contains(k.recallSearch("automobile"), "Oil the vehicle") &&
			strings.Contains(k.call("workflow_template_manage", `{"action":"match","goal":"automobile"}`).text(k.t),
				"vector:")
	})
	lacks(k.t, k.models.texts.String(), "Wash the vehicle", "Reload the proxy") // they were not embedded again
}

func (k *kept) sendAsAgent() string {
	sent := k.as(k.notes["agent key"]).do(http.MethodPost, "/api/mcp",
		toolCall("1", "send_message", `{"to":"owner","text":"It is done.","idempotency_key":"once"}`))
	return sent.body
}

func makeLive(k *kept) {
	k.notes["agent key"] = decode[struct{ Key string }](k.sh("nexusd agent create ada --json")).Key
	k.sh("nexusd plugin config live keep_days=36500 && nexusd agent create bob && nexusd chat group crew ada bob && " +
		"echo planted-value | nexusd vault set KEY --agent ada")
	k.sh("nexusd chat send ada 'Already given.'")
	contains(k.t, k.as(k.notes["agent key"]).get("/api/agents/events?wait=0").body, "Already given.")
	k.sh("nexusd chat send crew 'Still waiting.'")
	contains(k.t, k.sendAsAgent(), `"thread"`)
}

func useLive(k *kept) {
	ada := k.as(k.notes["agent key"])
	events := ada.get("/api/agents/events?wait=0").body
	contains(k.t, events, "Still waiting.", "crew")
	lacks(k.t, events, "Already given.")
	contains(k.t, ada.get("/api/agents/vault/pull/KEY").body, "planted-value")
	contains(k.t, k.sendAsAgent(), `"duplicate":true`)
	contains(k.t, k.sh("nexusd chat read ada"), "Already given.", "It is done.")
}

func makePlugin(k *kept) {
	k.sh(`printf '#!/bin/sh\nexec fixture-plugin kept\n' >kept && sed '$s/$/ stuck/' kept >stuck`)
	k.sh("nexusd plugin install kept && nexusd plugin config kept colour=green key=hush && nexusd plugin " +
		"restart workflow")
	k.notes["plugin credential"] = strings.TrimSpace(k.sh("nexusd call kept_fill"))
	k.start("nexusd plugin install stuck")
	k.broker.output.await(k.t, "stuck in the migration")
}

func usePlugin(k *kept) {
	equal(k.t, "its data and settings", k.as(k.notes["plugin credential"]).get("/kept").body,
		"[plain=open sealed=shut] {green hush} <nil>")
}
