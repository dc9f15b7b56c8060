package e2e

import (
	"encoding/json"
	"io"
	"net/http"
	"regexp"
	"strings"
	"testing"

	"github.com/nexusd/nexusd/broker/internal/transport/api"
	"github.com/nexusd/nexusd/internal/wire"
)

// newAgentlinkDevice returns a client with the device token of an agentlink that was paired with trust.
func (h *hub) newAgentlinkDevice(name string) client {
	request := wire.PairRequest{
		Code: decode[api.Pairing](h.sh("nexusd pair --json --trust")).Code, DeviceID: "device_" + name, Name: name,
		Kind: wire.NodeKind,
	}
	token := decode[wire.PairResponse](h.as("").do(http.MethodPost, "/v1/nodes/pair", encode(request)).body).DeviceToken
	equal(h.t, "agentlink has paired", token != "", true)
	return h.as(token)
}

// callBack checks the status, that the answer is a JSON object, and that it holds these parts.
func (h *hub) callBack(dock client, request, body string, status int, parts ...string) string {
	h.t.Helper()
	method, target, _ := strings.Cut(request, " ")
	resp := dock.do(method, target, body, "Accept", "application/json")
	must(resp.err)
	equal(h.t, request+" "+body+": "+resp.body, resp.status, status)
	equal(h.t, request+" answers with an object", json.Unmarshal([]byte(resp.body), &map[string]any{}), nil)
	contains(h.t, resp.body, parts...)
	return resp.body
}

func TestCallbacksOfRecall(t *testing.T) {
	t.Parallel()
	h := newHub(t)
	dock := h.newDock("dock", "--trust").client
	const (
		path, escaped = "recall/docs/ops/tls 100% é?.md", "/v1/recall/recall/docs/ops/tls%20100%25%20%C3%A9%3F.md"
		write         = `{"path":"` + path +
			`","content":"# TLS\n\nRenew the certificate.","type":"fact","scope":"ops","tags":["tls","acme"]`
		card = "recall/managed/cards/web/active/runbook/renew.md"
	)
	h.callBack(dock, "POST /v1/recall/preview", write+`,"confirmed":true}`, 200,
		`"proposed_content":"---\ntype: fact\n`, `"dry_run":true`, `"overwrite":false`, `"confirmed":true`, path)
	h.callBack(dock, "GET "+escaped, "", 404, `"message"`)
	h.callBack(dock, "POST /v1/recall", write+`}`, 400, "CONFIRMATION_REQUIRED")
	h.callBack(dock, "POST /v1/recall", write+`,"overwrite":true}`, 400, "CONFIRMATION_REQUIRED")
	h.callBack(dock, "POST /v1/recall", write+`,"confirmed":true}`, 200, `"recall":{`, `"content":"---`)
	h.callBack(dock, "POST /v1/recall", write+`,"confirmed":true}`, 409)
	h.callBack(dock, "POST /v1/recall", write+`,"confirmed":true,"overwrite":true}`, 200)
	h.callBack(dock, "GET "+escaped, "", 200, `"content":"---`, `"body":"# TLS`, `"scope":"ops"`, `"size_bytes"`,
		`"author":"dock"`)
	h.callBack(dock, "POST /v1/recall", `{"content":"An idea."}`, 200, `"path":"recall/docs/inbox/`)
	h.callBack(dock, "POST /v1/recall", `{"content":"x","scope":"galaxy"}`, 200, `"scope":"global"`)
	h.callBack(dock, "POST /v1/recall", `{"path":"`+card+
		`","type":"recall-card","confirmed":true,"content":"---\ncard_type: runbook\n---\n# Renew\nRenew early."}`, 200)

	lacks(t,
		h.callBack(dock, "POST /v1/recall/search", `{"query":"renew","max_results":8,"prefix":"recall/managed/cards"}`,
			200, card, `"title":"Renew"`, `"count":1`), path)
	lacks(t, h.callBack(dock, "POST /v1/recall/search",
		`{"query":"renew","exclude_prefix":"recall/managed/cards"}`, 200, path, `"snippet"`), card)
	h.callBack(dock, "GET /v1/recall?prefix=recall/managed&max_entries=1", "", 200,
		`"path":"recall/managed/cards"`, `"type":"directory"`, `"count":1`)
	h.callBack(dock, "GET /v1/recall", "", 200, `"entries":[`, `"type":"file"`, card)
	lacks(t, h.callBack(dock, "POST /v1/recall/context-index", `{"project":"agentdock","max_bytes":3000}`, 200,
		`"kind":"card"`, `"card_type":"runbook"`, `"tags":["acme","tls"]`, `"truncated":false`,
		`"project":"agentdock"`), "inbox")
	h.callBack(dock, "POST /v1/recall/context-index", `{"max_bytes":10}`, 200, `"items":[]`, `"omitted_count":2`)

	h.callBack(dock, "DELETE "+escaped, "", 400, "CONFIRMATION_REQUIRED")
	h.callBack(dock, "DELETE "+escaped+"?confirmed=true", "", 200, path)
	h.callBack(dock, "GET "+escaped, "", 404)
	h.callBack(dock, "GET /v1/embeddings/status", "", 200, `"enabled":false`, `"configured":false`)
	h.callBack(dock, "POST /v1/embeddings/reindex", `{}`, 503, "EMBEDDING_DISABLED")

	for _, request := range []string{
		"GET /v1/recall/recall//a.md", "GET /v1/recall/recall/../profile.md", "PATCH /v1/recall/profile.md",
		"GET /v1/workflow-templates/",
	} {
		h.callBack(dock, request, "", 404, "No route")
	}
	h.callBack(dock, "GET /v1/recall/export", "", 400, "INVALID_PATH")
}

