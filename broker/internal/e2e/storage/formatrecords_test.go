package storage

import (
	"fmt"
	"html"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/pquerna/otp/totp"

	"github.com/nexusd/nexusd/broker/internal/core/user"
	"github.com/nexusd/nexusd/broker/internal/service/admin"
	"github.com/nexusd/nexusd/broker/internal/service/pluginhost"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
)

// firstFormat has the first format of each entry of recordKinds that format 1 lacks.
var firstFormat = map[string]int{
	"receipts of imports": 2, "deleted sessions": 2, "curated tools": 2, "jobs": 2,
	"charts": 2, "notices": 2, "vaults": 2, "guards": 2, "an interrupted move": 2, "users": 2,
	"single sign-on": 2,
}

// recordKinds has every kind of record: how a broker is made to store it, and how a later one proves that it still
// works. The steps run in this order. What make learns, such as a secret, reaches use through archivedBroker.secrets.
// CONTRIBUTING.md says how to add one.
var recordKinds = []struct {
	name      string
	make, use func(*archivedBroker)
}{
	{"audit",
		func(d *archivedBroker) { d.Sh("nexusd token create gone && nexusd token revoke gone") },
		func(d *archivedBroker) {
			check.Contains(d.T, d.Sh("nexusd audit --action token.revoke"), "owner (local)", "gone")
		}},
	{"charts", makeCharts, useCharts},
	{"nodes", makeNodes, useNodes},
	{"tokens", func(d *archivedBroker) {
		d.secrets["narrow token"] = d.NewToken("narrow --read-only --node tag:lab --tool 'c*' --expires 876000h")
	}, func(d *archivedBroker) {
		check.Equal(d.T, "a narrow token's tools",
			d.WithToken(d.secrets["narrow token"]).ToolNames(), "agentdock_context chatter counts")
		check.Contains(d.T, d.Sh("nexusd token list --json"), `"expires_at": "21`)
	}},
	{"curated tools", makeCuration, useCuration},
	{"sessions", func(d *archivedBroker) {
		session := d.AtServer("n", "s").Initialize("{}")
		check.Contains(d.T, d.AtServer("n", "s").PostMCP(
			testbed.RPC("1", "resources/subscribe", `{"uri":"`+mock.NoteURI+`"}`), session...).Body, `"result":{}`)
		d.secrets["session"] = must.Encode(session)
	}, func(d *archivedBroker) {
		d.AtServer("n", "s").OpenStream(http.MethodGet, "", must.Decode[[]string](d.secrets["session"])...)
		d.AwaitCounts("subscribed 1, held 0, released 0")
	}},
	{"deleted sessions", func(d *archivedBroker) {
		session := d.NewSession()
		check.Equal(d.T, "a DELETE", d.Do(http.MethodDelete, "/mcp", "", session...).Status, http.StatusNoContent)
		d.secrets["deleted session"] = must.Encode(session)
	}, func(d *archivedBroker) {
		check.Equal(d.T,
			"a deleted session", d.SessionWorks(must.Decode[[]string](d.secrets["deleted session"])), false)
	}},
	{"owner and OAuth", makeOwner, useOwner},
	{"Recall", makeRecall, useRecall},
	{"Workflow", func(d *archivedBroker) {
		d.postAsOwner("/v1/workflow/import",
			`{"template":`+fmt.Sprintf(oldTemplate, "1.0.0", "active", "2026-01-01T00:00:00Z", "")+`}`)
		d.Call("workflow_template_manage",
			`{"action":"publish","template":{"id":"rotate-logs","version":"2.0.0","title":"Wash the vehicle",`+
				`"completion_conditions":["clean"],"steps":[{"id":"a","title":"Wash","phase":"execute"}]}}`).Text(d.T)
	}, func(d *archivedBroker) {
		d.checkCall("workflow_template_manage",
			`{"action":"get","template_id":"rotate-logs"}`, `"version":"2.0.0"`, "Wash the vehicle")
		d.checkCall("workflow_template_manage",
			`{"action":"get","template_id":"rotate-logs","template_version":"1.0.0"}`, `"status":"retired"`)
		check.Contains(d.T, d.postAsOwner("/v1/workflow/import",
			`{"template":`+fmt.Sprintf(oldTemplate, "1.0.0", "active", "2026-01-01T00:00:00Z", "")+`}`), "retired here")
	}},
	{"private notes", func(d *archivedBroker) {
		d.Call("private_note_manage",
			`{"action":"write","confirmed":true,"title":"Router","content":"hunter2"}`).Text(d.T)
		d.postAsOwner("/v1/notes/import", importedNote)
		d.Call("private_note_manage", `{"action":"delete","confirmed":true,"path":"notes/old/note.md"}`).Text(d.T)
	}, func(d *archivedBroker) {
		d.checkCall("private_note_manage", `{"action":"search","query":"router"}`, "notes/services/router.md")
		d.checkCall("private_note_manage", `{"action":"read","path":"notes/services/router.md"}`, "hunter2")
		// its receipt says that it was deleted here
		check.Contains(d.T, d.postAsOwner("/v1/notes/import", importedNote), "kept")
	}},
	{"vectors", makeVectors, useVectors},
	{"Evolution", func(d *archivedBroker) {
		d.postAsOwner("/v1/evolution/import", `{"record":`+oldRecord+`}`)
		d.Callback(d.WithToken(d.secrets["dock token"]),
			"POST /internal/recall/lifecycle/transition", lessonTransition, 200)
		d.Sh("nexusd plugin config evolution model=wise endpoint=http://" +
			embeddingsAddress + " && nexusd evolution run")
	}, func(d *archivedBroker) {
		ad := d.WithToken(d.secrets["dock token"])
		check.Contains(d.T, d.Sh("nexusd evolution show --json "+oldRecordID), `"revision": 7`)
		d.Callback(ad, "POST /internal/recall/lifecycle/query", `{"query":"briefly"}`, 200, oldRecordID)
		d.Callback(ad, "POST /internal/recall/lifecycle/transition", lessonTransition, 200, `"idempotent":true`)
		check.Contains(d.T, d.Sh("nexusd evolution history --json"), `"trigger": "owner"`, `"model": "wise"`)
	}},
	{"receipts of imports", makeReceipts, useReceipts},
	{"vaults", makeVaults, useVaults},
	{"live agents", makeLive, useLive},
	{"jobs", makeJobs, useJobs},
	{"notices", makeNotices, useNotices},
	{"guards", makeGuards, useGuards},
	{"users", makeUsers, useUsers},
	{"single sign-on", makeSSO, useSSO},
	{"an interrupted move", makeMove, useMove},
	{"an installed plugin", makePlugin, usePlugin}, // last, since it leaves the broker in a migration
}

