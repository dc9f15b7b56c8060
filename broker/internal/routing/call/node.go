package call

import (
	"cmp"
	"context"
	"strings"

	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/routing/approval"
	"github.com/nexusd/nexusd/broker/internal/routing/toolset"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

// nodeTarget is a tool of a node, or any request to one of its servers.
type nodeTarget struct {
	// nodeID is the id or name that the caller gave. It is empty at a server's own endpoint.
	nodeID   string
	atServer bool
	// server gets a request that is not a tool's.
	server string
}

// resolveNode finds the tool on the node that the argument node_id names, or else on the only one that has it.
func resolveNode(c *state) nodeTarget {
	var t nodeTarget
	if given := c.args.Take(catalog.NodeID); c.Node != nil { // shared arguments are not parsed yet, and keep theirs
		t.nodeID = c.Node.ID
	} else if !mcp.Absent(given) {
		t.nodeID = mcp.Unquote(given) // an empty one may be a script's unset variable, and chooses no node
	} else if only := c.tools.OnlyProvider(c.Tool); only != nil {
		t.nodeID = only.ID
	}
	node := c.Node
	if node == nil {
		node = c.tools.Find(t.nodeID)
	}
	if node != nil {
		c.setNode(node)
		if c.tool = node.Offer().Find(c.Tool); c.work != nil && c.work.Target.Tool != "" { // names may have moved
			c.tool = node.Offer().FindOriginal(c.work.Target.Server, c.work.Target.Tool)
		}
	}
	return t
}

// readArguments refuses an argument that the caller may have from another node's version of the tool, and gives the
// rest the names that the tool's server knows.
func (t nodeTarget) readArguments(c *state) error {
	if c.tool == nil || t.atServer {
		return nil
	}
	// A model may copy our node_id into fleet_call's arguments. It stays only if it can be the tool's own.
	if alias := c.tool.NodeIDAlias(); c.SharesArguments && (alias == "" || c.args.Get(alias) != nil) {
		c.args.Take(catalog.NodeID)
	}
	others := func() []*catalog.Definition { return c.tools.Definitions(c.tool.Name, c.Tool) }
	if path := c.tool.UnknownArgument(c.args, others); path != nil && c.sent() == nil {
		return fault.New(fault.InvalidArgument,
			"%s on %q does not know the argument %.200q, which it has on other nodes. Nothing was run. "+
				"%s shows each node's schema.", c.Tool, c.record.Node, strings.Join(path, "."), toolset.SearchTool)
	}
	for i, member := range c.args {
		if original, renamed := c.tool.Aliases[member.Name]; renamed {
			c.args[i].Name = original
		}
	}
	return nil
}

func resolveServer(c *state) nodeTarget {
	c.setNode(c.Endpoint.Node)
	if c.Method == "" {
		c.tool = c.node.Offer().FindOriginal(c.Endpoint.Server, c.Tool)
	}
	return nodeTarget{atServer: true, server: c.Endpoint.Server}
}

func (t nodeTarget) authorize(c *state) (Permit, error) {
	switch {
	case c.sent() != nil: // only the caller's scope can end it now
	case c.Method != "":
		if refusal := c.tools.CheckMethod(c.Endpoint, c.Method); refusal != nil {
			return nil, refusal
		}
	case t.atServer:
		if !c.tools.Sees(c.node) || !c.tools.MayUseAtServer(c.node, c.tool) {
			return nil, toolset.ErrUnknownTool(c.Tool)
		}
	case !c.tools.Sees(c.node) || !c.tools.MayUse(c.node, c.tool):
		return nil, c.tools.Explain(c.Tool, t.nodeID, c.node)
	}
	return nodePermit(c.tools, c.node, c.tool, t.atServer), nil
}

// nodePermit takes values, not the call's state, so that a kept permit does not keep the arguments and the result.
func nodePermit(tools toolset.Set, node *fleet.Node, tool *catalog.Tool, atServer bool) Permit {
	return func() bool {
		return tools.InScope(node, tool) && (!atServer || tool == nil || tools.MayUseAtServer(node, tool))
	}
}

func (nodeTarget) approval(c *state) (*approval.Call, error) {
	if c.tool == nil || !c.tool.Destructive || c.sent() != nil {
		return nil, nil
	}
	return &approval.Call{Server: c.tool.Server, Tool: c.tool.Original, Arguments: c.args.JSON()}, nil
}

func (t nodeTarget) dispatch(p *Pipeline, c *state) (mcp.Object, error) {
	sent := wire.Call{
		Server: t.server, Method: c.Method, Extra: c.Extra, WantProgress: c.WantProgress, Client: c.Client,
	}
	if c.tool != nil {
		sent.Server = c.tool.Server
		sent.Tool = c.tool.Original
		sent.Arguments = c.args.JSON()
	} else if c.sent() != nil { // the node has dropped the tool since
		sent.Server, sent.Tool, sent.Arguments = c.work.Target.Server, c.work.Target.Tool, c.args.JSON()
	}
	if c.sent() == nil {
		defer p.Audit.Begin(&c.record).End()
	}
	result, err := p.callNode(c, sent)
	if fault.Is(err, fault.NodeOffline) && !t.atServer && c.Node == nil {
		if others := p.Tools.For(c.caller).Providers(c.Tool); others != nil && others.Count > 1 {
			err = fault.New(fault.NodeOffline, "%s %s", fault.Public(c.ctx, err).Message, others)
		}
	}
	return result, err
}

// callNode sends a call over its node's link, once for each round of the server's questions.
func (p *Pipeline) callNode(c *state, first wire.Call) (mcp.Object, error) {
	first.Credential = c.caller.ID
	server := questioner{c.caller, c.node, first.Server}
	raw, done, err := c.awaitSent()
	var requestState mcp.Raw
	if !done {
		if requestState, err = p.openState(server, first, c.Questions.State); err != nil {
			return nil, err
		}
		raw, err = p.send(c, &first, requestState, c.Questions.Responses)
	}
	for round := 1; err == nil; round++ {
		c.record.ResultBytes += int64(len(raw))
		result, invalid := p.parseResult(raw)
		if invalid != nil || !asksForInput(result) {
			return result, invalid
		}
		questions := result.Object("inputRequests")
		requestState = result.Get("requestState")
		mayAsk := mcp.NameParam(cmp.Or(first.Method, mcp.CallTool)) != ""
		if !mayAsk || len(questions) > maxQuestions || len(questions) == 0 && requestState == nil {
			return nil, fault.New(fault.InvalidResult, "The server asked for input in a way that MCP does not allow.")
		}
		if c.Questions.AsResults && c.row.AnswerInResponse() {
			p.questions.add(server, requestState)
			if requestState != nil {
				result.Set("requestState", p.sealState(server, first, requestState))
			}
			p.expectAnswer(c, result.Get("requestState"))
			return result, nil
		}
		responses := c.askClient(server, requestState, questions)
		if c.ctx.Err() != nil || round == maxRounds {
			if isParked(requestState) {
				server.abandon(c.ctx, requestState)
			}
			return nil, cmp.Or[error](context.Cause(c.ctx), errTooManyRounds)
		}
		c.answering = true
		raw, err = p.send(c, &first, requestState, responses)
	}
	return nil, err
}

// send sends one round of a call. Its job knows of the round before the node does.
func (p *Pipeline) send(c *state, first *wire.Call, requestState, responses mcp.Raw) (mcp.Raw, error) {
	if c.sent() != nil {
		if err := p.guardResumed(c); err != nil {
			return nil, err
		}
		first.Arguments = c.args.JSON()
	}
	if err := c.node.NoteUse(c.caller); err != nil {
		return nil, err
	}
	round := *first
	round.Extra = withInput(round.Extra, requestState, responses)
	if _, keeps := c.node.Link.(fleet.Keeping); !keeps {
		if err := c.row.Sending(nil); err != nil {
			return nil, err
		}
	}
	c.node.Calls.Add(1)
	link := c.span.startLink(round.Server, round.Tool)
	c.passTrace(link, &round)
	raw, err := c.node.Link.Call(c.ctx, round, link.timed(c.linkCaller()))
	link.end(err)
	return raw, err
}

func (c *state) linkCaller() fleet.Caller {
	return fleet.Caller{
		Share: c.caller.Share(), Notify: c.row.Notify, Connection: c.Connection, Memory: c.Memory, Recorder: c.row,
	}
}
