package owner

import (
	"cmp"
	"context"
	"crypto/hmac"
	"crypto/rand"
	"encoding/hex"
	"errors"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/pquerna/otp"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/platform/keyring"
	"github.com/nexusd/nexusd/broker/internal/platform/throttle"
	"github.com/nexusd/nexusd/broker/internal/platform/web"
	"github.com/nexusd/nexusd/internal/fault"
)

const (
	signInIDPrefix = "signin_"
	signInAction   = "owner.sign_in"
	signInTTL      = 30 * 24 * time.Hour
	maxSignIns     = 50
	// saveSeenInterval is how often LastSeen is stored, which spares most requests a write.
	saveSeenInterval = 10 * time.Minute
)

var (
	errWrong = fault.New(fault.Unauthorized,
		"The name, the password or the code is wrong. "+
			"After several wrong codes, even a right one counts only after a pause.")
	errThrottled = fault.New(fault.RateLimited, "There were too many wrong tries. Wait a few seconds, and try again.")
)

// SignInInfo describes one browser that is signed in.
type SignInInfo struct {
	ID        string    `json:"id"`
	CreatedAt time.Time `json:"created_at"`
	LastSeen  time.Time `json:"last_seen"`
	Address   string    `json:"address"`
	UserAgent string    `json:"user_agent"`
}

type signInRecord struct {
	SignInInfo
	Hash authn.Hash `json:"hash"`
}

func (s signInRecord) expired() bool { return time.Since(s.CreatedAt) > signInTTL }

// SignIn is the owner in one browser.
type SignIn struct {
	*authn.Principal
	// CSRFToken must come with each of its requests that changes something.
	CSRFToken string

	end        context.CancelFunc
	offeredKey atomic.Pointer[otp.Key]
}

// syncSignIns makes the live sign-ins those of the record.
func (a *Account) syncSignIns() {
	live := map[authn.Hash]*SignIn{}
	for _, stored := range a.record.SignIns {
		s := a.live[stored.Hash]
		delete(a.live, stored.Hash)
		if s == nil {
			valid, end := context.WithCancel(context.Background())
			s = &SignIn{
				Principal: a.opts.Credentials.Attach(
					authn.NewPrincipal(valid, authn.Owner, stored.ID, a.record.User, authz.FullScope()),
					authn.Holder{UserID: authz.FirstUser}),
				CSRFToken: a.sign("csrf " + string(stored.Hash)), end: end,
			}
			a.opts.Credentials.Register(s.Principal)
		}
		live[stored.Hash] = s
	}
	for _, ended := range a.live {
		ended.end()
	}
	a.live = live
}

// SignIn checks what was typed, and gives the browser its cookies.
func (a *Account) SignIn(w http.ResponseWriter, r *http.Request, user, password, code string) error {
	// A browser that has signed in before has a rate limit of its own, which nobody else can use up.
	key, known := a.browserOf(r)
	if !known {
		key = throttle.Source(r)
	}
	if !a.guesses.Allow(key) || !known && !a.newBrowsers.Allow("") {
		return errThrottled
	}
	checked := a.current()
	if checked.User == "" {
		return fault.New(fault.Unauthorized,
			`This broker has no owner yet. On its host, "nexusd admin init" prints a set-up link.`)
	}
	right, err := a.checkPassword(r.Context(), password, checked.Password, known)
	if err != nil {
		return err
	}
	outcome := string(errWrong.Code)
	err = a.begin(w, r, func(now *record) error {
		if !right || !strings.EqualFold(strings.TrimSpace(user), now.User) ||
			!slices.Equal(now.Password.Sum, checked.Password.Sum) {
			return errWrong
		}
		if now.SecondFactor == nil {
			return nil
		}
		secret, err := a.sealer.Open(now.SecondFactor, recordKey)
		if err == nil && !a.codes.try(func() bool { return now.consumeCode(string(secret), code) }) {
			outcome = wrongCode
			return errWrong
		}
		return err
	})
	if errors.Is(err, errWrong) { // what was typed stays out: it may be the password
		a.opts.Audit.Add(audit.Record{
			Time: time.Now(), Who: "stranger", Action: signInAction, Subject: web.Source(r).String(), Outcome: outcome,
		})
	} else if err == nil {
		a.guesses.Reset(key)
	}
	return err
}

