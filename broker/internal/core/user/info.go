package user

import (
	"slices"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
)

// The values of Info.Status.
const (
	Active   = "active"
	Invited  = "invited"
	Disabled = "disabled"
	// Suspended is a user whom the single sign-on provider no longer confirms.
	Suspended = "suspended"
)

// Info describes a user, without their secrets.
type Info struct {
	authz.User
	// Status is "active", "invited", "disabled" or "suspended".
	Status string `json:"status"`
	// InvitedUntil is when the invitation expires. It is left out if there is none that works.
	InvitedUntil time.Time `json:"invited_until,omitzero"`
	HasPassword  bool      `json:"has_password"`
	SecondFactor bool      `json:"second_factor"`
	// SSO is left out unless the user signs in through a provider.
	SSO *SSOInfo `json:"sso,omitempty"`
	// LastSignIn is left out if they have never signed in.
	LastSignIn time.Time `json:"last_sign_in,omitzero"`
	// RateUse has an entry for each of a member's rate limits.
	RateUse []authn.RateUse `json:"rate_use,omitempty"`
	// SignIns has the newest first.
	SignIns []SignInInfo `json:"sign_ins"`
}

func (r record) info() Info {
	info := Info{
		User: r.User, Status: Active, HasPassword: r.hasPassword(), SecondFactor: r.SecondFactor != nil,
		LastSignIn: r.LastSignIn, SignIns: []SignInInfo{},
	}
	if last := len(r.SignIns) - 1; info.LastSignIn.IsZero() && last >= 0 { // format 1 did not keep it
		info.LastSignIn = r.SignIns[last].CreatedAt
	}
	switch {
	case r.Disabled:
		info.Status = Disabled
	case r.invited():
		info.Status = Invited
	case r.SSO.Suspended:
		info.Status = Suspended
	}
	if r.hasSSO() {
		info.SSO = &r.SSO.SSOInfo
	}
	for _, l := range r.Links {
		if l.Invitation && r.accepts(l) {
			info.InvitedUntil = l.Expires
		}
	}
	for _, s := range slices.Backward(r.SignIns) {
		if !s.expired() {
			info.SignIns = append(info.SignIns, s.SignInInfo)
		}
	}
	return info
}

func (a *Accounts) describe(r record) Info {
	info := r.info()
	info.RateUse = a.opts.Credentials.UserRateUse(r.ID)
	return info
}

// LastSeen is when one of the user's sign-ins was last used, or zero if they have none.
func (i Info) LastSeen() (last time.Time) {
	for _, s := range i.SignIns {
		if s.LastSeen.After(last) {
			last = s.LastSeen
		}
	}
	return last
}

// Len counts the users. While it is 1, nothing should mention users.
func (a *Accounts) Len() int {
	a.mu.RLock()
	defer a.mu.RUnlock()
	return len(a.byID)
}

// List describes all users, oldest first.
func (a *Accounts) List() (users []Info) {
	for _, r := range a.where(func(record) bool { return true }) {
		users = append(users, a.describe(r))
	}
	return users
}

// Find describes the user with this id, or this name in any letter case.
func (a *Accounts) Find(idOrName string) (Info, error) {
	r, err := a.find(idOrName)
	return a.describe(r), err
}

// Summary is what a user sees of their own account.
type Summary struct {
	// User is empty until the account is set up.
	User         string       `json:"user"`
	SecondFactor bool         `json:"second_factor"`
	SignIns      []SignInInfo `json:"sign_ins"`
}

// Summary lists the newest sign-in first.
func (a *Accounts) Summary(userID string) Summary {
	r := a.get(userID)
	info := r.info()
	if !r.Joined {
		info.Name = ""
	}
	return Summary{info.Name, info.SecondFactor, info.SignIns}
}

// IsSetUp reports whether anyone has joined, and so could sign in.
func (a *Accounts) IsSetUp() bool { return a.first(func(r record) bool { return r.Joined }).ID != "" }

// AsksForCode reports whether the sign-in form needs a field for the second factor.
func (a *Accounts) AsksForCode() bool {
	return a.first(func(r record) bool { return r.SecondFactor != nil }).ID != ""
}
