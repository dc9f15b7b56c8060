package fleet

import (
	"cmp"
	"errors"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/lazyregexp"
)

const (
	maxTags = 64
	// MaxDescription is in characters.
	MaxDescription = 500
)

var tagPattern = lazyregexp.New(`^[\pL\pN][\pL\pN_.-]{0,62}$`)

// Change is an edit of a node. A nil field stays as it is.
type Change struct {
	Name       *string  `json:"name,omitempty"`
	Enabled    *bool    `json:"enabled,omitempty"`
	AddTags    []string `json:"add_tags,omitempty"`
	RemoveTags []string `json:"remove_tags,omitempty"`
	// Shared lets others than the node's user reach it.
	Shared *bool `json:"shared,omitempty"`
	// Description is removed if it is empty.
	Description *string `json:"description,omitempty"`
	// Allow grants permissions, which the caller has checked. Disallow takes some back, and wins.
	Allow    []string `json:"allow,omitempty"`
	Disallow []string `json:"disallow,omitempty"`
	// AllowAll adds to Allow all that plugins offer now; the caller does that. DisallowAll first takes back all.
	AllowAll    bool `json:"allow_all,omitempty"`
	DisallowAll bool `json:"disallow_all,omitempty"`
}

// summary is what the audit log says of a change.
func (change Change) summary() string {
	var parts []string
	add := func(verb string, subjects ...string) {
		for _, subject := range subjects {
			parts = append(parts, verb+" "+subject)
		}
	}
	if change.Name != nil {
		add("rename to", *change.Name)
	}
	if change.Enabled != nil {
		parts = append(parts, map[bool]string{true: "enable", false: "disable"}[*change.Enabled])
	}
	if change.Shared != nil {
		parts = append(parts, map[bool]string{true: "share", false: "unshare"}[*change.Shared])
	}
	if change.Description != nil {
		add("change", "the description")
	}
	add("tag", change.AddTags...)
	add("untag", change.RemoveTags...)
	if change.DisallowAll {
		add("disallow", "all")
	}
	add("allow", change.Allow...)
	add("disallow", change.Disallow...)
	return strings.Join(parts, ", ")
}

// checkRight says whether by may make a change.
func (change Change) checkRight(by *authn.Principal, stored *storedNode) error {
	renames := change.Name != nil && *change.Name != stored.Name
	describes := change.Description != nil && *change.Description != stored.Description
	enables := change.Enabled != nil && *change.Enabled && !stored.Enabled
	return by.Actor().CheckEdit(stored.Authz(), authz.NodeEdit{
		Shares: change.Shared != nil, Tags: len(change.AddTags)+len(change.RemoveTags) > 0,
		Presents: renames || describes, Overrules: enables && !stored.OffByUser,
	})
}

// Allows reports whether by has the right to make a change.
func (n *Node) Allows(by *authn.Principal, change Change) bool {
	return change.checkRight(by, n.stored.Load()) == nil
}

// Apply makes a change, if by has the right to. Before it returns, a disabled node's link is closed, and the
// calls are cancelled whose callers have lost the node.
func (n *Node) Apply(by *authn.Principal, change Change) error {
	err := n.apply(by, change)
	if err == nil && (change.Shared != nil || change.DisallowAll || len(change.AddTags)+len(change.Disallow) > 0) {
		n.fleet.GiveWay("")
	}
	return err
}

func (n *Node) apply(by *authn.Principal, change Change) error {
	return n.edit(by.AuditRecord("node.change", change.summary()), func(stored *storedNode) (err error) {
		if err := change.checkRight(by, stored); err != nil {
			return err
		}
		if change.Shared != nil && *change.Shared == stored.Personal {
			stored.Personal = !*change.Shared
			// Whoever can run its tools may have read its device token, which must then open no private data.
			stored.MadeBy = cmp.Or(stored.MadeBy, by.HolderFor(stored.UserID).MadeBy)
		}
		if change.Name != nil {
			if stored.Name, err = authn.CleanName(*change.Name, nodeIDPrefix); err != nil {
				return err
			}
		}
		if err := n.checkName(stored.Record); err != nil {
			return err
		}
		if change.Description != nil {
			if stored.Description, err = cleanDescription(*change.Description); err != nil {
				return fault.At("description", err)
			}
		}
		if change.Enabled != nil {
			byUser := !by.User().IsAdmin() && (stored.Enabled || stored.OffByUser)
			stored.Enabled, stored.OffByUser = *change.Enabled, !*change.Enabled && byUser
		}
		if stored.Permissions, err = applyPermissions(stored.Record, change); err != nil {
			return err
		}
		stored.Tags, err = applyTags(stored.Tags, change)
		return err
	})
}

// Remove forgets the node and its token, and closes its link.
func (n *Node) Remove(by *authn.Principal) error {
	return n.edit(by.AuditRecord("node.remove", ""), func(stored *storedNode) error {
		stored.removed, stored.Enabled = true, false
		return by.Actor().Check(authz.Change, stored.UserID)
	})
}

func (n *Node) edit(record audit.Record, change func(*storedNode) error) error {
	f := n.fleet
	return f.change(func() error {
		stored := *n.stored.Load()
		if stored.removed {
			return fault.New(fault.UnknownNode, "The node has been removed.")
		}
		record.Node, record.NodeID = stored.Name, n.ID
		if err := change(&stored); err != nil {
			return err
		}
		if stored.Space() != n.Record().Space() {
			return n.move(&stored, record)
		}
		if err := f.opts.Audit.Commit(record, stored.save); err != nil {
			return err
		}
		n.enforce(&stored, nil)
		return nil
	})
}

