package user

import (
	"context"
	"errors"
	"maps"
	"net/http"
	"slices"
	"sync/atomic"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/platform/throttle"
	"github.com/nexusd/nexusd/broker/internal/platform/web"
	"github.com/nexusd/nexusd/internal/clock"
	"github.com/nexusd/nexusd/internal/fault"
)

const (
	signInIDPrefix = "signin_"
	signInAction   = "owner.sign_in"
	signInTTL      = 30 * 24 * time.Hour
	maxSignIns     = 50 // of each user
	// saveSeenInterval is how often LastSeen is stored, which spares most requests a write.
	saveSeenInterval = 10 * time.Minute
)

var (
	errWrong = fault.New(fault.Unauthorized,
		"The name, the password or the code is wrong. "+
			"After several wrong codes, even a right one counts only after a pause.")
	errShutOut   = fault.New(fault.Unauthorized, "This account is disabled. Ask an admin.")
	errNoSignIn  = fault.New(fault.NotFound, `No sign-in has that id. "nexusd admin sign-ins" shows them.`)
	errThrottled = fault.New(fault.RateLimited, "There were too many wrong tries. Wait a few seconds, and try again.")
)

// SignInInfo describes one browser or command line that is signed in.
type SignInInfo struct {
	ID        string    `json:"id"`
	CreatedAt time.Time `json:"created_at"`
	LastSeen  time.Time `json:"last_seen"`
	Address   string    `json:"address"`
	UserAgent string    `json:"user_agent"`
	// CommandLine is set for one that "nexusd login" made.
	CommandLine bool `json:"command_line,omitempty"`
}

type signInRecord struct {
	SignInInfo
	Hash authn.Hash `json:"hash"`
}

func (s signInRecord) expires() time.Time { return s.CreatedAt.Add(signInTTL) }

func (s signInRecord) expired() bool { return time.Now().After(s.expires()) }

// SignIn is a user in one browser or command line.
type SignIn struct {
	*authn.Principal
	// CSRFToken must come with each of its requests that changes something.
	CSRFToken string

	hash        authn.Hash
	userID      string
	commandLine bool
	valid       context.Context
	end         context.CancelFunc
	// seen is set while LastSeen is due to be stored.
	seen atomic.Bool
}

// syncSignIns makes a user's live sign-ins those of their next record. It needs a.mu.
func (a *Accounts) syncSignIns(before, next record) {
	for _, old := range before.SignIns {
		if !slices.ContainsFunc(next.SignIns, func(s signInRecord) bool { return s.Hash == old.Hash }) {
			a.live[old.Hash].end()
			delete(a.live, old.Hash)
		}
	}
	for _, stored := range next.SignIns {
		old := a.live[stored.Hash]
		if old != nil && old.Name == next.Name {
			continue
		}
		s := &SignIn{
			CSRFToken: a.sign("csrf " + string(stored.Hash)),
			hash:      stored.Hash, userID: next.ID, commandLine: stored.CommandLine,
		}
		if old == nil {
			s.valid, s.end = context.WithCancel(context.Background())
		} else { // a principal's name is fixed, so a rename takes a new one
			s.valid, s.end = old.valid, old.end
		}
		s.Principal = a.opts.Credentials.Attach(
			authn.NewPrincipal(s.valid, authn.Owner, stored.ID, next.Name, authz.FullScope()),
			authn.Holder{UserID: next.ID})
		a.opts.Credentials.Register(s.Principal)
		a.live[stored.Hash] = s
	}
}

// SignIn checks what was typed, and gives the browser its cookies. An unknown name is treated as a wrong password.
func (a *Accounts) SignIn(w http.ResponseWriter, r *http.Request, name, password, code string) error {
	checked := a.named(name)
	// A browser has a rate limit of its own for each user who has signed in there, which nobody else can use up.
	browser, known := a.knownBrowser(r, checked)
	key, asker := checked.ID+" "+browser, checked.ID
	if !known {
		key, asker = throttle.Source(r), stranger
	}
	if !a.guesses.Allow(key) || !known && !a.newBrowsers.Allow("") {
		return errThrottled
	}
	if !a.IsSetUp() {
		return fault.New(fault.Unauthorized,
			`This broker has no owner yet. On its host, "nexusd admin init" prints a set-up link.`)
	}
	right, err := a.hasher.check(r.Context(), asker, password, checked.Password)
	if err != nil {
		return err
	}
	// What was typed stays out of the record: it may be the password.
	refusal := audit.Record{
		Who: "stranger", Action: signInAction, Subject: web.Source(r).String(), Outcome: string(errWrong.Code),
	}
	if err = errWrong; right {
		refusal.User, refusal.UserID = checked.Name, checked.ID
		err = a.begin(w, r, checked.ID, func(stored *record) error {
			if !slices.Equal(stored.Password.Sum, checked.Password.Sum) {
				return errWrong
			}
			right, err := a.checkCode(stored, code)
			if err == nil && !right {
				refusal.Outcome, err = wrongCode, errWrong
			}
			return err
		})
	}
	switch {
	case errors.Is(err, errWrong), errors.Is(err, errShutOut), errors.Is(err, errSuspended):
		refusal.Time = time.Now()
		a.opts.Audit.Add(refusal)
	case err == nil && known:
		a.guesses.Reset(key)
	case err == nil: // not Reset, or one user's sign-ins would pay for guesses at another's password
		a.guesses.Refund(key)
	}
	return err
}

