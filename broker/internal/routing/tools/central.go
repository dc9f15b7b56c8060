package tools

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
)

// sharedTimeout is how long one plugin or node may delay agentdock_context.
const sharedTimeout = 2 * time.Second

// CentralTool is a tool that runs beside the broker, and takes no node_id.
type CentralTool struct {
	Name string
	// Endpoint is empty for /mcp.
	Endpoint   string
	Definition mcp.Object
	// Access returns how far a caller may use it.
	Access func(*authn.Principal) authz.Level
	// Permit returns a function that reports whether a call which begins now, at this level, is still allowed.
	Permit func(*authn.Principal, authz.Level) func() bool
	// Destroys judges one call.
	Destroys func(ctx context.Context, caller *authn.Principal, arguments mcp.Raw) (bool, error)
	Call     func(
		ctx context.Context, caller *authn.Principal, level authz.Level, arguments mcp.Raw, progress func(mcp.Raw),
	) (mcp.Raw, error)
}

// UsableBy reports whether caller may see and call the tool.
func (t *CentralTool) UsableBy(caller *authn.Principal) bool {
	return t.Access(caller) > authz.NoAccess
}

// Sharer has a part in agentdock_context's "shared".
type Sharer struct {
	Name string
	// Access returns how far a caller reaches the plugin. One with none gets no part.
	Access func(*authn.Principal) authz.Level
	// Part returns a JSON object.
	Part func(context.Context, *authn.Principal, authz.Level) (mcp.Raw, error)
}

// central is what plugins offer at one time. It never changes.
type central struct {
	tools   []*CentralTool // by name
	byName  map[centralKey]*CentralTool
	sharers []Sharer
}

type centralKey struct{ endpoint, lowerName string }

// SetCentral replaces the central tools. Each takes its name from the nodes' tools,
// also one that allows nobody.
func (s *Service) SetCentral(tools []*CentralTool, sharers []Sharer) {
	c := &central{tools: slices.Clone(tools), byName: map[centralKey]*CentralTool{}, sharers: sharers}
	slices.SortFunc(c.tools, func(a, b *CentralTool) int { return cmp.Compare(a.Name, b.Name) })
	for _, tool := range tools {
		c.byName[centralKey{tool.Endpoint, strings.ToLower(tool.Name)}] = tool
	}
	s.central.Store(c)
	s.centralChanged.Broadcast()
}

func (c *central) find(endpoint, name string) *CentralTool {
	if len(c.byName) == 0 {
		return nil
	}
	return c.byName[centralKey{endpoint, strings.ToLower(name)}]
}

func (c *central) takes(name string) bool { return c.find("", name) != nil }

func (c *central) listed(caller *authn.Principal, endpoint string) (definitions []mcp.Object) {
	for _, tool := range c.tools {
		if tool.Endpoint == endpoint && tool.UsableBy(caller) {
			definitions = append(definitions, tool.Definition)
		}
	}
	return definitions
}

// callCentral runs the request, unless it is for a node.
func (s *Service) callCentral(
	ctx context.Context, caller *authn.Principal, request Request, arguments mcp.Object, record *audit.Record,
) (result mcp.Raw, isCentral bool, err error) {
	switch tool := s.central.Load().find(request.Endpoint, request.Tool); {
	case request.Endpoint == "" && s.ownTool(request.Tool) != nil:
		if caller.Scope().Excludes(request.Tool) {
			return nil, true, errUnknownTool(request.Tool)
		}
		result, err = s.ownTool(request.Tool)(ctx, caller, request, arguments)
	case tool != nil && tool.Name == request.Tool && tool.UsableBy(caller):
		level := tool.Access(caller)
		ctx, release := request.bind(ctx, caller, tool.Permit(caller, level))
		defer release()
		err = s.approveCentral(ctx, caller, level, request, tool, arguments.JSON())
		if err == nil {
			defer s.opts.Audit.Begin(record).End()
			result, err = tool.Call(ctx, caller, level, arguments.JSON(), request.progress())
		}
		if err == nil {
			err = s.keepInRoom(caller, request.Memory, result)
		}
	case tool != nil || request.Endpoint != "":
		err = errUnknownTool(request.Tool)
	default:
		return nil, false, nil
	}
	return result, true, err
}

// shared asks all plugins at once. Their rules and warnings add up; of any other
// member, the first plugin's counts.
func (c *central) shared(ctx context.Context, caller *authn.Principal) mcp.Raw {
	ctx, cancel := context.WithTimeoutCause(ctx, sharedTimeout,
		fault.New(fault.PluginUnavailable, "The plugin did not answer in time."))
	defer cancel()
	parts := make([]mcp.Raw, len(c.sharers))
	var asking sync.WaitGroup
	for i, sharer := range c.sharers {
		level := sharer.Access(caller)
		if level == authz.NoAccess {
			continue
		}
		asking.Go(func() {
			err := fault.Contain(ctx, func() (err error) {
				parts[i], err = sharer.Part(ctx, caller, level)
				return err
			})
			if err != nil {
				parts[i] = mcp.Encode(map[string][]warning{"warnings": {{sharer.Name, fault.Public(ctx, err).Error()}}})
			}
		})
	}
	asking.Wait()

	shared := mcp.Object{{Name: "rules", Value: mcp.Encode(sharedRules)}}
	for _, part := range parts {
		members := mcp.AsObject(part)
		for _, member := range members {
			if member.Name == "rules" || member.Name == "warnings" {
				shared.Set(member.Name, mcp.Array(append(shared.Array(member.Name), members.Array(member.Name)...)))
			} else if shared.Get(member.Name) == nil {
				shared.Set(member.Name, member.Value)
			}
		}
	}
	return shared.JSON()
}
