package sdktest

import (
	"cmp"
	"context"
	"encoding/json"
	"slices"
	"strings"

	"github.com/nexusd/nexusd/internal/hostcore"
	"github.com/nexusd/nexusd/sdk"
	pb "github.com/nexusd/nexusd/sdk/pluginv1"
	"github.com/nexusd/nexusd/sdk/protocol"
)

type user struct {
	sdk.User
	// reach has a member's permissions.
	reach []string
	// active ends when the user is disabled or removed.
	active context.Context
	end    context.CancelFunc
}

func (u *user) message() *pb.User {
	if u == nil {
		return nil
	}
	return &pb.User{Id: u.ID, Name: u.Name, Role: string(u.Role), Disabled: u.Disabled}
}

// AddUser adds a user with the id user_NAME, and returns their sign-in. permissions, each as PLUGIN.NAME, are a
// member's reach. A host starts with the admin sdk.FirstUser, who is named admin.
func (h *Host) AddUser(name string, role sdk.Role, permissions ...string) Caller {
	id := "user_" + name
	h.SetUser(sdk.User{ID: id, Name: name, Role: role}, permissions...)
	return Caller{UserID: id}
}

// SetUser adds a user, or replaces the one with that id.
func (h *Host) SetUser(u sdk.User, permissions ...string) {
	h.mu.Lock()
	defer h.mu.Unlock()
	next := &user{User: u, reach: permissions}
	if old := h.users[u.ID]; old != nil && !old.Disabled {
		next.active, next.end = old.active, old.end
	} else {
		next.active, next.end = context.WithCancel(context.Background())
	}
	if h.users[u.ID] = next; u.Disabled {
		next.end()
	}
}

// DisableUser disables or enables a user. Disabling ends their open requests.
func (h *Host) DisableUser(id string, disabled bool) {
	h.t.Helper()
	known := h.user(id)
	if known == nil {
		h.t.Fatalf("there is no user with the id %q", id)
		return
	}
	next := known.User
	next.Disabled = disabled
	h.SetUser(next, known.reach...)
}

// RemoveUser removes a user, with their credentials and their storage in PerUser plugins.
func (h *Host) RemoveUser(id string) {
	h.t.Helper()
	h.DisableUser(id, true)
	h.mu.Lock()
	delete(h.users, id)
	h.mu.Unlock()
	for _, p := range h.all() {
		h.must(p.state.RemoveUser(p.Declaration, id))
	}
}

func (h *Host) user(id string) *user {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.users[id]
}

func (b fakeBroker) User(id string) *pb.User { return b.host.user(id).message() }

func (b fakeBroker) Users() (users []*pb.User) {
	b.host.mu.Lock()
	defer b.host.mu.Unlock()
	for _, u := range b.host.users {
		users = append(users, u.message())
	}
	slices.SortFunc(users, func(a, b *pb.User) int { return strings.Compare(a.GetName(), b.GetName()) })
	return users
}

func (b fakeBroker) Bounded(userID string) bool {
	return b.User(userID).GetRole() == string(sdk.Member)
}

func (b fakeBroker) Bars(holder hostcore.Caller, d *hostcore.Declaration) bool {
	return b.host.within(holder, d).Barred
}

// As returns the same host, whose Visit, Run and Token are those of the caller's user, and whose CallBack comes from
// a node of theirs.
func (h *Host) As(caller Caller) *Host {
	return &Host{URL: h.URL, Quota: h.Quota, world: h.world, as: caller}
}

const signInPrefix = "sdktest-user:"

// Token returns the bearer token that opens routes at Host.URL in person.
func (h *Host) Token() string {
	if h.as.UserID == "" && !h.as.Delegated {
		return OwnerToken
	}
	return signInPrefix + h.as.holder()
}

// holder encodes for whom the caller acts, for a bearer token.
func (c Caller) holder() string {
	encoded, _ := json.Marshal([]any{c.UserID, c.Delegated}) // these always encode
	return string(encoded)
}

func parseHolder(text string) (c Caller) {
	_ = json.Unmarshal([]byte(text), &[]any{&c.UserID, &c.Delegated}) // without one, it is the first user
	return c
}

// known returns a sign-in or a token as the broker would show it to p.
func (h *Host) known(c Caller, p *installed) hostcore.Caller {
	caller := hostcore.Caller{
		Kind: protocol.Token, ID: "token_" + c.Token, Name: c.Token, ReadOnly: c.ReadOnly, Permissions: c.Permissions,
		User: &pb.User{Id: cmp.Or(c.UserID, sdk.FirstUser)}, Delegated: c.Delegated,
	}
	if c.Token == "" {
		caller.Kind, caller.ID, caller.Name = protocol.Owner, "local", "owner"
		caller.ReadOnly, caller.Permissions = false, nil
		if u := h.user(c.UserID); u != nil {
			caller.ID, caller.Name = "signin_"+u.Name, u.Name
		}
	}
	return h.within(caller, p.Declaration)
}

// within stands in for the broker's decision of how far a caller's user reaches p.
func (h *Host) within(c hostcore.Caller, p *hostcore.Declaration) hostcore.Caller {
	if c.User == nil {
		return c
	}
	u := h.user(c.User.GetId())
	if u == nil {
		u = &user{User: sdk.User{Disabled: true}}
	}
	c.User = u.message()
	if c.Kind == protocol.Owner && u.Role != sdk.Admin || c.Kind == protocol.Member {
		c.Kind, c.Permissions = protocol.Member, p.FullPermissionNames()
	}
	c.Barred = u.Disabled || u.Role == sdk.Auditor || p.GetPerUser() && c.Delegated
	if u.Role == sdk.Member && !p.GetPerUser() {
		read, writes := p.GetName()+".read", slices.Contains(u.reach, p.GetName()+".write")
		c.Barred = c.Barred || !writes && !slices.Contains(u.reach, read)
		c.ReadOnly = c.ReadOnly || !writes
		c.Permissions = slices.DeleteFunc(slices.Clone(c.Permissions), func(held string) bool {
			return !slices.Contains(u.reach, held) && (held != read || !writes)
		})
	}
	return c
}

// invoking returns a caller as p gets them from another plugin, which needs no permission for shared data.
func (h *Host) invoking(c hostcore.Caller, p *installed) hostcore.Caller {
	next := h.within(c, p.Declaration)
	next.ReadOnly = c.ReadOnly
	next.Barred = p.GetPerUser() && (next.Barred || c.User == nil && c.ID != p.state.Self.ID)
	return next
}

func (h *Host) signIn() Caller { return Caller{UserID: h.as.UserID, Delegated: h.as.Delegated} }
