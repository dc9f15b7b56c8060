package pluginhost

import (
	"context"
	"strings"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/routing/toolset"
	"github.com/nexusd/nexusd/internal/bounds"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/hostcore"
	"github.com/nexusd/nexusd/internal/mcp"
	pb "github.com/nexusd/nexusd/sdk/pluginv1"
)

// publish makes plugins the installed ones, and hands their tools and routes to
// the broker. A disabled plugin keeps its names, but offers nothing.
func (h *Host) publish(plugins map[string]*plugin) {
	h.plugins.Store(&plugins)
	byPrefix := map[string]*plugin{}
	var all []*toolset.PluginTool
	var sources []toolset.ContextSource
	for _, p := range h.sorted() {
		v := p.version.Load()
		for _, prefix := range v.Prefixes {
			byPrefix[prefix] = p
		}
		for _, declared := range v.GetTools() {
			all = append(all, p.pluginTool(v, declared))
		}
		if v.enabled && v.GetSharesContext() {
			sources = append(sources,
				toolset.ContextSource{Name: p.name, Access: v.contextAccess, Part: p.sharedContext})
		}
	}
	h.byPrefix.Store(&byPrefix)
	h.opts.Calls.Tools.SetPlugins(all, sources)
}

func definitionOf(tool *pb.Tool) (mcp.Object, error) {
	return catalog.Central(tool.GetDefinitionJson(), tool.GetName(), tool.GetAccess() == pb.Access_ACCESS_READS)
}

func (p *plugin) pluginTool(v *version, declared *pb.Tool) *toolset.PluginTool {
	definition, malformed := definitionOf(declared) // checkConflicts has refused those
	return &toolset.PluginTool{
		Name: declared.GetName(), Endpoint: declared.GetEndpoint(), Definition: definition,
		Access: func(caller *authn.Principal) authz.Level {
			if !v.enabled || malformed != nil {
				return authz.NoAccess
			}
			return v.toolAccess(caller, declared)
		},
		Permit: func(by *authn.Principal, level authz.Level) func() bool { return v.permit(by, declared, level) },
		Destroys: func(ctx context.Context, caller *authn.Principal, arguments mcp.Raw) (bool, error) {
			destructive := catalog.IsDestructive(definition)
			if !destructive || declared.GetAccess() != pb.Access_ACCESS_PER_CALL {
				return destructive, nil
			}
			var onlyReads bool
			_, err := p.call(ctx, caller.ID, func(in *hostcore.Instance) (_ []byte, err error) {
				onlyReads, err = in.OnlyReads(ctx, declared.GetName(), arguments)
				return nil, err
			})
			return !onlyReads, err
		},
		Call: func(
			ctx context.Context, caller *authn.Principal, level authz.Level, arguments mcp.Raw, progress func(mcp.Raw),
		) (mcp.Raw, error) {
			var report func([]byte)
			if progress != nil {
				report = func(params []byte) { progress(params) }
			}
			return p.call(ctx, caller.ID, func(in *hostcore.Instance) ([]byte, error) {
				return in.CallTool(ctx, callerAt(caller, level), declared.GetName(), arguments, report)
			})
		},
	}
}

func (p *plugin) sharedContext(ctx context.Context, caller *authn.Principal, level authz.Level) (mcp.Raw, error) {
	part, err := p.call(ctx, caller.ID, func(in *hostcore.Instance) ([]byte, error) {
		return in.SharedContext(ctx, callerAt(caller, level))
	})
	const enclosing = 2 // levels of the result that holds it, which would otherwise fail as a whole
	if err == nil && bounds.DeeperThan(part, p.host.opts.Requests.Depth-enclosing) {
		return nil, fault.New(fault.InvalidResult, "The plugin's shared context is nested too deeply.")
	}
	return part, err
}

// checkConflicts refuses a plugin that wants what is the broker's, or another plugin's.
func (h *Host) checkConflicts(d *hostcore.Declaration) error {
	const broker = "the broker"
	owners := map[string]string{}
	for _, name := range h.opts.ReservedTools {
		owners["the tool name "+strings.ToLower(name)] = broker
	}
	for _, prefix := range h.opts.ReservedPaths {
		owners["the route "+prefix] = broker
	}
	for _, other := range h.versions() {
		for _, claim := range claimsOf(other.Declaration) {
			if other.GetName() != d.GetName() {
				owners[claim] = "the plugin " + other.GetName()
			}
		}
	}
	for _, claim := range claimsOf(d) {
		if owner := owners[claim]; owner != "" {
			return fault.New(fault.Conflict, "The plugin %s wants %s, which %s already has.", d.GetName(), claim, owner)
		}
		owners[claim] = "the plugin itself"
	}
	for _, tool := range d.GetTools() {
		if _, err := definitionOf(tool); err != nil {
			return fault.New(fault.InvalidArgument, "The plugin's tool %s cannot be listed: %v.", tool.GetName(), err)
		}
	}
	return nil
}

// claimsOf lists the tool names and route prefixes that a plugin needs for itself alone.
func claimsOf(d *hostcore.Declaration) (claims []string) {
	for _, tool := range mcpTools(d.Manifest) {
		claims = append(claims, "the tool name "+strings.ToLower(tool.GetName()))
	}
	for _, prefix := range d.Prefixes {
		claims = append(claims, "the route "+prefix)
	}
	return claims
}
