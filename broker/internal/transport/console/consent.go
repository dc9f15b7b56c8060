package console

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/owner"
	"github.com/nexusd/nexusd/broker/internal/transport/oauth"
	"github.com/nexusd/nexusd/internal/fault"
)

const (
	// choiceTTL is how long a browser keeps what was chosen for one request.
	choiceTTL = time.Hour
	// maxChoice leaves room for the name in a cookie of 4 KiB.
	maxChoice = 3800
)

var (
	errNewSignIn = fault.New(fault.Forbidden,
		"You have signed in again since this page was opened, so nothing was sent. Check the choice, and decide again.")
	errLongChoice = fault.New(fault.InvalidArgument, "Your earlier choice was too long to keep. Choose again.")
)

// choiceName names the cookie of one request. The choice is not carried in the URL, where a client could preset it.
func (r *request) choiceName() string {
	sum := sha256.Sum256([]byte(r.URL.Query().Encode()))
	return fmt.Sprintf("consent_%x", sum[:8])
}

// keepChoice lets the page show the choice again after a sign-in, a reload or the Back button.
func keepChoice(r *request) {
	fields := url.Values{}
	for _, name := range []string{"level", "reach", "node", "more_nodes", "permission", "tools", "life"} {
		fields[name] = r.PostForm[name]
	}
	kept := fields.Encode()
	if len(kept) > maxChoice {
		kept = "lost=true" // which reads as the narrowest choice
	}
	r.console.Owner.SetPreference(r.w, r.choiceName(), kept, choiceTTL)
}

// withAuthRequest serves a client's request, unless the client is to be told that it is malformed.
func withAuthRequest(r *request, serve func(*oauth.Request) error) error {
	authRequest, err := r.console.OAuth.Read(r.Context(), r.URL.Query())
	switch {
	case err != nil:
		return err
	case authRequest.Refusal != "":
		return r.redirect(authRequest.Refusal)
	}
	return serve(authRequest)
}

func showConsent(r *request) error {
	form := scopeFormOf(authz.ScopeSpec{})
	kept, _ := url.ParseQuery(r.console.Owner.Preference(r.Request, r.choiceName())) // what is damaged reads as narrow
	if len(kept) > 0 {
		form = readScopeForm(kept)
	}
	if kept.Has("lost") {
		r.withProblem(errLongChoice)
	}
	return withAuthRequest(r, func(authRequest *oauth.Request) error { return askForConsent(r, authRequest, form) })
}

func askForConsent(r *request, authRequest *oauth.Request, form scopeForm) error {
	data := r.scopeChoices(form)
	if authRequest.NodeID != "" {
		data["Node"] = r.selectorName(authRequest.NodeID)
	}
	data["Request"] = authRequest
	return r.show("consent.html", data)
}

// consent checks the sign-in itself, so that it can keep the choice of a form whose sign-in has ended.
func consent(r *request) error {
	keepChoice(r)
	form := readScopeForm(r.PostForm)
	err := r.authenticate(r.Request)
	if errors.Is(err, owner.ErrSignedOut) {
		return r.sendToSignIn()
	}
	if err != nil {
		return askAfterNewSignIn(r, form)
	}
	return withAuthRequest(r, func(authRequest *oauth.Request) error {
		if r.PostFormValue("decision") != "allow" {
			return r.redirect(authRequest.Deny())
		}
		callback, err := allowGrant(r, authRequest, form)
		if err != nil {
			return askForConsent(r.withProblem(err), authRequest, form)
		}
		return r.redirect(callback)
	})
}

// askAfterNewSignIn answers a form from this origin that has the CSRF token of another sign-in.
func askAfterNewSignIn(r *request, form scopeForm) error {
	asGet := r.Clone(r.Context())
	asGet.Method = http.MethodGet
	if err := r.authenticate(asGet); err != nil {
		return err
	}
	return withAuthRequest(r, func(authRequest *oauth.Request) error {
		return askForConsent(r.withProblem(errNewSignIn), authRequest, form)
	})
}

func allowGrant(r *request, authRequest *oauth.Request, form scopeForm) (callback string, err error) {
	if authRequest.NodeID != "" { // a grant for one server reaches no other node, and no plugin
		form.Nodes = []string{authRequest.NodeID}
		form.MoreNodes = ""
		form.Permissions = nil
	}
	spec, err := form.spec()
	if err != nil {
		return "", err
	}
	if spec, err = r.admin.GrantScope(spec); err != nil {
		return "", err
	}
	return authRequest.Allow(r.SignIn.Principal, spec, form.expires())
}
