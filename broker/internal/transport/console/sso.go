package console

import (
	"cmp"
	"errors"
	"net/url"

	"github.com/nexusd/nexusd/broker/internal/core/sso"
	"github.com/nexusd/nexusd/broker/internal/core/user"
)

const (
	ssoPath     = homePath + "/sso"
	ssoCodePath = ssoPath + "/code"
	ssoLinkPath = accountPath + "/sso"
)

func registerSSOPages(public, private func(pattern string, serve handler)) {
	public("POST "+ssoPath, startSSO)
	public("GET "+sso.CallbackPath, finishSSO)
	public("POST "+ssoCodePath, finishSSOWithCode)
	private("GET "+ssoLinkPath, leaveForProvider)
}

// Provider is the name of the single sign-on provider, or "".
func (r *request) Provider() string { return r.console.Users.ProviderName() }

// SSOAccount says how the signed-in user stands with the provider.
func (r *request) SSOAccount() user.SSOAccount {
	return r.console.Users.SSOAccount(r.SignIn.User().ID)
}

// SSOPath is where the provider's button posts to.
func (r *request) SSOPath() string { return withNext(ssoPath, r.next()) }

func withNext(path, next string) string {
	return path + "?" + url.Values{"next": {cmp.Or(next, homePath)}}.Encode()
}

type ssoRefusal struct {
	Back string
	// ProviderFailed is set if the fault is not the person's, so that advice for the broker's host is of use.
	ProviderFailed bool
}

func (r *request) showSSORefusal(problem error, back string) error {
	refusal, refused := errors.AsType[*sso.Refusal](problem)
	failed := refused && (refusal.Reason == sso.ProviderDown || refusal.Reason == sso.InvalidToken)
	return r.withProblem(problem).show("ssorefused.html", ssoRefusal{back, failed})
}

func startSSO(r *request) error {
	invitation, back := r.PostFormValue("invitation"), withNext(signInPath, r.next())
	if invitation != "" {
		back = user.SetUpPath + "?" + url.Values{"token": {invitation}}.Encode()
	}
	page, err := r.console.Users.StartSSO(r.w, r.Request, r.next(), invitation)
	if err != nil {
		return r.showSSORefusal(err, back)
	}
	return r.redirect(page)
}

func finishSSO(r *request) error {
	arrival, err := r.console.Users.FinishSSO(r.w, r.Request)
	switch {
	case err != nil && arrival.Linked:
		return r.showSSORefusal(err, accountPath)
	case err != nil:
		return r.showSSORefusal(err, withNext(signInPath, arrival.Next))
	case arrival.Linked:
		return r.finish(r.authenticate(r.Request), accountPath, "You can now sign in with "+r.Provider()+".")
	case arrival.AwaitsCode != "":
		return r.show("ssocode.html", arrival.AwaitsCode)
	}
	return r.redirect(arrival.Next)
}

func finishSSOWithCode(r *request) error {
	state := r.PostFormValue("state")
	next, err := r.console.Users.FinishSSOWithCode(r.w, r.Request, state, r.PostFormValue("code"))
	if errors.Is(err, user.ErrWrongCode) {
		return r.withProblem(err).show("ssocode.html", state)
	} else if err != nil {
		return r.showSSORefusal(err, withNext(signInPath, next))
	}
	return r.redirect(next)
}

// linkProvider leads to a page of our own first, since form-action keeps a signed-in page's form from another site.
func linkProvider(r *request) error {
	state, err := r.console.Users.StartLinking(r.w, r.Request, r.SignIn, r.PostFormValue("password"))
	if err != nil {
		return err
	}
	return r.redirect(ssoLinkPath + "?" + url.Values{"state": {state}}.Encode())
}

func leaveForProvider(r *request) error {
	page, err := r.console.Users.LinkingPage(r.Request, r.SignIn, r.Query("state"))
	if err != nil {
		return err
	}
	return r.show("ssolink.html", page)
}

func unlinkProvider(r *request) error {
	err := r.console.Users.UnlinkProvider(r.Context(), r.SignIn, r.PostFormValue("password"))
	return r.reload(err, "The provider is unlinked, and every other browser is signed out.")
}
