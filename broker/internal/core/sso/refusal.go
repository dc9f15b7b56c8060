package sso

import (
	"errors"
	"fmt"
	"net/url"

	"golang.org/x/oauth2"

	"github.com/nexusd/nexusd/internal/diag"
	"github.com/nexusd/nexusd/internal/fault"
)

// The reasons of this package's refusals.
const (
	WrongState      = "WRONG_STATE"
	InvalidToken    = "INVALID_TOKEN"
	ProviderRefused = "PROVIDER_REFUSED"
	ProviderDown    = "PROVIDER_UNAVAILABLE"
)

// Refusal is a sign-in that failed. It never quotes a token, a claim or a provider's own words: a provider may repeat
// the client's secret in an error, and anyone can write an error into the callback's URL.
type Refusal struct {
	// Reason is the outcome in the audit log.
	Reason string
	Fault  *fault.Error

	oauthCode string
}

// IsInvalidGrant reports whether the provider said that a refresh token no longer works.
func IsInvalidGrant(err error) bool {
	refusal, ok := errors.AsType[*Refusal](err)
	return ok && refusal.oauthCode == "invalid_grant"
}

// Refuse returns a Refusal.
func Refuse(reason string, code fault.Code, format string, args ...any) *Refusal {
	return &Refusal{Reason: reason, Fault: fault.New(code, format, args...)}
}

func (r *Refusal) Error() string { return r.Fault.Error() }
func (r *Refusal) Unwrap() error { return r.Fault }

// ErrWrongState is an answer that this browser is not waiting for.
var ErrWrongState = Refuse(WrongState, fault.Unauthorized,
	"This sign-in is used, took too long or was started in another browser. Start it again.")

func invalid(why string) error {
	return Refuse(InvalidToken, fault.Unauthorized, "The provider's answer was not accepted: %s.", why)
}

func (p *Provider) unusable(format string, args ...any) error {
	return Refuse(ProviderDown, fault.Unavailable, "Single sign-on through %s is not available: %s.",
		p.Name(), fmt.Sprintf(format, args...))
}

// advice explains the error codes of OAuth.
var advice = map[string]string{
	"access_denied":       "It was cancelled, or this account may not use this broker.",
	"invalid_grant":       "Its code or session is used or has ended, so sign in again.",
	"invalid_client":      "An admin must check --oidc-client-id and --oidc-client-secret.",
	"unauthorized_client": "An admin must check the client's secret, and that it may use authorization codes.",
	"invalid_scope":       "An admin must set --oidc-scopes to scopes that the client may ask for.",
	"invalid_request":     "An admin must check how the client is registered there.",
}

func (p *Provider) refused(code string) error {
	if advice[code] == "" {
		return Refuse(ProviderRefused, fault.Unauthorized, "%s refused the sign-in. Its log may say why.", p.Name())
	}
	r := Refuse(ProviderRefused, fault.Unauthorized, "%s refused the sign-in (%s). %s", p.Name(), code, advice[code])
	r.oauthCode = code
	return r
}

// failed explains the error of a request for a part of the provider.
func (p *Provider) failed(part string, err error) error {
	if answer, ok := errors.AsType[*oauth2.RetrieveError](err); ok {
		return p.refused(answer.ErrorCode)
	}
	if request, ok := errors.AsType[*url.Error](err); ok {
		return p.unusable("the request for %s failed (%s)", part, diag.Cause(request))
	}
	return p.unusable("the answer to the request for %s is incomplete, malformed or over 1 MiB", part)
}