// Begin signs in a browser that has just set the password.
func (a *Account) Begin(w http.ResponseWriter, r *http.Request) error {
	return a.begin(w, r, func(*record) error { return nil })
}

func (a *Account) begin(w http.ResponseWriter, r *http.Request, check func(*record) error) error {
	secret, hash := authn.NewSecret("nxc_")
	now := time.Now().UTC().Truncate(time.Second)
	audited := audit.Record{WhoID: authn.NewID(signInIDPrefix), Action: signInAction, Subject: web.Source(r).String()}
	err := a.change(&audited, func(stored *record) error {
		info := SignInInfo{audited.WhoID, now, now, audited.Subject, catalog.Clip(r.UserAgent(), 200)}
		audited.Who = stored.User
		stored.SignIns = append(stored.SignIns[max(len(stored.SignIns)-maxSignIns+1, 0):], signInRecord{info, hash})
		return check(stored)
	})
	if err == nil {
		http.SetCookie(w, a.cookie(signInCookie, secret, signInTTL))
		a.rememberBrowser(w, r)
	}
	return err
}

func (a *Account) find(secret string) *SignIn {
	hash := authn.HashOf(secret)
	matches := func(s signInRecord) bool { return s.Hash == hash && !s.expired() }
	a.mu.RLock()
	s, stored := a.live[hash], a.record.SignIns
	a.mu.RUnlock()
	at := slices.IndexFunc(stored, matches)
	if at < 0 {
		return nil
	}
	if time.Since(stored[at].LastSeen) > saveSeenInterval {
		_ = a.change(nil, func(r *record) error { // a full disk must not sign the owner out
			if at := slices.IndexFunc(r.SignIns, matches); at >= 0 {
				r.SignIns[at].LastSeen = time.Now().UTC().Truncate(time.Second)
			}
			return nil
		})
	}
	return s
}

// End signs one browser out, with its open requests.
func (a *Account) End(by *authn.Principal, id string) error {
	return a.change(new(by.AuditRecord("owner.sign_out", id)), func(r *record) error {
		at := slices.IndexFunc(r.SignIns, func(s signInRecord) bool { return s.ID == id })
		if at < 0 {
			return fault.New(fault.NotFound, `No sign-in has that id. "nexusd admin sign-ins" shows them.`)
		}
		r.SignIns = slices.Delete(r.SignIns, at, at+1)
		return nil
	})
}

// InvitationPath is where the link of Invite leads.
const InvitationPath = "/console/enter"

// Invite returns a link that signs a browser in without the password. It is kept in memory only, and replaces the last.
func (a *Account) Invite() string {
	secret, hash := authn.NewSecret("nxi_")
	a.invitation.Store(&hash)
	return a.opts.PublicURL + InvitationPath + "?" + url.Values{"token": {secret}}.Encode()
}

// AcceptInvitation signs a browser in, which uses up the invitation.
func (a *Account) AcceptInvitation(w http.ResponseWriter, r *http.Request, secret string) error {
	hash := a.invitation.Load()
	if hash == nil || !hash.Matches(secret) || !a.invitation.CompareAndSwap(hash, nil) {
		return fault.New(fault.Unauthorized, "This link is unknown or used. Sign in with the password.")
	}
	return a.Begin(w, r)
}

// CSRFHeader and CSRFField carry a sign-in's CSRFToken: in a script's request, and in a form.
const (
	CSRFHeader = "X-Csrf-Token"
	CSRFField  = "csrf_token"
)

