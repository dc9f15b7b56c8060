package authn

import (
	"cmp"
	"context"
	"errors"
	"reflect"
	"slices"
	"sync"

	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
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
	// MadeBy is the id of the user who made the credential, if that was someone else. Such a credential never reaches
	// its user's private data.
	MadeBy string `json:"made_by,omitempty"`
}

// HolderFor returns the Holder of a credential that p makes for a user.
func (p *Principal) HolderFor(userID string) Holder {
	switch actor := p.Actor(); {
	case actor.Delegated: // so it cannot make one that reaches further than it does
		return Holder{userID, p.ID}
	case actor.User.ID != userID:
		return Holder{userID, actor.User.ID}
	}
	return Holder{UserID: userID}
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
	p.actFor(user, holder.MadeBy != "")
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
		delete(u.attached[user.ID], p)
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

// SetUser puts a user's rights in force. When it returns, all work that they do not allow is cancelled.
func (r *Registry) SetUser(user authz.User) {
	r.changing.Lock()
	defer r.changing.Unlock()
	r.applyUser(user.ID, &user)
	for _, c := range r.credentialsOf(user.ID) {
		if !user.Disabled && c.principal.revoked() { // the user has been enabled, or loaded
			next := c.record
			next.Usage, next.LastUsed = c.usage(), c.usedAt()
			r.index(r.newCredential(next), &next)
		}
	}
}

// RemoveUser deletes a user's tokens and grants in the transaction of update, and revokes all that acts for the user.
func (r *Registry) RemoveUser(id string, update store.Updater) error {
	r.changing.Lock()
	defer r.changing.Unlock()
	held := r.credentialsOf(id)
	err := update(func(tx store.Tx) (err error) {
		for _, c := range held {
			key, _ := c.stored()
			err = errors.Join(err, tx.Delete(key))
		}
		return err
	})
	if err != nil {
		return err
	}
	for _, c := range held {
		r.index(c, nil)
	}
	r.applyUser(id, nil)
	return nil
}

// credentialsOf needs r.changing.
func (r *Registry) credentialsOf(userID string) (held []*credential) {
	for _, c := range r.byID {
		if c.UserID == userID {
			held = append(held, c)
		}
	}
	return held
}

// applyUser takes nil for a user who is removed. It needs r.changing.
func (r *Registry) applyUser(id string, next *authz.User) {
	u := &r.users
	u.mu.Lock()
	if delete(u.byID, id); next != nil {
		u.byID[id] = *next
	}
	var staying []*Principal
	for p, revoke := range u.attached[id] {
		if next == nil || next.Disabled {
			revoke()
		} else {
			staying = append(staying, p)
		}
	}
	host := u.hostUser()
	u.mu.Unlock() // a principal's checks may ask for a user
	for _, p := range staying {
		if actor := p.Actor(); !reflect.DeepEqual(actor.User, *next) {
			p.actFor(*next, actor.Delegated)
		}
	}
	for _, p := range []*Principal{r.local, r.api} {
		if p != nil && !reflect.DeepEqual(p.User(), host) {
			p.actFor(host, host.ID != authz.FirstUser)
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
		case user.Role != authz.Admin || user.Disabled:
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
