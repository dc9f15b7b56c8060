package authn

import (
	"cmp"
	"errors"
	"reflect"
	"strings"

	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
)

// follow loads the tokens and grants, and keeps them in step with what other brokers write. It follows users too, so
// that one broker cannot give a credential to a user whom another is removing.
func (r *Registry) follow() error {
	return r.store.Follow(store.Follower{
		Prefixes: []string{tokenKeyPrefix, grantKeyPrefix, UserKeyPrefix},
		Load: func(tx store.Tx) error {
			put := func(_ string, stored record) error {
				r.put(stored)
				return nil
			}
			return errors.Join(store.EachJSON(tx, tokenKeyPrefix, put), store.EachJSON(tx, grantKeyPrefix, put))
		},
		Apply: func(tx store.Tx, keys []string) error {
			r.changing.Lock()
			defer r.changing.Unlock()
			for _, key := range keys {
				if err := r.applyKey(tx, key); err != nil {
					return err
				}
			}
			return nil
		},
	})
}

// applyKey needs r.changing.
func (r *Registry) applyKey(tx store.Tx, key string) error {
	_, id, _ := strings.Cut(key, "/")
	if strings.HasPrefix(key, UserKeyPrefix) { // package user reports all but a removal
		_, err := tx.Get(key)
		if errors.Is(err, store.ErrNotFound) {
			r.applyUser(id, nil)
			return nil
		}
		return err
	}
	stored, err := store.GetJSON[record](tx, key)
	if err == nil {
		r.put(stored)
	} else if !errors.Is(err, store.ErrNotFound) {
		return err
	} else if c := r.byID[id]; c != nil {
		r.index(c, nil)
		c.revoke()
	}
	return nil
}

// put puts a stored record in force, and cancels the work that it does not allow. It needs r.changing.
func (r *Registry) put(stored record) {
	stored.UserID = cmp.Or(stored.UserID, authz.FirstUser)
	c := r.byID[stored.ID]
	if c == nil {
		r.index(r.newCredential(stored), &stored)
		return
	}
	edited := !reflect.DeepEqual(c.ScopeSpec, stored.ScopeSpec) || !c.ExpiresAt.Equal(stored.ExpiresAt) ||
		!c.ToolsSetAt.Equal(stored.ToolsSetAt)
	r.index(c, &stored)
	if used := stored.LastUsed.Unix(); used > c.used.Load() {
		c.used.Store(used)
	}
	if edited { // a refresh is no news to the grant's streams
		c.principal.apply(stored.Token)
	}
}

// change runs a change of credentials under r.changing, and again if another broker's came first. When it returns, the
// change is in force on every broker that answers.
func (r *Registry) change(run func() error) error {
	return r.store.Change(func() error {
		r.changing.Lock()
		defer r.changing.Unlock()
		return run()
	})
}

// changed is change with a result.
func changed[T any](r *Registry, run func() (T, error)) (result T, err error) {
	err = r.change(func() (err error) {
		result, err = run()
		return err
	})
	return result, err
}
