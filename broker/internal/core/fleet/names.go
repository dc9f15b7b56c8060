package fleet

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/internal/fault"
)

// nameKey is a name in lower case, within a Space. A personal node thus holds no name against anyone but its user.
type nameKey struct{ name, space string }

func (r Record) nameKey() nameKey { return nameKey{strings.ToLower(r.Name), r.Space()} }

func (k nameKey) compare(other nameKey) int {
	return cmp.Or(strings.Compare(k.name, other.name), strings.Compare(k.space, other.space))
}

// Find returns the node with this id, or the shared node with this name in any letter case.
func (f *Fleet) Find(idOrName string) (*Node, error) { return f.FindFor("", idOrName) }

// FindFor is Find for a name that a user gave, which may also be that of a personal node of theirs. That comes first,
// so that the name keeps its meaning when a shared node gets it too.
func (f *Fleet) FindFor(userID, idOrName string) (*Node, error) {
	key := strings.ToLower(strings.TrimSpace(idOrName))
	f.mu.RLock()
	defer f.mu.RUnlock()
	if node := cmp.Or(f.byID[key], f.named(nameKey{key, userID}), f.named(nameKey{key, ""})); node != nil {
		return node, nil
	}
	return nil, ErrNoNode(idOrName)
}

// ErrNoNode is also the answer for a node that the asker may not know of.
func ErrNoNode(idOrName string) error {
	return fault.New(fault.UnknownNode, `No node has the id or name %.100q. "nexusd node list" shows them.`, idOrName)
}

// FindAs is FindFor for management. A name may also mean another user's personal node, if the actor may view that and
// no other has the name. It does not check that the actor may view what FindFor finds.
func (f *Fleet) FindAs(actor authz.Actor, idOrName string) (*Node, error) {
	found, err := f.FindFor(actor.User.ID, idOrName)
	if err == nil {
		return found, nil
	}
	for _, node := range f.Nodes() {
		record := node.Record()
		if !strings.EqualFold(record.Name, strings.TrimSpace(idOrName)) || !actor.Allows(authz.View, record.UserID) {
			continue
		}
		if found != nil {
			return nil, fault.New(fault.Conflict,
				`Several users have a node named %.100q. Give its id, which "nexusd node list" shows.`, idOrName)
		}
		found = node
	}
	if found == nil {
		return nil, err
	}
	return found, nil
}

// Label names the node to people other than its user: as USER/NAME if it is personal, which no name can imitate.
func (n *Node) Label() string {
	record := n.Record()
	if record.Personal {
		return n.userName() + "/" + record.Name
	}
	return record.Name
}

// NameFor returns what a user can call the node by: its name, or its id if that name is also one of their own nodes'.
func (n *Node) NameFor(userID string) string {
	name := n.Record().Name
	if meant, _ := n.fleet.FindFor(userID, name); meant != n {
		return n.ID
	}
	return name
}

// Selectors turns the node names that a user gave into the ids that a scope holds. Tags stay tags.
func Selectors(nodes []string, find func(idOrName string) (*Node, error)) ([]string, error) {
	selectors := make([]string, len(nodes))
	for i, text := range nodes {
		if tag, isTag := strings.CutPrefix(strings.ToLower(text), authz.TagPrefix); isTag {
			tag, err := CleanTag(tag)
			if err != nil {
				return nil, fault.At("nodes", err)
			}
			selectors[i] = authz.TagPrefix + tag
			continue
		}
		node, err := find(text)
		if err != nil {
			return nil, fault.At("nodes", err)
		}
		selectors[i] = node.ID
	}
	return selectors, nil
}

// nameTaken reports whether another node keeps this one from having the record's name. A personal node does not take
// the name of a shared one that its user reaches, since their calls of that name would then go elsewhere.
func (f *Fleet) nameTaken(record Record) bool {
	key := record.nameKey()
	f.mu.RLock()
	beside, shared := f.named(key), f.named(nameKey{key.name, ""})
	f.mu.RUnlock()
	other := func(node *Node) bool { return node != nil && node.ID != record.ID }
	return other(beside) || other(shared) && f.reachOf(record.UserID).AllowsNode(shared.Authz())
}

func (n *Node) checkName(next Record) error {
	if next.nameKey() != n.Record().nameKey() && n.fleet.nameTaken(next) {
		return fault.At("name",
			fault.New(fault.Conflict, "Another node is already named %q. Choose another name.", next.Name))
	}
	return nil
}

// unusedName adds -2, -3 and so on to a name that is taken.
func (f *Fleet) unusedName(record Record) string {
	letters := []rune(record.Name)
	for n := 2; f.nameTaken(record); n++ {
		suffix := fmt.Sprintf("-%d", n)
		record.Name = string(letters[:min(len(letters), authn.MaxName-len(suffix))]) + suffix
	}
	return record.Name
}
