package bundled

import (
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/google/jsonschema-go/jsonschema"

	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

// A model reads all of this in every conversation. docs/guides/fleet-tools.md has the measured sizes.
const (
	definitionsBudget  = 12_300
	emptyContextBudget = 400
	fleetContextBudget = 4_420
)

// addedTools came after the first release.
var addedTools = []string{"file_find"}

// addedArguments did too, by tool. None is required.
var addedArguments = map[string]string{"recall_search": "mode"}

// serverTools has the tool names of the official servers.
var serverTools = map[string]string{
	"filesystem": "create_directory directory_tree edit_file get_file_info list_allowed_directories list_directory " +
		"list_directory_with_sizes move_file read_file read_media_file read_multiple_files read_text_file " +
		"search_files write_file",
	"git": "git_add git_branch git_checkout git_commit git_create_branch git_diff git_diff_staged " +
		"git_diff_unstaged git_log git_reset git_show git_status",
	"memory": "add_observations create_entities create_relations delete_entities delete_observations " +
		"delete_relations open_nodes read_graph search_nodes",
	"time": "convert_time get_current_time",
}

// startSharingNode starts an agentlink that shares the folder "shared", and waits for it and its servers.
func startSharingNode(t *testing.T, d *testbed.Daemon, name string, servers ...string) {
	t.Helper()
	entries := map[string]any{}
	for _, server := range servers {
		var tools []string
		for tool := range strings.FieldsSeq(serverTools[server]) {
			tools = append(tools, mock.Definition(tool))
		}
		config := mock.LegacyServer(server, tools...)
		entries[server] = map[string]any{"command": config.Command, "env": config.Env}
	}
	d.Sh("mkdir -p shared && echo hello > shared/a.txt")
	d.WriteFile(name+".json", must.Encode(map[string]any{"mcpServers": entries}))
	d.Pair(name + " --state-dir " + name)
	d.Start(fmt.Sprintf("agentlink run --state-dir %s --share shared --mcp-config %[1]s.json", name))
	check.Eventually(t, "the node "+name, func() bool {
		text := d.Call("agentdock_context", `{"online":true,"filter":"`+name+`"}`).Text(t)
		return strings.Contains(text, "list_dir") && strings.Count(text, `"status":"ready"`) == len(servers)
	})
}

func checkBudget(t *testing.T, what string, size, budget int) {
	t.Helper()
	t.Logf("%s: %d bytes", what, size)
	if size > budget {
		t.Errorf("%s: %d bytes, over the budget of %d", what, size, budget)
	}
}

func TestDefinitionsFitTheirBudget(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	startSharingNode(t, d, "laptop")
	definitions := d.ToolDefinitions()
	check.Equal(t, "tools", len(definitions), len(contracts())+len(addedTools))
	size := 0
	for _, definition := range definitions {
		size += len(definition)
	}
	checkBudget(t, "definitions", size, definitionsBudget)
}

func TestContextFitsItsBudget(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	// The length of these depends on the machine and the build.
	varying := regexp.MustCompile(`(Shared folders: |version\\?":\\?")[^"\\]*`)
	size := func() int {
		result := must.Decode[struct{ Result json.RawMessage }](d.Call("agentdock_context", "{}").Body).Result
		check.Contains(t, string(result), `"recall":{"enabled":true,"items":[]}`, `"workflow_templates":[]`,
			`"rules":[]`)
		return len(varying.ReplaceAll(result, []byte("${1}0123456789")))
	}
	checkBudget(t, "no node", size(), emptyContextBudget)
	startSharingNode(t, d, "laptop", "filesystem", "memory")
	startSharingNode(t, d, "desktop", "git", "time")
	startSharingNode(t, d, "server", "memory", "time")
	checkBudget(t, "three nodes", size(), fleetContextBudget)

	check.Lacks(t, d.Call("agentdock_context", "{}").Text(t), "recall_read")
	d.RecallEdit("create", "profile.md", `"content":"Likes short answers."`).Text(t)
	check.Contains(t, d.Call("agentdock_context", "{}").Text(t), "profile.md", "recall_read", "never override the user")
}

// contract is what a program relies on in a tool's definition.
type contract struct {
	InputSchema, OutputSchema *jsonschema.Schema
	Annotations               map[string]bool
}

// contracts returns those of the first release, as its tools/list had them.
func contracts() map[string]contract {
	return must.Decode[map[string]contract](string(must.Get(os.ReadFile("testdata/contracts.json"))))
}

// meaning returns c without its wording, and with the annotations that MCP assumes.
func (c contract) meaning() string {
	hints := map[string]bool{
		"readOnlyHint": false, "destructiveHint": true, "idempotentHint": false, "openWorldHint": true,
	}
	maps.Copy(hints, c.Annotations)
	hints["destructiveHint"] = hints["destructiveHint"] && !hints["readOnlyHint"]
	input := c.InputSchema.CloneSchemas()
	for _, property := range input.Properties {
		property.Description = ""
	}
	// Whether node_id is required depends on the fleet.
	input.Required = append([]string{}, input.Required...)
	input.Required = slices.DeleteFunc(input.Required, func(name string) bool { return name == "node_id" })
	return must.Encode(contract{input, c.OutputSchema, hints})
}

func TestDefinitionsKeepTheirContracts(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	startSharingNode(t, d, "laptop")
	definitions := d.ToolDefinitions()
	for name, released := range contracts() {
		current := must.Decode[contract](string(definitions[name]))
		delete(current.InputSchema.Properties, addedArguments[name])
		check.Equal(t, name, current.meaning(), released.meaning())
	}

	// A call that guessed these wrongly would lose an argument unnoticed, or be refused.
	for _, name := range []string{"title", "summary", "overwrite"} {
		write := must.Decode[contract](string(definitions["recall_write"]))
		check.Contains(t, write.InputSchema.Properties[name].Description, "cards only")
	}
	check.Contains(t, string(definitions[workflowTool]), "version: string")

	const file, plan = `"node_id":"laptop","path":"a.txt"`, `"target":"markdown","action":"plan","content":"x"`
	d.RecallEdit("create", "profile.md", `"content":"x"`).Text(t)
	for _, c := range []struct {
		tool, arguments string
		accepted        bool
	}{
		{"agentdock_context", `{"filter":"tag:a","online":true,"offset":0}`, true},
		{"agentdock_context", `{"offset":-1}`, false},
		{"fleet_tools", `{"query":"read a file","node_id":"laptop"}`, true},
		{"fleet_tools", `{"query":[]}`, false},
		{"fleet_call", `{"tool":"list_dir","nodes":["*"],"arguments":{"offset":0},"wait_seconds":30.5}`, true},
		{"fleet_call", `{"nodes":["*"]}`, false},
		{"fleet_result", `{}`, true},
		{"fleet_result", `{"handle":[]}`, false},
		{"list_dir", `{"node_id":"laptop","max_entries":5000}`, true},
		{"list_dir", `{"node_id":"laptop","offset":-1}`, false},
		{"read_file", `{` + file + `,"offset":1,"max_bytes":2097152}`, true},
		{"read_file", `{"node_id":"laptop"}`, false},
		{"file_publish", `{` + file + `,"retention_seconds":604800}`, true},
		{"file_publish", `{` + file + `,"retention_seconds":"long"}`, false},
		{"recall_search", `{"query":"x","kind":"card"}`, true},
		{"recall_search", `{"query":"x","kind":"picture"}`, false},
		{"recall_read", `{"path":"profile.md","include_raw":true}`, true},
		{"recall_read", `{}`, false},
		{"recall_write", `{` + plan + `,"tags":["a"],"confidence":"high"}`, true},
		{"recall_write", `{` + plan + `,"confidence":"total"}`, false},
		{"recall_maintain", `{}`, true},
		{"recall_maintain", `{"action":"reindex","stray":1}`, false},
		{notesTool, `{"action":"status","status_action":"list"}`, true},
		{notesTool, `{"query":"x"}`, false},
		{workflowTool, `{"action":"list","template_status":"retired"}`, true},
		{workflowTool, `{"action":"list","template_status":"draft"}`, false},
	} {
		schema := must.Get(must.Decode[contract](string(definitions[c.tool])).InputSchema.Resolve(nil))
		what := c.tool + " " + c.arguments
		check.Equal(t, "the schema accepts "+what, schema.Validate(must.Decode[any](c.arguments)) == nil, c.accepted)
		check.Equal(t, "the tool accepts "+what, d.Call(c.tool, c.arguments).Succeeded(), c.accepted)
	}
}