var importedNote = must.Encode(map[string]any{"path": "notes/old/note.md", "content": []byte(oldNote)})

const lessonTransition = `{"operation_id":"op_00000001","expected_revision":0,"policy_version":"v1",` +
	`"next_state":"active","record":` +
	`{"evolution_id":"evo_00000000000000ab","type":"runbook","statement":"Drain first.","scope":"project",` +
	`"project":"shop"}}`

func (d *archivedBroker) checkCall(tool, arguments string, parts ...string) {
	d.T.Helper()
	check.Contains(d.T, d.Call(tool, arguments).Text(d.T), parts...)
}

// postAsOwner posts to one of the owner's routes.
func (d *archivedBroker) postAsOwner(path, body string) string {
	var answer any
	must.Do(api.Client{DataDir: d.DataDir}.Do(d.T.Context(), http.MethodPost, path, strings.NewReader(body), &answer))
	return must.Encode(answer)
}

func (d *archivedBroker) runNode() {
	server := mock.StdioServer("s", "full-legacy")
	config := must.Encode(map[string]any{
		"mcpServers": map[string]any{"s": map[string]any{"command": server.Command, "env": server.Env}},
	})
	d.WriteFile("mcp.json", config)
	d.Start("agentlink run --mcp-config mcp.json")
	check.Eventually(d.T, "a call to the node", func() bool { return d.Call("counts", `{"node_id":"n"}`).Succeeded() })
}

