package user

import (
	"crypto/hmac"
	"crypto/rand"
	"encoding/base64"
	"encoding/binary"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/platform/keyring"
	"github.com/nexusd/nexusd/broker/internal/platform/web"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/termtext"
)

// A login signs a command line in, by the device flow of RFC 8628. Anyone may ask for one, so a request is stored
// nowhere: it travels sealed, in the link and in the device code. Only a signed-in user's decision is stored.

const (
	// LoginPath is the page on which a user decides.
	LoginPath = "/console/account/login"
	// LoginParam is the parameter of its query that has the request.
	LoginParam = "request"
	// LoginPrefix starts the credential of a command line.
	LoginPrefix = "nxl_"
	// LoginTTL is how long a request waits for its user.
	LoginTTL = 10 * time.Minute

	maxDecisions = 20 // of each user, within LoginTTL
	// codeLetters are those that RFC 8628 suggests: they spell no words, and look like no digits.
	codeLetters = "BCDFGHJKLMNPQRSTVWXZ"
)

// The errors of FinishLogin.
var (
	ErrLoginPending = fault.New(fault.Conflict, "Nobody has confirmed the login yet.")
	ErrLoginDenied  = fault.New(fault.Forbidden, "The login was denied in the browser.")
	ErrLoginGone    = fault.New(fault.NotFound, `This login request is used or has expired. Run "nexusd login" again.`)
)

var (
	errLoginCode = fault.At("code", fault.New(fault.InvalidArgument,
		`That is not this request's code. Enter the one that your own "nexusd login" printed with this link.`))
	errManyLogins = fault.New(fault.RateLimited, "You have decided on many logins just now. Wait ten minutes.")
)

// LoginRequest is a command line's request to be signed in.
type LoginRequest struct {
	// Machine is what the command line calls its host, and Address where the request came from.
	Machine, Address string

	id      string
	expires time.Time
}

// loginDecision is kept until its request expires, so that each request is decided and used once.
type loginDecision struct {
	ID      string    `json:"id"`
	Expires time.Time `json:"expires"`
	Denied  bool      `json:"denied,omitempty"`
	// SignIn is the browser that allowed it, until the command line has its credential.
	SignIn string `json:"sign_in,omitempty"`
}

func (d loginDecision) expired() bool { return time.Now().After(d.Expires) }

// LoginOffer is what a command line gets for its request.
type LoginOffer struct {
	// Link leads to LoginPath, where the user must enter UserCode. The link alone does not reveal it.
	Link, UserCode string
	// DeviceCode stays with the command line, for FinishLogin.
	DeviceCode string
}

// StartLogin needs no credential, and stores nothing.
func (a *Accounts) StartLogin(r *http.Request, machine string) LoginOffer {
	return a.offerLogin(LoginRequest{
		catalog.Clip(termtext.OneLine(machine), 64), web.Source(r).String(), rand.Text()[:16], time.Now().Add(LoginTTL),
	})
}

func (a *Accounts) offerLogin(l LoginRequest) LoginOffer {
	fields := []string{l.id, strconv.FormatInt(l.expires.Unix(), 10), l.Address, l.Machine}
	sealed := base64.RawURLEncoding.EncodeToString(a.logins.Seal([]byte(strings.Join(fields, "\n")), ""))
	code := a.userCode(l.id)
	return LoginOffer{
		Link: a.opts.PublicURL + LoginPath + "?" + LoginParam + "=" + sealed, UserCode: code[:4] + "-" + code[4:],
		DeviceCode: sealed + "." + a.sign("device code "+l.id),
	}
}

func (a *Accounts) userCode(id string) string {
	code := make([]byte, 8)
	number := binary.BigEndian.Uint64(keyring.Sign(a.key, "user code "+id))
	for i := range code {
		code[i], number = codeLetters[number%uint64(len(codeLetters))], number/uint64(len(codeLetters))
	}
	return string(code)
}

func (a *Accounts) openLogin(sealed string) (LoginRequest, error) {
	decoded, _ := base64.RawURLEncoding.DecodeString(sealed) // what is damaged does not open
	plain, _ := a.logins.Open(decoded, "")
	fields := strings.SplitN(string(plain), "\n", 4)
	if len(fields) < 4 {
		return LoginRequest{}, ErrLoginGone
	}
	expires, _ := strconv.ParseInt(fields[1], 10, 64) // StartLogin wrote it
	if time.Now().Unix() >= expires {
		return LoginRequest{}, ErrLoginGone
	}
	return LoginRequest{fields[3], fields[2], fields[0], time.Unix(expires, 0).UTC()}, nil
}

