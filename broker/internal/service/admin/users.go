package admin

import (
	"cmp"
	"context"
	"reflect"
	"slices"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/user"
	"github.com/nexusd/nexusd/internal/fault"
)

// Owner describes the actor's own account and its sign-ins.
func (s *Session) Owner() user.Summary { return s.parts.Users.Summary(s.actor.User().ID) }

// ResetOwner sets up the first user's account, or recovers anyone's.
func (s *Session) ResetOwner(ctx context.Context, reset user.Reset) (user.Link, error) {
	if err := s.actor.Actor().Check(authz.UseHost, ""); err != nil {
		return user.Link{}, err
	}
	return s.parts.Users.Reset(ctx, s.actor, reset)
}

// EndSignIn ends one of the actor's sign-ins or, for an admin, anyone's.
func (s *Session) EndSignIn(id string) error { return s.parts.Users.End(s.actor, id) }

// Me describes the user for whom the actor acts.
func (s *Session) Me() (user.Info, error) { return s.parts.Users.Find(s.actor.User().ID) }

// SeveralUsers reports whether the broker has more than one user. Until it has, nothing should mention users.
func (s *Session) SeveralUsers() bool { return s.parts.Users.Len() > 1 }

// Users lists the users whom the actor may see, oldest first.
func (s *Session) Users() []user.Info {
	actor := s.actor.Actor()
	return slices.DeleteFunc(s.parts.Users.List(), func(u user.Info) bool { return !actor.Allows(authz.View, u.ID) })
}

// FindUser finds a user whom the actor may see, by id or name.
func (s *Session) FindUser(idOrName string) (user.Info, error) {
	found, err := s.parts.Users.Find(idOrName)
	if err != nil || !s.actor.Actor().Allows(authz.View, found.ID) {
		return user.Info{}, user.ErrUnknown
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

func (s *Session) mayManageUsers() error { return s.actor.Actor().Check(authz.Administer, "") }

// InviteUser adds a user, or replaces the link of one who has not joined yet.
func (s *Session) InviteUser(request InviteRequest) (Invitation, error) {
	edit, err := s.newUserEdit(UserChange{Role: request.Role, ReachChange: request.ReachChange})
	if err != nil {
		return Invitation{}, err
	}
	invited, link, err := s.parts.Users.Invite(s.actor, request.Name, edit)
	return Invitation{invited, link.URL, link.ExpiresAt}, err
}

// EditUser changes a user, by id or name. It is in force when it returns.
func (s *Session) EditUser(idOrName string, change UserChange) (user.Info, error) {
	edit, err := s.newUserEdit(change)
	if err != nil {
		return user.Info{}, err
	}
	if change.IsZero() {
		return user.Info{}, fault.New(fault.InvalidArgument, "The request names nothing to change.")
	}
	found, err := s.FindUser(idOrName)
	if err != nil {
		return found, err
	}
	return s.parts.Users.Edit(s.actor, found.ID, edit)
}

func (s *Session) newUserEdit(change UserChange) (user.Edit, error) {
	if err := s.mayManageUsers(); err != nil {
		return nil, err
	}
	editReach, err := s.newReachEdit(change.ReachChange)
	if err != nil {
		return nil, err
	}
	return func(u *authz.User) error {
		if change.Name != nil {
			u.Name = *change.Name
		}
		if change.Disabled != nil {
			u.Disabled = *change.Disabled
		}
		u.Role = cmp.Or(change.Role, u.Role)
		// Asked again, since another admin may have demoted this one meanwhile.
		return cmp.Or(s.mayManageUsers(), u.Role.Check(), editReach(u))
	}, nil
}

func (s *Session) newReachEdit(change ReachChange) (user.Edit, error) {
	var err error
	editScope := func(*authz.ScopeSpec, *time.Time) error { return nil }
	switch {
	case change.NeverExpires || !change.ExpiresAt.IsZero():
		err = fault.New(fault.InvalidArgument, "A user does not expire. Disable them when the time comes.")
	case change.NoNodes && (change.AllNodes || change.Nodes != nil):
		err = fault.New(fault.InvalidArgument, "The request both gives nodes and takes all of them away.")
	case !change.ScopeChange.IsZero():
		editScope, err = s.newEdit(change.ScopeChange)
	case !change.NoNodes:
		return func(*authz.User) error { return nil }, nil
	}
	return func(u *authz.User) error {
		if !u.Role.HasReach() {
			return fault.New(fault.InvalidArgument,
				"Only a member has a reach to set, and the role of %q would be %s.", u.Name, u.Role)
		}
		if change.NoNodes || change.AllNodes || change.Nodes != nil {
			u.Reach.Nodes, u.Reach.AllNodes = nil, change.AllNodes
		}
		return editScope(&u.Reach.ScopeSpec, new(time.Time))
	}, err
}

// RemoveUser deletes a user, by id or name, with their credentials, personal nodes and private data. Their shared nodes
// pass to the actor.
func (s *Session) RemoveUser(ctx context.Context, idOrName string) (user.Info, error) {
	if err := s.mayManageUsers(); err != nil {
		return user.Info{}, err
	}
	found, err := s.FindUser(idOrName)
	if err == nil {
		err = s.parts.Users.Remove(s.actor, found.ID, s.mayManageUsers)
	}
	if err != nil {
		return user.Info{}, err
	}
	// Admins who remove themselves have just cancelled their own request.
	if err := s.parts.FinishRemovals(context.WithoutCancel(ctx), s.actor); err != nil {
		return found, fault.New(fault.Unavailable, "%q is removed and has no access, but not all of their nodes and "+
			"data could be deleted. The broker tries again when it next starts. The cause: %v", found.Name, err)
	}
	return found, nil
}

// FinishRemovals deletes the nodes and data of users who are removed. At a start, it completes what a crash cut off.
func (s *Service) FinishRemovals(ctx context.Context, by *authn.Principal) error {
	return s.Users.FinishRemovals(func(removal user.Removal) error { return s.clearAfter(ctx, by, removal) })
}

// clearAfter may run more than once for a removal.
func (s *Service) clearAfter(_ context.Context, by *authn.Principal, removal user.Removal) error {
	return s.Fleet.RemoveUser(by, removal.UserID, removal.HeirID)
}
