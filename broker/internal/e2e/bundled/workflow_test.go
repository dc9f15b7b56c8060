package bundled

import (
	"fmt"
	"strings"
	"testing"

	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

const workflowTool = "workflow_template_manage"

func workflowPublishing(id, version string) string {
	return fmt.Sprintf(`{"action":"publish","template":{"id":%q,"version":%q,"title":"Title of %[1]s",`+
		`"match":{"keywords":[%[1]q,"rotate","disk"],"type":"ops"},"completion_conditions":["Disk use < 80%%"],`+
		`"steps":[{"id":"run","title":"Rotate","phase":"execute"}]}}`, id, version)
}

func TestWorkflowActions(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	do := func(arguments string) string {
		t.Helper()
		text := d.Call(workflowTool, arguments).Text(t)
		check.Contains(t, text, `"ok":true`, `"source":"nexus-registry"`)
		check.Lacks(t, text, d.DataDir)
		return text
	}
	check.Contains(t, string(d.ToolDefinitions()[workflowTool]), `"destructiveHint":true`, `"openWorldHint":false`,
		`"required":["action"]`)
	check.Contains(t, d.Call("agentdock_context", "{}").Text(t), `"workflow_templates":[]`)

	check.Contains(t, do(workflowPublishing("logs", "1.9.0")), `"template_id":"logs"`, `"step_count":1`)
	check.Contains(t, do(workflowPublishing("logs", "1.10.0")), `"retired_version":"1.9.0"`)
	do(workflowPublishing("keys", "v1"))
	d.Call(workflowTool, workflowPublishing("logs", "1.9.0")).Fails(t, "WORKFLOW_VERSION_IMMUTABLE")
	d.Call(workflowTool, workflowPublishing("logs", "1.9.1")).Fails(t, "retire 1.10.0 first")
	d.Call(workflowTool, `{"action":"publish","template":{}}`).Fails(t, "INVALID_WORKFLOW_TEMPLATE",
		"id is required", "steps needs")

	check.Contains(t, do(`{"action":"get","template_id":"logs"}`), `"version":"1.10.0"`, `"hash":"sha256:`)
	check.Contains(t, do(`{"action":"get","template_id":"logs","template_version":"1.9.0"}`), `"status":"retired"`,
		`"retired_at"`)
	check.Contains(t, do(`{"action":"get_many","template_ids":["logs","keys"]}`),
		`"count":2`, `"composition_required":true`, "task_create")
	check.Contains(t, do(`{"action":"list"}`), `"count":2`, `"version_count":2`)
	check.Contains(t, do(`{"action":"match","goal":"rotating a log frees the disk"}`),
		`"recommended":"consider_template"`, `"candidates":[{"id":"logs"`)
	check.Contains(t, do(`{"action":"match","goal":"rotate logs","type":"ops"}`), `"recommended":"use_template"`,
		`"vector_search_enabled":false`)
	check.Contains(t, do(`{"action":"vector_index"}`), `"vector_index_available":false`)
	check.Contains(t, do(`{"action":"retire","template_id":"keys","template_version":"v1"}`), `"status":"retired"`)
	check.Contains(t, d.Call("agentdock_context", "{}").Text(t),
		`"workflow_templates":[{"name":"logs","description":"Title of logs"}]`, "source_template_ids")

	reader := d.WithToken(d.NewToken("reader --read-only"))
	for _, action := range []string{"match", "get", "list", "vector_index"} {
		check.Contains(t, reader.Call(workflowTool, `{"action":"`+action+`","template_id":"logs"}`).Text(t),
			`"ok":true`)
	}
	reader.Call(workflowTool, workflowPublishing("logs", "2")).Fails(t, "read-only")
	reader.Call(workflowTool, `{"action":" Retire","template_id":"logs","template_version":"1.10.0"}`).Fails(t,
		"read-only")

	d.Sh("nexusd plugin disable vector")
	check.Contains(t, do(`{"action":"match","goal":"rotate logs","type":"ops"}`), `"recommended":"use_template"`,
		`"vector_index_status":"unavailable"`)
}

func TestWorkflowKeepsWhatItAcknowledged(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	for id, interrupt := range map[string]func(){
		"plugin":  func() { crashPlugin(d, "workflow") },
		"restart": func() { d.Sh("nexusd plugin restart workflow") },
		"broker":  d.CrashAndRestart,
	} {
		acknowledged := callsAcross(t, d.Client, workflowTool, interrupt, func(i int) string {
			return workflowPublishing(id, fmt.Sprint(i))
		})
		for _, i := range acknowledged {
			got := d.Call(workflowTool,
				fmt.Sprintf(`{"action":"get","template_id":%q,"template_version":"%d"}`, id, i)).Text(t)
			check.Contains(t, got, "Title of "+id)
		}
		listed := d.Call(workflowTool, `{"action":"list","template_status":"active"}`).Text(t)
		check.Equal(t, "active versions", strings.Count(listed, `"id":"`+id+`"`), 1)
	}
	// No version is stored as active beside the one that is listed.
	for _, listed := range must.Decode[struct {
		Templates []struct {
			ID           string
			RetiredCount int `json:"retired_count"`
			Version      int `json:"version,string"`
		}
	}](d.Call(workflowTool, `{"action":"list"}`).Text(t)).Templates {
		retired := 0
		for i := range listed.Version {
			got := d.Call(workflowTool,
				fmt.Sprintf(`{"action":"get","template_id":%q,"template_version":"%d"}`, listed.ID, i))
			if got.Succeeded() {
				check.Contains(t, got.Text(t), `"status":"retired"`)
				retired++
			}
		}
		check.Equal(t, "retired versions of "+listed.ID, retired, listed.RetiredCount)
	}
}