func makeNodes(d *archivedBroker) {
	d.Pair("n")
	d.Sh("nexusd node tag n lab")
	d.runNode()
	ad := d.NewAgentDock("dock", "--trust")
	ad.Connect()
	d.secrets["dock token"] = ad.Token
	d.secrets["dock device"] = ad.Hello["device_id"].(string)
	d.secrets["pairing code"] = must.Decode[admin.Pairing](d.Sh("nexusd pair --json --trust")).Code
}

func useNodes(d *archivedBroker) {
	check.Contains(d.T, d.ToolNames(), "counts", "task_manage") // of nodes that have not linked yet
	identity := filepath.Join(d.StateDir, "identity.json")
	must.Do(os.WriteFile(identity,
		regexp.MustCompile(`https://127\.0\.0\.1:\d+`).ReplaceAll(must.Get(os.ReadFile(identity)), []byte(d.URL)),
		0o600))
	d.runNode()
	ad := d.PairAgentDock(d.secrets["pairing code"], "late")
	d.Callback(ad.Client, "POST /v1/private-notes/status", "{}", 200)
	ad.Token = d.secrets["dock token"]
	ad.Hello["device_id"] = d.secrets["dock device"]
	ad.Connect()
	d.checkCall("echo", `{"node_id":"dock","say":"hello"}`, "hello")
	d.Callback(ad.Client, "POST /v1/private-notes/status", "{}", 200)
}

func makeCuration(d *archivedBroker) {
	d.secrets["compact token"] = d.NewToken("brief --list compact --tool ask --tool recall_search")
	d.Sh("nexusd tool rename ask cross_examine && nexusd tool describe cross_examine 'Asks me.' && " +
		"nexusd tool feature cross_examine && nexusd tool feature recall_search && nexusd tool hide sample")
}

func useCuration(d *archivedBroker) {
	brief := d.WithToken(d.secrets["compact token"])
	check.Equal(d.T, "a compact list", brief.ToolNames(), "agentdock_context recall_search cross_examine")
	check.Contains(d.T, brief.ListTools(), "Asks me.")
	check.Contains(d.T, d.Call("sample", `{"node_id":"n"}`).Body, "UNKNOWN_TOOL")
}

func makeOwner(d *archivedBroker) {
	web := d.SignInOwner()
	key := html.UnescapeString(regexp.MustCompile(`name="key" value="([^"]+)"`).
		FindStringSubmatch(web.Get("/console/account/second-factor").Body)[1])
	secret := must.Get(url.Parse(key)).Query().Get("secret")
	enabled := web.Submit("/console/account/second-factor", "do", "enable",
		"key", key, "password", testbed.OwnerPassword, "code", must.Get(totp.GenerateCode(secret, time.Now())))
	check.Equal(d.T, "the second factor", enabled.Status, http.StatusSeeOther)
	d.secrets["second factor"] = secret
	d.secrets["cookies"] = web.Cookies()
	d.secrets["set-up link"] = strings.TrimPrefix(must.Decode[user.Link](d.Sh("nexusd admin recover --json")).URL,
		d.URL)

	app := d.RegisterOAuthClient(`{"client_name":"app","redirect_uris":["` + testbed.RedirectURI +
		`"],"token_endpoint_auth_method":"client_secret_post"}`)
	first := app.Exchange(web.Consent(app.AuthorizeURL()), "client_secret", app.Secret)
	d.secrets["app"] = must.Encode(app)
	d.secrets["app tokens"] = must.Encode(app.Refresh(first.Refresh, "client_secret", app.Secret))
	d.secrets["app without a grant"] = d.NewOAuthClient("waiting").ID
}

