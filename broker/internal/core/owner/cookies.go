package owner

import (
	"cmp"
	"crypto/hmac"
	"crypto/rand"
	"encoding/hex"
	"net/http"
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