const dockTemplate = `{"template":{"id":"logs","version":"1.0.0","title":"Rotate logs","status":"","published_at":null,"match":{"keywords":["logs"],"type":"ops"},` +
	`"completion_conditions":["Done"],"steps":[{"id":"run","title":"Run","phase":"execute"}]}}`

func TestCallbacksOfWorkflowAndNotes(t *testing.T) {
	t.Parallel()
	h := newHub(t)
	dock := h.newDock("dock", "--trust").client
	const templates, notes = " /v1/workflow-templates", "POST /v1/private-notes"
	h.callBack(dock, "POST"+templates+"/publish", `{"template":{"id":"logs"}}`, 400, "INVALID_WORKFLOW_TEMPLATE")
	h.callBack(dock, "POST"+templates+"/publish", dockTemplate, 200, `"template":{`, `"template_summary":{`)
	h.callBack(dock, "POST"+templates+"/publish", dockTemplate, 409, "WORKFLOW_VERSION_IMMUTABLE")
	h.callBack(dock, "GET"+templates+"?status=active", "", 200,
		`"items":[{"id":"logs","version":"1.0.0"`, `"templates":[{"id":"logs"`, `"count":1`)
	lacks(t, h.callBack(dock, "GET"+templates+"/logs/1.0.0", "", 200, `"template":{`, `"status":"active"`),
		"retired_at")
	h.callBack(dock, "GET"+templates+"/logs/2", "", 404, "WORKFLOW_TEMPLATE_NOT_FOUND")
	h.callBack(dock, "POST"+templates+"/match",
		`{"goal":"rotate logs","device":"","type":"ops"}`, 200, `"action":"match"`, `"recommended":"use_template"`)
	h.callBack(dock, "GET"+templates+"/vector-index", "", 200, `"available":false`,
		`"vector_index_status":"not_configured"`)
	h.callBack(dock, "POST"+templates+"/logs/1.0.0/retire", `{}`, 200, `"template":{`, `"status":"retired"`)
	h.callBack(dock, "POST"+templates+"/logs/1.0.0/retire", `{}`, 400, "WORKFLOW_TEMPLATE_NOT_ACTIVE")

	const note, at = `{"title":"Router","content":"hunter2"`, `{"path":"notes/services/router.md"`
	h.callBack(dock, notes+"/maintenance", `{"action":"init"}`, 200, `"recipient":"age1`, `"identity_created":true`)
	h.callBack(dock, notes+"/write", note+`}`, 400, "CONFIRMATION_REQUIRED")
	h.callBack(dock, notes+"/write", note+`,"confirmed":true}`, 200, `"written":true`, `"root"`)
	h.callBack(dock, notes+"/write", note+`,"confirmed":true}`, 409, "PRIVATE_NOTE_EXISTS")
	lacks(t, h.callBack(dock, notes+"/search", `{"query":"router"}`, 200, `"count":1`, `"metadata_only":true`),
		"hunter2")
	h.callBack(dock, notes+"/read", at+`}`, 200, "hunter2", `"truncated":false`)
	h.callBack(dock, notes+"/status", `{"action":"list"}`, 200, `"notes":[{`, `"encrypted_backup_ok":true`)
	h.callBack(dock, notes+"/delete", at+`,"confirmed":true}`, 200, `"deleted_encrypted":true`)
	h.callBack(dock, notes+"/read", at+`}`, 404, "PRIVATE_NOTE_NOT_FOUND")
}

