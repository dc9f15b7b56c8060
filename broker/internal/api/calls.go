package api

import (
	"bytes"
	"cmp"
	"errors"
	"strconv"

	"github.com/nexusd/nexusd/agentlink/fault"
	"github.com/nexusd/nexusd/agentlink/mcp"
	"github.com/nexusd/nexusd/broker/internal/audit"
	"github.com/nexusd/nexusd/broker/internal/tools"
)

const maxAuditRecords = 10_000

func (a *API) listTools(r request) (any, error) {
	return map[string]mcp.Raw{"tools": a.Tools.View(r.owner, tools.Place{}).Tools}, nil
}

// callTool takes the arguments as its body, and answers with the MCP result.
func (a *API) callTool(r request) (any, error) {
	result, err := a.Tools.Call(r.Context(), r.owner, tools.Request{Tool: r.PathValue("tool"), Arguments: bytes.TrimSpace(r.body)})
	if refused, ok := errors.AsType[*mcp.Error](err); ok {
		return mcp.ErrorResult(refused.Error()), nil
	}
	return result.JSON(), err
}

// AuditList answers GET /v1/audit.
type AuditList struct {
	Records []audit.Record `json:"records"`
}

func (a *API) listAudit(r request) (any, error) {
	query := r.URL.Query()
	limit, err := strconv.Atoi(cmp.Or(query.Get("limit"), "100"))
	if err != nil || limit < 1 || limit > maxAuditRecords {
		return nil, fault.New(fault.InvalidArgument, "The limit must be a number from 1 to %d.", maxAuditRecords)
	}
	records, err := a.Audit.Recent(audit.Query{Who: query.Get("who"), Node: query.Get("node"), Tool: query.Get("tool"), Limit: limit})
	return AuditList{records}, err
}
