package pluginhost

import (
	"context"
	"errors"

	"github.com/nexusd/nexusd/agentlink/fault"
	"github.com/nexusd/nexusd/agentlink/mcp"
	"github.com/nexusd/nexusd/broker/internal/access"
	"github.com/nexusd/nexusd/broker/internal/audit"
	"github.com/nexusd/nexusd/broker/internal/fleet"
	"github.com/nexusd/nexusd/broker/internal/tools"
	"github.com/nexusd/nexusd/sdk/hostcore"
	pb "github.com/nexusd/nexusd/sdk/pluginv1"
	"github.com/nexusd/nexusd/sdk/protocol"
)

func callerOf(p *access.Principal) hostcore.Caller {
	return hostcore.Caller{
		Kind: string(p.Kind), ID: p.ID, Name: p.Name, ReadOnly: p.Scope().ReadOnly, Permissions: p.Scope().Permissions,
		Issuer: p.Issuer, CredentialKind: p.CredentialKind, Principal: p,
	}
}

// callerAt is callerOf as a plugin sees someone who reaches it at this level.
func callerAt(p *access.Principal, level access.Level) hostcore.Caller {
	caller := callerOf(p)
	caller.ReadOnly = level < access.WriteAccess
	return caller
}

func principalOf(c hostcore.Caller) *access.Principal { return c.Principal.(*access.Principal) }

// toFault and toProtocol carry a code between the broker's errors and the contract's.
func toFault(err error) error {
	if coded, ok := errors.AsType[*protocol.Error](err); ok {
		return &fault.Error{Code: fault.Code(coded.Code), Message: coded.Message}
	}
	return err
}

func toProtocol(err error) error {
	if coded, ok := errors.AsType[*fault.Error](err); ok {
		return &protocol.Error{Code: string(coded.Code), Message: coded.Message}
	}
	if refused, ok := errors.AsType[*mcp.Error](err); ok {
		return &protocol.Error{Code: protocol.Failed, Message: refused.Error()}
	}
	return err
}

// world is the broker as one plugin reaches it: by the same path as any caller.
type world struct {
	host   *Host
	plugin string
}

func (w world) Nodes(caller hostcore.Caller) (nodes []*pb.Node) {
	w.host.opts.Tools.EachNode(principalOf(caller), func(node *fleet.Node, names []string) {
		record, offer := node.Record(), node.Offer()
		nodes = append(nodes, &pb.Node{
			Id: node.ID, Name: record.Name, Online: node.Link.Status().Online, Os: offer.OS, Arch: offer.Arch, Tags: record.Tags, Tools: names,
		})
	})
	return nodes
}

func (w world) CallTool(ctx context.Context, caller hostcore.Caller, tool string, arguments []byte) ([]byte, error) {
	result, err := w.host.opts.Tools.Call(ctx, principalOf(caller), tools.Request{
		Via: w.plugin, Declares: caller.UsesTool, Tool: tool, Arguments: arguments,
	})
	return result.JSON(), toProtocol(err)
}

func (w world) RequestNode(ctx context.Context, caller hostcore.Caller, request *pb.NodeRequest) ([]byte, error) {
	answer, err := w.host.opts.Tools.RequestNode(ctx, principalOf(caller), tools.NodeRequest{
		Via: w.plugin, Node: request.GetNode(), Method: request.GetMethod(), Target: request.GetTarget(), Body: request.GetBodyJson(),
	})
	return answer, toProtocol(err)
}

func (w world) Invoke(ctx context.Context, caller hostcore.Caller, plugin, method string, input []byte) ([]byte, error) {
	p, _ := w.host.find(plugin)
	if p == nil {
		return nil, protocol.Errorf(protocol.Unavailable, "The plugin %s is not installed.", plugin)
	}
	output, err := p.call(ctx, func(in *hostcore.Instance) ([]byte, error) { return in.Invoke(ctx, caller, method, input) })
	return output, toProtocol(err)
}

func (w world) Audit(caller hostcore.Caller, action, subject string, change func(hostcore.Tx) error) error {
	opts := &w.host.opts
	commit := opts.Audit.CommitActivity
	if caller.Kind == protocol.Owner {
		commit = opts.Audit.Commit
	}
	record := audit.Record{
		Who: caller.Name, WhoID: caller.ID, Via: w.plugin, Action: w.plugin + "." + action, Subject: subject,
	}
	return toProtocol(commit(record, storageOf(opts.Store, w.plugin).within(change)))
}
