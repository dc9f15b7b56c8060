package tools

import (
	"context"
	"net/http"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

// EachNode visits the nodes that a caller sees, with the tools that it may use there.
func (s *Service) EachNode(caller *authn.Principal, visit func(node *fleet.Node, tools []string)) {
	central := s.central.Load()
	for _, node := range s.opts.Fleet.Nodes() {
		if !sees(caller, node) {
			continue
		}
		var names []string
		for _, tool := range node.Offer().Tools {
			if central.mayUse(caller, &tool) {
				names = append(names, tool.Name)
			}
		}
		visit(node, names)
	}
}

// NodeRequest is a request to a node's runtime API.
type NodeRequest struct {
	Via, Node, Method, Target string
	Body                      mcp.Raw
	// Change and Subject, if set, are what the audit log calls the owner's request. No transaction
	// spans a node, so a record is on disk before the request is sent, and another follows with the outcome.
	Change, Subject string
}

// RequestNode serves only a caller whose tools are not narrowed, since the
// runtime API describes and changes all of them.
func (s *Service) RequestNode(
	ctx context.Context, caller *authn.Principal, request NodeRequest,
) (answer mcp.Raw, err error) {
	record := audit.Record{
		Time: time.Now(), Who: caller.Name, WhoID: caller.ID, Via: request.Via, Action: "node.request",
		Subject: catalog.Clip(request.Method, 16),
	}
	if request.Change != "" {
		record.Action, record.Subject = request.Change, request.Subject
	}
	defer func() {
		record.Finish(err)
		if request.Change != "" {
			s.opts.Audit.AddManagement(record)
		} else {
			s.opts.Audit.Add(record)
		}
	}()
	node, _ := s.opts.Fleet.Find(request.Node)
	switch {
	case !caller.Scope().AllowsAnyTool():
		return nil, fault.New(fault.Forbidden,
			"A token that is narrowed to some tools, or to reading, makes no node requests.")
	case node == nil || !sees(caller, node):
		return nil, fault.New(fault.UnknownNode, "There is no node %.100q.", request.Node)
	}
	record.Node, record.NodeID = node.Record().Name, node.ID
	ctx, release := caller.BindWhile(ctx, func() bool { return allowsOnNode(caller, node, nil) })
	defer release()
	if caller.Scope().Approve && request.Method != http.MethodGet {
		if err := s.awaitApproval(ctx, caller, Request{Via: request.Via}, node, wire.Call{Tool: request.Method, Arguments: mcp.Encode(map[string]any{"target": request.Target, "body": request.Body})}); err != nil {
			return nil, err
		}
	}
	if request.Change != "" {
		record.Outcome = audit.Running
		if err := s.opts.Audit.Commit(record, nil); err != nil {
			return nil, err
		}
	}
	if answer, err = node.Link.Request(ctx, caller.ID, request.Method, request.Target, request.Body); err == nil {
		_, err = s.checkResult(answer)
	}
	return answer, err
}
