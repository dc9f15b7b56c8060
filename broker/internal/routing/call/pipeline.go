// Package call is the one path of every call, whether it comes from /mcp, a server's endpoint, /v1, fleet_call or a
// plugin. This file has the stages, and each kind of target has a file of its own.
package call

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/platform/memory"
	"github.com/nexusd/nexusd/broker/internal/routing/approval"
	"github.com/nexusd/nexusd/broker/internal/routing/job"
	"github.com/nexusd/nexusd/broker/internal/routing/toolset"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/lenient"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

// A stage takes a call one step further. An error skips the remaining stages, except for finish.
type stage func(*Pipeline, *state) error

// stages run in this order, and then finish does.
var stages = []stage{
	(*Pipeline).resolve,
	(*Pipeline).authorize,
	(*Pipeline).limit,
	(*Pipeline).track,
	(*Pipeline).reserve,
	(*Pipeline).readArguments,
	(*Pipeline).guard,
	(*Pipeline).approve,
	(*Pipeline).dispatch,
	(*Pipeline).guardResult,
	(*Pipeline).rewriteLinks,
}

// target is what a call is addressed to. resolve makes one for each call.
type target interface {
	// authorize refuses what the caller may not use in the same words as what does not exist.
	authorize(*state) (Permit, error)
	// approval returns what the owner must be shown, or nil if the call destroys nothing.
	approval(*state) (*approval.Call, error)
	// dispatch runs the call, at most once.
	dispatch(*Pipeline, *state) (mcp.Object, error)
}

// state is one call on its way through the stages.
type state struct {
	Request
	// From authorize on, ctx also ends when the credential is revoked or no longer allows the call.
	ctx    context.Context
	unbind context.CancelFunc
	caller *authn.Principal
	tools  toolset.Set
	record audit.Record
	row    *job.Row
	span   *span
	// work is set for a job's call that no request runs.
	work *job.Work
	// parent is set for a call that a copy makes.
	parent *state

	// Set by resolve, except that shared args are set by reserve, and a runtime request's node by authorize.
	// node and tool are nil unless the target is on a node.
	args   mcp.Object
	target target
	node   *fleet.Node
	tool   *catalog.Tool

	permit     Permit             // set by authorize
	argsMemory memory.Reservation // set by reserve
	answers    int                // set by limit: the rounds of questions that were answered free of charge
	// reviewable says that guards can be shown the result again if it is stored. It is set by track.
	reviewable bool

	// Set by guard.
	argsChanged bool
	demands     []approval.Demand

	// answering is set by dispatch once the server has asked a question.
	answering bool
	// dispatch sets one of these. failure is the tool's own error, which guardResult returns.
	result  mcp.Object
	failure error
	// withheld is what the caller gets in place of an outcome that a guard has yet to check.
	withheld error
	// downGuards is set for a stored result. It spares the job's other rows the wait for a guard that is down or late.
	downGuards map[*Guard]error
}

// Call runs a request and returns its result. An *mcp.Error goes to the client as it is; for any other error,
// fault.Public says what the client may learn.
func (p *Pipeline) Call(ctx context.Context, caller *authn.Principal, request Request) (mcp.Object, error) {
	if request.Job == nil {
		request.Job = p.Jobs.New(caller, job.Client{})
		defer request.Job.Leave(true)
	}
	return p.run(&state{Request: request, ctx: ctx, caller: caller, row: request.Job.First()}, time.Now())
}

func (p *Pipeline) run(c *state, began time.Time) (mcp.Object, error) {
	ctx, caller := c.ctx, c.caller
	c.tools, c.unbind = p.Tools.For(caller), func() {}
	c.record = caller.AuditRecord(cmp.Or(c.Method, "call"), c.Endpoint.Server)
	c.record.Time, c.record.Via = began, c.Via
	c.record.Tool, c.record.RequestBytes = catalog.Clip(c.Tool, 128), int64(len(c.Arguments))
	p.startTrace(c)
	var err error
	for _, run := range stages {
		err = fault.Contain(ctx, func() error { return run(p, c) })
		if err != nil {
			break
		}
	}
	result, err := p.finish(c, err)
	c.endTrace(result, err)
	return result, err
}

// resolve reads the arguments and picks the target. Whether that exists is for authorize to say.
func (p *Pipeline) resolve(c *state) (err error) {
	if !c.SharesArguments { // reserve reads those, once it has the memory
		if c.args, err = parseArguments(lenient.Arguments(c.Arguments, p.MaxDepth)); err != nil {
			return err
		}
	}
	pluginTool := c.tools.PluginTool(c.Endpoint.Path, c.Tool)
	switch {
	case c.Runtime != nil:
		c.target = resolveRuntime(c)
	case c.Method != "":
		c.target = p.resolveMethod(c)
	case c.Endpoint.Node != nil:
		c.target = resolveServer(c)
	case c.sent() != nil:
		c.target = resolveNode(c)
	case c.work != nil && c.Tool == toolset.CopyTool:
		c.target = resolveCopy(c)
	case c.Endpoint.IsFleet() && p.builtins[c.Tool] != nil:
		c.target = p.builtins[c.Tool]
	case pluginTool != nil || c.Endpoint.Path != "":
		c.target = &pluginTarget{tool: pluginTool}
	default:
		c.target = resolveNode(c)
	}
	return nil
}

