// Package owner holds the one account of a broker: its password, its second factor and its sign-ins.
package owner

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"net/url"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/broker/internal/platform/throttle"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/seal"
)

// SetUpPath is the page that a set-up link opens.
const SetUpPath = "/console/setup"

const (
	recordKey   = "owner"
	maxLinks    = 8
	defaultUser = "admin"
)

// Options configure an Account.
type Options struct {
	Store       store.Store
	Credentials *authn.Registry
	Audit       *audit.Log
	// PublicURL is empty while the broker is stopped. The last one then serves for links.
	PublicURL string
	LinkTTL   time.Duration
	// Memory is the broker's. With little, passwords are checked one at a time.
	Memory int64
}

// record is all that is stored. It is replaced, never changed in place.
type record struct {
	User     string       `json:"user,omitempty"`
	Password passwordHash `json:"password,omitzero"`
	// SecondFactor is the sealed TOTP secret, and LastStep the time step of the last code that was used.
	SecondFactor []byte         `json:"second_factor,omitempty"`
	LastStep     int64          `json:"last_step,omitempty"`
	Links        []link         `json:"links,omitempty"`
	SignIns      []signInRecord `json:"sign_ins,omitempty"`
	PublicURL    string         `json:"public_url,omitempty"`
}

type link struct {
	Hash    authn.Hash `json:"hash"`
	User    string     `json:"user,omitempty"`
	Expires time.Time  `json:"expires"`
}

// Account is the owner's account.
type Account struct {
	opts   Options
	sealer seal.Sealer
	key    []byte // signs cookies and CSRF tokens
	// hashQueue and hashSlots bound the memory that passwords take.
	hashQueue, hashSlots chan struct{}
	// guesses limits wrong passwords by address or browser, and newBrowsers those of all browsers together that have
	// never signed in.
	guesses, newBrowsers *throttle.Throttle

	changing sync.Mutex // held across a write
	codes    codeGuard  // guarded by changing
	mu       sync.RWMutex
	record   record
	live     map[authn.Hash]*SignIn

	invitation atomic.Pointer[authn.Hash]
}

// Open loads the account, which may not be set up yet.
func Open(opts Options) (*Account, error) {
	stored, err := store.ReadJSON[record](context.Background(), opts.Store, recordKey)
	if err != nil && !errors.Is(err, store.ErrNotFound) {
		return nil, err
	}
	keys := opts.Store.Keyring()
	a := &Account{
		opts: opts, record: stored, sealer: keys.Sealer("second factor"), key: keys.Key("browsers"),
		hashQueue: make(chan struct{}, maxHashing+maxWaiting),
		hashSlots: make(chan struct{}, min(max(opts.Memory/memoryPerHash, 1), maxHashing)),
		guesses:   throttle.New(10, 6*time.Second), newBrowsers: throttle.New(60, 2*time.Second),
	}
	return a, a.change(nil, func(r *record) error {
		r.PublicURL = cmp.Or(opts.PublicURL, r.PublicURL)
		return nil
	})
}

func (a *Account) current() record {
	a.mu.RLock()
	defer a.mu.RUnlock()
	return a.record
}

