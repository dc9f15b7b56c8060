package user

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/sso"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/internal/fault"
)

// The values of SSOInfo.Way.
const (
	// ByGroups is a user whom a mapped group created. Their role follows their groups.
	ByGroups = "groups"
	// ByInvitation is a user who accepted an invitation through the provider.
	ByInvitation = "invitation"
	// ByLinking is a user with a password who added the provider, which therefore has no say over them.
	ByLinking = "linked"
)

// bannedPrefix marks the identities of removed users, whose groups must not let them in again.
const bannedPrefix = "sso-removed/"

// SSOInfo describes a user's account at the provider.
type SSOInfo struct {
	Issuer  string `json:"issuer"`
	Subject string `json:"subject"`
	// Way is "groups", "invitation" or "linked".
	Way string `json:"way"`
	// ConfirmedAt is when the provider last vouched for them.
	ConfirmedAt time.Time `json:"confirmed_at"`
}

// ssoRecord is zero for a user who does not use single sign-on.
type ssoRecord struct {
	SSOInfo
	// GroupsRole is what their groups gave at ConfirmedAt, or "". It counts for ByGroups.
	GroupsRole authz.Role `json:"groups_role,omitempty"`
	// Suspended is apart from Disabled, so that neither the provider nor an admin undoes what the other decided.
	Suspended bool `json:"suspended,omitempty"`
	// RefreshToken is sealed.
	RefreshToken []byte `json:"refresh_token,omitempty"`
	// Offline is as in sso.Identity, and RevokedAt is when the provider first refused such a token.
	Offline   bool      `json:"offline,omitempty"`
	RevokedAt time.Time `json:"revoked_at,omitzero"`
}

func (s ssoRecord) is(issuer, subject string) bool {
	return subject != "" && s.Issuer == issuer && s.Subject == subject
}

// forgetRefusal also drops the token that was refused, whose next refusal would sign the user out again.
func (s *ssoRecord) forgetRefusal() {
	if !s.RevokedAt.IsZero() {
		s.RefreshToken, s.RevokedAt = nil, time.Time{}
	}
}

// inForce is the user as decisions see them.
func (r record) inForce() authz.User {
	user := r.User
	user.Disabled, user.Invited = user.Disabled || r.SSO.Suspended, r.invited()
	return user
}

// usesProvider is false for a user of a provider that the broker no longer has.
func (a *Accounts) usesProvider(r record) bool {
	return a.opts.Provider != nil && r.SSO.Issuer == a.opts.Provider.Issuer
}

func (a *Accounts) followsGroups(r record) bool { return r.SSO.Way == ByGroups && a.usesProvider(r) }

func (a *Accounts) withIdentity(who sso.Identity) record {
	return a.first(func(r record) bool { return r.SSO.is(who.Issuer, who.Subject) })
}

func bannedKey(issuer, subject string) string {
	return fmt.Sprintf("%s%x", bannedPrefix, sha256.Sum256(fmt.Appendf(nil, "%q %q", issuer, subject)))
}

// ban belongs in the transaction that removes the user.
func (s ssoRecord) ban(tx store.Tx) error {
	if s.Subject == "" {
		return nil
	}
	return store.SetJSON(tx, bannedKey(s.Issuer, s.Subject), now())
}

// recoverSSO lets a recovered user in while the provider is down. It removes a link that was made with the old
// password, since whoever had that may have made it.
func (r *record) recoverSSO() {
	if r.SSO.Way == ByLinking {
		r.SSO = ssoRecord{}
	} else if r.SSO.Way != "" {
		r.SSO.ConfirmedAt, r.SSO.GroupsRole, r.SSO.Suspended = now(), r.Role, false
		r.SSO.forgetRefusal()
	}
}

const otherWaysIn = "Ask an admin for an invitation, open its link, and accept it there. If you have a password " +
	"here, sign in with it, and link the provider under Account & Sessions."

