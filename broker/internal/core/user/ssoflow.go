package user

import (
	"bytes"
	"crypto/rand"
	"encoding/base64"
	"encoding/json"
	"errors"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/broker/internal/core/sso"
	"github.com/nexusd/nexusd/broker/internal/platform/throttle"
	"github.com/nexusd/nexusd/broker/internal/platform/web"
	"github.com/nexusd/nexusd/internal/fault"
)

const (
	// visitCookie is followed by the visit's state, so that each tab can have its own.
	visitCookie = "nexusd_sso_"
	visitTTL    = 10 * time.Minute
	// maxVisitBytes is for a browser's visits together. Browsers drop a larger cookie, and proxies limit headers.
	maxVisitBytes = 4000
)

// visit is a browser's way to the provider and back. Only that browser has it, in a sealed cookie.
type visit struct {
	sso.Attempt
	Expires time.Time `json:"expires"`
	// Next is the page to return to.
	Next string `json:"next,omitempty"`
	// Invitation is the secret of the link that is being accepted, and Linking the id of the sign-in that is adding the
	// provider to its user.
	Invitation string `json:"invitation,omitempty"`
	Linking    string `json:"linking,omitempty"`
	// Page is the provider's, for Linking.
	Page string `json:"page,omitempty"`
	// Subject is set once the provider has vouched for a user who must still give a code.
	Subject string `json:"subject,omitempty"`
}

// Arrival is how a visit to the provider ended. Next is set with an error too, if the visit was this browser's.
type Arrival struct {
	Next string
	// Linked is set if the visit added the provider to a user.
	Linked bool
	// AwaitsCode is set if the browser is not signed in yet. It is the state for FinishSSOWithCode.
	AwaitsCode string
}

var errNoProvider = fault.New(fault.NotFound, "This broker has no single sign-on.")

func (a *Accounts) allowVisit(r *http.Request) error {
	if a.opts.Provider == nil {
		return errNoProvider
	} else if !a.visits.Allow(throttle.Source(r)) {
		return fault.New(fault.RateLimited, "There were too many sign-ins from this address. Try again in a moment.")
	}
	return nil
}

// visitLabel ends the visits of a provider that the broker no longer has.
func (a *Accounts) visitLabel(state string) string {
	return "visit " + a.opts.Provider.Issuer + " " + state
}

func (a *Accounts) keepVisit(w http.ResponseWriter, r *http.Request, v visit) error {
	v.Expires = now().Add(visitTTL)
	var plain bytes.Buffer
	encoder := json.NewEncoder(&plain)
	encoder.SetEscapeHTML(false)
	if err := encoder.Encode(v); err != nil {
		return err
	}
	sealed := base64.RawURLEncoding.EncodeToString(a.ssoSealer.Seal(plain.Bytes(), a.visitLabel(v.State)))
	kept := a.cookie(visitCookie+v.State, sealed, visitTTL)
	room := maxVisitBytes - len(kept.Name) - len(kept.Value)
	if room < 0 {
		return fault.New(fault.InvalidArgument,
			"The address to return to is too long. Sign in at /console first, and then open it again.")
	}
	for _, older := range slices.Backward(r.Cookies()) { // browsers send the oldest first
		if state, ok := strings.CutPrefix(older.Name, a.cookie(visitCookie, "", 0).Name); ok && state != v.State {
			if room -= len(older.Name) + len(older.Value); room < 0 {
				a.dropVisit(w, state)
			}
		}
	}
	http.SetCookie(w, kept)
	return nil
}

func (a *Accounts) dropVisit(w http.ResponseWriter, state string) {
	http.SetCookie(w, a.cookie(visitCookie+state, "", -time.Second))
}

func (a *Accounts) visitOf(r *http.Request, state string) (v visit, err error) {
	sealed, err := base64.RawURLEncoding.DecodeString(a.cookieValue(r, visitCookie+state))
	if err != nil {
		return visit{}, sso.ErrWrongState
	}
	plain, err := a.ssoSealer.Open(sealed, a.visitLabel(state))
	if err != nil || json.Unmarshal(plain, &v) != nil || time.Now().After(v.Expires) {
		return visit{}, sso.ErrWrongState
	}
	return v, nil
}

// StartSSO returns the provider's page, from which the browser comes back to FinishSSO. next must be one of the
// broker's own pages. invitation is the secret of a link to accept, or "".
func (a *Accounts) StartSSO(w http.ResponseWriter, r *http.Request, next, invitation string) (string, error) {
	if err := a.allowVisit(r); err != nil {
		return "", err
	}
	if invitation != "" {
		if info, err := a.LinkInfo(invitation); err != nil || !info.Invitation {
			return "", errLink
		}
	}
	attempt, page, err := a.opts.Provider.Start(r.Context())
	if err != nil {
		return "", a.auditRefusal(r, "", err)
	}
	return page, a.keepVisit(w, r, visit{Attempt: attempt, Next: next, Invitation: invitation})
}

