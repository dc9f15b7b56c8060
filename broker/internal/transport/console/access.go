package console

import (
	"cmp"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/user"
	"github.com/nexusd/nexusd/broker/internal/service/admin"
	"github.com/nexusd/nexusd/broker/internal/service/trend"
	"github.com/nexusd/nexusd/broker/internal/transport/oauth"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/sdk/protocol"
)

// credential is a token or an OAuth grant, with its nodes by name.
type credential struct {
	authn.Grant
	// Whose is empty unless the reader sees other users' too.
	Where, Whose           string
	Expired, Editable, Own bool
	// InReach is set if its user's reach bounds it.
	InReach bool
	// Idle says why it can call nothing, whatever its scope.
	Idle string
	Use  trend.Use
}

func (r *request) describeCredential(grant authn.Grant) credential {
	holder, _ := r.admin.FindUser(grant.UserID) // one who is gone has no credentials
	var idle string
	if holder.Disabled || holder.Status == user.Suspended {
		idle = "Stopped with its user"
	} else if !holder.Acts() {
		idle = describeRole(holder.Role).Reach
	}
	return credential{
		Grant: grant, Where: r.selectorNames(grant.Nodes), Whose: r.Whose(grant.User), Use: r.admin.UseOf(grant.Token),
		Expired:  !grant.ExpiresAt.IsZero() && time.Now().After(grant.ExpiresAt),
		Editable: r.MayChange(grant.UserID), Own: grant.UserID == r.Me().ID, InReach: holder.Role.HasReach(),
		Idle: idle,
	}
}

func (r *request) describeTokens(tokens []authn.Token) (described []credential) {
	for _, token := range tokens {
		described = append(described, r.describeCredential(authn.Grant{Token: token}))
	}
	return described
}

func (r *request) describeGrants(grants []authn.Grant) (described []credential) {
	for _, grant := range grants {
		described = append(described, r.describeCredential(grant))
	}
	return described
}

func showAccess(r *request) error {
	tokens, pager := paginate(r, ofChosenUser(r, r.admin.Tokens(), func(t authn.Token) string { return t.UserID }), 50)
	grants := ofChosenUser(r, r.admin.Grants(), func(g authn.Grant) string { return g.UserID })
	endpoint := r.console.PublicURL + "/mcp"
	return r.show("access.html", map[string]any{
		"Endpoint": endpoint, "Tokens": r.describeTokens(tokens), "Pager": pager, "Grants": r.describeGrants(grants),
		"SetUp": r.clientSetUp(endpoint, ""),
	})
}

func revoke(r *request) (err error) {
	if id := r.PostFormValue("id"); authn.IsGrantID(id) {
		_, err = r.admin.RevokeGrant(id)
	} else {
		_, err = r.admin.RevokeToken(id)
	}
	return r.reload(err, "It is revoked, and its open requests have ended.")
}

func showTokenForm(r *request) error {
	picker, err := r.pickUser()
	if err != nil {
		return err
	}
	data := r.credentialChoices(scopeFormOf(authz.ScopeSpec{}), r.SignIn.HolderFor(picker.Holder.ID))
	data["Picker"] = picker
	return r.show("tokenform.html", data)
}

func createToken(r *request) error {
	form := readScopeForm(r.PostForm)
	spec, err := form.spec()
	if err != nil {
		return err
	}
	wanted := admin.TokenRequest{
		Name: r.PostFormValue("name"), User: r.Query("user"), ScopeSpec: spec, ExpiresAt: form.expires(),
	}
	for _, permission := range r.admin.Permissions(protocol.Token) { // it gets what is chosen, and nothing unasked
		if !form.grants(permission.Name) {
			wanted.Without = append(wanted.Without, permission.Name)
		}
	}
	if err := r.admit(&wanted); err != nil {
		return err
	}
	token, err := r.admin.CreateToken(wanted)
	if err != nil {
		return atScopeField(err)
	}
	return r.show("token.html", map[string]any{"Token": token, "SetUp": r.clientSetUp(token.MCPURL, token.Secret)})
}

