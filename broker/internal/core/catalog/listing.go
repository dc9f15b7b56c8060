package catalog

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/nexusd/nexusd/internal/wire"
)

// maxFullName bounds what a listing keeps of a name. A longer one can still be called, as the tool's own.
const maxFullName = 256

// Listing is one name on /mcp, which all nodes that have the same tool of the same program share. It never changes:
// another with the same ID replaces it.
type Listing struct {
	ID uint64 `json:"id"`
	// Space is empty, unless it is for the personal nodes of the user with this id.
	Space string `json:"space,omitempty"`
	Naming
	// Former has its earlier names, the oldest first.
	Former []Naming `json:"former,omitempty"`
	// Identity is a hash of the program's name and the tool's own.
	Identity string `json:"identity"`
	// FirstServer is the server for which it was made. It tells apart two copies of a program on one node.
	FirstServer string `json:"server"`
	// Copy is set if its name was made to tell such copies apart. It then goes to no server of another name, which a
	// scope such as "photos_*" does not mean.
	Copy bool `json:"copy,omitempty"`
	Curation
}

// Naming is what a tool is called from some time on.
type Naming struct {
	// Name is listed. Full is the same before it was made to fit clients, and can be called too.
	Name string `json:"name"`
	Full string `json:"full"`
	// Since is zero for its first name.
	Since time.Time `json:"since,omitzero"`
}

// unlisted is the Listing of a tool that has no name on /mcp.
var unlisted = &Listing{}

// NamesUntil yields the names that the tool had up to a time, the latest first. There is always one.
func (l *Listing) NamesUntil(until time.Time) func(yield func(Naming) bool) {
	return func(yield func(Naming) bool) {
		if !l.Since.After(until) && !yield(l.Naming) {
			return
		}
		for _, naming := range slices.Backward(l.Former) {
			if !naming.Since.After(until) && !yield(naming) {
				return
			}
		}
	}
}

// NamedAt returns what the tool was called at a time.
func (l *Listing) NamedAt(when time.Time) Naming {
	for naming := range l.NamesUntil(when) {
		return naming
	}
	return l.Naming
}

// beganAs reports whether the tool's first name was this one.
func (l *Listing) beganAs(name string) bool { return l.NamedAt(time.Time{}).Full == name }

// renamed returns a copy with another name from now on.
func (l *Listing) renamed(naming Naming) *Listing {
	next := *l
	next.Former = append(slices.Clone(l.Former), l.Naming)
	next.Naming = naming
	next.Since = time.Now().UTC()
	return &next
}

// identity is the same for the same tool of the same program. No attached server can pass for agentlink.
func (s *Set) identity(tool *Tool) string {
	builtin := tool.Server == wire.BuiltinServer
	sum := sha256.Sum256(fmt.Appendf(nil, "%t %q %q", builtin, s.Program(tool.Server), tool.Original))
	return fmt.Sprintf("%x", sum[:16])
}

// listings are all those of one space.
type listings struct {
	byID       map[uint64]*Listing
	byName     map[string]*Listing
	byIdentity map[string][]uint64 // the oldest first
	// uses counts the listings that have or had each name, since a scope may still mean one of those by it.
	uses map[string]int
	// bound counts the nodes that have or had each listing's tool, and offered those that have it.
	bound, offered map[uint64]int
	// unsaved has, for each listing that differs from the store, what that holds: nil if nothing.
	unsaved map[uint64]*Listing

	space string
	// shared is nil for the shared nodes' own.
	shared  *listings
	reaches func(shared *Listing) bool
	// lastID counts for all spaces, so that an id means one listing.
	lastID   *uint64
	reserved func(name string) bool
}

func newListings(reserved func(string) bool) *listings {
	return &listings{
		byID: map[uint64]*Listing{}, byName: map[string]*Listing{}, byIdentity: map[string][]uint64{},
		uses: map[string]int{}, bound: map[uint64]int{}, offered: map[uint64]int{}, unsaved: map[uint64]*Listing{},
		lastID: new(uint64), reserved: reserved,
	}
}

// add changes a count, and keeps none that is zero.
func add[K comparable](counts map[K]int, key K, delta int) {
	if counts[key] += delta; counts[key] == 0 {
		delete(counts, key)
	}
}

func (all *listings) countNames(listing *Listing, delta int) {
	for _, naming := range append([]Naming{listing.Naming}, listing.Former...) {
		add(all.uses, naming.Name, delta)
		add(all.uses, naming.Full, delta)
	}
}