// StartLinking begins a visit that adds the provider to a user, and returns its state, for LinkingPage. It asks for the
// password, since the link is a new way into the account.
func (a *Accounts) StartLinking(w http.ResponseWriter, r *http.Request, s *SignIn, password string) (string, error) {
	if err := a.allowVisit(r); err != nil {
		return "", err
	}
	if _, err := a.reauthorize(r.Context(), s, password, "user.sso.link"); err != nil {
		return "", err
	}
	attempt, page, err := a.opts.Provider.Start(r.Context())
	if err != nil {
		return "", err
	}
	return attempt.State, a.keepVisit(w, r, visit{Attempt: attempt, Linking: s.ID, Page: page})
}

// LinkingPage returns the provider's page for a visit of StartLinking.
func (a *Accounts) LinkingPage(r *http.Request, s *SignIn, state string) (string, error) {
	if a.opts.Provider == nil {
		return "", errNoProvider
	}
	if v, err := a.visitOf(r, state); err == nil && v.Linking == s.ID {
		return v.Page, nil
	}
	return "", sso.ErrWrongState
}

// FinishSSO takes the request with which the provider sent the browser back.
func (a *Accounts) FinishSSO(w http.ResponseWriter, r *http.Request) (Arrival, error) {
	if err := a.allowVisit(r); err != nil {
		return Arrival{}, err
	}
	v, err := a.visitOf(r, r.URL.Query().Get("state"))
	if err != nil || v.Subject != "" {
		return Arrival{}, a.auditRefusal(r, "", sso.ErrWrongState)
	}
	a.dropVisit(w, v.State)
	arrival := Arrival{Next: v.Next, Linked: v.Linking != ""}
	who, err := a.opts.Provider.Finish(r.Context(), v.Attempt, r.URL.Query())
	if err != nil {
		return arrival, a.auditRefusal(r, "", err)
	}
	if arrival.Linked {
		s, err := a.Authenticate(r)
		if err != nil || s.ID != v.Linking {
			return arrival, a.auditRefusal(r, "", sso.ErrWrongState)
		}
		return arrival, a.auditRefusal(r, s.userID, a.linkProvider(s, who))
	}
	id, err := a.admit(r.Context(), who, v.Invitation)
	if err != nil {
		return arrival, a.auditRefusal(r, id, err)
	}
	if a.get(id).SecondFactor != nil {
		arrival.AwaitsCode = rand.Text()
		waiting := visit{Attempt: sso.Attempt{State: arrival.AwaitsCode}, Next: v.Next, Subject: who.Subject}
		return arrival, a.keepVisit(w, r, waiting)
	}
	return arrival, a.beginSSO(w, r, who.Subject, "")
}

// ErrWrongCode leaves the visit open for another try.
var ErrWrongCode = sso.Refuse(wrongCode, fault.Unauthorized,
	"The code is wrong. After several wrong codes, even a right one counts only after a pause.")

// FinishSSOWithCode signs in a browser whose Arrival AwaitsCode, and returns the page to go to.
func (a *Accounts) FinishSSOWithCode(w http.ResponseWriter, r *http.Request, state, code string) (string, error) {
	if err := a.allowVisit(r); err != nil {
		return "", err
	}
	v, err := a.visitOf(r, state)
	if err != nil || v.Subject == "" {
		return "", a.auditRefusal(r, "", sso.ErrWrongState)
	}
	if err = a.beginSSO(w, r, v.Subject, code); err == nil {
		a.dropVisit(w, state)
	}
	return v.Next, err
}

func (a *Accounts) beginSSO(w http.ResponseWriter, r *http.Request, subject, code string) error {
	who := sso.Identity{Issuer: a.opts.Provider.Issuer, Subject: subject}
	id := a.withIdentity(who).ID
	if id == "" {
		return a.auditRefusal(r, "", sso.ErrWrongState)
	}
	return a.auditRefusal(r, id, a.begin(w, r, id, func(stored *record) error {
		if !stored.SSO.is(who.Issuer, who.Subject) {
			return sso.ErrWrongState
		} else if stored.inForce().Disabled {
			return errUserDisabled
		}
		right, err := a.checkCode(stored, code)
		if err == nil && !right {
			return ErrWrongCode
		}
		return err
	}))
}

// auditRefusal returns err, which may be nil. userID is empty for a stranger.
func (a *Accounts) auditRefusal(r *http.Request, userID string, err error) error {
	coded, ok := errors.AsType[*fault.Error](err)
	if !ok {
		return err
	}
	outcome := string(coded.Code)
	if refusal, ok := errors.AsType[*sso.Refusal](err); ok {
		outcome = refusal.Reason
	}
	user := a.get(userID)
	a.opts.Audit.Add(audit.Record{
		Time: time.Now(), Who: "stranger", User: user.Name, UserID: user.ID, Action: signInAction,
		Subject: web.Source(r).String(), Outcome: outcome,
	})
	return err
}
