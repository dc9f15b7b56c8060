package call

import (
	"cmp"
	"context"
	"net/http"
	"strings"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/routing/approval"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

// RuntimeRequest is a request to a node's runtime API, which manages its servers, skills and tasks.
type RuntimeRequest struct {
	Via, Node, Method, Target string
	Body                      mcp.Raw
	// Change and Subject, if set, name a management change in the audit log. No transaction spans a node, so one
	// record is on disk before the request is sent, and another follows with the outcome.
	Change, Subject string
}

// CallRuntime is Call for a RuntimeRequest.
func (p *Pipeline) CallRuntime(ctx context.Context, caller *authn.Principal, request RuntimeRequest) (mcp.Raw, error) {
	answer, err := p.Call(ctx, caller, Request{Via: request.Via, Runtime: &request})
	if err != nil {
		return nil, err
	}
	return answer.JSON(), nil
}

// runtimeTarget serves only callers who may use all tools, since the runtime API describes and changes them all.
type runtimeTarget struct{ node *fleet.Node }

func resolveRuntime(c *state) (t runtimeTarget) {
	c.record.Action = cmp.Or(c.Runtime.Change, "node.request")
	c.record.Subject = c.Runtime.Subject
	if c.Runtime.Change == "" {
		c.record.Subject = catalog.Clip(c.Runtime.Method, 16)
	}
	t.node = c.tools.Find(c.Runtime.Node)
	return t
}

func (t runtimeTarget) authorize(c *state) (Permit, error) {
	if !c.tools.Unnarrowed(t.node) {
		return nil, fault.New(fault.Forbidden,
			"A token that is narrowed to some tools, or to reading, makes no node requests.")
	}
	if strings.HasPrefix(c.Runtime.Target, wire.FilesPath) { // these trust the broker to have checked a link
		return nil, fault.New(fault.Forbidden, "Files are reached only through the links that their tools give.")
	}
	if !c.tools.Sees(t.node) {
		return nil, fault.New(fault.UnknownNode, "There is no node %.100q.", c.Runtime.Node)
	}
	caller, node, inScope := c.caller, t.node, nodePermit(c.tools, t.node, nil, false)
	if !caller.Scope().RunsNode(node.Authz()) {
		return nil, fault.New(fault.Forbidden, "Only an admin, or the node's own user, makes requests to its runtime.")
	}
	readsLog := strings.Contains(c.Runtime.Target, "/runtime/"+wire.LogsArea)
	if readsLog && caller.Actor().CheckRuntime(node.Authz()) != nil {
		return nil, fault.New(fault.Forbidden, "A token cannot read a server's stderr. Sign in to do that.")
	}
	c.setNode(node)
	return func() bool { return inScope() && caller.Scope().RunsNode(node.Authz()) }, nil
}

func (runtimeTarget) approval(c *state) (*approval.Call, error) {
	if c.Runtime.Method == http.MethodGet {
		return nil, nil
	}
	arguments := mcp.Encode(map[string]any{"target": c.Runtime.Target, "body": c.Runtime.Body})
	return &approval.Call{Tool: c.Runtime.Method, Runtime: true, Arguments: arguments}, nil
}

func (runtimeTarget) dispatch(p *Pipeline, c *state) (mcp.Object, error) {
	if c.Runtime.Method != http.MethodGet {
		if err := c.node.NoteUse(c.caller); err != nil {
			return nil, err
		}
	}
	if c.Runtime.Change != "" {
		c.record.Outcome = audit.Running
		if err := p.Audit.Commit(c.record, nil); err != nil {
			return nil, err
		}
		defer c.node.Reconfigured()
	}
	link := c.span.startLink("", "")
	raw, err := c.node.Link.Request(c.ctx, c.caller.ID, c.Runtime.Method, c.Runtime.Target, c.Runtime.Body)
	if link.end(err); err != nil {
		return nil, err
	}
	return p.parseResult(raw)
}
