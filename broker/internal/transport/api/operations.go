package api

import (
	"encoding/json"
	"net/http"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/core/owner"
	"github.com/nexusd/nexusd/broker/internal/routing/approval"
	"github.com/nexusd/nexusd/broker/internal/service/pluginhost"
	"github.com/nexusd/nexusd/broker/internal/transport/openapi"
	"github.com/nexusd/nexusd/internal/diag"
	"github.com/nexusd/nexusd/internal/hostcore"
	"github.com/nexusd/nexusd/internal/wire"
)

type (
	operations = []openapi.Operation
	params     = []openapi.Param
	anyObject  = map[string]json.RawMessage
)

// Operations describes the broker's own routes under /v1, by tag. A test holds it to them.
func Operations() map[string][]openapi.Operation {
	return map[string]operations{
		"nodes": nodeOperations(), "runtime": runtimeOperations(), "access": accessOperations(),
		"tools": toolOperations(), "plugins": pluginOperations(), "broker": brokerOperations(),
		"link": linkOperations(),
	}
}

func nodeOperations() operations {
	return operations{
		{
			Route: "POST /v1/pairing-codes", ID: "createPairingCode", Summary: "Make a code that pairs one node",
			Body: PairingRequest{}, Answer: Pairing{}, Status: http.StatusCreated,
		},
		{Route: "GET /v1/nodes", ID: "listNodes", Summary: "List the nodes", Answer: NodeList{}},
		{Route: "GET /v1/nodes/{node}", ID: "getNode", Summary: "Show a node, by id or name", Answer: fleet.Info{}},
		{
			Route: "PATCH /v1/nodes/{node}", ID: "changeNode",
			Summary: "Change a node's name, state, tags or permissions", Body: fleet.Change{}, Answer: fleet.Info{},
		},
		{
			Route: "DELETE /v1/nodes/{node}", ID: "removeNode", Summary: "Close a node's link and forget it",
			Answer: fleet.Info{},
		},
	}
}

func accessOperations() operations {
	return operations{
		{Route: "GET /v1/tokens", ID: "listTokens", Summary: "List the MCP tokens", Answer: TokenList{}},
		{
			Route: "POST /v1/tokens", ID: "createToken", Summary: "Make an MCP token, which is shown only now",
			Body: TokenRequest{}, Required: []string{"name"}, Answer: NewToken{}, Status: http.StatusCreated,
		},
		{
			Route: "PATCH /v1/tokens/{token}", ID: "editToken",
			Summary: "Change a token's scope or expiry, by id or name",
			Body:    ScopeChange{}, Answer: authn.Token{},
		},
		{
			Route: "DELETE /v1/tokens/{token}", ID: "revokeToken", Summary: "Revoke a token, by id or name",
			Answer: authn.Token{},
		},
		{Route: "GET /v1/grants", ID: "listGrants", Summary: "List the OAuth grants", Answer: GrantList{}},
		{
			Route: "PATCH /v1/grants/{grant}", ID: "editGrant", Summary: "Change a grant's scope or expiry",
			Body: ScopeChange{}, Answer: authn.Grant{},
		},
		{Route: "DELETE /v1/grants/{grant}", ID: "revokeGrant", Summary: "Revoke a grant", Answer: authn.Grant{}},
		{
			Route: "GET /v1/approvals", ID: "listApprovals", Summary: "List the calls that wait for the owner",
			Answer: ApprovalList{},
		},
		{
			Route: "POST /v1/approvals/{call}/allow", ID: "allowCall", Summary: "Let a waiting call run",
			Answer: approval.Call{},
		},
		{
			Route: "POST /v1/approvals/{call}/deny", ID: "denyCall", Summary: "Fail a waiting call",
			Answer: approval.Call{},
		},
		{
			Route: "GET /v1/owner", ID: "getOwner", Summary: "Show the owner's account and sign-ins",
			Answer: owner.Summary{},
		},
		{
			Route: "PUT /v1/owner", ID: "resetOwner",
			Summary: "Set up or recover the account; with no password, get a link", Body: owner.Reset{},
			Answer: owner.Link{}, OpenedBy: openapi.Host,
		},
		{Route: "DELETE /v1/owner/sign-ins/{id}", ID: "endSignIn", Summary: "End a sign-in", Answer: owner.Summary{}},
	}
}

// The members of MCP's own forms that every answer has or may have.
type (
	tool struct {
		Name        string    `json:"name"`
		Description string    `json:"description,omitempty"`
		InputSchema anyObject `json:"inputSchema"`
	}
	toolList struct {
		Tools []tool `json:"tools"`
	}
	toolResult struct {
		Content           []anyObject     `json:"content,omitempty"`
		StructuredContent json.RawMessage `json:"structuredContent,omitempty"`
		IsError           bool            `json:"isError,omitempty"`
	}
)