// index adds a listing, in place of any with its ID.
func (all *listings) index(listing *Listing) {
	all.remove(listing.ID)
	all.byID[listing.ID] = listing
	all.byName[listing.Name] = listing
	all.countNames(listing, 1)
	*all.lastID = max(*all.lastID, listing.ID)
	same := all.byIdentity[listing.Identity]
	at, _ := slices.BinarySearch(same, listing.ID)
	all.byIdentity[listing.Identity] = slices.Insert(same, at, listing.ID)
}

func (all *listings) remove(id uint64) {
	listing := all.byID[id]
	if listing == nil {
		return
	}
	delete(all.byID, id)
	if all.byName[listing.Name] == listing { // or else a change that passes the name on is half applied
		delete(all.byName, listing.Name)
	}
	all.countNames(listing, -1)
	isIt := func(other uint64) bool { return other == id }
	all.byIdentity[listing.Identity] = slices.DeleteFunc(all.byIdentity[listing.Identity], isIt)
	if len(all.byIdentity[listing.Identity]) == 0 {
		delete(all.byIdentity, listing.Identity)
	}
}

// put is index for a listing that Save must write.
func (all *listings) put(listing *Listing) *Listing {
	all.touch(listing.ID)
	all.index(listing)
	return listing
}

// discard is remove for a listing that Save must delete.
func (all *listings) discard(id uint64) {
	if all.touch(id); all.unsaved[id] == nil { // the store never had it
		delete(all.unsaved, id)
	}
	all.remove(id)
}

func (all *listings) touch(id uint64) {
	if _, touched := all.unsaved[id]; !touched {
		all.unsaved[id] = all.byID[id]
	}
}

// create lists a tool under listing's names.
func (all *listings) create(set *Set, tool *Tool, listing *Listing) *Listing {
	listing.ID, listing.Identity, listing.FirstServer = *all.lastID+1, set.identity(tool), Clip(tool.Server, maxName)
	listing.Space = all.space
	listing.Copy = listing.Copy || !listing.beganAs(tool.Original) && set.runsTwice(tool.Server)
	return all.put(listing)
}

// takenFor returns a function that reports whether a tool with this identity cannot have a name.
func (all *listings) takenFor(identity string) func(name string) bool {
	return func(name string) bool {
		return all.uses[name] > 0 || all.reserved(name) || all.sharedHolds(name, identity)
	}
}

// prefixedName returns SERVER_TOOL, made free.
func (all *listings) prefixedName(identity, server, own string) Naming {
	return all.freeName(identity, serverPrefix(server)+own)
}

func (all *listings) prefixed(set *Set, tool *Tool) Naming {
	return all.prefixedName(set.identity(tool), tool.Server, tool.Original)
}

// freeName fits a name to clients, and adds a hash if it is taken.
func (all *listings) freeName(identity, full string) Naming {
	taken := all.takenFor(identity)
	name := fitToolName(full, taken)
	if taken(full) {
		full = name
	}
	return newNaming(name, full)
}

func newNaming(name, full string) Naming {
	if len(full) > maxFullName {
		full = name
	}
	return Naming{Name: name, Full: full}
}

// count adds a node's Set to the users of its listings, or takes it away.
func (all *listings) count(set *Set, delta int) {
	for _, tool := range set.Tools {
		add(all.bound, tool.ID, delta)
		add(all.offered, tool.ID, delta)
	}
	for _, gone := range set.absent {
		add(all.bound, gone.Listing, delta)
	}
}

// evict forgets a quarter of the unused listings once they pass a limit: the oldest, and the owner's work last.
func (all *listings) evict(limit int) {
	if len(all.byID)-len(all.bound) <= limit {
		return
	}
	unused := slices.DeleteFunc(slices.Collect(maps.Values(all.byID)), func(l *Listing) bool {
		return all.bound[l.ID] > 0
	})
	curated := func(l *Listing) int {
		if l.Curation != (Curation{}) || l.Former != nil {
			return 1
		}
		return 0
	}
	slices.SortFunc(unused, func(a, b *Listing) int { return cmp.Or(curated(a)-curated(b), cmp.Compare(a.ID, b.ID)) })
	for _, listing := range unused[:len(unused)-limit*3/4] {
		all.discard(listing.ID)
	}
}
