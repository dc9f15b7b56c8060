// Package directory knows the prompts, resources and templates of the fleet's servers. It asks each server in the
// broker's own name, so that one answer and one notification stream serve all clients. It applies no scope.
package directory

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/rs/zerolog"

	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/internal/fair"
	"github.com/nexusd/nexusd/internal/group"
	"github.com/nexusd/nexusd/internal/mcp"
)

// Server is one server of one node, with what it has declared.
type Server struct {
	Node *fleet.Node
	Name string
	// Program begins the names of its prompts.
	Program string

	Prompts, Resources, Subscriptions, Completions bool
}

// Find returns a node's server. One that does not exist declares nothing.
func Find(node *fleet.Node, name string) Server {
	if node != nil {
		offer := node.Offer()
		if at := slices.IndexFunc(offer.Servers, func(s catalog.Server) bool { return s.Name == name }); at >= 0 {
			return describe(node, offer, offer.Servers[at])
		}
	}
	return Server{Node: node, Name: name}
}

func describe(node *fleet.Node, offer *fleet.Offer, server catalog.Server) Server {
	declared := mcp.AsObject(mcp.Raw(server.Capabilities))
	return Server{
		Node: node, Name: server.Name,
		Program: programLabel(server.Program),
		Prompts: declared.Object("prompts") != nil,
		// A node that announces views has no other resources, and those are served under their own URIs.
		Resources:     declared.Object("resources") != nil && len(offer.Views) == 0,
		Subscriptions: declared.Object("resources").Flag("subscribe"),
		Completions:   declared.Object("completions") != nil,
	}
}

// Has reports whether the server has declared the list that a method asks for.
func (s Server) Has(method string) bool {
	if method == mcp.ListPrompts {
		return s.Prompts
	}
	return s.Resources
}

// String returns NODE/SERVER, with the node's present name.
func (s Server) String() string { return s.Node.Record().Name + "/" + s.Name }

// Compare places the server in an order that no rename changes.
func (s Server) Compare(nodeID, name string) int {
	return cmp.Or(cmp.Compare(s.Node.ID, nodeID), cmp.Compare(s.Name, name))
}

// Directory does nothing until it is asked.
type Directory struct {
	fleet   *fleet.Fleet
	ctx     context.Context
	stop    context.CancelFunc
	workers group.Group

	mu       sync.Mutex
	revision uint64
	servers  []Server // replaced, never changed in place
	byOffer  map[*fleet.Offer][]Server
	states   map[Server]*serverState
	kept     fair.Usage // the bytes of the listings, by share
	// turns has an element for each server that is being asked, by its node's space.
	turns map[string]chan struct{}

	followers map[*follower]struct{}
	// listening is set while there are followers, and until idle fires.
	listening bool
	idle      *time.Timer
}

// serverState is guarded by Directory.mu.
type serverState struct {
	lists    map[string]*list // by method
	listener *listener
}

// New returns a Directory, which must be closed.
func New(nodes *fleet.Fleet, log zerolog.Logger) *Directory {
	d := &Directory{fleet: nodes, turns: map[string]chan struct{}{}, followers: map[*follower]struct{}{}}
	d.ctx, d.stop = context.WithCancel(log.WithContext(context.Background()))
	return d
}

// Close ends the background work, and waits for it.
func (d *Directory) Close() {
	d.stop()
	d.workers.Wait()
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.idle != nil {
		d.idle.Stop()
	}
}

// Servers returns those that have prompts or resources, in the order of Compare. The caller must not change the slice.
func (d *Directory) Servers() []Server {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.update()
	return d.servers
}

// update follows the fleet's changes. It needs d.mu.
func (d *Directory) update() {
	revision := d.fleet.Revision()
	if d.states != nil && revision == d.revision {
		return
	}
	earlierOffers, earlierStates := d.byOffer, d.states
	d.revision, d.servers = revision, nil
	d.byOffer, d.states = map[*fleet.Offer][]Server{}, map[Server]*serverState{}
	for _, node := range d.fleet.Nodes() {
		if !node.Record().Enabled {
			continue
		}
		offer := node.Offer()
		servers, known := earlierOffers[offer]
		if !known {
			servers = serversOf(node, offer)
		}
		d.byOffer[offer] = servers
		d.servers = append(d.servers, servers...)
	}
	slices.SortStableFunc(d.servers, func(a, b Server) int { return a.Compare(b.Node.ID, b.Name) })
	d.servers = slices.CompactFunc(d.servers, func(a, b Server) bool { return a.Node == b.Node && a.Name == b.Name })
	for _, server := range d.servers {
		d.states[server] = earlierStates[server]
		if d.states[server] == nil {
			d.states[server] = &serverState{lists: map[string]*list{}}
		}
		delete(earlierStates, server)
	}
	for _, gone := range earlierStates {
		gone.stopListener()
		for _, l := range gone.lists {
			d.kept.Release(l.share, l.listing.size)
		}
	}
	maps.DeleteFunc(d.turns, func(_ string, turns chan struct{}) bool { return len(turns) == 0 })
	d.updateListeners()
}

func serversOf(node *fleet.Node, offer *fleet.Offer) (servers []Server) {
	for _, announced := range offer.Servers {
		if server := describe(node, offer, announced); server.Prompts || server.Resources {
			servers = append(servers, server)
		}
	}
	return servers
}