func useOwner(d *archivedBroker) {
	cookies := []string{"Cookie", d.secrets["cookies"]}
	check.Equal(d.T, "the sign-in", d.WithToken("").Get("/console/account", cookies...).Status, http.StatusOK)
	check.Equal(d.T, "the set-up link", d.WithToken("").Get(d.secrets["set-up link"]).Status, http.StatusOK)
	check.Equal(d.T,
		"the password alone", d.NewWebClient().SignIn(testbed.OwnerPassword).Status, http.StatusUnauthorized)
	// The present code is spent, if the data was written a moment ago.
	code := must.Get(totp.GenerateCode(d.secrets["second factor"], time.Now().Add(30*time.Second)))
	check.Equal(d.T, "the password and a code", d.NewWebClient().SignIn(testbed.OwnerPassword, "code", code).Status,
		http.StatusSeeOther)

	app := must.Decode[testbed.OAuthClient](d.secrets["app"])
	granted := must.Decode[testbed.Tokens](d.secrets["app tokens"])
	app.Client = d.WithToken("")
	check.Equal(d.T, "the access token", d.Accepts(granted.Access), true)
	check.Equal(d.T,
		"the refresh token", d.Accepts(app.Refresh(granted.Refresh, "client_secret", app.Secret).Access), true)
	check.Contains(d.T,
		app.Get(testbed.OAuthClient{ID: d.secrets["app without a grant"]}.AuthorizeURL(), cookies...).Body, "waiting")
}

// longJournal is large enough for the value log.
var longJournal = "# Journal\n\n" + strings.Repeat("Sweep the floor. ", 100) + "\n\n## Garage\n\nOil the vehicle."

func makeRecall(d *archivedBroker) {
	d.RecallEdit("create", testbed.Journal, `"content":`+must.Encode(longJournal)).Text(d.T)
	d.RecallEdit("append", testbed.Journal, `"append":"Paint the door."`).Text(d.T)
	d.RecallEdit("create", "recall/pets.md", `"content":"Feed the kitten."`).Text(d.T)
	d.RecallEdit("delete", "recall/pets.md", `"dry_run":false`).Text(d.T)
	d.Callback(d.WithToken(d.secrets["dock token"]), "POST /v1/recall", `{"content":"An idea."}`, 200)
	d.RecallEdit("create", oldCard,
		`"content":"---\ncard_type: runbook\n---\n# Reload\nReload the proxy gently."`).Text(d.T)
}

func useRecall(d *archivedBroker) {
	check.Contains(d.T, d.RecallRead(testbed.Journal), longJournal, "Paint the door.")
	first := d.Call("recall_read", `{"path":"`+testbed.Journal+`","revision":1}`).Text(d.T)
	check.Equal(d.T,
		"the first revision", strings.Contains(first, "Oil the vehicle") && !strings.Contains(first, "Paint"), true)
	d.checkCall("recall_search", `{"query":"proxy","kind":"card"}`, oldCard)
	check.Contains(d.T, d.RecallSearch("idea"), "recall/docs/inbox/")
	d.RecallEdit("undelete", "recall/pets.md", `"dry_run":false`).Text(d.T)
	check.Contains(d.T, d.RecallRead("recall/pets.md"), "kitten")
	check.Contains(d.T, d.RecallEdit("append", testbed.Journal, `"append":"More."`).Text(d.T), `"revision":3`)
}

func makeVectors(d *archivedBroker) {
	d.Sh("nexusd plugin config vector model=tiny api_key=sk-vector-0123456789abcdef endpoint=http://" +
		embeddingsAddress + " && nexusd vector rebuild")
}

func useVectors(d *archivedBroker) {
	check.Contains(d.T, d.Sh("nexusd plugin config vector"), "tiny", "(secret, set)")
	check.Eventually(d.T, "hits by meaning", func() bool {
		return strings.Contains(d.RecallSearch("automobile"), "Oil the vehicle") &&
			strings.Contains(d.Call("workflow_template_manage", `{"action":"match","goal":"automobile"}`).Text(d.T),
				"vector:")
	})
	// they were not embedded again
	check.Lacks(d.T, d.embeddings.Texts.String(), "Wash the vehicle", "Reload the proxy")
}

