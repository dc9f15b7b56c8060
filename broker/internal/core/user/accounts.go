// Package user holds the accounts of a broker: each user's role, reach, password, second factor and sign-ins.
package user

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/sso"
	"github.com/nexusd/nexusd/broker/internal/platform/cluster"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/broker/internal/platform/throttle"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/seal"
)

const (
	keyPrefix    = authn.UserKeyPrefix
	publicURLKey = "public-url"
	// firstName is the first user's until they choose one.
	firstName = "admin"
)

// ErrUnknown does not repeat the name, which may be a password that was typed in the wrong place.
var ErrUnknown = fault.New(fault.NotFound, `No user has that id or name. "nexusd user list" shows them.`)

// Options configure Accounts.
type Options struct {
	Store       store.Store
	Cluster     *cluster.Cluster
	Throttles   *throttle.Set
	Credentials *authn.Registry
	Audit       *audit.Log
	// PublicURL is empty while the broker is stopped. The last one then serves for links.
	PublicURL string
	// LinkTTL is the life of a link that sets up or recovers an account.
	LinkTTL time.Duration
	// Memory is the broker's. With little, passwords are checked one at a time.
	Memory int64
	// PasswordKiB is the memory that a new password's hash takes. It defaults to 64 MiB.
	PasswordKiB uint32
	// Provider is nil while single sign-on is off. SSOMaxAge is how long its word about a user counts, even then.
	Provider  *sso.Provider
	SSOMaxAge time.Duration
}

// record is all that is stored of one user. It is replaced, never changed in place.
type record struct {
	authz.User
	// Joined is set for good once the user has had a password or a sign-in. No invitation works from then on.
	Joined   bool         `json:"joined,omitempty"`
	Password passwordHash `json:"password,omitzero"`
	// SecondFactor is the sealed TOTP secret, and LastStep the time step of the last code that was used.
	SecondFactor []byte `json:"second_factor,omitempty"`
	LastStep     int64  `json:"last_step,omitempty"`
	// Factors counts the second factors that the user has had.
	Factors    int             `json:"factors,omitempty"`
	Codes      codeGuard       `json:"codes,omitzero"`
	Links      []link          `json:"links,omitempty"`
	SignIns    []signInRecord  `json:"sign_ins,omitempty"`
	SSO        ssoRecord       `json:"sso,omitzero"`
	Logins     []loginDecision `json:"logins,omitempty"`
	LastSignIn time.Time       `json:"last_sign_in,omitzero"`
}

func (r record) key() string { return keyPrefix + r.ID }

func (r record) hasPassword() bool { return r.Password.Sum != nil }

// invited is false for the first user, who acts on the local socket and may have private data without ever joining.
func (r record) invited() bool { return !r.Joined && r.ID != authz.FirstUser }

// Accounts holds every user's account, and keeps the Registry told of their rights.
type Accounts struct {
	opts   Options
	sealer seal.Sealer
	logins seal.Sealer // of the requests of command lines
	key    []byte      // signs cookies and CSRF tokens
	hasher *hasher
	// guesses limits wrong passwords by address or browser, and newBrowsers those of all browsers together that have
	// never signed in.
	guesses, newBrowsers *throttle.Throttle
	// visits limits single sign-on by address, and ssoSealer seals its cookies and refresh tokens.
	visits    *throttle.Throttle
	ssoSealer seal.Sealer

	changing sync.Mutex // held across a write
	mu       sync.RWMutex
	byID     map[string]record
	live     map[authn.Hash]*SignIn

	seen      chan struct{} // wakes KeepSeen
	finishing sync.Mutex    // held by FinishRemovals
	entry     atomic.Pointer[authn.Hash]
}

// Open loads the accounts into opts.Credentials. A new broker gets its first user, who has no password yet.
func Open(opts Options) (_ *Accounts, err error) {
	if opts.PublicURL, err = keepPublicURL(opts.Store, opts.PublicURL); err != nil {
		return nil, err
	}
	keys := opts.Store.Keyring()
	a := &Accounts{
		opts: opts, sealer: keys.Sealer("second factor"), key: keys.Key("browsers"),
		hasher:      newHasher(opts.Memory, opts.PasswordKiB),
		guesses:     opts.Throttles.Get("passwords", 10, 6*time.Second),
		newBrowsers: opts.Throttles.Get("new browsers", 60, 2*time.Second),
		visits:      opts.Throttles.Get("single sign-on", 60, time.Second),
		ssoSealer:   keys.Sealer("single sign-on"),
		byID:        map[string]record{}, live: map[authn.Hash]*SignIn{},
		logins: keys.Sealer("login requests"), seen: make(chan struct{}, 1),
	}
	err = opts.Store.Follow(store.Follower{Prefixes: []string{keyPrefix}, Load: a.load, Apply: a.follow})
	if err != nil {
		return nil, err
	}
	return a, a.exclusively(func() error {
		if a.Len() == 0 {
			first := authz.User{ID: authz.FirstUser, Name: firstName, Role: authz.Admin, CreatedAt: now()}
			return a.save(record{User: first}, nil)
		}
		if a.get(authz.FirstUser).ID == "" { // a Registry starts with them
			return opts.Credentials.RemoveUser(authz.FirstUser, func(func(store.Tx) error) error { return nil })
		}
		return nil
	})
}

