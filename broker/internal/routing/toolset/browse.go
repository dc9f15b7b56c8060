package toolset

import (
	"hash/maphash"
	"slices"
	"sync/atomic"

	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/routing/directory"
	"github.com/nexusd/nexusd/broker/internal/routing/resourceuri"
	"github.com/nexusd/nexusd/internal/clock"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
)

// MayBrowse reports whether the caller may use a node's prompts and resources, as one that is narrowed to some tools,
// or to reading, may not.
func (s Set) MayBrowse(node *fleet.Node) bool {
	return s.Sees(node) && s.Unnarrowed(node)
}

// Servers returns those that the caller may browse, and that have the list for which a method asks.
func (s Set) Servers(all *directory.Directory, method string) []directory.Server {
	unlisted := func(server directory.Server) bool { return !s.lists(server, method) }
	return slices.DeleteFunc(slices.Clone(all.Servers()), unlisted)
}

func (s Set) lists(server directory.Server, method string) bool {
	return server.Has(method) && s.MayBrowse(server.Node)
}

// MaySubscribe reports whether the caller can ask for the updates of a resource of /mcp.
func (s Set) MaySubscribe(uri string) bool {
	_, _, ok := s.subscribable(uri)
	return ok
}

func (s Set) subscribable(text string) (server Endpoint, original string, ok bool) {
	uri, ok := resourceuri.Parse(text)
	node := s.Find(uri.Node)
	ok = ok && uri.Grant == "" && s.MayBrowse(node) && directory.Find(node, uri.Server).Subscriptions
	return Endpoint{Node: node, Server: uri.Server}, uri.Original, ok
}

// sourcesDigest differs when a list of /mcp is merged from other servers, or names them differently.
func (s Set) sourcesDigest(all *directory.Directory, method string) (digest uint64) {
	for _, server := range all.Servers() {
		if s.lists(server, method) {
			digest += maphash.Comparable(digestSeed,
				[...]string{server.Node.ID, server.Node.Record().Name, server.Name, server.Program})
		}
	}
	if method == mcp.ListResources {
		for _, app := range s.List(Endpoint{}).Apps {
			digest += maphash.Comparable(digestSeed, app)
		}
	}
	return digest
}

// followedList is the prompts or the resources of /mcp, as one client knows them.
type followedList struct {
	method  string
	sources uint64
	changed atomic.Bool
}

// FollowLists tells a client of /mcp when its prompts or resources change. With missed, they may have already.
// At a server's endpoint it does nothing, since Subscribe passes on that server's own notifications.
func (w *Watch) FollowLists(all *directory.Directory, missed bool) {
	if !w.endpoint.IsFleet() {
		return
	}
	lists := map[string]*followedList{
		mcp.PromptsChanged: {method: mcp.ListPrompts}, mcp.ResourcesChanged: {method: mcp.ListResources},
	}
	tools := w.registry.For(w.caller)
	for _, list := range lists {
		list.sources = tools.sourcesDigest(all, list.method)
		list.changed.Store(missed)
	}
	wake := make(chan struct{}, 1)
	stop := all.Follow(func(server directory.Server, notification string) {
		if tools.MayBrowse(server.Node) {
			lists[notification].changed.Store(true)
			clock.Wake(wake)
		}
	})
	w.workers.Go(func() {
		defer w.End()
		defer stop()
		defer fault.LogPanic(w.Context)
		w.reportLists(all, lists, wake)
	})
}

func (w *Watch) reportLists(all *directory.Directory, lists map[string]*followedList, wake <-chan struct{}) {
	var fleetChanged, edited <-chan struct{}
	for compare := true; ; {
		if compare {
			fleetChanged, edited = w.registry.opts.Fleet.Changed.Next(), w.caller.Edited()
		}
		for notification, list := range lists {
			known := list.sources
			if compare {
				list.sources = w.registry.For(w.caller).sourcesDigest(all, list.method)
			}
			if list.changed.Swap(false) || list.sources != known {
				w.notify(notification, nil)
			}
		}
		if !clock.Sleep(w.Context, changePause) {
			return
		}
		compare = true
		select {
		case <-wake:
			compare = false
		case <-fleetChanged:
		case <-edited:
		case <-w.Context.Done():
			return
		}
	}
}
