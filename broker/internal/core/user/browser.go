package user

import (
	"cmp"
	"crypto/hmac"
	"crypto/rand"
	"encoding/hex"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/nexusd/nexusd/broker/internal/platform/keyring"
	"github.com/nexusd/nexusd/internal/fault"
)

// CSRFHeader and CSRFField carry a sign-in's CSRFToken: in a script's request, and in a form.
const (
	CSRFHeader = "X-Csrf-Token"
	CSRFField  = "csrf_token"
)

const (
	signInCookie     = "nexusd_sign_in"
	browserCookie    = "nexusd_browser"
	preferencePrefix = "nexusd_chosen_"
	usersPerBrowser  = 5
	// BrowserTTL is how long a browser is remembered.
	BrowserTTL = 365 * 24 * time.Hour
)

var (
	// ErrSignedOut is a request that has no sign-in.
	ErrSignedOut = fault.New(fault.Unauthorized, "You are not signed in.")
	errCrossSite = fault.New(fault.Forbidden,
		"The request did not come from this broker's own page, so nothing was changed. Load the page again.")
)

func (a *Accounts) sign(text string) string {
	return hex.EncodeToString(keyring.Sign(a.key, text)[:24])
}

// cookie has, over HTTPS, the prefix that keeps other hosts of the domain from setting it.
func (a *Accounts) cookie(name, value string, ttl time.Duration) *http.Cookie {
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

func (a *Accounts) cookieValue(r *http.Request, name string) string {
	if sent, err := r.Cookie(a.cookie(name, "", 0).Name); err == nil {
		return sent.Value
	}
	return ""
}

// SetPreference has the browser keep a setting for ttl. A setting grants nothing.
func (a *Accounts) SetPreference(w http.ResponseWriter, name, value string, ttl time.Duration) {
	http.SetCookie(w, a.cookie(preferencePrefix+name, value, ttl))
}

// Preference is what SetPreference left in the browser, or "".
func (a *Accounts) Preference(r *http.Request, name string) string {
	return a.cookieValue(r, preferencePrefix+name)
}

// signBrowser returns a signature that lasts until the user's password changes, so whoever knew the old one
// loses their own rate limit.
func (a *Accounts) signBrowser(id string, user record) string {
	return a.sign("browser " + id + " " + string(user.Password.Salt))
}

// browserOf returns the id in a browser's cookie, and the signatures of the users who last signed in there.
func (a *Accounts) browserOf(r *http.Request) (id string, signatures []string) {
	parts := strings.SplitN(a.cookieValue(r, browserCookie), ".", usersPerBrowser+2)
	return parts[0], parts[1:min(len(parts), usersPerBrowser+1)]
}

func (a *Accounts) rememberBrowser(w http.ResponseWriter, r *http.Request, userID string) {
	id, signatures := a.browserOf(r)
	if len(id) != len(rand.Text()) {
		id, signatures = rand.Text(), nil
	}
	own := a.signBrowser(id, a.get(userID))
	others := slices.DeleteFunc(signatures, func(s string) bool { return s == own || len(s) != len(own) })
	parts := append([]string{id, own}, others[:min(len(others), usersPerBrowser-1)]...)
	http.SetCookie(w, a.cookie(browserCookie, strings.Join(parts, "."), BrowserTTL))
}

// knownBrowser recognises a browser in which this user has signed in before. That grants no access.
func (a *Accounts) knownBrowser(r *http.Request, user record) (id string, known bool) {
	id, signatures := a.browserOf(r)
	own := []byte(a.signBrowser(id, user))
	return id, slices.ContainsFunc(signatures, func(s string) bool { return hmac.Equal([]byte(s), own) }) &&
		user.hasPassword()
}

// SignOut ends the browser's own sign-in.
func (a *Accounts) SignOut(w http.ResponseWriter, s *SignIn) error {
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
func (a *Accounts) Authenticate(r *http.Request) (*SignIn, error) {
	s := a.signInOf(a.cookieValue(r, signInCookie))
	token := cmp.Or(r.Header.Get(CSRFHeader), r.PostForm.Get(CSRFField))
	switch {
	case s == nil || s.commandLine:
		return nil, ErrSignedOut
	case r.Method == http.MethodGet || r.Method == http.MethodHead:
	case CheckOrigin(r) != nil || !hmac.Equal([]byte(token), []byte(s.CSRFToken)):
		return nil, errCrossSite
	}
	return s, nil
}
