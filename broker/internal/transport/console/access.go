package console

import (
	"cmp"
	"encoding/json"
	"slices"
	"strings"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/service/admin"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/sdk/protocol"
)

// credential is a token or an OAuth grant, with its nodes by name.
type credential struct {
	authn.Grant
	Where   string
	Expired bool
}

func (r *request) describeCredential(grant authn.Grant) credential {
	var names []string
	for _, selector := range grant.Nodes {
		names = append(names, r.selectorName(selector))
	}
	return credential{grant, strings.Join(names, ", "), !grant.ExpiresAt.IsZero() && time.Now().After(grant.ExpiresAt)}
}

func showAccess(r *request) error {
	var tokens, grants []credential
	shown, pager := paginate(r, r.admin.Tokens(), 50)
	for _, token := range shown {
		tokens = append(tokens, r.describeCredential(authn.Grant{Token: token}))
	}
	for _, grant := range r.admin.Grants() {
		grants = append(grants, r.describeCredential(grant))
	}
	endpoint := r.console.PublicURL + "/mcp"
	return r.show("access.html", map[string]any{
		"Endpoint": endpoint, "Tokens": tokens, "Pager": pager, "Grants": grants, "Snippets": snippets(endpoint, ""),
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
	return r.show("tokenform.html", r.scopeChoices(r.scopeForm(scopeFormOf(authz.ScopeSpec{}))))
}

func createToken(r *request) error {
	form := readScopeForm(r.PostForm)
	spec, err := form.spec()
	if err != nil {
		return err
	}
	wanted := admin.TokenRequest{Name: r.PostFormValue("name"), ScopeSpec: spec, ExpiresAt: form.expires()}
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
		return err
	}
	return r.show("token.html", map[string]any{"Token": token, "Snippets": snippets(token.MCPURL, token.Secret)})
}

// keepExpiry is the value of the field "life" that leaves the expiry alone.
const keepExpiry = "keep"

func (r *request) findCredential(id string) (authn.Grant, error) {
	all := r.admin.Grants()
	for _, token := range r.admin.Tokens() {
		all = append(all, authn.Grant{Token: token})
	}
	at := slices.IndexFunc(all, func(grant authn.Grant) bool { return grant.ID == id })
	if at < 0 {
		return authn.Grant{}, fault.New(fault.NotFound, "This token or grant has been revoked, or has ended.")
	}
	return all[at], nil
}

func showCredential(r *request) error {
	grant, err := r.findCredential(r.PathValue("id"))
	if err != nil {
		return err
	}
	stored := scopeFormOf(grant.ScopeSpec)
	stored.Life = keepExpiry
	data := r.scopeChoices(r.scopeForm(stored))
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
	grant, err := r.findCredential(r.PathValue("id"))
	if err != nil {
		return err
	}
	var was scopeForm
	if json.Unmarshal([]byte(r.PostFormValue("was")), &was) != nil {
		return errBadForm
	}
	form := readScopeForm(r.PostForm)
	if grant.ForOneServer() { // its form has no such fields
		form.Nodes, form.Permissions = was.Nodes, was.Permissions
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
	return r.finish(err, accessPath, "It is saved, and applies already.")
}
