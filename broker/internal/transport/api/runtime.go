package api

import (
	"net/http"

	"github.com/nexusd/nexusd/agentlink/mcpconfig"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
)

// Variable is the body of SetVariable.
type Variable struct {
	Value *string `json:"value"`
}

// Authorization is the body of AuthorizeServer.
type Authorization struct {
	CallbackID string `json:"callback_id,omitempty"`
}

var skillRef = []Param{{Name: "skill_ref", Description: "Picks one of several Skills that share a name."}}

// The routes that reach a node's runtime.
var (
	ListTasks = Route[None, mcp.Raw]{
		Pattern: "GET /v1/nodes/{node}/tasks", ID: "listTasks", Summary: "List an AgentDock's tasks",
		Shape: runtimeTasks{},
		Params: []Param{
			{Name: "status", Enum: []string{"active", "blocked", "completed"}},
			{Name: "limit", Type: "integer", Description: "From 1 to 200; the default is 50."},
		},
		serve: func(r *request, _ None) (mcp.Raw, error) {
			return r.runtime().Tasks(r.Context(), r.query("status"), r.query("limit"))
		},
	}
	GetTask = Route[None, mcp.Raw]{
		Pattern: "GET /v1/nodes/{node}/tasks/{task}", ID: "getTask", Summary: "Show a task", Shape: runtimeTaskAnswer{},
		serve: func(r *request, _ None) (mcp.Raw, error) { return r.runtime().Task(r.Context(), r.PathValue("task")) },
	}
	DeleteTask = Route[None, mcp.Raw]{
		Pattern: "DELETE /v1/nodes/{node}/tasks/{task}", ID: "deleteTask", Summary: "Delete a task",
		Shape: runtimeTaskAnswer{},
		serve: func(r *request, _ None) (mcp.Raw, error) {
			return r.runtime().DeleteTask(r.Context(), r.PathValue("task"))
		},
	}
	ListSkills = Route[None, mcp.Raw]{
		Pattern: "GET /v1/nodes/{node}/skills", ID: "listSkills", Summary: "List an AgentDock's Skills",
		Shape: runtimeSkills{},
		serve: func(r *request, _ None) (mcp.Raw, error) { return r.runtime().Skills(r.Context()) },
	}
	GetSkill = Route[None, mcp.Raw]{
		Pattern: "GET /v1/nodes/{node}/skills/{skill}", ID: "getSkill", Summary: "Show a Skill",
		Params: skillRef, Shape: runtimeSkill{},
		serve: func(r *request, _ None) (mcp.Raw, error) {
			return r.runtime().Skill(r.Context(), r.PathValue("skill"), r.query("skill_ref"))
		},
	}
	ListSkillFiles = Route[None, mcp.Raw]{
		Pattern: "GET /v1/nodes/{node}/skills/{skill}/files", ID: "listSkillFiles", Summary: "List a Skill's files",
		Params: skillRef, Shape: runtimeFiles{},
		serve: func(r *request, _ None) (mcp.Raw, error) {
			return r.runtime().SkillFiles(r.Context(), r.PathValue("skill"), r.query("skill_ref"))
		},
	}
	GetSkillFile = Route[None, mcp.Raw]{
		Pattern: "GET /v1/nodes/{node}/skills/{skill}/files/{path...}", ID: "getSkillFile",
		Summary: "Read a Skill's file; the path may hold slashes", Params: skillRef, Shape: runtimeFiles{},
		serve: func(r *request, _ None) (mcp.Raw, error) {
			return r.runtime().SkillFile(r.Context(), r.PathValue("skill"), r.query("skill_ref"), r.PathValue("path"))
		},
	}
	ListServers = Route[None, mcp.Raw]{
		Pattern: "GET /v1/nodes/{node}/mcp", ID: "listServers", Summary: "List a node's MCP servers",
		Shape: runtimeServers{},
		serve: func(r *request, _ None) (mcp.Raw, error) { return r.runtime().Servers(r.Context()) },
	}
	AddServer = Route[mcpconfig.Dynamic, mcp.Raw]{
		Pattern: "POST /v1/nodes/{node}/mcp", ID: "addServer", Summary: "Add an MCP server",
		Required: []string{"name"}, Status: http.StatusCreated, Shape: runtimeServerAnswer{},
		serve: func(r *request, server mcpconfig.Dynamic) (mcp.Raw, error) {
			return r.runtime().AddServer(r.Context(), server)
		},
	}
	GetServer = Route[None, mcp.Raw]{
		Pattern: "GET /v1/nodes/{node}/mcp/{server}", ID: "getServer", Summary: "Show a server's state and definition",
		Shape: runtimeServerAnswer{},
		serve: func(r *request, _ None) (mcp.Raw, error) {
			return r.runtime().Server(r.Context(), r.PathValue("server"))
		},
	}
	EditServer = Route[mcpconfig.Change, mcp.Raw]{
		Pattern: "PATCH /v1/nodes/{node}/mcp/{server}", ID: "editServer",
		Summary: "Change an added server, and restart it", Shape: runtimeServerAnswer{},
		serve: func(r *request, change mcpconfig.Change) (mcp.Raw, error) {
			return r.runtime().EditServer(r.Context(), r.PathValue("server"), change)
		},
	}
	RemoveServer = Route[None, mcp.Raw]{
		Pattern: "DELETE /v1/nodes/{node}/mcp/{server}", ID: "removeServer", Summary: "Stop a server and forget it",
		Shape: runtimeServerAnswer{}, serve: controlServer("remove"),
	}
	EnableServer = Route[None, mcp.Raw]{
		Pattern: "POST /v1/nodes/{node}/mcp/{server}/enable", ID: "enableServer", Summary: "Start a server",
		Shape: runtimeServerAnswer{}, serve: controlServer("enable"),
	}
	DisableServer = Route[None, mcp.Raw]{
		Pattern: "POST /v1/nodes/{node}/mcp/{server}/disable", ID: "disableServer",
		Summary: "Stop a server, and keep it stopped", Shape: runtimeServerAnswer{}, serve: controlServer("disable"),
	}
	RefreshServer = Route[None, mcp.Raw]{
		Pattern: "POST /v1/nodes/{node}/mcp/{server}/refresh", ID: "refreshServer",
		Summary: "List a server's tools again, or retry it", Shape: runtimeServerAnswer{},
		serve: controlServer("refresh"),
	}
	AuthorizeServer = Route[Authorization, mcp.Raw]{
		Pattern: "POST /v1/nodes/{node}/mcp/{server}/authorize", ID: "authorizeServer",
		Summary: "Begin a server's OAuth sign-in", Shape: runtimeSignIn{},
		serve: func(r *request, body Authorization) (mcp.Raw, error) {
			return r.runtime().AuthorizeServer(r.Context(), r.PathValue("server"), body.CallbackID)
		},
	}
	DeauthorizeServer = Route[None, mcp.Raw]{
		Pattern: "POST /v1/nodes/{node}/mcp/{server}/deauthorize", ID: "deauthorizeServer",
		Summary: "Have the node forget a server's OAuth tokens", Shape: runtimeServerAnswer{},
		serve: controlServer("auth_clear"),
	}
	GetServerLog = Route[None, mcp.Raw]{
		Pattern: "GET /v1/nodes/{node}/mcp/{server}/logs", ID: "getServerLog",
		Summary: "Read the end of a server's stderr, on an agentlink node", Shape: runtimeLog{},
		serve: func(r *request, _ None) (mcp.Raw, error) {
			return r.runtime().ServerLog(r.Context(), r.PathValue("server"))
		},
	}
	ListVariables = Route[None, mcp.Raw]{
		Pattern: "GET /v1/nodes/{node}/mcp/{server}/env", ID: "listVariables",
		Summary: "List the names of a server's variables", Shape: runtimeVariables{},
		serve: func(r *request, _ None) (mcp.Raw, error) {
			return r.runtime().Variables(r.Context(), r.PathValue("server"))
		},
	}
	SetVariable = Route[Variable, mcp.Raw]{
		Pattern: "PUT /v1/nodes/{node}/mcp/{server}/env/{key}", ID: "setVariable", Summary: "Set a variable",
		Required: []string{"value"}, Shape: runtimeVariable{},
		decode: func(r *request, body *Variable) error {
			if r.decode(body) != nil || body.Value == nil { // the decoder's own error could quote the value
				return fault.New(fault.InvalidArgument, `The request's JSON must be {"value": "..."}.`)
			}
			return nil
		},
		serve: func(r *request, body Variable) (mcp.Raw, error) {
			return r.runtime().SetVariable(r.Context(), r.PathValue("server"), r.PathValue("key"), *body.Value)
		},
	}
	UnsetVariable = Route[None, mcp.Raw]{
		Pattern: "DELETE /v1/nodes/{node}/mcp/{server}/env/{key}", ID: "unsetVariable", Summary: "Remove a variable",
		Shape: runtimeVariable{},
		serve: func(r *request, _ None) (mcp.Raw, error) {
			return r.runtime().UnsetVariable(r.Context(), r.PathValue("server"), r.PathValue("key"))
		},
	}
)

func controlServer(action string) func(*request, None) (mcp.Raw, error) {
	return func(r *request, _ None) (mcp.Raw, error) {
		return r.runtime().ControlServer(r.Context(), r.PathValue("server"), action)
	}
}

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
		Document    anyObject     `json:"document,omitempty"`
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
		// Only agentlink has the rest.
		Warning       string `json:"warning,omitempty"`
		SignedIn      bool   `json:"signed_in,omitempty"`
		Restarts      int    `json:"restarts,omitempty"`
		LastFailure   string `json:"last_failure,omitempty"`
		LastFailureAt string `json:"last_failure_at,omitempty"`
		ExitStatus    int    `json:"exit_status,omitempty"`
	}
	runtimeLog struct {
		Stderr    string `json:"stderr,omitempty"`
		Truncated bool   `json:"truncated,omitempty"`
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
		Servers     []runtimeServer `json:"servers,omitempty"`
		ConfigError string          `json:"config_error,omitempty"`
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
