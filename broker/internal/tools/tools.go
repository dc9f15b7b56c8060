// Package tools is the one path of every call: it authorizes, routes, signs
// download links and audits. Every door goes through it.
package tools

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/nexusd/nexusd/agentlink/fault"
	"github.com/nexusd/nexusd/agentlink/mcp"
	"github.com/nexusd/nexusd/agentlink/wire"
	"github.com/nexusd/nexusd/broker/internal/access"
	"github.com/nexusd/nexusd/broker/internal/audit"
	"github.com/nexusd/nexusd/broker/internal/catalog"
	"github.com/nexusd/nexusd/broker/internal/download"
	"github.com/nexusd/nexusd/broker/internal/fleet"
	"github.com/nexusd/nexusd/broker/internal/recent"
)

// Options are a Service's parts and limits.
type Options struct {
	Fleet     *fleet.Fleet
	Downloads *download.Service
	Audit     *audit.Log
	MaxResult int64
	MaxDepth  int
}

// Service lists and calls tools.
type Service struct {
	opts    Options
	views   *recent.Map[string, *View] // by principal
	central atomic.Pointer[central]
}

// New returns a Service.
func New(opts Options) *Service {
	s := &Service{opts: opts, views: recent.NewMap[string, *View](64)}
	s.SetCentral(nil, nil)
	return s
}

// Request is one call of a tool.
type Request struct {
	// Endpoint is the path of a plugin's own MCP endpoint, or empty for /mcp.
	Endpoint string
	// Via names the plugin that makes the call on the caller's behalf, if one does.
	Via       string
	Tool      string
	Arguments mcp.Raw
	// Extra holds further params for the tool's server, such as _meta.
	Extra mcp.Raw
	fleet.Caller
}

// Call runs a tool and returns its result. An *mcp.Error is the answer of the
// tool's own server; for any other error, fault.Public says what happened.
func (s *Service) Call(ctx context.Context, caller *access.Principal, request Request) (mcp.Object, error) {
	record := audit.Record{
		Time: time.Now(), Who: caller.Name, WhoID: caller.ID, Action: "call", Via: request.Via,
		Tool: catalog.Clip(request.Tool, 128), RequestBytes: int64(len(request.Arguments)),
	}
	ctx, release := caller.Bind(ctx)
	defer release()
	result, err := s.call(ctx, caller, request, &record)
	record.Finish(err)
	if _, refused := errors.AsType[*mcp.Error](err); refused || result.Flag("isError") {
		record.Outcome = audit.ToolError
	}
	s.opts.Audit.Add(record)
	return result, err
}

func (s *Service) call(ctx context.Context, caller *access.Principal, request Request, record *audit.Record) (mcp.Object, error) {
	arguments, err := mcp.ParseObject(request.Arguments)
	if errors.Is(err, mcp.ErrTooMany) {
		return nil, fault.New(fault.RequestTooLarge, "The arguments have %v. Nothing was run.", err)
	}
	if err != nil && !mcp.Absent(request.Arguments) {
		return nil, fault.New(fault.InvalidArgument, "The arguments must be a JSON object.")
	}
	if raw, isCentral, err := s.callCentral(ctx, caller, request, arguments); err != nil {
		return nil, err
	} else if isCentral {
		record.ResultBytes = int64(len(raw))
		return s.checkResult(raw)
	}

	node, tool, err := s.route(caller, request.Tool, arguments.Take(catalog.NodeID))
	if node != nil {
		record.Node, record.NodeID = node.Record().Name, node.ID
	}
	if err != nil {
		return nil, err
	}
	for i := range arguments {
		if tool.NodeIDAlias != "" && arguments[i].Name == tool.NodeIDAlias {
			arguments[i].Name = catalog.NodeID
		}
	}
	node.Calls.Add(1)
	raw, err := node.Link.Call(ctx, wire.Call{
		Server: tool.Server, Tool: tool.Original, Arguments: arguments.JSON(), Extra: request.Extra,
	}, request.Caller)
	if fault.Is(err, fault.NodeOffline) {
		err = s.suggestOthers(caller, tool.Name, fault.Public(err))
	}
	if err != nil {
		return nil, err
	}
	record.ResultBytes = int64(len(raw))
	result, err := s.checkResult(raw)
	if err == nil {
		s.opts.Downloads.AddLink(ctx, caller, node, &result)
	}
	return result, err
}

// checkResult trusts no node to have kept the limits.
func (s *Service) checkResult(raw mcp.Raw) (mcp.Object, error) {
	if int64(len(raw)) > s.opts.MaxResult {
		return nil, wire.ResultTooLarge(s.opts.MaxResult)
	}
	if mcp.DeeperThan(raw, s.opts.MaxDepth) {
		return nil, fault.New(fault.ResultTooLarge, "The call ran, but its result is nested deeper than the limit of %d levels.", s.opts.MaxDepth)
	}
	result, err := mcp.ParseObject(raw)
	if errors.Is(err, mcp.ErrTooMany) {
		return nil, fault.New(fault.ResultTooLarge, "The call ran, but its result has %v.", err)
	}
	if err != nil {
		return nil, fault.New(fault.InvalidResult, "The call ran, but its result is not a JSON object. That is a fault of the tool's server.")
	}
	return result, nil
}
