package call

import (
	"context"
	"errors"
	"slices"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/platform/memory"
	"github.com/nexusd/nexusd/broker/internal/routing/job"
	"github.com/nexusd/nexusd/broker/internal/routing/toolset"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/hostcore"
	"github.com/nexusd/nexusd/internal/mcp"
)

// guardResult shows the call's result, or its server's error, to the guards that watch it.
func (p *Pipeline) guardResult(c *state) error {
	guards := p.currentGuards()
	passesOnResults := c.Tool == toolset.CallTool || c.Tool == toolset.ResultTool || c.Tool == toolset.CopyTool
	if _, builtin := c.target.(Builtin); len(guards) == 0 || builtin && passesOnResults || asksForInput(c.result) {
		return c.failure
	}
	passed, err := p.guardAfter(c, c.dueGuards(guards, nil))
	c.row.Guarded(passed)
	_, isCoded := errors.AsType[*fault.Error](c.failure) // a job stores only its text
	if fault.Is(err, fault.GuardUnavailable) && c.reviewable && !isCoded {
		c.withheld, err = err, nil // the job keeps the result, and the guard is asked again when that is fetched
	}
	if err != nil {
		return err
	}
	return c.failure
}

// deliveryCodes are those by which the broker says what became of a call. Their texts are its own.
var deliveryCodes = []fault.Code{
	fault.NodeOffline, fault.NodeBusy, fault.NodeDisabled, fault.OutcomeUnknown, fault.ResultLost, fault.ResultTooLarge,
	fault.Unavailable, fault.PluginUnavailable, fault.UnknownTool, fault.UnknownNode, fault.Refused,
	fault.GuardUnavailable, fault.NotApproved,
}

// pluginDeliveryCodes are those for a plugin's tool.
var pluginDeliveryCodes = []fault.Code{fault.PluginUnavailable, fault.ResultLost, fault.ResultTooLarge}

// isToolsOwn reports whether an error of dispatch may have words of the tool's, which guards must then see.
func (c *state) isToolsOwn(err error) bool {
	if _, refused := errors.AsType[*mcp.Error](err); refused {
		return true
	}
	coded, ok := errors.AsType[*fault.Error](err)
	if !ok || c.ctx.Err() != nil {
		return false
	}
	switch c.target.(type) {
	case Builtin:
		return false
	case *pluginTarget: // a plugin's tool may fail with any code
		return !slices.Contains(pluginDeliveryCodes, coded.Code)
	}
	return !slices.Contains(deliveryCodes, coded.Code)
}

// outcome returns the result, or the failure as an object with a code and a message.
func (c *state) outcome() mcp.Raw {
	if refusal, refused := errors.AsType[*mcp.Error](c.failure); refused {
		return refusal.JSON()
	} else if c.failure != nil {
		return mcp.Encode(fault.Public(c.ctx, c.failure))
	}
	return c.result.JSON()
}

// dueGuards returns the guards that watch the call's result, and whose revisions are not in passed.
func (c *state) dueGuards(guards []*Guard, passed []string) (due []*Guard) {
	subject, guarded := c.subject()
	subject.IsAfter = true
	for _, g := range guards {
		if guarded && hostcore.Watches(c.ctx, g.Plugin, g.Declared, &subject) && !slices.Contains(passed, g.Revision) {
			due = append(due, g)
		}
	}
	return due
}

// guardAfter runs guards, and returns the revisions of those that let the outcome through.
func (p *Pipeline) guardAfter(c *state, guards []*Guard) (passed []string, _ error) {
	subject, _ := c.subject()
	for _, g := range guards {
		call := c.guardedCall(g, &subject)
		if c.downGuards != nil { // a stored result, whose arguments are gone
			call.ArgumentsJson = nil
		}
		call.ResultJson, call.ProtocolError = c.outcome(), c.failure != nil
		verdict, err := p.judge(c, g, call, func(replacement mcp.Raw) error {
			return p.replaceResult(c, replacement, len(call.GetResultJson()))
		})
		if err != nil {
			return passed, err
		}
		if verdict != nil {
			passed = append(passed, g.Revision)
		}
	}
	return passed, nil
}

func (p *Pipeline) replaceResult(c *state, replacement mcp.Raw, oldSize int) error {
	result, err := p.parseResult(replacement)
	if err != nil {
		return err
	}
	if len(replacement) > oldSize && c.Memory != nil {
		reserved, ok := p.Results.Try(c.caller.Share(), int64(len(replacement)))
		if !ok {
			return fault.New(fault.RateLimited, "%v", memory.ErrResultLost)
		}
		c.Memory.Replace(&reserved)
	}
	switch coded, isCoded := errors.AsType[*fault.Error](c.failure); {
	case isCoded:
		c.failure = fault.New(coded.Code, "%s", result.Text("message"))
	case c.failure != nil:
		c.failure = mcp.ParseError(replacement)
	default:
		c.result = result
	}
	return nil
}

// Reviewer implements job.Runner.
func (p *Pipeline) Reviewer(ctx context.Context, caller *authn.Principal, call job.Call) job.Review {
	guards := p.currentGuards()
	if len(guards) == 0 || call.Tool == toolset.CopyTool {
		return nil
	}
	down := map[*Guard]error{}
	return func(stored job.Stored) (mcp.Raw, error) {
		c := &state{
			Request: Request{Tool: call.Tool, Via: call.Via}, ctx: ctx, caller: caller, downGuards: down,
			work: &job.Work{Target: stored.Target}, span: p.enclosingSpan(ctx),
			record: audit.Record{Tool: call.Tool, Node: stored.Name, NodeID: stored.NodeID},
		}
		if stored.NodeID == "" {
			c.target = &pluginTarget{tool: p.Tools.For(caller).PluginTool("", stored.Tool)}
		} else if node, _ := p.Fleet.Find(stored.NodeID); node != nil {
			c.setNode(node)
			c.tool = node.Offer().FindOriginal(stored.Server, stored.Tool)
		}
		due := c.dueGuards(guards, stored.Guards)
		if due == nil {
			return stored.Result, nil
		}
		if stored.Refused {
			c.failure = mcp.ParseError(stored.Result)
		} else {
			c.result = mcp.AsObject(stored.Result)
		}
		if _, err := p.guardAfter(c, due); err != nil {
			return nil, err
		}
		return c.outcome(), nil
	}
}

// whileGuardsStay narrows the permit of a stored result that Reviewer could not show to a new guard.
func (p *Pipeline) whileGuardsStay(permit Permit) Permit {
	before := p.currentGuards()
	isNew := func(g *Guard) bool {
		return g.Declared.GetAfter() && !slices.ContainsFunc(before, func(old *Guard) bool {
			return old.Revision == g.Revision
		})
	}
	return func() bool { return permit() && !slices.ContainsFunc(p.currentGuards(), isNew) }
}
