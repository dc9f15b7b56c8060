package agentdock

import (
	"io"
	"net/http"
	"regexp"
	"strings"
	"testing"

	"github.com/nexusd/nexusd/broker/internal/service/admin"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

func TestCallbacksOfRecall(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	ad := d.NewAgentDock("dock", "--trust").Client
	const (
		path    = "recall/docs/ops/tls 100% é?.md"
		escaped = "/v1/recall/recall/docs/ops/tls%20100%25%20%C3%A9%3F.md"
		write   = `{"path":"` + path +
			`","content":"# TLS\n\nRenew the certificate.","type":"fact","scope":"ops","tags":["tls","acme"]`
		card = "recall/managed/cards/web/active/runbook/renew.md"
	)
	d.Callback(ad, "POST /v1/recall/preview", write+`,"confirmed":true}`, 200,
		`"proposed_content":"---\ntype: fact\n`, `"dry_run":true`, `"overwrite":false`, `"confirmed":true`, path)
	d.Callback(ad, "GET "+escaped, "", 404, `"message"`)
	d.Callback(ad, "POST /v1/recall", write+`}`, 400, "CONFIRMATION_REQUIRED")
	d.Callback(ad, "POST /v1/recall", write+`,"overwrite":true}`, 400, "CONFIRMATION_REQUIRED")
	d.Callback(ad, "POST /v1/recall", write+`,"confirmed":true}`, 200, `"recall":{`, `"content":"---`)
	d.Callback(ad, "POST /v1/recall", write+`,"confirmed":true}`, 409)
	d.Callback(ad, "POST /v1/recall", write+`,"confirmed":true,"overwrite":true}`, 200)
	d.Callback(ad, "GET "+escaped, "", 200, `"content":"---`, `"body":"# TLS`, `"scope":"ops"`, `"size_bytes"`,
		`"author":"dock"`)
	d.Callback(ad, "POST /v1/recall", `{"content":"An idea."}`, 200, `"path":"recall/docs/inbox/`)
	d.Callback(ad, "POST /v1/recall", `{"content":"x","scope":"galaxy"}`, 200, `"scope":"global"`)
	d.Callback(ad, "POST /v1/recall", `{"path":"`+card+
		`","type":"recall-card","confirmed":true,"content":"---\ncard_type: runbook\n---\n# Renew\nRenew early."}`, 200)

	check.Lacks(t,
		d.Callback(ad, "POST /v1/recall/search", `{"query":"renew","max_results":8,"prefix":"recall/managed/cards"}`,
			200, card, `"title":"Renew"`, `"count":1`), path)
	check.Lacks(t, d.Callback(ad, "POST /v1/recall/search",
		`{"query":"renew","exclude_prefix":"recall/managed/cards"}`, 200, path, `"snippet"`), card)
	d.Callback(ad, "GET /v1/recall?prefix=recall/managed&max_entries=1", "", 200,
		`"path":"recall/managed/cards"`, `"type":"directory"`, `"count":1`)
	d.Callback(ad, "GET /v1/recall", "", 200, `"entries":[`, `"type":"file"`, card)
	check.Lacks(t, d.Callback(ad, "POST /v1/recall/context-index", `{"project":"agentdock","max_bytes":3000}`, 200,
		`"kind":"card"`, `"card_type":"runbook"`, `"tags":["acme","tls"]`, `"truncated":false`,
		`"project":"agentdock"`), "inbox")
	d.Callback(ad, "POST /v1/recall/context-index", `{"max_bytes":10}`, 200, `"items":[]`, `"omitted_count":2`)

	d.Callback(ad, "DELETE "+escaped, "", 400, "CONFIRMATION_REQUIRED")
	d.Callback(ad, "DELETE "+escaped+"?confirmed=true", "", 200, path)
	d.Callback(ad, "GET "+escaped, "", 404)
	d.Callback(ad, "GET /v1/embeddings/status", "", 200, `"enabled":false`, `"configured":false`)
	d.Callback(ad, "POST /v1/embeddings/reindex", `{}`, 503, "EMBEDDING_DISABLED")

	for _, request := range []string{
		"GET /v1/recall/recall//a.md", "GET /v1/recall/recall/../profile.md", "PATCH /v1/recall/profile.md",
		"GET /v1/workflow-templates/",
	} {
		d.Callback(ad, request, "", 404, "No route")
	}
	d.Callback(ad, "GET /v1/recall/export", "", 400, "INVALID_PATH")
}

const templateBody = `{"template":{"id":"logs","version":"1.0.0","title":"Rotate logs","status":"",` +
	`"published_at":null,"match":{"keywords":["logs"],"type":"ops"},` +
	`"completion_conditions":["Done"],"steps":[{"id":"run","title":"Run","phase":"execute"}]}}`

func TestCallbacksOfWorkflowAndNotes(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	ad := d.NewAgentDock("dock", "--trust").Client
	const (
		templates = " /v1/workflow-templates"
		notes     = "POST /v1/private-notes"
	)
	d.Callback(ad, "POST"+templates+"/publish", `{"template":{"id":"logs"}}`, 400, "INVALID_WORKFLOW_TEMPLATE")
	d.Callback(ad, "POST"+templates+"/publish", templateBody, 200, `"template":{`, `"template_summary":{`)
	d.Callback(ad, "POST"+templates+"/publish", templateBody, 409, "WORKFLOW_VERSION_IMMUTABLE")
	d.Callback(ad, "GET"+templates+"?status=active", "", 200,
		`"items":[{"id":"logs","version":"1.0.0"`, `"templates":[{"id":"logs"`, `"count":1`)
	check.Lacks(t, d.Callback(ad, "GET"+templates+"/logs/1.0.0", "", 200, `"template":{`, `"status":"active"`),
		"retired_at")
	d.Callback(ad, "GET"+templates+"/logs/2", "", 404, "WORKFLOW_TEMPLATE_NOT_FOUND")
	d.Callback(ad, "POST"+templates+"/match",
		`{"goal":"rotate logs","device":"","type":"ops"}`, 200, `"action":"match"`, `"recommended":"use_template"`)
	d.Callback(ad, "GET"+templates+"/vector-index", "", 200, `"available":false`,
		`"vector_index_status":"not_configured"`)
	d.Callback(ad, "POST"+templates+"/logs/1.0.0/retire", `{}`, 200, `"template":{`, `"status":"retired"`)
	d.Callback(ad, "POST"+templates+"/logs/1.0.0/retire", `{}`, 400, "WORKFLOW_TEMPLATE_NOT_ACTIVE")

	const (
		note = `{"title":"Router","content":"hunter2"`
		at   = `{"path":"notes/services/router.md"`
	)
	d.Callback(ad, notes+"/maintenance", `{"action":"init"}`, 200, `"recipient":"age1`, `"identity_created":true`)
	d.Callback(ad, notes+"/write", note+`}`, 400, "CONFIRMATION_REQUIRED")
	d.Callback(ad, notes+"/write", note+`,"confirmed":true}`, 200, `"written":true`, `"root"`)
	d.Callback(ad, notes+"/write", note+`,"confirmed":true}`, 409, "PRIVATE_NOTE_EXISTS")
	check.Lacks(t, d.Callback(ad, notes+"/search", `{"query":"router"}`, 200, `"count":1`, `"metadata_only":true`),
		"hunter2")
	d.Callback(ad, notes+"/read", at+`}`, 200, "hunter2", `"truncated":false`)
	d.Callback(ad, notes+"/status", `{"action":"list"}`, 200, `"notes":[{`, `"encrypted_backup_ok":true`)
	d.Callback(ad, notes+"/delete", at+`,"confirmed":true}`, 200, `"deleted_encrypted":true`)
	d.Callback(ad, notes+"/read", at+`}`, 404, "PRIVATE_NOTE_NOT_FOUND")
}

const profileBody = `{"path":"profile.md","content":"Ada","confirmed":true,"overwrite":true}`

func TestCallbacksFollowEachNodesGrants(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	pairing := must.Decode[admin.Pairing](d.Sh("nexusd pair --json"))
	check.Equal(t, "the command", pairing.AgentDockCommand,
		"agentdock nexus pair --endpoint "+pairing.Endpoint+" --code "+pairing.Code)
	check.Contains(t, d.Sh("nexusd pair --trust"), "agentdock nexus pair --endpoint", "notes.private, recall.write")
	ad := d.PairAgentDock(pairing.Code, "dock").Client
	other := d.NewAgentDock("other", "").Client
	d.Callback(ad, "POST /v1/recall", `{"content":"An idea."}`, 200)
	d.Callback(ad, "GET /v1/workflow-templates", "", 200)

	for _, call := range []struct {
		request, body string
		granted       int
	}{
		{"POST /v1/recall", profileBody, 200}, {"POST /v1/embeddings/reindex", "{}", 503},
		{"POST /v1/workflow-templates/publish", templateBody, 200}, {"POST /v1/private-notes/status", "{}", 200},
	} {
		command := regexp.MustCompile(`nexusd node allow [^"]+`).
			FindString(d.Callback(ad, call.request, call.body, 403))
		d.Sh(command)
		d.Callback(ad, call.request, call.body, call.granted)
		d.Callback(other, call.request, call.body, 403)
		d.Sh(command + " --remove")
		d.Callback(ad, call.request, call.body, 403)
	}
	check.Contains(t, d.Sh("nexusd audit --json"),
		`"allow recall.write"`, `"disallow recall.write"`, `"workflow.publish"`)

	d.Sh("nexusd node allow dock --all")
	d.CrashAndRestart()
	ad = d.WithToken(ad.Token)
	check.Contains(t, d.Sh("nexusd node list"), "notes.private,recall.reindex,recall.write,workflow.write")
	d.Callback(ad, "POST /v1/recall", profileBody, 200)
	d.Sh("nexusd node allow dock --all --remove")
	d.NewAgentlinkDevice("link")
	check.Lacks(t, d.Sh("nexusd node list"), "recall.write")
	check.Contains(t, d.ShFails("nexusd node allow link recall.write"), "makes no call-backs")
	check.Contains(t, d.ShFails("nexusd node allow dock recall.wrote"), "They offer: notes.private, recall.write")
	check.Contains(t, d.ShFails("nexusd node allow dock"), "--all")
	check.Contains(t, d.ShFails("nexusd token create t --permission recall.reindex"), "means nothing to a token")

	d.Sh("nexusd node disable dock")
	d.Callback(ad, "GET /v1/recall", "", 401)
	d.Sh("nexusd node enable dock")
	d.Callback(ad, "GET /v1/recall", "", 200)
	d.Sh("nexusd node remove dock")
	d.Callback(ad, "GET /v1/recall", "", 401)
}

func TestCallbacksUnderWayEndWithTheirGrant(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	for name, command := range map[string]string{
		"a": "allow a recall.write --remove", "b": "disable b", "c": "remove c",
	} {
		ad := d.NewAgentDock(name, "--trust").Client
		body, rest := io.Pipe()
		request := must.Get(http.NewRequestWithContext(t.Context(), http.MethodPost, ad.URL+"/v1/recall", body))
		request.Header.Set("Authorization", "Bearer "+ad.Token)
		status := testbed.Async(func() int {
			resp, err := ad.HTTP.Do(request)
			if err != nil {
				return 0
			}
			defer resp.Body.Close()
			return resp.StatusCode
		})
		// This is more than the buffers on the way hold, so the request has been admitted.
		must.Get(io.WriteString(rest, strings.Repeat(" ", 12<<20)))
		d.Sh("nexusd node " + command)
		_, _ = io.WriteString(rest, profileBody) // the broker may have hung up
		must.Do(rest.Close())
		check.Equal(t, command+" ends the write", check.Receive(t, status) != http.StatusOK, true)
	}
	d.Callback(d.NewAgentDock("reader", "").Client, "GET /v1/recall/profile.md", "", 404)
}
