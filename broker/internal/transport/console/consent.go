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
func (v *request) choiceName() string {
	sum := sha256.Sum256([]byte(v.URL.Query().Encode()))
	return fmt.Sprintf("consent_%x", sum[:8])
}

// keepChoice lets the page show the choice again after a sign-in, a reload or the Back button.
func (c *Console) keepChoice(v *request) {
	fields := url.Values{}
	for _, name := range []string{"level", "reach", "node", "more_nodes", "permission", "tools", "life"} {
		fields[name] = v.PostForm[name]
	}
	kept := fields.Encode()
	if len(kept) > maxChoice {
		kept = "lost=true" // which reads as the narrowest choice
	}
	c.Owner.SetPreferenceFor(v.w, v.choiceName(), kept, choiceTTL)
}

// withRequest serves a client's request, unless the client is to be told that it is malformed.
func (c *Console) withRequest(v *request, serve func(*oauth.Request) error) error {
	request, err := c.OAuth.Read(v.Context(), v.URL.Query())
	switch {
	case err != nil:
		return err
	case request.Refusal != "":
		return v.redirect(request.Refusal)
	}
	return serve(request)
}

func (c *Console) showConsent(v *request) error {
	form := scopeFormOf(authz.ScopeSpec{})
	kept, _ := url.ParseQuery(c.Owner.Preference(v.Request, v.choiceName())) // what is damaged reads as narrow
	if len(kept) > 0 {
		form = readScopeForm(kept)
	}
	if kept.Has("lost") {
		v.refused(errLongChoice)
	}
	return c.withRequest(v, func(request *oauth.Request) error { return c.askForConsent(v, request, form) })
}

func (c *Console) askForConsent(v *request, request *oauth.Request, form scopeForm) error {
	data := c.scopeChoices(form)
	if request.NodeID != "" {
		data["Node"] = c.selectorName(request.NodeID)
	}
	data["Request"] = request
	return v.show("consent.html", data)
}

// consent checks the sign-in itself, so that it can keep the choice of a form whose sign-in has ended.
func (c *Console) consent(v *request) (err error) {
	c.keepChoice(v)
	form := readScopeForm(v.PostForm)
	v.SignIn, err = c.Owner.Authenticate(v.Request)
	if errors.Is(err, owner.ErrSignedOut) {
		return v.sendToSignIn()
	}
	if err != nil {
		return c.askAfterNewSignIn(v, form)
	}
	return c.withRequest(v, func(request *oauth.Request) error {
		if v.PostFormValue("decision") != "allow" {
			return v.redirect(request.Deny())
		}
		answer, err := c.allow(v, request, form)
		if err != nil {
			return c.askForConsent(v.refused(err), request, form)
		}
		return v.redirect(answer)
	})
}

// askAfterNewSignIn answers a form from this origin that has the CSRF token of another sign-in.
func (c *Console) askAfterNewSignIn(v *request, form scopeForm) (err error) {
	reading := v.Clone(v.Context())
	reading.Method = http.MethodGet
	v.SignIn, err = c.Owner.Authenticate(reading)
	if err != nil {
		return err
	}
	return c.withRequest(v, func(request *oauth.Request) error {
		return c.askForConsent(v.refused(errNewSignIn), request, form)
	})
}

func (c *Console) allow(v *request, request *oauth.Request, form scopeForm) (answer string, err error) {
	if request.NodeID != "" { // a grant for one server reaches no other node, and no plugin
		form.Nodes, form.MoreNodes, form.Permissions = []string{request.NodeID}, "", nil
	}
	spec, err := form.spec()
	if err != nil {
		return "", err
	}
	spec.Nodes, err = c.Fleet.Selectors(spec.Nodes)
	if err != nil {
		return "", err
	}
	spec.Permissions, err = c.Plugins.ChangePermissions(authz.ScopeSpec{}, spec.Permissions, nil)
	if err != nil {
		return "", err
	}
	return request.Allow(v.SignIn.Principal, spec, form.expires())
}
