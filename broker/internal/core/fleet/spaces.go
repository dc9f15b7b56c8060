package fleet

import (
	"maps"
	"slices"
)

// space is the shared nodes, or one user's personal nodes. Keeping them apart makes a user's lists cost nothing for
// the nodes of other users, or for their changes. It needs the Fleet's mu.
type space struct {
	byName map[string]*Node // in lower case
	sorted []*Node          // nil when it is out of date
	// revision is the Fleet's at the space's last change.
	revision uint64
}

// changedSpace returns a space that is about to change. It needs f.mu.
func (f *Fleet) changedSpace(name string) *space {
	if f.spaces[name] == nil {
		f.spaces[name] = &space{byName: map[string]*Node{}}
	}
	f.spaces[name].revision = f.revision.Add(1)
	f.Changed.Broadcast()
	return f.spaces[name]
}

// bumpRevision must follow each change of the tools in a space.
func (f *Fleet) bumpRevision(space string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.changedSpace(space)
}

// Revision rises with each change to a node's record or tools, but not as nodes come and go.
func (f *Fleet) Revision() uint64 { return f.revision.Load() }

// RevisionFor is Revision for the nodes of NodesFor.
func (f *Fleet) RevisionFor(userID string) uint64 {
	f.mu.RLock()
	defer f.mu.RUnlock()
	if own := f.spaces[userID]; own != nil {
		return max(own.revision, f.spaces[""].revision)
	}
	return f.spaces[""].revision
}

// SpaceOf returns the space of a user's personal nodes, or "" if they have none.
func (f *Fleet) SpaceOf(userID string) string {
	if f.countIn(userID) == 0 {
		return ""
	}
	return userID
}

// named returns the node that has a key, or nil. It needs f.mu.
func (f *Fleet) named(key nameKey) *Node {
	if in := f.spaces[key.space]; in != nil {
		return in.byName[key.name]
	}
	return nil
}

func (f *Fleet) countIn(space string) int {
	f.mu.RLock()
	defer f.mu.RUnlock()
	if in := f.spaces[space]; in != nil {
		return len(in.byName)
	}
	return 0
}

func (s *space) nodes() []*Node {
	if s.sorted == nil {
		for _, name := range slices.Sorted(maps.Keys(s.byName)) {
			s.sorted = append(s.sorted, s.byName[name])
		}
	}
	return s.sorted
}

// Nodes lists the nodes by name. The caller must not change the slice.
func (f *Fleet) Nodes() []*Node {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.sorted == nil {
		keys := make([]nameKey, 0, len(f.byID))
		for space, in := range f.spaces {
			for name := range in.byName {
				keys = append(keys, nameKey{name, space})
			}
		}
		slices.SortFunc(keys, nameKey.compare)
		f.sorted = make([]*Node, len(keys))
		for i, key := range keys {
			f.sorted[i] = f.named(key)
		}
	}
	return f.sorted
}

// NodesFor lists by name the shared nodes and a user's personal ones. The caller must not change the slice.
func (f *Fleet) NodesFor(userID string) []*Node {
	f.mu.Lock()
	defer f.mu.Unlock()
	shared, own := f.spaces[""].nodes(), f.spaces[userID]
	if userID == "" || own == nil {
		return shared
	}
	merged := make([]*Node, 0, len(shared)+len(own.byName))
	for _, node := range own.nodes() {
		before, _ := slices.BinarySearchFunc(shared, node.Record().nameKey(), func(other *Node, key nameKey) int {
			return other.Record().nameKey().compare(key)
		})
		merged, shared = append(append(merged, shared[:before]...), node), shared[before:]
	}
	return append(merged, shared...)
}