var (
	errNotInvited = sso.Refuse("NO_GROUP", fault.Forbidden,
		"Your account at the provider belongs to no user of this broker. "+otherWaysIn)
	errNoGroup = sso.Refuse("NO_GROUP", fault.Forbidden,
		"Your account at the provider is in no group that may use this broker. "+otherWaysIn)
	// An invitation would not help them, since their identity has its user.
	errLeftGroups = sso.Refuse("NO_GROUP", fault.Forbidden,
		"Your account at the provider is in no group that may use this broker, so your user here is suspended. "+
			"Ask whoever manages the provider's groups.")
	errSuspended = fault.New(fault.Unauthorized,
		"This account is suspended until the single sign-on provider confirms it. Sign in through the provider.")
	errGroupsUnknown = sso.Refuse("NO_GROUP", fault.Forbidden,
		"The provider left your groups out, as some do when there are many. An admin must have it send only those "+
			"that this broker uses.")
	errLastAdmin = sso.Refuse("NO_GROUP", fault.Forbidden,
		`Your groups no longer make you an admin, but this broker has no other. On its host, "nexusd admin recover" `+
			"gives you a password, with which to make someone else an admin.")
	errRemoved = sso.Refuse("USER_REMOVED", fault.Forbidden,
		"An admin has removed you from this broker. Only a new invitation lets you in again.")
	errUserDisabled  = &sso.Refusal{Reason: "USER_DISABLED", Fault: errShutOut}
	errIdentityTaken = sso.Refuse(fault.Conflict, fault.Conflict,
		"That account at the provider already belongs to a user of this broker, so nothing was changed.")
	errRoleFollows = fault.At("role", fault.New(fault.Conflict,
		"This user's role follows their groups at the single sign-on provider. Change the groups there."))
)

// admit returns the id of the user whom the provider has vouched for, whom it may create. With an error, the id is
// that of the user who is refused, if there is one.
func (a *Accounts) admit(ctx context.Context, who sso.Identity, invitation string) (id string, err error) {
	err = a.exclusively(func() (err error) {
		id, err = a.tryAdmit(ctx, who, invitation)
		return err
	})
	return id, err
}

func (a *Accounts) tryAdmit(ctx context.Context, who sso.Identity, invitation string) (string, error) {
	r := a.withIdentity(who)
	switch {
	case invitation != "" && r.ID != "":
		return r.ID, errIdentityTaken
	case invitation != "":
		return a.joinByInvitation(who, invitation)
	case r.ID == "":
		return a.joinByGroups(ctx, who)
	case r.Disabled:
		return r.ID, errUserDisabled
	}
	if err := a.confirm(&r, who); err != nil {
		return r.ID, err
	}
	if err := a.saveSettled(r); err != nil {
		return r.ID, err
	}
	switch r = a.get(r.ID); {
	case r.SSO.Suspended:
		return r.ID, errLeftGroups
	case a.followsGroups(r) && r.Role != who.Role:
		return r.ID, errLastAdmin
	}
	return r.ID, nil
}

// confirm notes in r what the provider has just said.
func (a *Accounts) confirm(r *record, who sso.Identity) error {
	if r.SSO.Way == ByGroups && !who.GroupsKnown {
		return errGroupsUnknown
	}
	r.SSO.Issuer, r.SSO.Subject, r.SSO.GroupsRole, r.SSO.ConfirmedAt = who.Issuer, who.Subject, who.Role, now()
	r.SSO.forgetRefusal()
	if who.RefreshToken != "" && r.SSO.Way != ByLinking {
		r.SSO.RefreshToken, r.SSO.Offline = a.sealRefreshToken(*r, who.RefreshToken), who.Offline
	}
	return nil
}

func (a *Accounts) sealRefreshToken(r record, token string) []byte {
	return a.ssoSealer.Seal([]byte(token), r.key())
}

func (a *Accounts) joinByInvitation(who sso.Identity, secret string) (string, error) {
	info, err := a.LinkInfo(secret)
	if err != nil || !info.Invitation {
		return "", errLink
	}
	return a.join(a.get(info.ID), who, ByInvitation)
}

