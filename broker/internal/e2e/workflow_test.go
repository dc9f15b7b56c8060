package e2e

import (
	"fmt"
	"strings"
	"testing"
)

const workflowTool = "workflow_template_manage"

func workflowPublishing(id, version string) string {
	return fmt.Sprintf(`{"action":"publish","template":{"id":%q,"version":%q,"title":"Title of %[1]s",`+
		`"match":{"keywords":[%[1]q,"rotate","disk"],"type":"ops"},"completion_conditions":["Disk use < 80%%"],`+
		`"steps":[{"id":"run","title":"Rotate","phase":"execute"}]}}`, id, version)
}

func TestWorkflowActions(t *testing.T) {
	t.Parallel()
	h := newHub(t)
	do := func(arguments string) string {
		t.Helper()
		text := h.call(workflowTool, arguments).text(t)
		contains(t, text, `"ok":true`, `"source":"nexus-registry"`)
		lacks(t, text, h.dataDir)
		return text
	}
	contains(t, string(h.definitions()[workflowTool]), `"destructiveHint":true`, `"openWorldHint":false`,
		`"required":["action"]`)
	contains(t, h.call("agentdock_context", "{}").text(t), `"workflow_templates":[]`, "source_template_ids")

	contains(t, do(workflowPublishing("logs", "1.9.0")), `"template_id":"logs"`, `"step_count":1`)
	contains(t, do(workflowPublishing("logs", "1.10.0")), `"retired_version":"1.9.0"`)
	do(workflowPublishing("keys", "v1"))
	h.call(workflowTool, workflowPublishing("logs", "1.9.0")).fails(t, "WORKFLOW_VERSION_IMMUTABLE")
	h.call(workflowTool, workflowPublishing("logs", "1.9.1")).fails(t, "retire 1.10.0 first")
	h.call(workflowTool,
		`{"action":"publish","template":{}}`).fails(t, "INVALID_WORKFLOW_TEMPLATE", "id is required", "steps needs")

	contains(t, do(`{"action":"get","template_id":"logs"}`), `"version":"1.10.0"`, `"hash":"sha256:`)
	contains(t, do(`{"action":"get","template_id":"logs","template_version":"1.9.0"}`), `"status":"retired"`,
		`"retired_at"`)
	contains(t, do(`{"action":"get_many","template_ids":["logs","keys"]}`), `"count":2`, `"composition_required":true`,
		"task_create")
	contains(t, do(`{"action":"list"}`), `"count":2`, `"version_count":2`)
	contains(t, do(`{"action":"match","goal":"rotating a log frees the disk"}`),
		`"recommended":"consider_template"`, `"candidates":[{"id":"logs"`)
	contains(t, do(`{"action":"match","goal":"rotate logs","type":"ops"}`), `"recommended":"use_template"`,
		`"vector_search_enabled":false`)
	contains(t, do(`{"action":"vector_index"}`), `"vector_index_available":false`)
	contains(t, do(`{"action":"retire","template_id":"keys","template_version":"v1"}`), `"status":"retired"`)
	contains(t, h.call("agentdock_context", "{}").text(t),
		`"workflow_templates":[{"name":"logs","description":"Title of logs"}]`)

	reader := h.as(h.newToken("reader --read-only"))
	for _, action := range []string{"match", "get", "list", "vector_index"} {
		contains(t, reader.call(workflowTool, `{"action":"`+action+`","template_id":"logs"}`).text(t), `"ok":true`)
	}
	reader.call(workflowTool, workflowPublishing("logs", "2")).fails(t, "read-only")
	reader.call(workflowTool,
		`{"action":" Retire","template_id":"logs","template_version":"1.10.0"}`).fails(t, "read-only")

	h.sh("nexusd plugin disable vector")
	contains(t, do(`{"action":"match","goal":"rotate logs","type":"ops"}`), `"recommended":"use_template"`,
		`"vector_index_status":"unavailable"`)
}

func TestWorkflowKeepsWhatItAcknowledged(t *testing.T) {
	t.Parallel()
	h := newHub(t)
	for id, interrupt := range map[string]func(){
		"plugin":  func() { h.crashPlugin("workflow") },
		"restart": func() { h.sh("nexusd plugin restart workflow") },
		"broker":  h.crashBroker,
	} {
		acknowledged := callsAcross(t, h.client, workflowTool, interrupt, func(i int) string {
			return workflowPublishing(id, fmt.Sprint(i))
		})
		for _, i := range acknowledged {
			got := h.call(workflowTool,
				fmt.Sprintf(`{"action":"get","template_id":%q,"template_version":"%d"}`, id, i)).
				text(t)
			contains(t, got, "Title of "+id)
		}
		listed := h.call(workflowTool, `{"action":"list","template_status":"active"}`).text(t)
		equal(t, "active versions", strings.Count(listed, `"id":"`+id+`"`), 1)
	}
	// No version is stored as active beside the one that is listed.
	for _, listed := range decode[struct {
		Templates []struct {
			ID           string
			RetiredCount int `json:"retired_count"`
			Version      int `json:"version,string"`
		}
	}](h.call(workflowTool, `{"action":"list"}`).text(t)).Templates {
		retired := 0
		for i := range listed.Version {
			got := h.call(workflowTool,
				fmt.Sprintf(`{"action":"get","template_id":%q,"template_version":"%d"}`, listed.ID, i))
			if got.succeeded() {
				contains(t, got.text(t), `"status":"retired"`)
				retired++
			}
		}
		equal(t, "retired versions of "+listed.ID, retired, listed.RetiredCount)
	}
}
