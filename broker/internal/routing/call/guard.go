package call

import (
	"bytes"
	"cmp"
	"context"
	"strings"
	"time"

	"github.com/go-json-experiment/json/jsontext"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/routing/approval"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/hostcore"
	"github.com/nexusd/nexusd/internal/mcp"
	pb "github.com/nexusd/nexusd/sdk/pluginv1"
)

// Guard is a plugin's guard, with the owner's choices for it.
type Guard struct {
	Declared *pb.Guard
	// Name is PLUGIN.NAME.
	Plugin, Name string
	// Revision names the guard together with its program and settings.
	Revision string
	// Optional lets a call go on if the guard is down or late.
	Optional bool
	Judge    Judge
}

// Judge returns a guard's well-formed verdict, within its timeout. accept gets the verdict's replacement, if that is to
// be used, and its error is a failure of the guard.
type Judge func(
	ctx context.Context, caller *authn.Principal, call *pb.GuardedCall, accept func(mcp.Raw) error,
) (*pb.Verdict, error)

// SetGuards replaces the guards, which run in this order.
func (p *Pipeline) SetGuards(guards []*Guard) { p.guards.Store(&guards) }

func (p *Pipeline) currentGuards() []*Guard {
	if guards := p.guards.Load(); guards != nil {
		return *guards
	}
	return nil
}

// subject describes the call to the guards. It reports false for a request that no guard sees.
func (c *state) subject() (s hostcore.Subject, guarded bool) {
	s = hostcore.Subject{
		Tool: c.Tool, ListedAs: c.Tool, NodeID: c.record.NodeID, NodeName: c.record.Node,
		CallerID: c.caller.ID, CallerName: c.caller.Name,
	}
	if c.node != nil {
		s.Tags = c.node.Record().Tags
	}
	switch {
	case c.Runtime != nil, c.record.Action == copyAction: // guards see fleet_copy itself, and a copy's two calls
		return s, false
	case c.Method != "":
		return s, c.node != nil && (c.Method == mcp.ReadResource || c.Method == mcp.GetPrompt)
	case c.tool != nil:
		s.Tool, s.ListedAs = c.tool.Original, c.tool.Name
	case c.work != nil: // the node may have dropped the tool since
		s.Tool = cmp.Or(c.work.Target.Tool, c.Tool)
	}
	return s, true
}

// server names the node's server that gets the call, if one does.
func (c *state) server() string {
	switch {
	case c.tool != nil:
		return c.tool.Server
	case c.work != nil:
		return c.work.Target.Server
	}
	return c.record.Subject
}

// guardedCall is what a guard is told of the call.
func (c *state) guardedCall(g *Guard, s *hostcore.Subject) *pb.GuardedCall {
	call := &pb.GuardedCall{
		Guard: g.Declared.GetName(), Via: c.Via, Method: cmp.Or(c.Method, mcp.CallTool), Tool: s.Tool,
		ListedAs: s.ListedAs, Server: c.server(), ArgumentsJson: c.args.JSON(),
	}
	if s.NodeID != "" {
		call.Node = &pb.Node{Id: s.NodeID, Name: s.NodeName, Tags: s.Tags}
	}
	if c.node != nil {
		offer := c.node.Offer()
		call.Node.Online, call.Node.Os, call.Node.Arch = c.node.Link.Status().Online, offer.OS, offer.Arch
	}
	_, isBuiltin := c.target.(Builtin)
	switch plugin, isPlugin := c.target.(*pluginTarget); {
	case c.Method != "":
		call.ReadOnly, call.ArgumentsJson = true, mcp.AsObject(c.Extra).JSON()
	case c.tool != nil:
		call.ReadOnly, call.Destructive = c.tool.ReadOnly, c.tool.Destructive
	case isPlugin && plugin.tool != nil:
		call.Plugin, call.Destructive = plugin.tool.Plugin, catalog.IsDestructive(plugin.tool.Definition)
		call.ReadOnly = plugin.tool.Definition.Object("annotations").Flag("readOnlyHint")
	case isBuiltin: // only the calls that it makes can change anything, and guards see those
		call.ReadOnly = true
	case c.work != nil: // nothing is known of a tool that has gone
		call.Destructive = true
	}
	return call
}

// guard shows the call to the guards that watch it. Each sees the changes of those before it.
func (p *Pipeline) guard(c *state) error {
	guards := p.currentGuards()
	if len(guards) == 0 || c.sent() != nil {
		return nil
	}
	subject, guarded := c.subject()
	watched := false
	for _, g := range guards {
		if !guarded || !hostcore.Watches(c.ctx, g.Plugin, g.Declared, &subject) {
			continue
		}
		call := c.guardedCall(g, &subject)
		if !watched {
			if err := checkUnambiguous(call.GetArgumentsJson()); err != nil {
				return err
			}
			watched = true
		}
		if err := p.guardBefore(c, g, call); err != nil {
			return err
		}
	}
	if !watched {
		return nil
	}
	return c.recheck()
}

