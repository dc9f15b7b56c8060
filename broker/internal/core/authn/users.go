package authn

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"reflect"
	"slices"
	"strings"
	"sync"

	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
)

const (
	// UserIDPrefix starts the id of each user.
	UserIDPrefix = "user_"
	// UserKeyPrefix and a user's id are the key of the record that package user stores.
	UserKeyPrefix = "user/"
)

// users keeps each principal within the present rights of its user. Package user stores them, and reports each change.
type users struct {
	mu   sync.Mutex
	byID map[string]authz.User
	// attached has the principals that act for each user, each with the function that revokes it.
	attached map[string]map[*Principal]context.CancelFunc
	// watchers needs the Registry's changing, in place of mu.
	watchers []func(userID string)
}

// Holder says for whom a credential acts.
type Holder struct {
	UserID string `json:"user_id,omitempty"`
	// MadeBy is the id of the user who made the credential, if that was someone else, or who first shared or called
	// another's node. Such a credential never reaches its user's private data.
	MadeBy string `json:"made_by,omitempty"`
}

// HolderFor returns the Holder of a credential that p makes for a user.
func (p *Principal) HolderFor(userID string) Holder {
	switch actor := p.Actor(); {
	case actor.Delegated: // so it cannot make one that reaches further than it does
		return Holder{userID, p.ID}
	case actor.User.ID != userID:
		return Holder{userID, cmp.Or(actor.User.ID, p.ID)}
	}
	return Holder{UserID: userID}
}

// MakerLeft reports whether an admin made the credential for someone else, and is no admin now. They have seen its
// secret, and must not keep their access through it.
func (r *Registry) MakerLeft(holder Holder) bool {
	maker, _ := r.User(holder.MadeBy)
	return strings.HasPrefix(holder.MadeBy, UserIDPrefix) && !maker.IsAdmin()
}

// Attach makes p act for a user, and returns it. It must be new, and whoever made it must end its context at last.
// Disabling or removing the user revokes p for good.
func (r *Registry) Attach(p *Principal, holder Holder) *Principal {
	var revoke context.CancelFunc
	p.valid, revoke = context.WithCancel(p.valid)
	u := &r.users
	u.mu.Lock()
	defer u.mu.Unlock()
	user, known := u.byID[holder.UserID]
	p.madeBy = holder.MadeBy
	p.actFor(user, holder.MadeBy != "", r.counter)
	if !known || user.Disabled {
		revoke()
		return p
	}
	if u.attached[user.ID] == nil {
		u.attached[user.ID] = map[*Principal]context.CancelFunc{}
	}
	u.attached[user.ID][p] = revoke
	context.AfterFunc(p.valid, func() {
		u.mu.Lock()
		defer u.mu.Unlock()
		if delete(u.attached[user.ID], p); len(u.attached[user.ID]) == 0 {
			delete(u.attached, user.ID)
		}
	})
	return p
}

// User returns the user with this id.
func (r *Registry) User(id string) (authz.User, bool) {
	r.users.mu.Lock()
	defer r.users.mu.Unlock()
	user, known := r.users.byID[id]
	return user, known
}

// WatchUsers has changed called after each change or removal of a user. It must not change a user or a credential.
func (r *Registry) WatchUsers(changed func(userID string)) {
	r.changing.Lock()
	defer r.changing.Unlock()
	r.users.watchers = append(r.users.watchers, changed)
}

// Users lists the users by name.
func (r *Registry) Users() []authz.User {
	r.users.mu.Lock()
	defer r.users.mu.Unlock()
	return slices.SortedFunc(maps.Values(r.users.byID), func(a, b authz.User) int {
		return cmp.Compare(strings.ToLower(a.Name), strings.ToLower(b.Name))
	})
}

