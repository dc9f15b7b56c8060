package tools

import (
	"context"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/routing/approval"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

var errClientLeft = fault.New(fault.NotApproved,
	"The client left before the owner had approved the call. It did not run.")

func (s *Service) approveCentral(
	ctx context.Context, caller *authn.Principal, level authz.Level,
	request Request, tool *CentralTool, arguments mcp.Raw,
) error {
	if !caller.Scope().Approve || level < authz.WriteAccess || ctx.Err() != nil {
		return context.Cause(ctx)
	}
	if destroys, err := tool.Destroys(ctx, caller, arguments); err != nil || !destroys {
		return err
	}
	return s.awaitApproval(ctx, caller, request, nil, wire.Call{Tool: tool.Name, Arguments: arguments})
}

// awaitApproval holds a destructive call of a caller who needs that. node is nil for a central tool.
func (s *Service) awaitApproval(
	ctx context.Context, caller *authn.Principal, request Request, node *fleet.Node, call wire.Call,
) error {
	ctx, release := caller.BindUntilExpiry(ctx)
	defer release()
	// A legacy call outlives its connection, but one that nobody waits for must not begin.
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	if request.Connection != nil {
		defer context.AfterFunc(request.Connection, func() { cancel(errClientLeft) })()
	}
	held := approval.Call{
		Who: caller.Name, WhoID: caller.ID, Via: request.Via, Tool: call.Tool, Server: call.Server,
		Arguments: call.Arguments, Extra: withInput(request.Extra, nil, request.Responses),
	}
	if node != nil {
		held.Node, held.NodeID = node.Record().Name, node.ID
	}
	err := s.opts.Approvals.Hold(ctx, held)
	if err == nil && node != nil && !sees(caller, node) { // it may have been disabled, or lost a tag
		return errUnknownNode(node.ID)
	}
	return err
}