// authorize checks the caller's scope, and has the call cancelled if a revocation or an edit later takes it away.
func (p *Pipeline) authorize(c *state) error {
	if err := p.checkInTouch(c); err != nil {
		return err
	}
	permit, err := c.target.authorize(c)
	if err != nil {
		return err
	}
	if c.tool != nil {
		c.record.Listed.Listing = c.tool.ID
	} else if c.Endpoint.IsFleet() && c.record.Action != copyAction {
		c.record.Listed.Central = c.Tool
	}
	c.permit = permit
	c.ctx, c.unbind = c.caller.BindWhile(c.ctx, permit)
	return context.Cause(c.ctx)
}

// checkInTouch refuses new work on a broker that could have missed a revocation.
func (p *Pipeline) checkInTouch(c *state) error {
	if c.sent() != nil {
		return nil
	}
	return p.Cluster.Err()
}

// reserve waits for the memory that the call's copy of its arguments needs, and then parses them. A handler reserves
// that memory with the request's body, but the calls of one fleet_call share a body.
func (p *Pipeline) reserve(c *state) (err error) {
	if !c.SharesArguments {
		return nil
	}
	c.argsMemory, err = p.ArgumentCopies.Wait(c.ctx, c.caller.Share(), int64(len(c.Arguments)))
	if err != nil && c.sent() == nil {
		return job.ErrNotStarted
	} else if err != nil {
		return err
	}
	c.args, err = parseArguments(c.Arguments)
	return cmp.Or(err, c.recheck())
}

// readArguments settles what the arguments mean, before the target or the owner judges them. resolve has taken
// arguments that came in a string, to find their target; only our own tools may be called so.
func (p *Pipeline) readArguments(c *state) error {
	plugin, isPlugin := c.target.(*pluginTarget)
	node, isNode := c.target.(nodeTarget)
	_, builtin := c.target.(Builtin)
	switch {
	case isPlugin && plugin.tool.Lenient != nil:
		plugin.readLeniently(p, c)
	case mcp.Kind(c.Arguments) == '"' && !builtin && (c.tool == nil || c.tool.Server != wire.BuiltinServer):
		return errNotAnObject
	case isNode:
		return node.readArguments(c)
	}
	return nil
}

// dispatch runs the call on its target.
func (p *Pipeline) dispatch(c *state) (err error) {
	if err := p.checkInTouch(c); err != nil { // it may have waited since authorize
		return err
	}
	switch c.target.(type) {
	case nodeTarget, *copyTarget: // these say themselves when they have begun
	default:
		if err := c.row.Sending(nil); err != nil {
			return err
		}
	}
	c.result, err = c.target.dispatch(p, c)
	if err != nil && c.isToolsOwn(err) {
		c.failure, err = err, nil
	}
	return err
}

// finish adds a download link to a result that describes a file, gives the job its outcome, audits the call and
// releases what it holds.
func (p *Pipeline) finish(c *state, err error) (mcp.Object, error) {
	if err == nil && c.tool != nil {
		err = fault.Contain(c.ctx, func() error {
			p.Transfers.AddLink(c.ctx, c.caller, c.node, c.tool, &c.result)
			return nil
		})
	}
	gone := c.Connection != nil && c.Connection.Err() != nil && c.ctx.Err() == nil
	c.argsMemory.Release()
	c.unbind()
	done, err := c.row.End(c.result, err, gone)
	if !done { // it is audited where it ends
		return nil, err
	}
	if c.withheld != nil {
		err = c.withheld
	}
	if err != nil {
		c.result = nil
	}

	c.record.Finish(err)
	_, refused := errors.AsType[*mcp.Error](err)
	switch {
	case c.Runtime != nil: // its answer is not an MCP result
	case refused || c.result.Flag("isError"):
		c.record.Outcome = audit.ToolError
	case asksForInput(c.result):
		c.record.Outcome = audit.InputRequired
	}
	if c.Runtime != nil && c.Runtime.Change != "" {
		p.Audit.AddManagement(c.record)
	} else {
		p.Audit.Add(c.record)
	}
	if err != nil {
		return nil, err
	}
	return c.result, nil
}

// setNode names the call's node in its audit record, even if the caller may not see that node.
func (c *state) setNode(node *fleet.Node) {
	if node != nil {
		c.node = node
		c.record.Node = node.Record().Name
		c.record.NodeID = node.ID
	}
}

// recheck must follow a wait, during which the node may have been disabled or lost a tag, and the tool been hidden or
// changed.
func (c *state) recheck() error {
	if c.sent() != nil {
		return nil
	}
	if c.node != nil && !c.tools.Sees(c.node) {
		return toolset.ErrUnknownNode(c.node.ID)
	}
	if plugin, ok := c.target.(*pluginTarget); ok && !c.tools.MayUsePlugin(plugin.tool) {
		return toolset.ErrUnknownTool(c.Tool)
	}
	if c.tool == nil {
		return nil
	}
	now := c.node.Offer().FindOriginal(c.tool.Server, c.tool.Original)
	if now != nil && !c.tools.MayUseAtServer(c.node, now) {
		return toolset.ErrUnknownTool(c.Tool)
	}
	return nil
}
