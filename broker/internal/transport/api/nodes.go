package api

import (
	"encoding/json"
	"net/http"
	"time"

	"github.com/nexusd/nexusd/agentlink/mcpconfig"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/core/link/agentdock"
	"github.com/nexusd/nexusd/broker/internal/platform/throttle"
	"github.com/nexusd/nexusd/broker/internal/platform/web"
	"github.com/nexusd/nexusd/broker/internal/service/admin"
	"github.com/nexusd/nexusd/broker/internal/service/doctor"
	"github.com/nexusd/nexusd/broker/internal/transport/openapi"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

// PairingRequest asks for a pairing code.
type PairingRequest struct {
	// Trust gives an AgentDock node all the permissions that plugins now offer to nodes.
	Trust bool `json:"trust,omitempty"`
}

// NodeList answers ListNodes.
type NodeList struct {
	Nodes []fleet.Info `json:"nodes"`
}

// The routes that manage nodes.
var (
	CreatePairingCode = Route[PairingRequest, admin.Pairing]{
		Pattern: "POST /v1/pairing-codes", ID: "createPairingCode", Summary: "Make a code that pairs one node",
		Status: http.StatusCreated,
		serve: func(r *request, body PairingRequest) (admin.Pairing, error) {
			return r.admin.CreatePairing(body.Trust)
		},
	}
	ListNodes = Route[None, NodeList]{
		Pattern: "GET /v1/nodes", ID: "listNodes", Summary: "List the nodes",
		serve: func(r *request, _ None) (NodeList, error) {
			list := NodeList{Nodes: []fleet.Info{}}
			for _, node := range r.admin.Nodes() {
				list.Nodes = append(list.Nodes, node.Info())
			}
			return list, nil
		},
	}
	GetNode = Route[None, fleet.Info]{
		Pattern: "GET /v1/nodes/{node}", ID: "getNode", Summary: "Show a node, by id or name",
		serve: func(r *request, _ None) (fleet.Info, error) { return r.admin.Node(r.PathValue("node")) },
	}
	ChangeNode = Route[fleet.Change, fleet.Info]{
		Pattern: "PATCH /v1/nodes/{node}", ID: "changeNode",
		Summary: "Change a node's name, state, tags or permissions",
		serve: func(r *request, change fleet.Change) (fleet.Info, error) {
			return r.admin.ChangeNode(r.PathValue("node"), change)
		},
	}
	RemoveNode = Route[None, fleet.Info]{
		Pattern: "DELETE /v1/nodes/{node}", ID: "removeNode", Summary: "Close a node's link and forget it",
		serve: func(r *request, _ None) (fleet.Info, error) { return r.admin.RemoveNode(r.PathValue("node")) },
	}
)

// The routes that nodes use. They take other credentials than the owner's, so Register leaves them out.
var (
	PairNode = Route[wire.PairRequest, wire.PairResponse]{
		Pattern: "POST " + wire.PairPath, ID: "pairNode", Summary: "Spend a pairing code on a device token",
		Required: []string{"code", "device_id", "name"}, Status: http.StatusCreated, Auth: openapi.InRequest,
	}
	GetLinkStatus = Route[None, wire.NodeStatus]{
		Pattern: "GET " + wire.StatusPath, ID: "getLinkStatus", Summary: "What the broker knows of the calling node",
		Auth: openapi.Device,
	}
	LinkAgentlink = Route[None, None]{
		Pattern: "GET " + wire.LinkPath, ID: "linkAgentlink", Summary: "agentlink's WebSocket",
		Status: http.StatusSwitchingProtocols, Auth: openapi.Device,
	}
	LinkAgentDock = Route[None, None]{
		Pattern: "GET " + agentdock.ConnectPath, ID: "linkAgentDock", Summary: "AgentDock's WebSocket",
		Status: http.StatusSwitchingProtocols, Auth: openapi.Device,
	}
	ProbeLink = Route[None, None]{
		Pattern: doctor.LinkProbePattern, ID: "probeLink",
		Summary: "The WebSocket that the doctor opens to its own broker",
		Status:  http.StatusSwitchingProtocols, Auth: openapi.InRequest,
	}
)

const (
	failureBurst = 10
	failureEvery = 6 * time.Second
	pairTimeout  = 15 * time.Second
)

var pairLimits = web.BodyLimits{Bytes: 16 << 10, Depth: 16}

// Pair returns the handler of PairNode.
//
// Only failures are limited, so nobody can lock the owner out; a code has too many bits to be guessed at any rate.
func (a *API) Pair() http.HandlerFunc {
	failures := throttle.New(failureBurst, failureEvery)
	return func(w http.ResponseWriter, r *http.Request) {
		answer, err := a.pair(w, r)
		if err == nil {
			web.JSON(w, PairNode.Status, answer)
			return
		}
		if source := throttle.Source(r); failures.Allow(source) {
			a.Log.Warn().Str("from", source).Str("code", string(fault.CodeOf(err))).Msg("pairing refused")
		} else {
			err = fault.New(fault.RateLimited,
				`Too many pairings from this address have failed. A new code from "nexusd pair" still works.`)
		}
		web.Error(w, r, err)
	}
}

func (a *API) pair(w http.ResponseWriter, r *http.Request) (wire.PairResponse, error) {
	_ = http.NewResponseController(w).SetReadDeadline(time.Now().Add(pairTimeout)) // Read reports a dead connection
	body, err := pairLimits.Read(w, r, "", nil)
	if err != nil {
		return wire.PairResponse{}, err
	}
	var request wire.PairRequest
	if json.Unmarshal(body, &request) != nil {
		return wire.PairResponse{}, fault.New(fault.InvalidArgument,
			`The body must be a JSON object with the strings "code", "device_id" and "name".`)
	}
	node, token, err := a.Fleet.Pair(request)
	if err != nil {
		return wire.PairResponse{}, err
	}
	summary := node.Summary()
	a.Log.Info().Str("node", summary.Name).Msg("node paired")
	return wire.PairResponse{Node: summary, DeviceToken: token, BrokerID: a.BrokerID}, nil
}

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
		Summary: "Begin a server's OAuth sign-in on an AgentDock", Shape: runtimeSignIn{},
		serve: func(r *request, body Authorization) (mcp.Raw, error) {
			return r.runtime().AuthorizeServer(r.Context(), r.PathValue("server"), body.CallbackID)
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
