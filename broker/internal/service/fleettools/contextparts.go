package fleettools

import (
	"cmp"
	"context"
	"slices"
	"sync"

	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/routing/toolset"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
)

// minLocalBytes is what a node's own context gets on a crowded page.
const minLocalBytes = 256

func (e *nodeEntry) ask(ctx context.Context, link fleet.SelfDescribing) {
	ctx, cancel := context.WithTimeout(ctx, partTimeout)
	defer cancel()
	var err error
	e.Context = nil
	if e.local, err = link.LocalContext(ctx); err != nil {
		e.Error = fault.Public(ctx, err).Message
	}
}

// fitLocalContexts divides what a page has left among the nodes' own contexts, so that a wordy node cannot push another
// off it.
func fitLocalContexts(entries []*nodeEntry) {
	budget := maxResultBytes
	for _, entry := range entries {
		budget -= len(mcp.Encode(entry)) + len(`,"context":,"truncated":true`)
	}
	sharing := slices.DeleteFunc(slices.Clone(entries), func(entry *nodeEntry) bool { return entry.local == nil })
	slices.SortFunc(sharing, func(a, b *nodeEntry) int { return cmp.Compare(len(a.local), len(b.local)) })
	for i, entry := range sharing {
		fitted := fitLocal(entry.local, max(budget/(len(sharing)-i), minLocalBytes))
		entry.Context = fitted
		budget -= len(fitted)
	}
}

func fitLocal(local mcp.Raw, budget int) mcp.Raw {
	if len(local) <= budget {
		return local
	}
	const maxCuts = 64
	for cuts := 0; len(local) > budget; cuts++ {
		local = shorten(local, len(local)-budget)
		if cuts == maxCuts {
			local = mcp.Raw(`{"skills":[],"dynamic_mcp":[],"rules":[]}`)
		}
	}
	members := mcp.AsObject(local)
	members.Set("truncated", mcp.Raw("true"))
	return members.JSON()
}

// shorten takes excess bytes, or at most about half, off the end of the longest list in a value.
func shorten(value mcp.Raw, excess int) mcp.Raw {
	if items, _ := mcp.ParseArrayUpTo(value, len(value)); mcp.Kind(value) == '[' {
		for excess = min(excess, len(value)/2); excess > 0 && len(items) > 0; items = items[:len(items)-1] {
			excess -= len(items[len(items)-1]) + 1
		}
		return mcp.Array(items)
	}
	members := mcp.AsObject(value)
	if len(members) == 0 {
		return mcp.Raw("null")
	}
	longest := slices.MaxFunc(members, func(a, b mcp.Member) int { return cmp.Compare(len(a.Value), len(b.Value)) })
	members.Set(longest.Name, shorten(longest.Value, excess))
	return members.JSON()
}

// sharedContext asks all plugins at once. Their rules and warnings add up; of any other member, the first plugin's
// counts.
func sharedContext(ctx context.Context, tools toolset.Set) mcp.Raw {
	late := fault.New(fault.PluginUnavailable, "The plugin did not answer in time.")
	ctx, cancel := context.WithTimeoutCause(ctx, partTimeout, late)
	defer cancel()
	parts := make([]mcp.Raw, len(tools.ContextSources()))
	var asking sync.WaitGroup
	for i, source := range tools.ContextSources() {
		level := source.Access(tools.Caller)
		if level == authz.NoAccess {
			continue
		}
		asking.Go(func() {
			err := fault.Contain(ctx, func() (err error) {
				parts[i], err = source.Part(ctx, tools.Caller, level)
				return err
			})
			if err != nil {
				parts[i] = mcp.Encode(map[string][]warning{"warnings": {{source.Name, fault.Public(ctx, err).Error()}}})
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
