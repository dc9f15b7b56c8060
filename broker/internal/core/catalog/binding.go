package catalog

import (
	"encoding/json"
	"fmt"
	"slices"

	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

// maxAbsentBytes bounds what is remembered of the tools that one node no longer has.
const maxAbsentBytes = 4 << 20

// binding is what is remembered of one tool of one node.
type binding struct {
	toolKey
	// Listing is zero for a shadowed tool.
	Listing uint64 `json:"listing,omitempty"`
	// Accepted is the definition that counts as unchanged. It is stored only if the node's manifest does not have it.
	Accepted mcp.Raw `json:"accepted,omitempty"`
	// ReadOnly and Destructive are the strictest that the tool has been since then.
	ReadOnly    bool `json:"read_only,omitempty"`
	Destructive bool `json:"destructive,omitempty"`

	accepted *Definition // in place of Accepted, for a tool that the node has
}

type toolKey struct {
	Server string `json:"server"`
	Tool   string `json:"tool"`
}

func (t *Tool) key() toolKey { return toolKey{t.Server, t.Original} }

func (s *Set) bindings() (all []binding) {
	for tool := range s.All {
		b := binding{
			toolKey: tool.key(), Listing: tool.ID, accepted: tool.Definition,
			ReadOnly: tool.ReadOnly, Destructive: tool.Destructive,
		}
		if tool.Change != nil {
			b.Accepted, b.accepted = tool.Change.Before.Unmerged().JSON(), tool.Change.Before
		}
		all = append(all, b)
	}
	return append(all, s.absent...)
}

// Bindings returns what Restore needs besides the node's manifest.
func (s *Set) Bindings() []byte { return mcp.Encode(s.bindings()) }

// Restore returns the Set that had this space, and these servers and Bindings. It names the tools that have no listing.
func (c *Catalog) Restore(space string, servers []wire.Server, bindings []byte) (*Set, error) {
	return c.restore(space, servers, bindings, (*binder).assign)
}

// Mirror is Restore, but changes no listing. It leaves out the tools that have none, and reports whether all have one.
func (c *Catalog) Mirror(space string, servers []wire.Server, bindings []byte) (set *Set, whole bool, err error) {
	set, err = c.restore(space, servers, bindings, func(b *binder) {
		tools := b.set.Tools
		for i := range tools {
			tools[i].Listing = b.kept(&tools[i])
		}
		b.set.Tools = slices.DeleteFunc(tools, func(tool Tool) bool { return tool.Listing == nil })
		whole = len(b.set.Tools) == len(tools)
	})
	return set, whole, err
}

func (c *Catalog) restore(space string, servers []wire.Server, bindings []byte, assign func(*binder)) (*Set, error) {
	var past []binding
	if err := json.Unmarshal(bindings, &past); err != nil {
		return nil, fmt.Errorf("the names of its tools are damaged: %w", err)
	}
	set := c.check(servers)
	set.space = space
	c.bind(set, past, assign)
	return set, nil
}

// bind gives each of a node's tools its listing, and compares it with what was accepted.
func (c *Catalog) bind(set *Set, past []binding, assign func(*binder)) {
	byKey := make(map[toolKey]binding, len(past))
	// A server that has left the node leaves its listings to a successor, as when its entry is renamed.
	held, vacated := map[uint64]bool{}, map[uint64]binding{}
	for _, b := range past {
		byKey[b.toolKey] = b
		if slices.ContainsFunc(set.Servers, func(s Server) bool { return s.Name == b.Server }) {
			held[b.Listing] = true
		} else if b.Listing != 0 {
			vacated[b.Listing] = b
		}
	}
	func() {
		_, unlock := c.lock()
		defer unlock() // the broker goes on after a panic
		all := c.in(set.space)
		assign(&binder{all, set, byKey, held, vacated, map[string]bool{}})
		set.absent = c.stillAbsent(set, past)
		all.count(set, 1)
	}()

	for tool := range set.All {
		if b, known := byKey[tool.key()]; known {
			c.compare(tool, b)
		} else if b, known := vacated[tool.ID]; known {
			c.compare(tool, b)
		}
	}
	set.sort()
}

// stillAbsent keeps the bindings of tools that have gone, so that none can come back changed and pass for new.
func (c *Catalog) stillAbsent(set *Set, past []binding) (absent []binding) {
	present, listed := map[toolKey]bool{}, map[uint64]bool{}
	for tool := range set.All {
		present[tool.key()] = true
		listed[tool.ID] = tool.ID != 0
	}
	budget := maxAbsentBytes
	for _, b := range past {
		if present[b.toolKey] || listed[b.Listing] {
			continue
		}
		if b.accepted != nil {
			b.Accepted, b.accepted = b.accepted.Unmerged().JSON(), nil
		}
		budget -= len(b.Accepted) + len(b.Server) + len(b.Tool)
		if budget < 0 || len(absent) == c.MaxTools {
			break
		}
		absent = append(absent, b)
	}
	return absent
}

// binder finds the listings of one node's tools.
type binder struct {
	*listings
	set  *Set
	past map[toolKey]binding
	// held are the listings that belong to one of the node's servers.
	held map[uint64]bool
	// vacated are those of the servers that have left it.
	vacated map[uint64]binding
	// ownNames are those of the node's tools that have their listings, under whatever name.
	ownNames map[string]bool
}

// assign tries each rule on all tools before the next, so that the order of servers matters only among new tools.
func (b *binder) assign() {
	for _, rule := range []func(*Tool) *Listing{b.kept, b.ofSameServer, b.ofSameProgram, b.moved, b.exact, b.fitted} {
		for i := range b.set.Tools {
			if tool := &b.set.Tools[i]; tool.Listing == unlisted {
				if listing := rule(tool); listing != nil {
					tool.Listing, b.held[listing.ID], b.ownNames[tool.Original] = listing, true, true
				}
			}
		}
	}
}

func (b *binder) had(tool *Tool) *Listing { return b.byID[b.past[tool.key()].Listing] }

func (b *binder) kept(tool *Tool) *Listing {
	if listing := b.had(tool); listing != nil && listing.Identity == b.set.identity(tool) {
		return listing
	}
	return nil
}

func (b *binder) ofSameServer(tool *Tool) *Listing {
	for _, id := range b.byIdentity[b.set.identity(tool)] {
		if !b.held[id] && b.byID[id].FirstServer == tool.Server {
			return b.byID[id]
		}
	}
	return nil
}

// ofSameProgram has a choice if format 1 gave the tool several names: the one that this node had, or else the tool's
// own, or else the oldest. A node that has one of them already is getting a second copy.
func (b *binder) ofSameProgram(tool *Tool) (best *Listing) {
	second := false
	for _, id := range b.byIdentity[b.set.identity(tool)] {
		_, had := b.vacated[id]
		switch listing := b.byID[id]; {
		case listing.Copy:
		case b.held[id]:
			second = true
		case had:
			return listing
		case best == nil || listing.beganAs(tool.Original) && !best.beganAs(tool.Original):
			best = listing
		}
	}
	if second {
		return nil
	}
	return best
}

// moved is for a server whose program has another name now. If other nodes still run the old one, the tool gets a new
// name as if by a rename, so that scopes and the owner's choices follow it.
func (b *binder) moved(tool *Tool) *Listing {
	listing := b.had(tool)
	switch {
	case listing == nil:
		return nil
	case b.bound[listing.ID] > 1:
		return b.create(b.set, tool, listing.renamed(b.prefixed(b.set, tool)))
	}
	next := *listing
	next.Identity = b.set.identity(tool)
	return b.put(&next)
}

// exact comes before fitted, so that "a.b" does not take the name of a tool "a_b".
func (b *binder) exact(tool *Tool) *Listing {
	if tool.Short != tool.Original || b.clashes(tool) {
		return nil
	}
	return b.fitted(tool)
}

func (b *binder) fitted(tool *Tool) *Listing {
	if b.clashes(tool) {
		return b.create(b.set, tool, &Listing{Naming: b.prefixed(b.set, tool)})
	}
	return b.create(b.set, tool, &Listing{Naming: b.freeName(b.set.identity(tool), tool.Original)})
}

func (b *binder) clashes(tool *Tool) bool {
	return b.takenFor(b.set.identity(tool))(tool.Original) || b.ownNames[tool.Original]
}
