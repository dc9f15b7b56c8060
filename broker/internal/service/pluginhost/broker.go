package pluginhost

import (
	"context"
	"errors"

	"github.com/rs/zerolog"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/routing/call"
	"github.com/nexusd/nexusd/internal/bounds"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/hostcore"
	"github.com/nexusd/nexusd/internal/mcp"
	pb "github.com/nexusd/nexusd/sdk/pluginv1"
	"github.com/nexusd/nexusd/sdk/protocol"
)

func callerOf(p *authn.Principal) hostcore.Caller {
	return hostcore.Caller{
		Kind: string(p.Kind), ID: p.ID, Name: p.Name, ReadOnly: p.Scope().ReadOnly, Permissions: p.Scope().Permissions,
		Issuer: p.Issuer, CredentialKind: p.CredentialKind, Principal: p,
	}
}

// callerAt is callerOf as a plugin sees someone who reaches it at this level.
func callerAt(p *authn.Principal, level authz.Level) hostcore.Caller {
	caller := callerOf(p)
	caller.ReadOnly = level < authz.WriteAccess
	return caller
}

func principalOf(c hostcore.Caller) *authn.Principal { return c.Principal.(*authn.Principal) }

// codeRPCError gives a server's JSON-RPC error a code, so that the plugin gets its text and not INTERNAL.
func codeRPCError(err error) error {
	if refused, ok := errors.AsType[*mcp.Error](err); ok {
		return fault.New(fault.Failed, "%v", refused)
	}
	return err
}

// brokerView is the broker as one plugin reaches it: by the same path as any caller.
type brokerView struct {
	host   *Host
	plugin *plugin
}

// containPanics limits a panic to the plugin's request that raised it, and logs what the plugin may not learn.
func containPanics(log zerolog.Logger) hostcore.Interceptor {
	return func(ctx context.Context, serve func(context.Context) error) error {
		ctx = log.WithContext(ctx)
		err := fault.Contain(ctx, func() error { return serve(ctx) })
		if err == nil {
			return nil
		}
		return fault.Public(ctx, err)
	}
}

// outbound holds a call beyond the plugin to the limits of a client's request, and to its caller's share.
func (b brokerView) outbound(caller hostcore.Caller, input []byte, call func() ([]byte, error)) ([]byte, error) {
	limits := b.host.opts.Requests
	if int64(len(input)) > limits.Bytes || bounds.DeeperThan(input, limits.Depth) {
		return nil, fault.New(fault.RequestTooLarge,
			"A request may have %d bytes, nested %d levels deep. Nothing was sent.", limits.Bytes, limits.Depth)
	}
	if err := b.plugin.outbound.begin(b.plugin.name, caller.ID); err != nil {
		return nil, err
	}
	defer b.plugin.outbound.end(caller.ID)
	answer, err := call()
	return answer, codeRPCError(err)
}

func (b brokerView) Nodes(caller hostcore.Caller) (nodes []*pb.Node) {
	tools := b.host.opts.Calls.Tools.For(principalOf(caller))
	for _, node := range tools.Nodes() {
		var names []string
		for tool := range tools.Tools(node) {
			names = append(names, tool.Name)
		}
		record := node.Record()
		offer := node.Offer()
		nodes = append(nodes, &pb.Node{
			Id: node.ID, Name: record.Name, Online: node.Link.Status().Online, Os: offer.OS, Arch: offer.Arch,
			Tags: record.Tags, Tools: names,
		})
	}
	return nodes
}

func (b brokerView) CallTool(
	ctx context.Context, caller hostcore.Caller, tool string, arguments []byte,
) ([]byte, error) {
	return b.outbound(caller, arguments, func() ([]byte, error) {
		result, err := b.host.opts.Calls.Call(ctx, principalOf(caller), call.Request{
			Via: b.plugin.name, Declares: caller.UsesTool, Tool: tool, Arguments: arguments,
		})
		return result.JSON(), err
	})
}

func (b brokerView) RequestNode(ctx context.Context, caller hostcore.Caller, request *pb.NodeRequest) ([]byte, error) {
	return b.outbound(caller, request.GetBodyJson(), func() ([]byte, error) {
		return b.host.opts.Calls.CallRuntime(ctx, principalOf(caller), call.RuntimeRequest{
			Via: b.plugin.name, Node: request.GetNode(), Method: request.GetMethod(), Target: request.GetTarget(),
			Body: request.GetBodyJson(),
		})
	})
}

func (b brokerView) Invoke(
	ctx context.Context, caller hostcore.Caller, plugin, method string, input []byte,
) ([]byte, error) {
	p, _ := b.host.find(plugin)
	if p == nil {
		return nil, fault.New(fault.PluginUnavailable, "The plugin %s is not installed.", plugin)
	}
	invoke := func(in *hostcore.Instance) ([]byte, error) { return in.Invoke(ctx, caller, method, input) }
	return b.outbound(caller, input, func() ([]byte, error) { return p.call(ctx, caller.ID, invoke) })
}

func (b brokerView) Audit(caller hostcore.Caller, action, subject string, change func(hostcore.Tx) error) error {
	opts := &b.host.opts
	name := b.plugin.name
	commit := opts.Audit.CommitActivity
	if caller.Kind == protocol.Owner {
		commit = opts.Audit.Commit
	}
	record := audit.Record{
		Who: caller.Name, WhoID: caller.ID, Via: name, Action: name + "." + action, Subject: subject,
	}
	return commit(record, storageOf(opts.Store, name).within(change))
}