func (p *Pipeline) guardBefore(c *state, g *Guard, call *pb.GuardedCall) error {
	var changed mcp.Object
	verdict, err := p.judge(c, g, call, func(replacement mcp.Raw) (err error) {
		changed, err = parseArguments(replacement)
		if err == nil && c.node != nil && changed.Get(catalog.NodeID) != nil && c.args.Get(catalog.NodeID) == nil {
			return fault.New(fault.InvalidResult, "A guard cannot move a call to another node.")
		}
		return err
	})
	if err != nil || verdict == nil {
		return err
	}
	if verdict.GetDecision() == pb.Verdict_DECISION_ASK_OWNER {
		c.demands = append(c.demands, approval.Demand{Guard: g.Name, Reason: verdict.GetReason()})
	}
	if changed != nil {
		c.args, c.argsChanged = changed, true
	}
	return nil
}

// guardResumed is for a call that is about to be sent again, or answered, after the guard stage has stood back for it.
// Its job has stored the arguments as they were before the guards.
func (p *Pipeline) guardResumed(c *state) error {
	c.work.Sent = nil
	if err := c.recheck(); err != nil {
		return err
	}
	if err := p.guard(c); err != nil || !c.argsChanged && c.demands == nil {
		return err
	}
	return p.approve(c)
}

// judge asks one guard, and audits its verdict. That is nil if an optional guard has failed, and a refusal is an error.
func (p *Pipeline) judge(c *state, g *Guard, call *pb.GuardedCall, accept func(mcp.Raw) error) (*pb.Verdict, error) {
	isAfter := len(call.GetResultJson()) > 0
	record := c.caller.AuditRecord("guard.before", g.Name)
	record.Time, record.Via = time.Now(), c.Via
	record.Tool, record.Node, record.NodeID = cmp.Or(c.record.Tool, c.Method), c.record.Node, c.record.NodeID
	if isAfter {
		record.Action = "guard.after"
	}
	span := c.span.startGuard(record.Action, g.Name)
	var verdict *pb.Verdict
	err := c.downGuards[g]
	if err == nil {
		verdict, err = g.Judge(span.within(c.ctx), c.caller, call, accept)
		if c.downGuards != nil && fault.Is(err, fault.PluginUnavailable) { // any other failure is of this result only
			c.downGuards[g] = err
		}
	}
	outcome := ""
	switch {
	case err != nil && c.ctx.Err() != nil:
		err = context.Cause(c.ctx)
	case err != nil && g.Optional && !fault.Is(err, fault.RateLimited): // or a flood would get a caller past it
		verdict, err, outcome = nil, nil, audit.Skipped
	case err != nil:
		err = c.errGuardFailed(g, isAfter)
	case verdict.GetDecision() == pb.Verdict_DECISION_REFUSE:
		err = c.errRefused(g, isAfter, verdict.GetReason())
	case verdict.GetDecision() == pb.Verdict_DECISION_ASK_OWNER:
		outcome = audit.ApprovalRequired
	case len(verdict.GetReplacementJson()) > 0:
		outcome = audit.Changed
	}
	span.end(err)
	record.Finish(err)
	record.Outcome = cmp.Or(outcome, record.Outcome)
	p.Audit.Add(record)
	return verdict, err
}

// describeRun says what has become of a call that a guard stops before it is sent. An answer to a server's question
// continues a call that has begun.
func (c *state) describeRun() string {
	if c.answering || c.Questions.State != nil || c.Questions.Responses != nil {
		return "may have run in part"
	}
	return "did not run"
}

// describeOutcome says what has become of a call that a guard stops after it was sent, and what is withheld.
func (c *state) describeOutcome() (fate, withheld string) {
	if c.failure != nil {
		return "The call failed and may have run in part", "error"
	}
	return "The call ran", "result"
}

func (c *state) errRefused(g *Guard, isAfter bool, reason string) error {
	because := "."
	if reason != "" {
		because = ": " + reason
	}
	if fate, withheld := c.describeOutcome(); isAfter {
		return fault.New(fault.ResultWithheld,
			"%s, but the guard %s withholds its %s%s", fate, g.Name, withheld, because)
	}
	return fault.New(fault.Refused, "The guard %s refused the call, which %s%s", g.Name, c.describeRun(), because)
}

// errGuardFailed leaves out the cause, which may quote the result that the guard was to check.
func (c *state) errGuardFailed(g *Guard, isAfter bool) error {
	const advice = ` An admin sees why in "nexusd guard list".`
	if fate, withheld := c.describeOutcome(); isAfter {
		return fault.New(fault.GuardUnavailable,
			"%s, but the guard %s could not check its %s, which is withheld."+advice, fate, g.Name, withheld)
	}
	return fault.New(fault.GuardUnavailable,
		"The guard %s could not check the call, which %s."+advice, g.Name, c.describeRun())
}

// checkUnambiguous refuses arguments that a guard and a tool might read differently, because JSON decoders disagree.
func checkUnambiguous(arguments mcp.Raw) error {
	const format = "A guard checks this call, so its arguments must %s. Nothing was run."
	decoder := jsontext.NewDecoder(bytes.NewBuffer(arguments))
	if decoder.SkipValue() != nil {
		return fault.New(fault.InvalidArgument, format, "be valid Unicode, and repeat no name within an object")
	}
	seen := map[string]bool{}
	for _, member := range mcp.AsObject(arguments) {
		folded := strings.ToUpper(strings.ToLower(member.Name))
		if seen[folded] {
			return fault.New(fault.InvalidArgument, format, "have names that differ in more than letter case")
		}
		seen[folded] = true
	}
	return nil
}