func (d *archivedBroker) sendAsAgent() string {
	sent := d.WithToken(d.secrets["agent key"]).Do(http.MethodPost, "/api/mcp",
		testbed.ToolCall("1", "send_message", `{"to":"owner","text":"It is done.","idempotency_key":"once"}`))
	return sent.Body
}

func makeLive(d *archivedBroker) {
	d.secrets["agent key"] = must.Decode[struct{ Key string }](d.Sh("nexusd agent create ada --json")).Key
	d.Sh("nexusd plugin config live keep_days=36500 && nexusd agent create bob && nexusd chat group crew ada bob && " +
		"echo planted-value | nexusd vault set KEY --agent ada")
	d.Sh("nexusd chat send ada 'Already given.'")
	check.Contains(d.T, d.WithToken(d.secrets["agent key"]).Get("/api/agents/events?wait=0").Body, "Already given.")
	d.Sh("nexusd chat send crew 'Still waiting.'")
	check.Contains(d.T, d.sendAsAgent(), `"thread"`)
}

func useLive(d *archivedBroker) {
	ada := d.WithToken(d.secrets["agent key"])
	events := ada.Get("/api/agents/events?wait=0").Body
	check.Contains(d.T, events, "Still waiting.", "crew")
	check.Lacks(d.T, events, "Already given.")
	check.Contains(d.T, ada.Get("/api/agents/vault/pull/KEY").Body, "planted-value")
	check.Contains(d.T, d.sendAsAgent(), `"duplicate":true`)
	check.Contains(d.T, d.Sh("nexusd chat read ada"), "Already given.", "It is done.")
}

// makeGuards disables the plugin, whose declaration is free to change.
func makeGuards(d *archivedBroker) {
	d.WriteFile("gate", "#!/bin/sh\nexec fixture-plugin '"+`{"Name":"gate","Guards":[{"Name":"a"},{"Name":"b"}]}'`)
	d.Sh("nexusd plugin install gate && nexusd guard order gate.b && " +
		"nexusd guard edit gate.b --timeout 7s --on-failure allow && nexusd plugin disable gate")
}

func useGuards(d *archivedBroker) {
	guards := must.Decode[[]pluginhost.GuardPolicy](d.Sh("nexusd guard list --json"))
	check.Equal(d.T, "their order and policies", fmt.Sprint(guards), "[{gate.b allow 7000} {gate.a refuse 5000}]")
}

func makePlugin(d *archivedBroker) {
	d.Sh(`printf '#!/bin/sh\nexec fixture-plugin kept per-user\n' >kept && sed '$s/$/ stuck/' kept >stuck`)
	d.Sh("nexusd plugin install kept && nexusd plugin config kept colour=green key=hush && nexusd plugin " +
		"restart workflow")
	d.secrets["plugin credential"] = strings.TrimSpace(d.Sh("nexusd call kept_fill"))
	d.Start("nexusd plugin install stuck")
	d.Process.Output.Await(d.T, "stuck in the migration")
}

func usePlugin(d *archivedBroker) {
	check.Equal(d.T, "its data and settings", d.WithToken(d.secrets["plugin credential"]).Get("/kept").Body,
		"[plain=open sealed=shut] {green hush} <nil>")
	if d.format >= firstFormat["users"] {
		d.WithToken(d.secrets["plugin credential"]).Get("/kept?user="+d.secrets["member"]).
			Contains(d.T, http.StatusOK, "[plain=open sealed=shut]")
	}
}

// makeCharts stops the broker, which saves them at once.
func makeCharts(d *archivedBroker) {
	d.Call("fleet_tools", "{}").Text(d.T)
	d.Process.Stop(syscall.SIGTERM)
	d.StartBroker()
}

func useCharts(d *archivedBroker) {
	catalog := must.Decode[[]admin.ToolInfo](d.Sh("nexusd tool list --json"))
	at := slices.IndexFunc(catalog, func(tool admin.ToolInfo) bool { return tool.Name == "fleet_tools" })
	check.Equal(d.T, "a tool's calls are remembered", catalog[at].Calls > 0, true)
}
