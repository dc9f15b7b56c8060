package tools

import (
	"context"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/wire"
)

// A permit reports whether the caller's scope still allows a call that it allowed once.
type permit func() bool

var errWithheld = fault.New(fault.Forbidden,
	"The credential no longer allows this call, so its outcome is withheld. The call may have run.")

// visible returns the row as its caller may see it now.
func (r *row) visible() row {
	shown := row{NodeID: r.NodeID, Name: r.Name, Status: r.Status, Result: r.Result, Error: r.Error}
	if r.Status != isRunning && r.permit != nil && !r.permit() {
		shown.Status, shown.Result, shown.Error = failed, nil, errWithheld
	}
	return shown
}

// bind returns a context that ends when an edit of the credential takes the permit away.
func (r Request) bind(ctx context.Context, caller *authn.Principal, p permit) (context.Context, context.CancelFunc) {
	if r.permit != nil {
		*r.permit = p
	}
	return caller.BindWhile(ctx, p)
}

// admit returns the context of a call that address has routed, once the owner has approved it if need be.
// tool is nil for any other request to a server. release is needed after an error too.
func (s *Service) admit(
	ctx context.Context, caller *authn.Principal, request Request, node *fleet.Node, tool *catalog.Tool, call wire.Call,
) (_ context.Context, release context.CancelFunc, err error) {
	central, atServer := s.central.Load(), request.Node != nil && tool != nil
	ctx, release = request.bind(ctx, caller, func() bool {
		return allowsOnNode(caller, node, tool) && (!atServer || central.allowsAtServer(caller, node, tool))
	})
	if ctx.Err() == nil && tool != nil && tool.Destructive && caller.Scope().Approve {
		return ctx, release, s.awaitApproval(ctx, caller, request, node, call)
	}
	return ctx, release, context.Cause(ctx)
}

func allowsOnNode(caller *authn.Principal, node *fleet.Node, tool *catalog.Tool) bool {
	return caller.Scope().AllowsOnNode(node.ID, node.Record().Tags, tool)
}