func (l LoginRequest) decisionIn(r record) int {
	return slices.IndexFunc(r.Logins, func(d loginDecision) bool { return d.ID == l.id })
}

// deciderOf returns the zero record while nobody has decided.
func (a *Accounts) deciderOf(l LoginRequest) record {
	return a.first(func(r record) bool { return l.decisionIn(r) >= 0 })
}

// PendingLogin describes the request of a link, if it still needs a decision.
func (a *Accounts) PendingLogin(sealed string) (LoginRequest, error) {
	request, err := a.openLogin(sealed)
	if err == nil && a.deciderOf(request).ID != "" {
		return LoginRequest{}, ErrLoginGone
	}
	return request, err
}

// AllowLogin lets the command line that printed code act as the browser's user.
func (a *Accounts) AllowLogin(s *SignIn, sealed, code string) error {
	request, err := a.PendingLogin(sealed)
	if err != nil {
		return err
	}
	key := "login " + s.userID
	if !a.guesses.Allow(key) {
		return errThrottled
	}
	code = strings.ToUpper(strings.Join(strings.Fields(strings.ReplaceAll(code, "-", "")), ""))
	if !hmac.Equal([]byte(code), []byte(a.userCode(request.id))) {
		return errLoginCode
	}
	a.guesses.Refund(key)
	return a.decideLogin(s, request, "owner.login_allow", loginDecision{SignIn: s.ID})
}

// DenyLogin ends a request.
func (a *Accounts) DenyLogin(s *SignIn, sealed string) error {
	request, err := a.PendingLogin(sealed)
	if err != nil {
		return err
	}
	return a.decideLogin(s, request, "owner.login_deny", loginDecision{Denied: true})
}

func (a *Accounts) decideLogin(s *SignIn, request LoginRequest, action string, decision loginDecision) error {
	decision.ID, decision.Expires = request.id, request.expires
	return a.change(s.userID, new(s.AuditRecord(action, request.Address)), func(r *record) error {
		switch {
		case a.deciderOf(request).ID != "":
			return ErrLoginGone
		case len(r.Logins) >= maxDecisions:
			return errManyLogins
		}
		r.Logins = append(r.Logins, decision)
		return nil
	})
}

// FinishLogin returns the credential of a command line whose request was allowed, once, and when that expires.
func (a *Accounts) FinishLogin(r *http.Request, deviceCode string) (secret string, expires time.Time, _ error) {
	sealed, signature, _ := strings.Cut(deviceCode, ".")
	request, err := a.openLogin(sealed)
	if err != nil || !hmac.Equal([]byte(signature), []byte(a.sign("device code "+request.id))) {
		return "", expires, ErrLoginGone
	}
	decider := a.deciderOf(request)
	if decider.ID == "" {
		return "", expires, ErrLoginPending
	}
	secret, hash := authn.NewSecret(LoginPrefix)
	signIn := newSignIn(r, hash)
	signIn.CommandLine, signIn.UserAgent = true, strings.TrimSuffix("nexusd login on "+request.Machine, " on ")
	err = a.addSignIn(decider.ID, signIn, func(stored *record) error {
		at := request.decisionIn(*stored)
		switch {
		case at < 0:
			return ErrLoginGone
		case stored.Logins[at].Denied:
			return ErrLoginDenied
		}
		// What has ended the browser's sign-in meanwhile, such as a recovery, has ended its decision too.
		if !slices.ContainsFunc(stored.SignIns, func(s signInRecord) bool { return s.ID == stored.Logins[at].SignIn }) {
			return ErrLoginGone
		}
		stored.Logins[at].SignIn = ""
		return nil
	})
	if err != nil {
		return "", expires, err
	}
	return secret, signIn.expires(), nil
}

// AuthenticateLogin returns the principal of a command line's credential.
func (a *Accounts) AuthenticateLogin(secret string) (*authn.Principal, error) {
	if s := a.signInOf(secret); s != nil && s.commandLine && s.Valid() {
		return s.Principal, nil
	}
	return nil, fault.New(fault.Unauthorized, `This login has expired or was ended. Run "nexusd login %s" for a new `+
		"one. If your account is disabled, ask an admin.", a.opts.PublicURL)
}

// LoginExpiry returns when a command line's sign-in expires, or the zero time for another credential.
func (a *Accounts) LoginExpiry(p *authn.Principal) time.Time {
	for _, s := range a.get(p.User().ID).SignIns {
		if s.ID == p.ID && s.CommandLine {
			return s.expires()
		}
	}
	return time.Time{}
}