func (a *Accounts) load(tx store.Tx) error {
	return store.EachJSON(tx, keyPrefix, func(_ string, r record) error {
		a.apply(r)
		return nil
	})
}

// follow puts in force what other brokers have written.
func (a *Accounts) follow(tx store.Tx, keys []string) error {
	a.changing.Lock()
	defer a.changing.Unlock()
	for _, key := range keys {
		switch r, err := store.GetJSON[record](tx, key); {
		case errors.Is(err, store.ErrNotFound):
			a.forget(strings.TrimPrefix(key, keyPrefix))
		case err != nil:
			return err
		default:
			a.apply(r)
		}
	}
	return nil
}

// keepPublicURL stores the present URL, or returns the last one if there is none.
func keepPublicURL(s store.Store, present string) (string, error) {
	last, err := store.ReadJSON[string](context.Background(), s, publicURLKey)
	if err != nil && !errors.Is(err, store.ErrNotFound) {
		return "", err
	}
	if present == "" || present == last {
		return last, nil
	}
	return present, store.Detached(s)(func(tx store.Tx) error { return store.SetJSON(tx, publicURLKey, present) })
}

func now() time.Time { return time.Now().UTC().Truncate(time.Millisecond) }

// get returns the zero record for an unknown id.
func (a *Accounts) get(id string) record {
	a.mu.RLock()
	defer a.mu.RUnlock()
	return a.byID[id]
}

// where returns the records that match, oldest first.
func (a *Accounts) where(matches func(record) bool) (found []record) {
	a.mu.RLock()
	defer a.mu.RUnlock()
	for _, r := range a.byID {
		if matches(r) {
			found = append(found, r)
		}
	}
	slices.SortFunc(found, func(a, b record) int {
		return cmp.Or(a.CreatedAt.Compare(b.CreatedAt), cmp.Compare(a.ID, b.ID))
	})
	return found
}

// first returns the oldest record that matches, or the zero record.
func (a *Accounts) first(matches func(record) bool) record {
	if found := a.where(matches); len(found) > 0 {
		return found[0]
	}
	return record{}
}

func (a *Accounts) named(name string) record {
	return a.first(func(r record) bool { return strings.EqualFold(r.Name, strings.TrimSpace(name)) })
}

func (a *Accounts) find(idOrName string) (record, error) {
	r := a.get(idOrName)
	if r.ID == "" {
		r = a.named(idOrName)
	}
	if r.ID == "" {
		return r, ErrUnknown
	}
	return r, nil
}

// exclusively runs a change of users under a.changing, and again if another broker's came first. When it returns, the
// change is in force on every broker that answers.
func (a *Accounts) exclusively(change func() error) error {
	return a.opts.Store.Change(func() error {
		a.changing.Lock()
		defer a.changing.Unlock()
		return change()
	})
}

// change edits one user's record, exclusively. audited, which edit may still fill in, commits with it. It is nil for
// bookkeeping.
func (a *Accounts) change(id string, audited *audit.Record, edit func(*record) error) error {
	var blank audit.Record
	if audited != nil {
		blank = *audited
	}
	return a.exclusively(func() error {
		if audited != nil {
			*audited = blank // an earlier try may have filled it in
		}
		return a.tryChange(id, audited, edit)
	})
}

func (a *Accounts) tryChange(id string, audited *audit.Record, edit func(*record) error) error {
	next := a.get(id)
	if next.ID == "" {
		return ErrUnknown
	}
	next.Links = slices.DeleteFunc(slices.Clone(next.Links), link.expired)
	next.SignIns = slices.DeleteFunc(slices.Clone(next.SignIns), signInRecord.expired)
	next.Logins = slices.DeleteFunc(slices.Clone(next.Logins), loginDecision.expired)
	if err := edit(&next); err != nil {
		return err
	}
	return a.save(next, audited)
}

// save stores a new or changed record, if it keeps the rules that hold for all accounts. It needs a.changing.
func (a *Accounts) save(next record, audited *audit.Record) error {
	if err := a.checkRules(&next); err != nil {
		return err
	}
	if err := a.withdrawInvitations(a.get(next.ID), next); err != nil {
		return err
	}
	if next.inForce().Disabled {
		next.SignIns = nil
	}
	update := store.Detached(a.opts.Store)
	if audited != nil {
		update = a.opts.Audit.Updater(*audited)
	}
	if err := update(func(tx store.Tx) error { return store.SetJSON(tx, next.key(), next) }); err != nil {
		return err
	}
	a.apply(next)
	return nil
}

// apply puts a stored record in force.
func (a *Accounts) apply(next record) {
	a.opts.Credentials.SetUser(next.inForce())
	a.mu.Lock()
	defer a.mu.Unlock()
	a.syncSignIns(a.byID[next.ID], next)
	a.byID[next.ID] = next
}

// forget is apply for a user who is removed. The Registry knows of it already.
func (a *Accounts) forget(id string) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.syncSignIns(a.byID[id], record{})
	delete(a.byID, id)
	a.hasher.places.Delete(id)
}
