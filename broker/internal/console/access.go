package console

import (
	"net/http"
	"strings"
	"time"

	"github.com/nexusd/nexusd/broker/internal/access"
	"github.com/nexusd/nexusd/broker/internal/api"
	"github.com/nexusd/nexusd/sdk/page"
)

// credential is a token or an OAuth grant, with its nodes by name.
type credential struct {
	access.Grant
	Where   string
	Expired bool
}

func (c *Console) describeCredential(grant access.Grant) credential {
	var names []string
	for _, selector := range grant.Nodes {
		if node, _ := c.Fleet.Find(selector); node != nil && node.ID == selector {
			selector = node.Record().Name
		} else if !strings.HasPrefix(selector, access.TagPrefix) {
			selector = "a removed node"
		}
		names = append(names, selector)
	}
	return credential{grant, strings.Join(names, ", "), !grant.ExpiresAt.IsZero() && time.Now().After(grant.ExpiresAt)}
}

func (c *Console) showAccess(v *visit) error {
	var tokens, grants []credential
	all := c.Access.Tokens()
	pager := page.Paginate(v.Request, len(all), 50)
	for _, token := range all[pager.Start:pager.End] {
		tokens = append(tokens, c.describeCredential(access.Grant{Token: token}))
	}
	for _, grant := range c.Access.Grants() {
		grants = append(grants, c.describeCredential(grant))
	}
	endpoint := c.PublicURL + "/mcp"
	return v.show("access.html", map[string]any{"Endpoint": endpoint, "Tokens": tokens, "Pager": pager, "Grants": grants, "Snippets": snippets(endpoint, "")})
}

func (c *Console) revoke(v *visit) error {
	id, kind := v.PostFormValue("id"), "tokens"
	if access.IsGrantID(id) {
		kind = "grants"
	}
	return v.again(v.change(http.MethodDelete, route(kind, id), nil), "It is revoked, and its open requests have ended.")
}

func (c *Console) showTokenForm(v *visit) error { return v.show("tokenform.html", c.scopeChoices()) }

func (c *Console) createToken(v *visit) (err error) {
	wanted := api.TokenRequest{Name: v.PostFormValue("name")}
	if wanted.ScopeSpec, wanted.ExpiresAt, err = c.chosenScope(v, ""); err != nil {
		return err
	}
	for _, permission := range c.Plugins.Permissions() { // it gets what is ticked, and nothing unasked
		if !v.Ticked("permission", permission.Name) {
			wanted.Without = append(wanted.Without, permission.Name)
		}
	}
	var token api.NewToken
	if err := v.ask(v.Context(), http.MethodPost, route("tokens"), wanted, &token); err != nil {
		return err
	}
	return v.show("token.html", map[string]any{"Token": token, "Snippets": snippets(token.MCPURL, token.Secret)})
}