const (
	signInCookie     = "nexusd_sign_in"
	browserCookie    = "nexusd_browser"
	preferencePrefix = "nexusd_chosen_"
	// BrowserTTL is how long a browser is remembered.
	BrowserTTL = 365 * 24 * time.Hour
)

var (
	// ErrSignedOut is a request that has no sign-in.
	ErrSignedOut = fault.New(fault.Unauthorized, "You are not signed in.")
	errCrossSite = fault.New(fault.Forbidden,
		"The request did not come from this broker's own page, so nothing was changed. Load the page again.")
)

func (a *Account) sign(text string) string { return hex.EncodeToString(keyring.Sign(a.key, text)[:24]) }

// cookie has, over HTTPS, the prefix that keeps other hosts of the domain from setting it.
func (a *Account) cookie(name, value string, ttl time.Duration) *http.Cookie {
	secure := strings.HasPrefix(a.opts.PublicURL, "https:")
	if secure {
		name = "__Host-" + name
	}
	// Lax, since an OAuth client sends the browser here from its own site.
	return &http.Cookie{ //nolint:gosec // plain HTTP is for loopback
		Name: name, Value: value, Path: "/", MaxAge: int(ttl.Seconds()), Secure: secure, HttpOnly: true,
		SameSite: http.SameSiteLaxMode,
	}
}

func (a *Account) cookieValue(r *http.Request, name string) string {
	if sent, err := r.Cookie(a.cookie(name, "", 0).Name); err == nil {
		return sent.Value
	}
	return ""
}

// SetPreference has the browser keep a setting for ttl. A setting grants nothing.
func (a *Account) SetPreference(w http.ResponseWriter, name, value string, ttl time.Duration) {
	http.SetCookie(w, a.cookie(preferencePrefix+name, value, ttl))
}

// Preference is what SetPreference left in the browser, or "".
func (a *Account) Preference(r *http.Request, name string) string {
	return a.cookieValue(r, preferencePrefix+name)
}

// signBrowser returns a signature that lasts until the password changes, so whoever knew the old one
// loses their own rate limit.
func (a *Account) signBrowser(id string) string {
	return a.sign("browser " + id + " " + string(a.current().Password.Salt))
}

func (a *Account) rememberBrowser(w http.ResponseWriter, r *http.Request) {
	browser, known := a.browserOf(r)
	if !known {
		browser = rand.Text()
	}
	http.SetCookie(w, a.cookie(browserCookie, browser+"."+a.signBrowser(browser), BrowserTTL))
}

// browserOf recognises a browser that has once signed in. That grants no access.
func (a *Account) browserOf(r *http.Request) (id string, known bool) {
	id, signature, _ := strings.Cut(a.cookieValue(r, browserCookie), ".")
	return id, hmac.Equal([]byte(signature), []byte(a.signBrowser(id)))
}

// SignOut ends the browser's own sign-in.
func (a *Account) SignOut(w http.ResponseWriter, s *SignIn) error {
	http.SetCookie(w, a.cookie(signInCookie, "", -time.Second))
	return a.End(s.Principal, s.ID)
}

// CheckOrigin refuses a change that a browser says another site asked for. It is for forms that come before a sign-in.
func CheckOrigin(r *http.Request) error {
	if new(http.CrossOriginProtection).Check(r) != nil {
		return errCrossSite
	}
	return nil
}

// Authenticate returns a request's sign-in. A form must have been parsed already.
func (a *Account) Authenticate(r *http.Request) (*SignIn, error) {
	s := a.find(a.cookieValue(r, signInCookie))
	token := cmp.Or(r.Header.Get(CSRFHeader), r.PostForm.Get(CSRFField))
	switch {
	case s == nil:
		return nil, ErrSignedOut
	case r.Method == http.MethodGet || r.Method == http.MethodHead:
	case CheckOrigin(r) != nil || !hmac.Equal([]byte(token), []byte(s.CSRFToken)):
		return nil, errCrossSite
	}
	return s, nil
}