func (a *Accounts) joinByGroups(ctx context.Context, who sso.Identity) (string, error) {
	_, err := store.ReadJSON[time.Time](ctx, a.opts.Store, bannedKey(who.Issuer, who.Subject))
	switch {
	case err == nil:
		return "", errRemoved
	case !errors.Is(err, store.ErrNotFound):
		return "", err
	case !a.opts.Provider.MapsGroups():
		return "", errNotInvited
	case who.Role == "" && who.GroupsKnown:
		return "", errNoGroup
	}
	r := newRecord(a.freeName(who.Name))
	r.Role = who.Role
	return a.join(r, who, ByGroups)
}

func (a *Accounts) join(r record, who sso.Identity, way string) (string, error) {
	r.Joined, r.Links, r.SSO.Way = true, nil, way
	if err := a.confirm(&r, who); err != nil {
		return "", err
	}
	return r.ID, a.save(r, providerRecord(r, "user.join", " as "+string(r.Role)))
}

func providerRecord(r record, action, detail string) *audit.Record {
	return &audit.Record{
		Who:     "single sign-on",
		User:    r.Name,
		UserID:  r.ID,
		Action:  action,
		Subject: r.subject() + detail,
	}
}

// freeName makes a name that nobody has out of the provider's suggestion. It needs a.changing.
func (a *Accounts) freeName(suggested string) string {
	const longest = 40
	plain := []rune(strings.Trim(plainName(suggested), "-._"))
	for _, base := range []string{string(plain[:min(len(plain), longest)]), "user"} {
		name := base
		for n := 2; ; n++ {
			_, err := a.checkName("", name)
			if err == nil {
				return name
			} else if !fault.Is(err, fault.Conflict) {
				break
			}
			name = fmt.Sprint(base, "-", n)
		}
	}
	return "" // which save refuses
}

// linkProvider lets a user who has given their password also sign in as who.
func (a *Accounts) linkProvider(s *SignIn, who sso.Identity) error {
	return a.change(s.userID, new(s.AuditRecord("user.sso.link", "")), func(r *record) error {
		switch {
		case !s.Valid():
			return ErrSignedOut
		case a.usesProvider(*r):
			return fault.New(fault.Conflict, "This user already signs in through the provider.")
		case a.withIdentity(who).ID != "":
			return errIdentityTaken
		}
		r.SSO = ssoRecord{SSOInfo: SSOInfo{Way: ByLinking}}
		return a.confirm(r, who)
	})
}

// UnlinkProvider undoes a link, and ends the user's other sign-ins, which may have come through it.
func (a *Accounts) UnlinkProvider(ctx context.Context, s *SignIn, password string) error {
	change, err := a.reauthorize(ctx, s, password, "user.sso.unlink")
	if err != nil {
		return err
	}
	return change(func(r *record) error {
		if r.SSO.Way != ByLinking {
			return fault.New(fault.Conflict, "Only a provider that you linked yourself can be unlinked.")
		}
		r.SSO = ssoRecord{}
		r.SignIns = slices.DeleteFunc(r.SignIns, func(other signInRecord) bool { return other.ID != s.ID })
		return nil
	})
}

// SSOAccount is what a user's own page says about single sign-on.
type SSOAccount struct {
	// Provider is its name, and Way is empty if the user does not sign in through it.
	Provider, Way string
	// Until is when the user is suspended unless the provider confirms them again, or zero for never.
	Until time.Time
	// Renews is set if the broker asks the provider by itself.
	Renews      bool
	HasPassword bool
}

// SSOAccount has no Provider while single sign-on is off.
func (a *Accounts) SSOAccount(userID string) SSOAccount {
	r := a.get(userID)
	account := SSOAccount{Provider: a.ProviderName(), HasPassword: r.hasPassword()}
	if a.usesProvider(r) {
		account.Way, account.Until = r.SSO.Way, a.confirmedUntil(r)
		account.Renews = r.SSO.RefreshToken != nil && r.SSO.RevokedAt.IsZero()
	}
	return account
}

// ProviderName is empty while single sign-on is off.
func (a *Accounts) ProviderName() string {
	if a.opts.Provider == nil {
		return ""
	}
	return a.opts.Provider.Name()
}
