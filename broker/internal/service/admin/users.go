package admin

import (
	"cmp"
	"context"
	"errors"
	"reflect"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/core/user"
	"github.com/nexusd/nexusd/internal/fault"
)

// Me describes the user for whom the actor acts.
func (s *Session) Me() (user.Info, error) { return s.FindUser(s.User().ID) }

// SeveralUsers reports whether the broker has more than one user. Until it has, nothing should mention users.
func (s *Session) SeveralUsers() bool {
	parts, err := s.openOwn(authz.View)
	return err == nil && parts.Users.Len() > 1
}

// Users lists the users whom the actor may see, oldest first.
func (s *Session) Users() []user.Info {
	parts, err := s.openOwn(authz.View)
	if err != nil {
		return []user.Info{}
	}
	parts.Credentials.FetchUsage()
	return visible(s, parts.Users.List(), func(u user.Info) string { return u.ID })
}

// FindUser finds a user whom the actor may see, by id or name.
func (s *Session) FindUser(idOrName string) (user.Info, error) {
	parts, err := s.openOwn(authz.View)
	if err != nil {
		return user.Info{}, err
	}
	found, err := parts.Users.Find(idOrName)
	if err != nil || !s.Allows(authz.View, found.ID) {
		return user.Info{}, user.ErrUnknown
	}
	if found.RateUse != nil {
		parts.Credentials.FetchUsage()
		found.RateUse = parts.Credentials.UserRateUse(found.ID)
	}
	return found, nil
}

// ReachChange is an edit of what a member reaches. It takes no expiry.
type ReachChange struct {
	ScopeChange
	// NoNodes leaves the member only their own nodes.
	NoNodes bool `json:"no_nodes,omitempty"`
}

// InviteRequest asks for an invitation. A new user is a member who reaches only their own nodes, unless it says more.
type InviteRequest struct {
	Name string     `json:"name"`
	Role authz.Role `json:"role,omitempty"`
	ReachChange
}

// Invitation is a user with the link on which they join, which is shown only this once.
type Invitation struct {
	user.Info
	URL       string    `json:"url"`
	ExpiresAt time.Time `json:"expires_at"`
}

// UserChange is an edit of a user. What it leaves out stays.
type UserChange struct {
	Name     *string    `json:"name,omitempty"`
	Role     authz.Role `json:"role,omitempty"`
	Disabled *bool      `json:"disabled,omitempty"`
	ReachChange
}

// IsZero reports whether it changes nothing.
func (c UserChange) IsZero() bool { return reflect.ValueOf(c).IsZero() }

// stillAdministers is asked again while the accounts are locked: another admin may have demoted this one meanwhile.
func (s *Session) stillAdministers() error { return s.Check(authz.Administer, "") }

// InviteUser adds a user, or replaces the link of one who has not joined yet.
func (s *Session) InviteUser(request InviteRequest) (Invitation, error) {
	parts, err := s.open(authz.Administer, "")
	if err != nil {
		return Invitation{}, err
	}
	edit, err := s.newUserEdit(parts, UserChange{Role: request.Role, ReachChange: request.ReachChange})
	if err != nil {
		return Invitation{}, err
	}
	invited, link, err := parts.Users.Invite(s.actor, request.Name, edit)
	return Invitation{invited, link.URL, link.ExpiresAt}, err
}

// EditUser changes a user, by id or name. It is in force when it returns.
func (s *Session) EditUser(idOrName string, change UserChange) (user.Info, error) {
	parts, err := s.open(authz.Administer, "")
	if err != nil {
		return user.Info{}, err
	}
	if change.IsZero() {
		return user.Info{}, fault.New(fault.InvalidArgument, "The request names nothing to change.")
	}
	found, err := parts.Users.Find(idOrName)
	if err != nil {
		return user.Info{}, err
	}
	edit, err := s.newUserEdit(parts, change)
	if err != nil {
		return user.Info{}, err
	}
	defer parts.Fleet.GiveWay(found.ID) // a cluster would otherwise do that only after the answer
	return parts.Users.Edit(s.actor, found.ID, edit)
}