// move saves a record that puts the node into another space, where its tools get other names.
func (n *Node) move(stored *storedNode, record audit.Record) error {
	f := n.fleet
	offer := *n.Offer()
	offer.Set = f.opts.Catalog.Move(offer.Set, stored.Space())
	err := f.saveNames()
	if err == nil {
		err = f.opts.Audit.Commit(record, func(tx store.Tx) error {
			return errors.Join(stored.save(tx), tx.Attach(bindingsKeyPrefix+n.ID, offer.Bindings()))
		})
	}
	if err != nil {
		f.opts.Catalog.Release(offer.Set)
		return err
	}
	n.enforce(stored, &offer)
	return nil
}

// enforce makes next the node's record, and ends what that no longer allows. If the node changes its space, moved has
// its tools there. It needs f.writing.
func (n *Node) enforce(next *storedNode, moved *Offer) {
	f, was := n.fleet, n.stored.Load()
	next.suspended, next.Private = f.suspends(next.Record), f.isPrivate(next.Record)
	// In either order, nobody else sees the tools under their personal names.
	if moved != nil && was.Personal {
		n.setOffer(moved)
	}
	f.index(n, next)
	if moved != nil && !was.Personal {
		f.unshared.Add(1)
		n.setOffer(moved)
	}
	untagged := hasMore(was.Tags, next.Tags)
	if untagged {
		f.untagged.Add(1)
	}
	refusal := n.Refusal()
	if hasMore(was.Permissions, next.Permissions) || refusal != nil || next.Holder != was.Holder {
		n.endGrant()
	}
	if refusal != nil {
		n.Link.Drop(refusal)
	}
	if next.removed {
		f.opts.Catalog.Release(n.Offer().Set)
	}
	f.mustRecheck = f.mustRecheck || untagged || moved != nil || next.Private && !was.Private
}

// hasMore reports whether some has a name that others lacks.
func hasMore(some, others []string) bool {
	return slices.ContainsFunc(some, func(name string) bool { return !slices.Contains(others, name) })
}

func (n *Node) endGrant() {
	n.grantMu.Lock()
	defer n.grantMu.Unlock()
	if n.grantCtx != nil {
		n.revokeGrant()
		n.grantCtx = nil
	}
}

func (s *storedNode) save(tx store.Tx) error {
	if s.removed {
		return errors.Join(
			tx.Delete(nodeKeyPrefix+s.ID), tx.Delete(manifestKeyPrefix+s.ID), tx.Delete(bindingsKeyPrefix+s.ID))
	}
	return store.SetJSON(tx, nodeKeyPrefix+s.ID, s)
}

// cleanDescription returns a description as it is stored.
func cleanDescription(text string) (string, error) {
	text = strings.TrimSpace(strings.ReplaceAll(text, "\r\n", "\n"))
	if length := utf8.RuneCountInString(text); length > MaxDescription {
		return "", fault.New(fault.InvalidArgument,
			"A description can have %d characters, and this one has %d.", MaxDescription, length)
	}
	if strings.ContainsFunc(text, func(r rune) bool { return unicode.IsControl(r) && r != '\n' && r != '\t' }) {
		return "", fault.New(fault.InvalidArgument, "A description cannot contain control characters.")
	}
	return text, nil
}

// CleanTag returns a tag as it is stored: in lower case, and without the "tag:" that scopes put before it.
func CleanTag(tag string) (string, error) {
	tag = strings.TrimSpace(strings.TrimPrefix(strings.ToLower(strings.TrimSpace(tag)), authz.TagPrefix))
	if words := strings.Fields(tag); len(words) > 1 {
		return "", fault.New(fault.InvalidArgument,
			"The tag %.100q has a space. Write it as %.100s, or as separate tags.",
			tag, strings.Join(words, "-"))
	}
	if !tagPattern.MatchString(tag) {
		return "", fault.New(fault.InvalidArgument,
			"The tag %.100q must start with a letter or digit, and have up to 63 letters, digits, '_', '.' or '-'.",
			tag)
	}
	return tag, nil
}

func applyTags(current []string, change Change) ([]string, error) {
	tags := slices.Clone(current)
	for i, text := range slices.Concat(change.AddTags, change.RemoveTags) {
		tag, err := CleanTag(text)
		if err != nil {
			return nil, err
		}
		tags = slices.DeleteFunc(tags, func(other string) bool { return other == tag })
		if i < len(change.AddTags) {
			tags = append(tags, tag)
		}
		if len(tags) > maxTags {
			return nil, fault.At("tags", fault.New(fault.InvalidArgument, "A node can have %d tags at most.", maxTags))
		}
	}
	slices.Sort(tags)
	return tags, nil
}

func applyPermissions(record Record, change Change) ([]string, error) {
	if len(change.Allow) > 0 && !record.CallsBack() {
		return nil, fault.New(fault.InvalidArgument,
			"%q runs agentlink, which makes no call-backs. Only an AgentDock node takes permissions.", record.Name)
	}
	if change.DisallowAll {
		record.Permissions = nil
	}
	permissions := slices.Concat(record.Permissions, change.Allow)
	slices.Sort(permissions)
	return slices.DeleteFunc(slices.Compact(permissions), func(name string) bool {
		return slices.Contains(change.Disallow, name)
	}), nil
}