// keepExpiry is the value of the field "life" that leaves the expiry alone.
const keepExpiry = "keep"

func showCredential(r *request) error {
	grant, err := r.admin.Credential(r.PathValue("id"))
	if err := cmp.Or(err, r.admin.Check(authz.Change, grant.UserID)); err != nil {
		return err
	}
	holder := r.SignIn.HolderFor(grant.UserID)
	holder.MadeBy = cmp.Or(grant.MadeBy, holder.MadeBy)
	stored := scopeFormOf(grant.ScopeSpec)
	stored.Life = keepExpiry
	data := r.credentialChoices(stored, holder)
	data["Expiries"] = append([]choice{{keepExpiry, "As it is now"}}, expiryChoices...)
	data["Credential"] = r.describeCredential(grant)
	data["Was"] = r.Submitted("was", string(mcp.Encode(stored)))
	if grant.ForOneServer() {
		data["Node"] = r.describeCredential(grant).Where
	}
	return r.show("credential.html", data)
}

// editCredential sends only what differs from the form as it was opened, so that it undoes no other edit.
func editCredential(r *request) error {
	grant, err := r.admin.Credential(r.PathValue("id"))
	if err != nil {
		return err
	}
	var was scopeForm
	if json.Unmarshal([]byte(r.PostFormValue("was")), &was) != nil {
		return errBadForm
	}
	form := readScopeForm(r.PostForm)
	if grant.ForOneServer() { // its form has no such fields
		form.Nodes, form.Permissions, form.Compact = was.Nodes, was.Permissions, was.Compact
	}
	change, err := form.changeFrom(was)
	if err := cmp.Or(err, r.admit(&change)); err != nil {
		return err
	}
	if change.IsZero() {
		return r.finish(nil, accessPath, "Nothing was changed.")
	}
	if authn.IsGrantID(grant.ID) {
		_, err = r.admin.EditGrant(grant.ID, change)
	} else {
		_, err = r.admin.EditToken(grant.ID, change)
	}
	return r.finish(atScopeField(err), accessPath, "It is saved, and applies already.")
}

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
	for _, name := range []string{
		"level", "reach", "node", "more_nodes", "permission", "tools", "list", "rates", "life",
	} {
		fields[name] = r.PostForm[name]
	}
	kept := fields.Encode()
	if len(kept) > maxChoice {
		kept = "lost=true" // which reads as the narrowest choice
	}
	r.console.Users.SetPreference(r.w, r.choiceName(), kept, choiceTTL)
}

// withAuthRequest serves a client's request, unless the client is to be told that it is malformed.
func withAuthRequest(r *request, serve func(*oauth.Request) error) error {
	authRequest, err := r.console.OAuth.Read(r.Context(), r.SignIn.Principal, r.URL.Query())
	switch {
	case fault.Is(err, fault.Forbidden):
		return r.withProblem(err).show("noconsent.html", nil)
	case err != nil:
		return err
	case authRequest.Refusal != "":
		return r.redirect(authRequest.Refusal)
	}
	return serve(authRequest)
}

func showConsent(r *request) error {
	form := scopeFormOf(authz.ScopeSpec{})
	kept, _ := url.ParseQuery(r.console.Users.Preference(r.Request, r.choiceName())) // what is damaged reads as narrow
	if len(kept) > 0 {
		form = readScopeForm(kept)
	}
	if kept.Has("lost") {
		r.withProblem(errLongChoice)
	}
	return withAuthRequest(r, func(authRequest *oauth.Request) error { return askForConsent(r, authRequest, form) })
}

func askForConsent(r *request, authRequest *oauth.Request, form scopeForm) error {
	data := r.credentialChoices(form, r.SignIn.HolderFor(r.Me().ID))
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
	if errors.Is(err, user.ErrSignedOut) {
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
			return askForConsent(r.withProblem(atScopeField(err)), authRequest, form)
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
		form.Compact = false
	}
	spec, err := form.spec()
	if err != nil {
		return "", err
	}
	if spec, err = r.admin.GrantScope(spec); err != nil {
		return "", err
	}
	return authRequest.Allow(spec, form.expires())
}
