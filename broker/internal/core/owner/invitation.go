package owner

import (
	"net/http"
	"net/url"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/internal/fault"
)

// InvitationPath is where the link of Invite leads.
const InvitationPath = "/console/enter"

// Invite returns a link that signs a browser in without the password. It is kept in memory only, and replaces the last.
func (a *Account) Invite() string {
	secret, hash := authn.NewSecret("nxi_")
	a.invitation.Store(&hash)
	return a.opts.PublicURL + InvitationPath + "?" + url.Values{"token": {secret}}.Encode()
}

// AcceptInvitation spends an invitation.
func (a *Account) AcceptInvitation(w http.ResponseWriter, r *http.Request, secret string) error {
	if open := a.invitation.Load(); open == nil || *open != authn.HashOf(secret) || !a.invitation.CompareAndSwap(open, nil) {
		return fault.New(fault.Unauthorized, "This link is unknown or used. Sign in with the password.")
	}
	return a.Begin(w, r)
}
