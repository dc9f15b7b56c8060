package api

import (
	"bytes"
	"errors"

	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/routing/approval"
	"github.com/nexusd/nexusd/broker/internal/routing/call"
	"github.com/nexusd/nexusd/broker/internal/routing/toolset"
	"github.com/nexusd/nexusd/internal/mcp"
)

func (a *API) listTools(r request) (any, error) {
	list := a.Calls.Tools.For(r.owner).List(toolset.Endpoint{}).Tools
	return map[string]mcp.Raw{"tools": list}, a.Calls.ReserveResult(r.Context(), r.owner, r.room, int64(len(list)))
}

// callTool takes the arguments as its body, and answers with the MCP result.
func (a *API) callTool(r request) (any, error) {
	result, err := a.Calls.Call(r.Context(), r.owner, call.Request{
		Tool: r.PathValue("tool"), Arguments: bytes.TrimSpace(r.body), Caller: fleet.Caller{Memory: r.room},
	})
	if refused, ok := errors.AsType[*mcp.Error](err); ok {
		return mcp.ErrorResult(refused.Error()), nil
	}
	return result.JSON(), err
}

// ApprovalList answers GET /v1/approvals.
type ApprovalList struct {
	Approvals []approval.Call `json:"approvals"`
}

func (a *API) listApprovals(request) (any, error) { return ApprovalList{a.Approvals.List()}, nil }

func (a *API) decide(allow bool) func(request) (any, error) {
	return func(r request) (any, error) { return a.Approvals.Decide(r.owner, r.PathValue("call"), allow) }
}
