package console

import (
	"net/http"
	"strings"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
	"github.com/nexusd/nexusd/sdk/page"
)

// credential is a token or an OAuth grant, with its nodes by name.
type credential struct {
	authn.Grant
	Where   string
	Expired bool
}

func (c *Console) describeCredential(grant authn.Grant) credential {
	var names []string
	for _, selector := range grant.Nodes {
		names = append(names, c.selectorName(selector))
	}
	return credential{grant, strings.Join(names, ", "), !grant.ExpiresAt.IsZero() && time.Now().After(grant.ExpiresAt)}
}

func (c *Console) showAccess(v *request) error {
	var tokens, grants []credential
	all := c.Credentials.Tokens()
	pager := page.Paginate(v.Request, len(all), 50)
	for _, token := range all[pager.Start:pager.End] {
		tokens = append(tokens, c.describeCredential(authn.Grant{Token: token}))
	}
	for _, grant := range c.Credentials.Grants() {
		grants = append(grants, c.describeCredential(grant))
	}
	endpoint := c.PublicURL + "/mcp"
	return v.show("access.html", map[string]any{
		"Endpoint": endpoint, "Tokens": tokens, "Pager": pager, "Grants": grants, "Snippets": snippets(endpoint, ""),
	})
}

func credentialRoute(id string) string {
	if authn.IsGrantID(id) {
		return route("grants", id)
	}
	return route("tokens", id)
}

func (c *Console) revoke(v *request) error {
	err := v.change(http.MethodDelete, credentialRoute(v.PostFormValue("id")), nil)
	return v.again(err, "It is revoked, and its open requests have ended.")
}

func (c *Console) showTokenForm(v *request) error {
	return v.show("tokenform.html", c.scopeChoices(v.scopeForm(scopeFormOf(authz.ScopeSpec{}))))
}

func (c *Console) createToken(v *request) error {
	form := readScopeForm(v.PostForm)
	spec, err := form.spec()
	if err != nil {
		return err
	}
	wanted := api.TokenRequest{Name: v.PostFormValue("name"), ScopeSpec: spec, ExpiresAt: form.expires()}
	for _, permission := range c.Plugins.Permissions() { // it gets what is chosen, and nothing unasked
		if !form.grants(permission.Name) {
			wanted.Without = append(wanted.Without, permission.Name)
		}
	}
	var token api.NewToken
	if err := v.ask(v.Context(), http.MethodPost, route("tokens"), wanted, &token); err != nil {
		return err
	}
	return v.show("token.html", map[string]any{"Token": token, "Snippets": snippets(token.MCPURL, token.Secret)})
}