func (s *Session) newUserEdit(parts *Service, change UserChange) (user.Edit, error) {
	editReach, err := change.newEdit(parts)
	return func(u *authz.User) error {
		if change.Name != nil {
			u.Name = *change.Name
		}
		if change.Disabled != nil {
			u.Disabled = *change.Disabled
		}
		u.Role = cmp.Or(change.Role, u.Role)
		return cmp.Or(s.stillAdministers(), u.Role.Check(), editReach(u))
	}, err
}

// IsZero reports whether it changes nothing.
func (c ReachChange) IsZero() bool { return !c.NoNodes && !c.changesScope() }

func (c ReachChange) changesScope() bool { return !c.ScopeChange.IsZero() }

func (c ReachChange) check() error {
	switch {
	case c.NeverExpires || !c.ExpiresAt.IsZero():
		return fault.New(fault.InvalidArgument, "A user does not expire. Disable them when the time comes.")
	case c.NoNodes && (c.AllNodes || c.Nodes != nil):
		return fault.New(fault.InvalidArgument, "The request both gives nodes and takes all of them away.")
	case !c.changesScope():
		return nil
	}
	return c.ScopeChange.check()
}

func (c ReachChange) newEdit(parts *Service) (user.Edit, error) {
	nodes, err := fleet.Selectors(c.Nodes, parts.sharedNode)
	return func(u *authz.User) error {
		switch {
		case c.IsZero():
			return nil
		case !u.Role.HasReach():
			return fault.New(fault.InvalidArgument,
				"Only a member has a reach to set, and the role of %q would be %s.", u.Name, u.Role)
		case c.NoNodes || c.AllNodes || c.Nodes != nil:
			u.Reach.Nodes, u.Reach.AllNodes = nil, c.AllNodes
		}
		return c.apply(parts, nodes, &u.Reach.ScopeSpec, new(time.Time))
	}, cmp.Or(c.check(), err)
}

// sharedNode finds a node for a reach, which cannot open a personal one.
func (s *Service) sharedNode(idOrName string) (*fleet.Node, error) {
	node, err := s.Fleet.Find(idOrName)
	if err == nil && !node.Record().Personal {
		return node, nil
	}
	return nil, fault.New(fault.UnknownNode, `No shared node has the id or name %.100q. A member always reaches their `+
		`own nodes, and "nexusd node share" shares one.`, idOrName)
}

// RemoveUser deletes a user, by id or name, with their credentials, personal nodes and private data. Their shared nodes
// pass to the actor.
func (s *Session) RemoveUser(ctx context.Context, idOrName string) (user.Info, error) {
	parts, err := s.open(authz.Administer, "")
	if err != nil {
		return user.Info{}, err
	}
	found, err := parts.Users.Find(idOrName)
	if err == nil {
		err = parts.Users.Remove(s.actor, found.ID, s.stillAdministers)
	}
	if err != nil {
		return user.Info{}, err
	}
	// Admins who remove themselves have just cancelled their own request.
	if err := parts.FinishRemovals(context.WithoutCancel(ctx), s.actor); err != nil {
		return found, fault.New(fault.Unavailable, "%q is removed and has no access, but not all of their nodes and "+
			"data could be deleted. The broker tries again when it next starts. The cause: %v", found.Name, err)
	}
	return found, nil
}

// FinishRemovals deletes the nodes and data of users who are removed. At a start, it completes what a crash cut off.
func (s *Service) FinishRemovals(ctx context.Context, by *authn.Principal) error {
	return s.Users.FinishRemovals(ctx, func(removal user.Removal) error { return s.clearAfter(ctx, by, removal) })
}

// clearAfter may run more than once for a removal.
func (s *Service) clearAfter(ctx context.Context, by *authn.Principal, removal user.Removal) error {
	return errors.Join(s.Fleet.RemoveUser(by, removal.UserID, removal.HeirID),
		s.Plugins.RemoveUser(ctx, removal.UserID))
}
