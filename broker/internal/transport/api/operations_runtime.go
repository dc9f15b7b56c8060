package api

import (
	"net/http"

	"github.com/nexusd/nexusd/agentlink/mcpconfig"
)

// A node's answers pass through as they are. These are the members that both kinds
// and all versions share; any may be missing, and there may be more.
type (
	runtimeTask struct {
		ID        string `json:"id,omitempty"`
		Title     string `json:"title,omitempty"`
		Goal      string `json:"goal,omitempty"`
		Status    string `json:"status,omitempty"`
		Phase     string `json:"phase,omitempty"`
		UpdatedAt string `json:"updated_at,omitempty"`
	}
	runtimeFile struct {
		Path      string `json:"path,omitempty"`
		Kind      string `json:"kind,omitempty"`
		SizeBytes int64  `json:"size_bytes,omitempty"`
		Content   string `json:"content,omitempty"`
		Truncated bool   `json:"truncated,omitempty"`
	}
	runtimeSkill struct {
		Skill       string        `json:"skill,omitempty"`
		Name        string        `json:"name,omitempty"`
		Description string        `json:"description,omitempty"`
		SkillRef    string        `json:"skill_ref,omitempty"`
		Document    string        `json:"document,omitempty"`
		Files       []runtimeFile `json:"files,omitempty"`
	}
	runtimeServer struct {
		Name        string `json:"name,omitempty"`
		Description string `json:"description,omitempty"`
		Transport   string `json:"transport,omitempty"`
		SourceType  string `json:"source_type,omitempty"`
		Enabled     bool   `json:"enabled,omitempty"`
		Status      string `json:"status,omitempty"`
		ToolCount   int    `json:"tool_count,omitempty"`
		LastError   string `json:"last_error,omitempty"`
	}
	runtimeVariable struct {
		Key        string `json:"key,omitempty"`
		Configured bool   `json:"configured,omitempty"`
		Removed    bool   `json:"removed,omitempty"`
	}
	runtimeTasks struct {
		Tasks []runtimeTask `json:"tasks,omitempty"`
	}
	runtimeTaskAnswer struct {
		Task    runtimeTask `json:"task,omitzero"`
		Deleted runtimeTask `json:"deleted_task,omitzero"`
	}
	runtimeSkills struct {
		Skills []runtimeSkill `json:"skills,omitempty"`
	}
	runtimeFiles struct {
		Files []runtimeFile `json:"files,omitempty"`
		File  runtimeFile   `json:"file,omitzero"`
	}
	runtimeServers struct {
		Servers []runtimeServer `json:"servers,omitempty"`
	}
	runtimeServerAnswer struct {
		Server  runtimeServer     `json:"server,omitzero"`
		Config  mcpconfig.Dynamic `json:"config,omitzero"`
		Removed bool              `json:"removed,omitempty"`
	}
	runtimeSignIn struct {
		URL     string      `json:"authorization_url,omitempty"`
		Options []anyObject `json:"callback_options,omitempty"`
	}
	runtimeVariables struct {
		Items []runtimeVariable `json:"items,omitempty"`
	}
)

func runtimeOperations() operations {
	const node = " /v1/nodes/{node}"
	const skill, server = node + "/skills/{skill}", node + "/mcp/{server}"
	ref := params{{Name: "skill_ref", Description: "Picks one of several Skills that share a name."}}
	return operations{
		{Route: "GET" + node + "/tasks", ID: "listTasks", Summary: "List an AgentDock's tasks", Answer: runtimeTasks{},
			Params: params{
				{Name: "status", Enum: []string{"active", "blocked", "completed"}},
				{Name: "limit", Type: "integer", Description: "From 1 to 200; the default is 50."},
			}},
		{Route: "GET" + node + "/tasks/{task}", ID: "getTask", Summary: "Show a task", Answer: runtimeTaskAnswer{}},
		{
			Route: "DELETE" + node + "/tasks/{task}", ID: "deleteTask", Summary: "Delete a task",
			Answer: runtimeTaskAnswer{},
		},
		{
			Route: "GET" + node + "/skills", ID: "listSkills", Summary: "List an AgentDock's Skills",
			Answer: runtimeSkills{},
		},
		{Route: "GET" + skill, ID: "getSkill", Summary: "Show a Skill", Params: ref, Answer: runtimeSkill{}},
		{
			Route: "GET" + skill + "/files", ID: "listSkillFiles", Summary: "List a Skill's files", Params: ref,
			Answer: runtimeFiles{},
		},
		{
			Route: "GET" + skill + "/files/{path...}", ID: "getSkillFile",
			Summary: "Read a Skill's file; the path may hold slashes", Params: ref, Answer: runtimeFiles{},
		},
		{
			Route: "GET" + node + "/mcp", ID: "listServers", Summary: "List a node's MCP servers",
			Answer: runtimeServers{},
		},
		{
			Route: "POST" + node + "/mcp", ID: "addServer", Summary: "Add an MCP server", Body: mcpconfig.Dynamic{},
			Required: []string{"name"}, Answer: runtimeServerAnswer{}, Status: http.StatusCreated,
		},
		{
			Route: "GET" + server, ID: "getServer", Summary: "Show a server's state and definition",
			Answer: runtimeServerAnswer{},
		},
		{
			Route: "DELETE" + server, ID: "removeServer", Summary: "Stop a server and forget it",
			Answer: runtimeServerAnswer{},
		},
		{
			Route: "POST" + server + "/enable", ID: "enableServer", Summary: "Start a server",
			Answer: runtimeServerAnswer{},
		},
		{
			Route: "POST" + server + "/disable", ID: "disableServer", Summary: "Stop a server, and keep it stopped",
			Answer: runtimeServerAnswer{},
		},
		{
			Route: "POST" + server + "/refresh", ID: "refreshServer",
			Summary: "List a server's tools again, or retry it", Answer: runtimeServerAnswer{},
		},
		{
			Route: "POST" + server + "/authorize", ID: "authorizeServer",
			Summary: "Begin a server's OAuth sign-in on an AgentDock", Body: Authorization{}, Answer: runtimeSignIn{},
		},
		{
			Route: "GET" + server + "/env", ID: "listVariables", Summary: "List the names of a server's variables",
			Answer: runtimeVariables{},
		},
		{
			Route: "PUT" + server + "/env/{key}", ID: "setVariable", Summary: "Set a variable", Body: Variable{},
			Required: []string{"value"}, Answer: runtimeVariable{},
		},
		{
			Route: "DELETE" + server + "/env/{key}", ID: "unsetVariable", Summary: "Remove a variable",
			Answer: runtimeVariable{},
		},
	}
}
