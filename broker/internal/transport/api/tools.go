package api

import (
	"bytes"
	"encoding/json"
	"errors"

	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/routing/call"
	"github.com/nexusd/nexusd/broker/internal/routing/toolset"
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
		Summary: "Call a tool as the owner; the body is its arguments", Shape: toolResult{},
		decode: func(r *request, arguments *mcp.Raw) error {
			*arguments = bytes.TrimSpace(r.body) // the pipeline validates them
			return nil
		},
		serve: func(r *request, arguments mcp.Raw) (mcp.Raw, error) {
			result, err := r.api.Calls.Call(r.Context(), r.actor, call.Request{
				Tool: r.PathValue("tool"), Arguments: arguments, Caller: fleet.Caller{Memory: &r.answerMemory},
			})
			if refused, ok := errors.AsType[*mcp.Error](err); ok {
				return mcp.ErrorResult(refused.Error()), nil
			}
			return result.JSON(), err
		},
	}
)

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