// change returns when the change is on disk, and the sign-ins that it removed have ended.
// audited, which change may still fill in, commits with it. It is nil for bookkeeping.
func (a *Account) change(audited *audit.Record, change func(*record) error) error {
	a.changing.Lock()
	defer a.changing.Unlock()
	next := a.record
	next.Links = slices.DeleteFunc(slices.Clone(next.Links), func(l link) bool { return time.Now().After(l.Expires) })
	next.SignIns = slices.DeleteFunc(slices.Clone(next.SignIns), signInRecord.expired)
	if err := change(&next); err != nil {
		return err
	}
	update := store.Detached(a.opts.Store)
	if audited != nil {
		update = a.opts.Audit.Updater(*audited)
	}
	if err := update(func(tx store.Tx) error { return store.SetJSON(tx, recordKey, next) }); err != nil {
		return err
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	a.record = next
	a.syncSignIns()
	return nil
}

// Summary is what the owner sees of the account.
type Summary struct {
	// User is empty until the account is set up.
	User         string       `json:"user"`
	SecondFactor bool         `json:"second_factor"`
	SignIns      []SignInInfo `json:"sign_ins"`
}

// Summary lists the newest sign-in first.
func (a *Account) Summary() Summary {
	r := a.current()
	summary := Summary{r.User, r.SecondFactor != nil, []SignInInfo{}}
	for _, s := range slices.Backward(r.SignIns) {
		if !s.expired() {
			summary.SignIns = append(summary.SignIns, s.SignInInfo)
		}
	}
	return summary
}

// Reset is a request from the broker's host. Without a Password it yields a link on which to choose one.
type Reset struct {
	User     string `json:"user"`
	Password string `json:"password,omitempty"`
	// Recover replaces an account that exists: its password, its second factor and its sign-ins.
	Recover bool `json:"recover,omitempty"`
}

// Link opens the set-up page, once.
type Link struct {
	URL       string    `json:"url,omitempty"`
	ExpiresAt time.Time `json:"expires_at,omitzero"`
}

var errExists = fault.New(fault.Conflict,
	`This broker already has its owner. "nexusd admin recover" sets a new password.`)

// Reset sets the password, or returns a set-up link. Only the broker's host may ask for it.
func (a *Account) Reset(ctx context.Context, by *authn.Principal, reset Reset) (created Link, err error) {
	reset.User = cmp.Or(reset.User, a.current().User, defaultUser)
	check := func(r *record) error {
		if r.User != "" && !reset.Recover {
			return errExists
		}
		return nil
	}
	if reset.Password != "" {
		return created, a.replace(ctx, by, reset.User, reset.Password, check)
	}
	if reset.User, err = authn.CleanName(reset.User, signInIDPrefix); err != nil {
		return created, err
	}
	secret, hash := authn.NewSecret("nxs_")
	created.ExpiresAt = time.Now().Add(a.opts.LinkTTL).UTC().Truncate(time.Millisecond)
	err = a.change(new(by.AuditRecord("owner.link", "")), func(r *record) error {
		created.URL = r.PublicURL + SetUpPath + "?" + url.Values{"token": {secret}}.Encode()
		r.Links = append(r.Links[max(len(r.Links)-maxLinks+1, 0):], link{hash, reset.User, created.ExpiresAt})
		return check(r)
	})
	if err != nil {
		return Link{}, err
	}
	return created, nil
}

var errLink = fault.New(fault.Unauthorized,
	`This set-up link is unknown, used or expired. On the broker's host, "nexusd admin recover" makes a new one.`)

func (r record) linkUser(secret string) (string, error) {
	for _, l := range r.Links {
		if l.Hash.Matches(secret) && time.Now().Before(l.Expires) {
			return l.User, nil
		}
	}
	return "", errLink
}

// LinkUser returns the name that a link that still works was made for.
func (a *Account) LinkUser(secret string) (string, error) { return a.current().linkUser(secret) }

// SetUp sets the name and password, which uses up the link.
func (a *Account) SetUp(ctx context.Context, secret, user, password string) error {
	if _, err := a.LinkUser(secret); err != nil {
		return err
	}
	return a.replace(ctx, &authn.Principal{Name: "set-up link"}, user, password, func(r *record) error {
		_, err := r.linkUser(secret)
		return err
	})
}

func (a *Account) replace(
	ctx context.Context, by *authn.Principal, user, password string, check func(*record) error,
) error {
	user, err := authn.CleanName(user, signInIDPrefix)
	if err != nil {
		return fault.At("user", err)
	}
	hash, err := a.hashPassword(ctx, password)
	if err != nil {
		return err
	}
	audited := by.AuditRecord("owner.init", user)
	return a.change(&audited, func(r *record) error {
		if err := check(r); err != nil {
			return err
		}
		if r.User != "" {
			audited.Action = "owner.recover"
		}
		*r = record{User: user, Password: hash, PublicURL: r.PublicURL}
		a.codes = codeGuard{}
		return nil
	})
}

// reauthorized makes a change for a sign-in that gives the password again.
func (a *Account) reauthorized(
	ctx context.Context, s *SignIn, password, action string, change func(*record) error,
) error {
	if !a.guesses.Allow(s.ID) {
		return errThrottled
	}
	checked := a.current().Password
	right, err := a.checkPassword(ctx, password, checked, true)
	if !right {
		a.opts.Audit.Add(audit.Record{
			Time: time.Now(), Who: s.Name, WhoID: s.ID, Action: action, Outcome: string(fault.Unauthorized),
		})
		return cmp.Or[error](err,
			fault.At("password",
				fault.New(fault.InvalidArgument, "The current password is wrong, so nothing was changed.")))
	}
	a.guesses.Reset(s.ID)
	return a.change(new(s.AuditRecord(action, "")), func(r *record) error {
		if !slices.Equal(r.Password.Sum, checked.Sum) {
			return fault.New(fault.Conflict, "The password has just been changed.")
		}
		return change(r)
	})
}

// ChangePassword also ends every other sign-in, and every link.
func (a *Account) ChangePassword(w http.ResponseWriter, request *http.Request, s *SignIn, old, password string) error {
	ctx := request.Context()
	defer a.rememberBrowser(w, request)
	return a.reauthorized(ctx, s, old, "owner.password", func(r *record) (err error) {
		r.SignIns = slices.DeleteFunc(r.SignIns, func(other signInRecord) bool { return other.ID != s.ID })
		r.Links = nil
		a.codes = codeGuard{}
		r.Password, err = a.hashPassword(ctx, password)
		return err
	})
}
