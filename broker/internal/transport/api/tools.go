package api

import (
	"bytes"
	"encoding/json"
	"errors"

	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/routing/call"
	"github.com/nexusd/nexusd/broker/internal/routing/toolset"
	"github.com/nexusd/nexusd/broker/internal/service/admin"
	"github.com/nexusd/nexusd/internal/mcp"
)

// The routes that list and call tools. They use the call pipeline, as an MCP client does.
var (
	ListTools = Route[None, map[string]mcp.Raw]{
		Pattern: "GET /v1/tools", ID: "listTools", Summary: "List the tools, as MCP defines them", Shape: toolList{},
		serve: func(r *request, _ None) (map[string]mcp.Raw, error) {
			list := r.api.Calls.Tools.For(r.actor).List(toolset.Endpoint{}).Tools
			err := r.api.Calls.ReserveResult(r.Context(), r.actor, &r.answerMemory, int64(len(list)))
			return map[string]mcp.Raw{"tools": list}, err
		},
	}
	CallTool = Route[mcp.Raw, mcp.Raw]{
		Pattern: "POST /v1/tools/{tool}/call", ID: "callTool",
		Summary: "Call a tool as the signed-in user; the body is its arguments", Shape: toolResult{},
		decode: func(r *request, arguments *mcp.Raw) error {
			*arguments = bytes.TrimSpace(r.body) // the pipeline validates them
			return nil
		},
		Params: []Param{{
			Name: keepAliveParam, Type: "boolean",
			Description: "Send spaces during a long call. An error after the first is a result with isError.",
		}},
		serve: func(r *request, arguments mcp.Raw) (mcp.Raw, error) {
			return r.keepingAlive(func() (mcp.Raw, error) { return callTool(r, arguments) })
		},
	}
)

func callTool(r *request, arguments mcp.Raw) (mcp.Raw, error) {
	result, err := r.admin.Call(r.Context(), call.Request{
		Tool: r.PathValue("tool"), Arguments: arguments, Memory: &r.answerMemory,
		Inbound: call.Inbound{Header: r.Header},
	})
	if refused, ok := errors.AsType[*mcp.Error](err); ok {
		return mcp.ErrorResult(refused.Error()), nil
	}
	return result.JSON(), err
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

// ToolCatalog answers ListCatalog.
type ToolCatalog struct {
	Tools []admin.ToolInfo `json:"tools"`
}

// ToolChangeList answers ListToolChanges.
type ToolChangeList struct {
	Changes []admin.ToolChange `json:"changes"`
}

// AcceptRequest is the body of AcceptTool, if it has one.
type AcceptRequest struct {
	// ID picks one change. Without it, every change of the tool is accepted.
	ID *string `json:"id,omitempty"`
}

// AcceptedTool answers AcceptTool.
type AcceptedTool struct {
	Name string `json:"name"`
	// Waiting counts the tool's other changes, which are still to be accepted.
	Waiting int `json:"waiting"`
}

// The routes with which the owner curates the tools.
var (
	ListCatalog = Route[None, ToolCatalog]{
		Pattern: "GET /v1/tools/catalog", ID: "listCatalog",
		Summary: "List every tool, with its size, nodes, recent calls and state",
		serve: func(r *request, _ None) (list ToolCatalog, _ error) {
			for _, tool := range r.admin.Tools() {
				list.Tools = append(list.Tools, tool.Info())
			}
			return list, nil
		},
	}
	EditTool = Route[catalog.Edit, admin.ToolInfo]{
		Pattern: "PATCH /v1/tools/{tool}", ID: "editTool", Summary: "Rename, describe, hide or feature a tool",
		serve: func(r *request, edit catalog.Edit) (admin.ToolInfo, error) {
			tool, err := r.admin.EditTool(r.PathValue("tool"), edit)
			if err != nil {
				return admin.ToolInfo{}, err
			}
			return tool.Info(), nil
		},
	}
	ListToolChanges = Route[None, ToolChangeList]{
		Pattern: "GET /v1/tools/changes", ID: "listToolChanges",
		Summary: "List the changes of tools' definitions that have not been accepted",
		serve: func(r *request, _ None) (ToolChangeList, error) {
			list := ToolChangeList{Changes: []admin.ToolChange{}}
			for _, change := range r.admin.ToolChanges() {
				list.Changes = append(list.Changes, admin.DescribeChange(change))
			}
			return list, nil
		},
	}
	AcceptTool = Route[AcceptRequest, AcceptedTool]{
		Pattern: "POST /v1/tools/{tool}/accept", ID: "acceptTool", Summary: "Accept a tool's changed definition",
		serve: func(r *request, body AcceptRequest) (AcceptedTool, error) {
			name := r.PathValue("tool")
			waiting, err := r.admin.AcceptTool(name, body.ID)
			return AcceptedTool{name, waiting}, err
		},
	}
	PreviewTools = Route[None, admin.ToolPreview]{
		Pattern: "GET /v1/tools/preview/{credential}", ID: "previewTools",
		Summary: "Show the tools and instructions that a token or a grant gets",
		Params:  []Param{{Name: "credential", Description: "A token's id or name, or a grant's id."}, tokenUser[0]},
		serve: func(r *request, _ None) (admin.ToolPreview, error) {
			credential, err := r.token(r.PathValue("credential"))
			if err != nil {
				return admin.ToolPreview{}, err
			}
			preview, err := r.admin.PreviewTools(credential)
			if err != nil {
				return preview, err
			}
			return preview, r.api.Calls.ReserveResult(r.Context(), r.actor, &r.answerMemory, int64(preview.Bytes))
		},
	}
)
