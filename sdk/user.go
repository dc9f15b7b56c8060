package sdk

import (
	"cmp"
	"context"

	pb "github.com/nexusd/nexusd/sdk/pluginv1"
	"github.com/nexusd/nexusd/sdk/protocol"
)

const (
	// FirstUser is the id of the user that every broker starts with. A record that names no user is theirs.
	FirstUser = protocol.FirstUser
	// UnknownUser is the code of a request for the data of a user who has been removed.
	UnknownUser = protocol.UnknownUser
)

// Role says what a user may manage. The broker has applied it before a plugin is called.
type Role string

// The roles.
const (
	Admin   Role = "admin"
	Member  Role = "member"
	Auditor Role = "auditor"
)

// User is a person. Their name can change, and their id is never used again.
type User struct {
	ID, Name string
	Role     Role
	Disabled bool
}

func userFrom(u *pb.User) User {
	return User{u.GetId(), u.GetName(), Role(u.GetRole()), u.GetDisabled()}
}

// Users lists the broker's users, by name.
func Users(ctx context.Context) ([]User, error) {
	host, handle := hostOf(ctx)
	list, err := host.ListUsers(ctx, &pb.Handle{Handle: handle})
	var users []User
	for _, u := range list.GetUsers() {
		users = append(users, userFrom(u))
	}
	return users, protocol.Decode(ctx, err)
}

// ForUser returns a context in which a PerUser plugin's storage and events are those of the user with this id. The
// caller stays the same, and it is up to the plugin what they learn.
func ForUser(ctx context.Context, id string) context.Context {
	c := *callOf(ctx)
	c.userID = cmp.Or(id, nobody)
	return context.WithValue(ctx, callKey{}, &c)
}

// nobody stands for an empty id, which the host would take to mean the caller.
const nobody = "nobody"

// UserID returns the id that ForUser was given, or else that of the caller's user.
func UserID(ctx context.Context) string {
	c := callOf(ctx)
	return cmp.Or(c.userID, c.caller.GetUser().GetId())
}

// ForUser makes the operation one on the storage of the user with this id, whatever the context of its Apply.
func (op Op) ForUser(id string) Op {
	op.userID = cmp.Or(id, nobody)
	return op
}

// migrate runs migrations once, or in a PerUser plugin once for each user.
func (p *Plugin) migrate(ctx context.Context, migrations []func(context.Context) error) error {
	contexts := []context.Context{ctx}
	if p.PerUser && len(migrations) > 0 {
		users, err := Users(ctx)
		if err != nil {
			return err
		}
		contexts = nil
		for _, user := range users {
			contexts = append(contexts, ForUser(ctx, user.ID))
		}
	}
	for _, migrate := range migrations {
		for _, ctx := range contexts {
			if err := migrate(ctx); err != nil && Code(err) != UnknownUser {
				return err
			}
		}
	}
	return nil
}
