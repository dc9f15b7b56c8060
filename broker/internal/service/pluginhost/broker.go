package pluginhost

import (
	"context"
	"errors"
	"strings"

	"github.com/rs/zerolog"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/broker/internal/routing/call"
	"github.com/nexusd/nexusd/internal/bounds"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/hostcore"
	"github.com/nexusd/nexusd/internal/mcp"
	pb "github.com/nexusd/nexusd/sdk/pluginv1"
	"github.com/nexusd/nexusd/sdk/protocol"
)

// brokerView is the broker as one plugin reaches it: by the same path as any caller.
type brokerView struct{ *plugin }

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

// limited holds a call beyond the plugin to the limits of a client's request, and to its caller's share.
func (b brokerView) limited(caller hostcore.Caller, input []byte, call func() ([]byte, error)) ([]byte, error) {
	limits := b.host.opts.Requests
	if int64(len(input)) > limits.Bytes || bounds.DeeperThan(input, limits.Depth) {
		return nil, fault.New(fault.RequestTooLarge,
			"A request may have %d bytes, nested %d levels deep. Nothing was sent.", limits.Bytes, limits.Depth)
	}
	share := principalOf(caller).Share()
	if err := b.outbound.begin(b.name, share); err != nil {
		return nil, err
	}
	defer b.outbound.end(share)
	answer, err := call()
	if refused, ok := errors.AsType[*mcp.Error](err); ok { // without a code, the plugin would get only INTERNAL
		err = fault.New(fault.Failed, "%v", refused)
	}
	return answer, err
}

func (b brokerView) Nodes(caller hostcore.Caller) (nodes []*pb.Node) {
	tools := b.host.opts.Calls.Tools.For(principalOf(caller))
	for _, node := range tools.Nodes() {
		var names []string
		record := node.Record()
		offer := node.Offer()
		for tool := range offer.All {
			if tool.Name != "" && tools.MayUse(node, tool) {
				names = append(names, offer.PlainName(tool))
			}
		}
		nodes = append(nodes, &pb.Node{
			Id: node.ID, Name: record.Name, Online: node.Link.Status().Online, Os: offer.OS, Arch: offer.Arch,
			Tags: record.Tags, Tools: names,
		})
	}
	return nodes
}

func (b brokerView) CallTool(ctx context.Context, caller hostcore.Caller, tool string, input []byte) ([]byte, error) {
	return b.limited(caller, input, func() ([]byte, error) {
		result, err := b.host.opts.Calls.Call(ctx, principalOf(caller), call.Request{
			Via: b.name, Declares: caller.UsesTool, Tool: tool, Arguments: input,
		})
		return result.JSON(), err
	})
}

func (b brokerView) RequestNode(ctx context.Context, caller hostcore.Caller, request *pb.NodeRequest) ([]byte, error) {
	return b.limited(caller, request.GetBodyJson(), func() ([]byte, error) {
		return b.host.opts.Calls.CallRuntime(ctx, principalOf(caller), call.RuntimeRequest{
			Via: b.name, Node: request.GetNode(), Method: request.GetMethod(), Target: request.GetTarget(),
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
	invoke := func(in *hostcore.Instance) ([]byte, error) {
		principal, next := principalOf(caller), callerOf(principalOf(caller), in.Declaration)
		// Shared data needs no permission here, since the plugin that asks has declared it.
		next.ReadOnly = caller.ReadOnly
		next.Barred = in.GetPerUser() && principal != p.self &&
			principal.Actor().PluginAccess(plugin, true) == authz.NoAccess
		return in.Invoke(ctx, next, method, input)
	}
	return b.limited(caller, input, func() ([]byte, error) { return p.call(ctx, principalOf(caller).Share(), invoke) })
}

// commitFor returns the way to audit a caller durably. Only an admin's records count against no share of the log.
func (h *Host) commitFor(by hostcore.Caller) func(audit.Record, func(store.Tx) error) error {
	if by.Kind == protocol.Owner {
		return h.opts.Audit.Commit
	}
	return h.opts.Audit.CommitActivity
}

func (b brokerView) Audit(by hostcore.Caller, action, subject string, change func(hostcore.Tx) error) error {
	entry := principalOf(by).AuditRecord(b.name+"."+action, subject)
	entry.Via, entry.Private = b.name, by.IsPrivate
	credentials := storageOf(b.host.opts.Store, b.name).within(change) // nothing else changes with a record
	return b.host.commitFor(by)(entry, b.host.marking(credentialsMark, credentials))
}

// storage is the part of the store under one plugin's prefix. A name has no
// slash, so no key leads from one prefix to another.
type storage struct {
	store  store.Store
	prefix string
}

const dataKeyPrefix = "plugin-data/"

func storageOf(db store.Store, name string) storage { return storage{db, dataKeyPrefix + name + "/"} }

func (s storage) View(read func(hostcore.Tx) error) error {
	return s.store.View(context.Background(), s.within(read))
}

func (s storage) Update(change func(hostcore.Tx) error) error {
	return s.store.Update(context.Background(), s.within(change))
}

// within turns a use of the plugin's part into one of the whole store. Nil stays nil.
func (s storage) within(use func(hostcore.Tx) error) func(store.Tx) error {
	if use == nil {
		return nil
	}
	return func(tx store.Tx) error { return use(storageTx{tx, s.prefix}) }
}

type storageTx struct {
	tx     store.Tx
	prefix string
}

func (t storageTx) Get(key string) ([]byte, error) {
	value, err := t.tx.Get(t.prefix + key)
	if errors.Is(err, store.ErrNotFound) {
		return nil, nil
	}
	return value, err
}

func (t storageTx) Prefetch(keys []string) {
	whole := make([]string, len(keys))
	for i, key := range keys {
		whole[i] = t.prefix + key
	}
	t.tx.Prefetch(whole)
}

func (t storageTx) Set(key string, value []byte) error { return t.tx.Set(t.prefix+key, value) }

func (t storageTx) Delete(key string) error { return t.tx.Delete(t.prefix + key) }

func (t storageTx) Scan(prefix, after string, reverse bool, visit func(string) (bool, error)) error {
	if after != "" {
		after = t.prefix + after
	}
	return t.tx.ScanKeys(t.prefix+prefix, after, store.Order(reverse), func(key string) (bool, error) {
		return visit(strings.TrimPrefix(key, t.prefix))
	})
}
