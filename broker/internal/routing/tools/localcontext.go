package tools

import (
	"cmp"
	"context"
	"slices"

	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
)

// leastLocal is what a node's own context gets on a crowded page.
const leastLocal = 256

func (e *nodeEntry) ask(ctx context.Context, link fleet.SelfDescribing) {
	ctx, cancel := context.WithTimeout(ctx, sharedTimeout)
	defer cancel()
	var err error
	e.Context = nil
	if e.local, err = link.LocalContext(ctx); err != nil {
		e.Error = fault.Public(ctx, err).Message
	}
}

// shareRoom divides what a page has left among the nodes' own contexts, so that a wordy node cannot push another off
// it.
func shareRoom(entries []*nodeEntry) {
	room := contextBytes
	for _, entry := range entries {
		room -= len(mcp.Encode(entry)) + len(`,"context":,"truncated":true`)
	}
	sharing := slices.DeleteFunc(slices.Clone(entries), func(entry *nodeEntry) bool { return entry.local == nil })
	slices.SortFunc(sharing, func(a, b *nodeEntry) int { return cmp.Compare(len(a.local), len(b.local)) })
	for i, entry := range sharing {
		fitted := fitLocal(entry.local, max(room/(len(sharing)-i), leastLocal))
		entry.Context, room = fitted, room-len(fitted)
	}
}

func fitLocal(local mcp.Raw, room int) mcp.Raw {
	if len(local) <= room {
		return local
	}
	const maxCuts = 64
	for cuts := 0; len(local) > room; cuts++ {
		local = shorten(local, len(local)-room)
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
