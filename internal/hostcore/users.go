package hostcore

import (
	"context"
	"slices"

	"github.com/nexusd/nexusd/internal/fault"
	pb "github.com/nexusd/nexusd/sdk/pluginv1"
	"github.com/nexusd/nexusd/sdk/protocol"
)

// IsPerson reports whether an admin or a member asks in person.
func (c *Caller) IsPerson() bool { return c.Kind == protocol.Owner || c.Kind == protocol.Member }

// admit applies what the host has decided about a caller to a route or a command.
func (d *Declaration) admit(caller Caller, forMembers, changes bool) error {
	switch {
	case caller.Kind == protocol.Member && !forMembers:
		return fault.New(fault.Forbidden, "Only an admin may do this.")
	case caller.Barred:
		return d.errBarred(caller)
	case caller.ReadOnly && changes:
		return fault.New(fault.Forbidden,
			"This user may only read the data of %s. An admin can give them the permission %[1]s.write.", d.GetName())
	}
	return nil
}

// Covers reports whether a caller, as the host judges them now, still has all that the plugin was told.
func (d *Declaration) Covers(now, told Caller) bool {
	lost := func(permission string) bool { return d.granted(told, permission) && !d.granted(now, permission) }
	return !now.Barred && (told.ReadOnly || !now.ReadOnly) && (told.Kind != protocol.Owner || now.Kind == told.Kind) &&
		!slices.ContainsFunc(d.permissionNames(), lost)
}

// knowsMembers reports whether the plugin has opened anything to members. One that has not may rely on the host to
// keep its credentials to admins.
func (d *Declaration) knowsMembers() bool {
	return d.GetPerUser() || slices.ContainsFunc(d.GetCommands(), (*pb.Command).GetMembers) ||
		slices.ContainsFunc(d.GetRoutes(), isForMembers) || slices.ContainsFunc(d.GetEndpoints(), isForMembers)
}

func isForMembers[T interface{ GetCallers() []string }](declared T) bool {
	return slices.Contains(declared.GetCallers(), protocol.Member)
}

// AdmitPage is AdmitRoute for opening a page.
func (d *Declaration) AdmitPage(caller Caller, page *pb.Page) error {
	return d.admit(caller, slices.ContainsFunc(d.GetRoutes(), func(route *pb.Route) bool {
		return route.GetPattern() == page.GetPath() && isForMembers(route)
	}), false)
}

func (d *Declaration) errBarred(caller Caller) error {
	switch {
	case !d.GetPerUser():
		return fault.New(fault.Forbidden,
			"This user may not use %s. An admin can give a member the permission %[1]s.read or %[1]s.write.",
			d.GetName())
	case caller.Delegated:
		return fault.New(fault.Forbidden, "The data of %s is private to each user, and someone else has made this "+
			"credential, or has paired, shared or called this node. Sign in as its user, or use one that is "+
			"theirs alone.", d.GetName())
	}
	return fault.New(fault.Forbidden, "The data of %s is private to each admin and member.", d.GetName())
}

func (s hostServer) ListUsers(_ context.Context, request *pb.Handle) (*pb.UserList, error) {
	if _, err := s.lookup(request.GetHandle()); err != nil {
		return nil, err
	}
	return &pb.UserList{Users: s.Broker.Users()}, nil
}

// userOf returns the id of the user whose data a request means, which is "" unless the plugin is per-user.
func (s hostServer) userOf(active *activeCall, asked string) (string, error) {
	switch perUser := s.in.GetPerUser(); {
	case !perUser && asked == "":
		return "", nil
	case !perUser:
		return "", fault.New(fault.Forbidden, "The plugin %s does not declare that its data is per user.", s.Name)
	case asked == "" && active.User == nil:
		return "", fault.New(fault.Forbidden,
			"The data of %s is per user, and this caller acts for none. The plugin must say whose it means.", s.Name)
	case asked == "":
		asked = active.User.GetId()
	}
	if s.Broker.User(asked) == nil {
		return "", fault.New(protocol.UnknownUser, "There is no user with the id %.64q.", asked)
	}
	return asked, nil
}

// withinShare reports whether a user may hold so much of a limit that has so much left. A member gets no more than
// stays free, and an admin all of it. The number of users plays no part, so an invitation takes nothing from anyone.
func (s *State) withinShare(userID string, held, free int64) bool {
	return held <= free || free >= 0 && !s.Broker.Bounded(userID)
}

// checkStaysPrivate refuses a version that would show the first user's private data to others, and lose theirs.
func (s *State) checkStaysPrivate(d *Declaration) error {
	if d.GetPerUser() {
		return nil
	}
	h, err := readHeader(s.KV)
	if err == nil && (len(h.ByUser) > 0 || h.PerUser && h.Used > 0 && len(s.Broker.Users()) > 1) {
		err = fault.New(fault.Conflict, "The stored data of %s is private to each user, but this version is not "+
			"per-user. Install one that is, or remove the plugin with --purge, which deletes everybody's data.", s.Name)
	}
	return err
}

// notePerUser records whether the keys under dataPrefix are the first user's, for when the plugin is not installed.
func (s *State) notePerUser(perUser bool) error {
	if h, err := readHeader(s.KV); err != nil || h.Used == 0 || h.PerUser == perUser {
		return err
	}
	return s.updateHeader(s.KV.Update, func(_ Tx, h *header) error {
		h.PerUser = perUser
		return nil
	})
}

// RemoveUser deletes the credentials and the storage of a user whom the Broker no longer has. d is nil if the plugin
// is not installed. It can be cut short and repeated.
func (s *State) RemoveUser(d *Declaration, id string) error {
	// This takes s.writing, after which every batch finds the user gone.
	if err := s.deleteCredentialsOf(id); err != nil {
		return err
	}
	if err := s.fenceUser(id); err != nil {
		return err
	}
	s.changes.forget(id)
	s.migrating.Lock()
	defer s.migrating.Unlock()
	if err := s.recoverMigration(); err != nil { // an undoing may have failed
		return err
	}
	h, err := readHeader(s.KV)
	if d != nil {
		h.PerUser = d.GetPerUser()
	}
	if err != nil || h.usedBy(id) == 0 || spaceOf(id) == dataPrefix && !h.PerUser {
		return err
	}
	if err := deleteEach(s.KV, spaceOf(id), doNothing); err != nil {
		return err
	}
	return s.updateHeader(s.KV.Update, func(_ Tx, h *header) error {
		h.count(id, -h.usedBy(id))
		return nil
	})
}