func toolOperations() operations {
	return operations{
		{Route: "GET /v1/tools", ID: "listTools", Summary: "List the tools, as MCP defines them", Answer: toolList{}},
		{
			Route: "POST /v1/tools/{tool}/call", ID: "callTool",
			Summary: "Call a tool as the owner; the body is its arguments", Body: anyObject{}, Answer: toolResult{},
		},
	}
}

func pluginOperations() operations {
	return operations{
		{Route: "GET /v1/plugins", ID: "listPlugins", Summary: "List the plugins", Answer: PluginList{}},
		{
			Route: installPattern, ID: "installPlugin", Summary: "Install or upgrade a plugin; the body is its program",
			Body: openapi.Bytes{}, Answer: pluginhost.Info{}, Status: http.StatusCreated, OpenedBy: openapi.Host,
		},
		{Route: "GET /v1/plugins/{plugin}", ID: "getPlugin", Summary: "Show a plugin", Answer: pluginhost.Info{}},
		{
			Route: "DELETE /v1/plugins/{plugin}", ID: "removePlugin", Summary: "Uninstall a plugin",
			Params: params{{Name: "purge", Type: "boolean", Description: "Delete its data too."}},
			Answer: RemovedPlugin{},
		},
		{
			Route: "POST /v1/plugins/{plugin}/{action}", ID: "controlPlugin",
			Summary: "Restart, enable or disable a plugin",
			Params:  params{{Name: "action", Enum: []string{"restart", "enable", "disable"}}},
			Answer:  pluginhost.Info{},
		},
		{
			Route: "GET /v1/plugins/{plugin}/settings", ID: "getSettings",
			Summary: "Show a plugin's settings, without its secrets", Answer: hostcore.Settings{},
		},
		{
			Route: "PATCH /v1/plugins/{plugin}/settings", ID: "changeSettings",
			Summary: "Change settings; null resets one",
			Params: params{
				{
					Name: "confirmed", Type: "boolean",
					Description: "Go on although the plugin warns, as when data would be deleted.",
				},
			}, Body: anyObject{}, Answer: hostcore.Settings{},
		},
	}
}

func brokerOperations() operations {
	return operations{
		{Route: "GET /v1/audit", ID: "listAudit", Summary: "Read the audit log, oldest first", Answer: AuditList{},
			Params: params{
				{Name: "who"}, {Name: "node"}, {Name: "tool"},
				{Name: "action", Description: "An action, or the part before its dot."},
				{Name: "outcome", Description: `An outcome, or "failed" for any failure.`},
				{Name: "since", Description: "A time such as 2030-01-31T12:00:00Z."},
				{Name: "limit", Type: "integer", Description: "From 1 to 10,000; the default is 100."},
				{Name: "after", Description: "The cursor of an earlier answer."},
			}},
		{
			Route: "POST /v1/doctor", ID: "runDoctor", Summary: "Check the broker, its public URL and its nodes",
			Body: DoctorRequest{}, Answer: diag.Report{},
		},
		{Route: "GET /v1/openapi.json", ID: "getOpenAPI", Summary: "This document", Answer: anyObject{}},
	}
}

func linkOperations() operations {
	const upgraded = http.StatusSwitchingProtocols
	return operations{
		{
			Route: "POST " + wire.PairPath, ID: "pairNode", Summary: "Spend a pairing code on a device token",
			OpenedBy: openapi.InRequest,
			Body:     wire.PairRequest{}, Required: []string{"code", "device_id", "name"}, Answer: wire.PairResponse{},
			Status: http.StatusCreated,
		},
		{
			Route: "GET " + wire.StatusPath, ID: "getLinkStatus", Summary: "What the broker knows of the calling node",
			Answer: wire.NodeStatus{}, OpenedBy: openapi.Device,
		},
		{
			Route: "GET " + wire.LinkPath, ID: "linkAgentlink", Summary: "agentlink's WebSocket", Status: upgraded,
			OpenedBy: openapi.Device,
		},
		{
			Route: "GET /v1/nodes/connect", ID: "linkAgentDock", Summary: "AgentDock's WebSocket", Status: upgraded,
			OpenedBy: openapi.Device,
		},
		{
			Route: "GET " + wire.LinkPath + "/probe/{probe}", ID: "probeLink",
			Summary: "The WebSocket that the doctor opens to its own broker", Status: upgraded,
			OpenedBy: openapi.InRequest,
		},
	}
}