// SetUser puts a user's rights in force. When it returns, all work that they do not allow is cancelled.
func (r *Registry) SetUser(user authz.User) {
	r.changing.Lock()
	defer r.changing.Unlock()
	r.applyUser(user.ID, &user)
	for _, c := range r.credentialsOf(user.ID) {
		if holder, known := r.User(c.UserID); !known || holder.Disabled || r.MakerLeft(c.Holder) {
			c.revoke()
		} else if c.principal.revoked() { // the user has been enabled, or loaded
			next := c.record
			next.LastUsed = c.usedAt()
			r.index(r.newCredential(next), &next)
		}
	}
}

// RemoveUser deletes the tokens and grants that a user has or has made, in the transaction of update, and revokes all
// that acts for the user.
func (r *Registry) RemoveUser(id string, update store.Updater) error {
	r.changing.Lock()
	defer r.changing.Unlock()
	held := r.credentialsOf(id)
	err := update(func(tx store.Tx) (err error) {
		for _, c := range held {
			key, _ := c.stored()
			err = errors.Join(err, tx.Delete(key), r.counter.erase(tx, c.ID))
		}
		return errors.Join(err, r.counter.erase(tx, id))
	})
	if err != nil {
		return err
	}
	for _, c := range held {
		r.index(c, nil)
	}
	r.applyUser(id, nil)
	for _, c := range held {
		c.revoke()
	}
	return nil
}

// Recheck is for a change that takes something out of scopes without editing them, as when a node is unshared. When it
// returns, the work that is no longer allowed is cancelled.
func (r *Registry) Recheck() {
	var all []*Principal
	for _, p := range r.registered.Range {
		all = append(all, p.(*Principal))
	}
	r.users.mu.Lock()
	for _, ofUser := range r.users.attached {
		all = slices.AppendSeq(all, maps.Keys(ofUser))
	}
	r.users.mu.Unlock()
	for _, p := range all {
		p.recheck()
	}
}

// credentialsOf includes those that the user made for others. It needs r.changing.
func (r *Registry) credentialsOf(userID string) (held []*credential) {
	for _, c := range r.byID {
		if c.UserID == userID || c.MadeBy == userID {
			held = append(held, c)
		}
	}
	return held
}

// applyUser takes nil for a user who is removed. It needs r.changing.
func (r *Registry) applyUser(id string, next *authz.User) {
	u := &r.users
	u.mu.Lock()
	user := u.byID[id]
	if next == nil {
		user.Disabled = true
		delete(u.byID, id)
		r.counter.forget(id)
	} else {
		user, u.byID[id] = *next, *next
	}
	var affected []*Principal
	for p, revoke := range u.attached[id] {
		if !p.revoked() { // one that is stays without rights when its user is enabled
			affected = append(affected, p)
		}
		if user.Disabled {
			revoke()
		}
	}
	host := u.hostUser()
	u.mu.Unlock() // a principal's checks may ask for a user
	for _, p := range affected {
		if actor := p.Actor(); !reflect.DeepEqual(actor.User, user) {
			p.actFor(user, actor.Delegated, r.counter)
		}
	}
	for _, p := range []*Principal{r.local, r.api} {
		if p != nil && !reflect.DeepEqual(p.User(), host) {
			p.actFor(host, host.ID != authz.FirstUser, nil)
		}
	}
	for _, changed := range u.watchers {
		changed(id)
	}
}

// hostUser is whom the local socket and the API token act for: the first user, or if that is no longer an admin, the
// oldest admin. They are then delegated, so that they do not open that admin's private data. It needs u.mu.
func (u *users) hostUser() authz.User {
	var admins []authz.User
	for _, user := range u.byID {
		switch {
		case !user.IsAdmin():
		case user.ID == authz.FirstUser:
			return user
		default:
			admins = append(admins, user)
		}
	}
	if len(admins) == 0 {
		return authz.User{}
	}
	return slices.MinFunc(admins, func(a, b authz.User) int {
		return cmp.Or(a.CreatedAt.Compare(b.CreatedAt), cmp.Compare(a.ID, b.ID))
	})
}