// Begin signs a browser in as a user who has proved who they are in another way.
func (a *Accounts) Begin(w http.ResponseWriter, r *http.Request, userID string) error {
	return a.begin(w, r, userID, func(*record) error { return nil })
}

func (a *Accounts) begin(w http.ResponseWriter, r *http.Request, userID string, check func(*record) error) error {
	secret, hash := authn.NewSecret("nxc_")
	err := a.addSignIn(userID, newSignIn(r, hash), check)
	if err == nil {
		http.SetCookie(w, a.cookie(signInCookie, secret, signInTTL))
		a.rememberBrowser(w, r, userID)
	}
	return err
}

func newSignIn(r *http.Request, hash authn.Hash) signInRecord {
	at := now().Truncate(time.Second)
	return signInRecord{Hash: hash, SignInInfo: SignInInfo{
		ID: authn.NewID(signInIDPrefix), CreatedAt: at, LastSeen: at, Address: web.Source(r).String(),
		UserAgent: catalog.Clip(r.UserAgent(), 200),
	}}
}

// addSignIn stores a sign-in, if check allows it. check may also change the record.
func (a *Accounts) addSignIn(userID string, s signInRecord, check func(*record) error) error {
	audited := audit.Record{WhoID: s.ID, UserID: userID, Action: signInAction, Subject: s.Address}
	return a.change(userID, &audited, func(r *record) error {
		if err := check(r); err != nil {
			return err
		} else if r.Disabled {
			return errShutOut
		} else if r.SSO.Suspended {
			return errSuspended
		}
		audited.Who, audited.User, r.Joined = r.Name, r.Name, true
		audited.Share = r.inForce().Share()
		r.LastSignIn = s.CreatedAt
		r.SignIns = append(r.SignIns[max(len(r.SignIns)-maxSignIns+1, 0):], s)
		return nil
	})
}

// signInOf returns the sign-in that has this secret, or nil.
func (a *Accounts) signInOf(secret string) *SignIn {
	hash := authn.HashOf(secret)
	a.mu.RLock()
	s := a.live[hash]
	a.mu.RUnlock()
	if s == nil {
		return nil
	}
	matches := func(s signInRecord) bool { return s.Hash == hash && !s.expired() }
	stored := a.get(s.userID).SignIns
	at := slices.IndexFunc(stored, matches)
	if at < 0 {
		return nil
	}
	if time.Since(stored[at].LastSeen) > saveSeenInterval && !s.seen.Swap(true) {
		clock.Wake(a.seen)
	}
	return s
}

// KeepSeen stores when sign-ins were last used, so that no request waits for that, until ctx ends.
func (a *Accounts) KeepSeen(ctx context.Context) {
	for {
		select {
		case <-a.seen:
		case <-ctx.Done():
			return
		}
		a.mu.RLock()
		live := slices.Collect(maps.Values(a.live))
		a.mu.RUnlock()
		for _, s := range live {
			if s.seen.Load() && ctx.Err() == nil {
				a.saveSeen(s)
			}
		}
	}
}

func (a *Accounts) saveSeen(s *SignIn) {
	defer s.seen.Store(false)
	_ = a.change(s.userID, nil, func(r *record) error { // after a failure, its next request asks again
		at := slices.IndexFunc(r.SignIns, func(stored signInRecord) bool { return stored.Hash == s.hash })
		if at < 0 {
			return errNoSignIn
		}
		r.SignIns[at].LastSeen = now().Truncate(time.Second)
		return nil
	})
}

// End ends a sign-in, with its open requests. One that by may not see is answered as if there were none.
func (a *Accounts) End(by *authn.Principal, id string) error {
	isIt := func(s signInRecord) bool { return s.ID == id }
	holder, actor := a.first(func(r record) bool { return slices.ContainsFunc(r.SignIns, isIt) }), by.Actor()
	if holder.ID == "" || !actor.Allows(authz.View, holder.ID) {
		return errNoSignIn
	}
	if err := actor.Check(authz.Change, holder.ID); err != nil && !actor.Allows(authz.KeepAccount, holder.ID) {
		return err
	}
	return a.change(holder.ID, new(by.AuditRecord("owner.sign_out", id)), func(r *record) error {
		if !slices.ContainsFunc(r.SignIns, isIt) {
			return errNoSignIn
		}
		r.SignIns = slices.DeleteFunc(r.SignIns, isIt)
		return nil
	})
}
