package console

import (
	"encoding/json"
	"net/http"
	"slices"
	"strings"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
)

// keepExpiry is the value of the field "life" that leaves the expiry alone.
const keepExpiry = "keep"

func (c *Console) findCredential(id string) (authn.Grant, error) {
	all := c.Credentials.Grants()
	for _, token := range c.Credentials.Tokens() {
		all = append(all, authn.Grant{Token: token})
	}
	at := slices.IndexFunc(all, func(grant authn.Grant) bool { return grant.ID == id })
	if at < 0 {
		return authn.Grant{}, fault.New(fault.NotFound, "This token or grant has been revoked, or has ended.")
	}
	return all[at], nil
}

func (c *Console) showCredential(v *request) error {
	grant, err := c.findCredential(v.PathValue("id"))
	if err != nil {
		return err
	}
	stored := scopeFormOf(grant.ScopeSpec)
	stored.Life = keepExpiry
	data := c.scopeChoices(v.scopeForm(stored))
	data["Expiries"] = append([]choice{{keepExpiry, "As it is now"}}, expiryChoices...)
	data["Credential"], data["Was"] = c.describeCredential(grant), v.Submitted("was", string(mcp.Encode(stored)))
	if grant.ForOneServer() {
		data["Node"] = c.describeCredential(grant).Where
	}
	return v.show("credential.html", data)
}

// editCredential sends only what differs from the form as it was opened, so that it undoes no other edit.
func (c *Console) editCredential(v *request) error {
	grant, err := c.findCredential(v.PathValue("id"))
	if err != nil {
		return err
	}
	var was scopeForm
	if json.Unmarshal([]byte(v.PostFormValue("was")), &was) != nil {
		return errBadForm
	}
	form := readScopeForm(v.PostForm)
	if grant.ForOneServer() { // its form has no such fields
		form.Nodes, form.Permissions = was.Nodes, was.Permissions
	}
	change, err := form.changeFrom(was)
	if err != nil {
		return err
	}
	if change.IsZero() {
		return v.done(nil, accessPath, "Nothing was changed.")
	}
	err = v.change(http.MethodPatch, credentialRoute(grant.ID), change)
	return v.done(err, accessPath, "It is saved, and applies already.")
}

func (f scopeForm) changeFrom(was scopeForm) (change api.ScopeChange, err error) {
	now, err := f.spec()
	if err != nil {
		return change, err
	}
	before, err := was.spec()
	if err != nil {
		return change, errBadForm
	}
	if len(without(now.Nodes, before.Nodes))+len(without(before.Nodes, now.Nodes)) > 0 {
		change.Nodes, change.AllNodes = now.Nodes, len(now.Nodes) == 0
	}
	if !slices.Equal(now.Tools, before.Tools) {
		change.Tools, change.AllTools = now.Tools, len(now.Tools) == 0
	}
	if f.Level != was.Level {
		change.ReadOnly, change.Approve = &now.ReadOnly, &now.Approve
	}
	if f.Life != keepExpiry {
		change.ExpiresAt, change.NeverExpires = f.expires(), f.Life == ""
	}
	for _, name := range now.Permissions {
		if !was.Has(name) {
			change.Permissions = append(change.Permissions, name)
		}
	}
	for _, name := range before.Permissions {
		if !f.grants(name) {
			change.Without = append(change.Without, name)
		}
	}
	return change, nil
}

// grants is Has for a permission, where write includes read.
func (f scopeForm) grants(permission string) bool {
	plugin, reads := strings.CutSuffix(permission, "."+authz.ReadPermission)
	return f.Has(permission) || reads && f.Has(plugin+"."+authz.WritePermission)
}