const dockProfile = `{"path":"profile.md","content":"Ada","confirmed":true,"overwrite":true}`

func TestCallbacksFollowEachNodesGrants(t *testing.T) {
	t.Parallel()
	h := newHub(t)
	pairing := decode[api.Pairing](h.sh("nexusd pair --json"))
	equal(t, "the command", pairing.AgentDockCommand,
		"agentdock nexus pair --endpoint "+pairing.Endpoint+" --code "+pairing.Code)
	contains(t, h.sh("nexusd pair --trust"), "agentdock nexus pair --endpoint", "notes.private, recall.write")
	dock, other := h.pairDock(pairing.Code, "dock").client, h.newDock("other", "").client
	h.callBack(dock, "POST /v1/recall", `{"content":"An idea."}`, 200)
	h.callBack(dock, "GET /v1/workflow-templates", "", 200)

	for _, call := range []struct {
		request, body string
		granted       int
	}{
		{"POST /v1/recall", dockProfile, 200}, {"POST /v1/embeddings/reindex", "{}", 503},
		{"POST /v1/workflow-templates/publish", dockTemplate, 200}, {"POST /v1/private-notes/status", "{}", 200},
	} {
		command := regexp.MustCompile(`nexusd node allow [^"]+`).
			FindString(h.callBack(dock, call.request, call.body, 403))
		h.sh(command)
		h.callBack(dock, call.request, call.body, call.granted)
		h.callBack(other, call.request, call.body, 403)
		h.sh(command + " --remove")
		h.callBack(dock, call.request, call.body, 403)
	}
	contains(t, h.sh("nexusd audit --json"), `"allow recall.write"`, `"disallow recall.write"`, `"workflow.publish"`)

	h.sh("nexusd node allow dock --all")
	h.crashBroker()
	dock = h.as(dock.token)
	contains(t, h.sh("nexusd node list"), "notes.private,recall.reindex,recall.write,workflow.write")
	h.callBack(dock, "POST /v1/recall", dockProfile, 200)
	h.sh("nexusd node allow dock --all --remove")
	h.newAgentlinkDevice("link")
	lacks(t, h.sh("nexusd node list"), "recall.write")
	contains(t, h.refused("nexusd node allow link recall.write"), "makes no call-backs")
	contains(t, h.refused("nexusd node allow dock recall.wrote"), "They offer: notes.private, recall.write")
	contains(t, h.refused("nexusd node allow dock"), "--all")
	contains(t, h.refused("nexusd token create t --permission recall.reindex"), "means nothing to a token")

	h.sh("nexusd node disable dock")
	h.callBack(dock, "GET /v1/recall", "", 401)
	h.sh("nexusd node enable dock")
	h.callBack(dock, "GET /v1/recall", "", 200)
	h.sh("nexusd node remove dock")
	h.callBack(dock, "GET /v1/recall", "", 401)
}

func TestCallbacksUnderWayEndWithTheirGrant(t *testing.T) {
	t.Parallel()
	h := newHub(t)
	for name, command := range map[string]string{
		"a": "allow a recall.write --remove", "b": "disable b", "c": "remove c",
	} {
		dock := h.newDock(name, "--trust").client
		body, rest := io.Pipe()
		request := value(http.NewRequestWithContext(t.Context(), http.MethodPost, dock.url+"/v1/recall", body))
		request.Header.Set("Authorization", "Bearer "+dock.token)
		status := async(func() int {
			resp, err := dock.http.Do(request)
			if err != nil {
				return 0
			}
			defer resp.Body.Close()
			return resp.StatusCode
		})
		// This is more than the buffers on the way hold, so the request has been admitted.
		value(io.WriteString(rest, strings.Repeat(" ", 12<<20)))
		h.sh("nexusd node " + command)
		_, _ = io.WriteString(rest, dockProfile) // the broker may have hung up
		must(rest.Close())
		equal(t, command+" ends the write", receive(t, status) != http.StatusOK, true)
	}
	h.callBack(h.newDock("reader", "").client, "GET /v1/recall/profile.md", "", 404)
}
