package call

import (
	"cmp"
	"context"
	"reflect"
	"slices"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/platform/memory"
	"github.com/nexusd/nexusd/broker/internal/routing/job"
	"github.com/nexusd/nexusd/broker/internal/routing/toolset"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

// track lets the job record a client's call of a tool, if it runs long. A plugin's calls end with the plugin, and a
// built-in tool's are its job's rows.
func (p *Pipeline) track(c *state) error {
	if c.Method != "" || c.Runtime != nil || c.Endpoint.Path != "" || c.work == nil && c.Via != "" {
		c.row.Authorized(job.Target{}, p.whileGuardsStay(c.permit)) // its stream can still be resumed
		return nil
	}
	target := job.Target{NodeID: c.record.NodeID, Name: c.record.Node, UserID: userOf(c.node)}
	private := false
	switch t := c.target.(type) {
	case Builtin:
		if c.work == nil { // it may pass on any tool's results
			c.permit, private = p.whileGuardsStay(p.whileScopeStays(c.caller)), true
		}
		if !c.Job.WantsTask() {
			c.row.Authorized(target, c.permit)
			return nil
		}
	case *pluginTarget:
		target.Tool, target.Level, target.Permissions = t.tool.Name, t.level, c.caller.Scope().Permissions
		private = t.tool.Private
	case *copyTarget:
		target.Server, target.Tool = t.to.Tool.Server, t.to.Tool.Original
		target.Source = &job.Target{
			NodeID: t.from.Node.ID, UserID: userOf(t.from.Node), Server: t.from.Tool.Server, Tool: t.from.Tool.Original,
		}
	case nodeTarget:
		if c.tool == nil {
			c.reviewable = true // its row still has the target
			return nil
		}
		target.Server, target.Tool = c.tool.Server, c.tool.Original
		private = c.tools.IsPrivate(c.tool.Original) // an AgentDock has copies of central tools
	}
	c.row.Authorized(target, c.permit)
	if c.reviewable = target.Tool != ""; c.work != nil {
		return nil
	}
	return c.Job.Begin(job.Call{
		Tool: c.Tool, AtServer: c.Endpoint.Node != nil, WantProgress: c.WantProgress, ReadsLinks: c.ReadsLinks,
		Private: private, Trace: c.span.traceContext(),
		Input: job.Input{
			Arguments: c.Arguments, Extra: c.Extra, State: c.Questions.State, Responses: c.Questions.Responses,
			Client: c.Client,
		},
	}, c.ctx.(*authn.Binding).Cancel)
}

// whileScopeStays is the permit of a result that could hold anything that the caller's scope allows now.
func (p *Pipeline) whileScopeStays(caller *authn.Principal) Permit {
	scope := caller.Scope()
	losses := p.Fleet.Losses(scope)
	return func() bool { return p.Fleet.Losses(scope) == losses && reflect.DeepEqual(caller.Scope(), scope) }
}

func userOf(node *fleet.Node) string {
	if node == nil {
		return ""
	}
	return node.Authz().UserID
}

// progress reports to the call's job, which shows it to the client if that wants it.
func (c *state) progress(params mcp.Raw) { c.row.Notify(mcp.Progress, params) }

// sent returns the call on the node, if it was sent before this run of the pipeline.
func (c *state) sent() fleet.SentCall {
	if c.work == nil {
		return nil
	}
	return c.work.Sent
}

// awaitSent returns the outcome of a call that was sent before. done is false if the call has yet to be sent.
func (c *state) awaitSent() (_ mcp.Raw, done bool, _ error) {
	if c.sent() == nil {
		return nil, false, nil
	}
	link := c.span.startLink(c.work.Target.Server, c.work.Target.Tool)
	raw, err := c.sent().Wait(c.ctx, c.linkCaller())
	if link.end(err); !fault.Is(err, wire.NeverArrived) {
		return raw, true, err
	}
	err = c.row.Resend()
	return nil, err != nil, err
}

// Run implements job.Runner.
func (p *Pipeline) Run(ctx context.Context, w job.Work) {
	var reserved memory.Reservation
	defer reserved.Release()
	call := w.Call
	request := Request{
		Tool: call.Tool, Via: call.Via, Arguments: call.Arguments, Extra: call.Extra, SharesArguments: w.Fleet,
		WantProgress: call.WantProgress, ReadsLinks: call.ReadsLinks, Client: call.Client,
		Questions: Questions{State: call.State, Responses: call.Responses}, Job: w.Row.Job(), Memory: &reserved,
	}
	if w.Target.NodeID != "" {
		if request.Node, _ = p.Fleet.Find(w.Target.NodeID); request.Node == nil {
			_, _ = w.Row.End(nil, toolset.ErrUnknownNode(w.Target.NodeID), false)
			return
		}
	}
	if call.AtServer {
		request.Endpoint = toolset.Endpoint{Node: request.Node, Server: w.Target.Server}
	}
	_, _ = p.run(&state{Request: request, ctx: ctx, caller: w.Caller, row: w.Row, work: &w}, w.Began) // the row has it
}

// Permit implements job.Runner.
func (p *Pipeline) Permit(w job.Work) func() bool {
	permit := p.storedPermit(w.Caller, w.Target, w.Call.AtServer)
	if source := w.Target.Source; source != nil {
		return copyPermit(w.Caller, p.storedPermit(w.Caller, *source, false), permit)
	}
	return permit
}

// storedPermit finds the tool at each check, since a node may lack it for a while.
func (p *Pipeline) storedPermit(caller *authn.Principal, target job.Target, atServer bool) Permit {
	return func() bool {
		tools := p.Tools.For(caller)
		if target.NodeID == "" {
			tool := tools.PluginTool("", target.Tool)
			lost := func(permission string) bool { return !slices.Contains(caller.Scope().Permissions, permission) }
			return tool != nil && tool.Permit(caller, target.Level)() && !slices.ContainsFunc(target.Permissions, lost)
		}
		node, _ := p.Fleet.Find(target.NodeID)
		if node == nil { // whether it was still shared when it was removed is not known
			removed := authz.Node{ID: target.NodeID, UserID: cmp.Or(target.UserID, authz.FirstUser), Personal: true}
			return caller.Scope().AllowsOnNode(removed, nil)
		}
		return nodePermit(tools, node, node.Offer().FindOriginal(target.Server, target.Tool), atServer)()
	}
}
