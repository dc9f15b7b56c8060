package user

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/internal/fault"
)

const (
	// InvitationTTL is how long an invitation works.
	InvitationTTL = 7 * 24 * time.Hour

	removalPrefix = "user-removal/"
)

// An Edit changes a copy of a user. No other change of any user runs meanwhile.
type Edit func(*authz.User) error

func (r *record) edit(edit Edit) error {
	tools := r.Reach.Tools
	err := edit(&r.User)
	if !slices.Equal(r.Reach.Tools, tools) {
		r.Reach.ToolsSetAt = time.Time{}
		if len(r.Reach.Tools) > 0 {
			r.Reach.ToolsSetAt = time.Now().UTC()
		}
	}
	return err
}

// newRecord is a member who reaches nothing. save checks the name.
func newRecord(name string) record {
	id := authn.NewID(authn.UserIDPrefix)
	return record{User: authz.User{ID: id, Name: strings.TrimSpace(name), Role: authz.Member, CreatedAt: now()}}
}

func (r record) subject() string { return r.Name + " " + r.ID }

// Invite adds a user, and returns the link on which they choose a password. For a user who has not joined yet, it
// replaces the link.
func (a *Accounts) Invite(by *authn.Principal, name string, edit Edit) (info Info, created Link, err error) {
	err = a.exclusively(func() (err error) {
		info, created, err = a.invite(by, name, edit)
		return err
	})
	return info, created, err
}

func (a *Accounts) invite(by *authn.Principal, name string, edit Edit) (Info, Link, error) {
	next := a.named(name)
	switch {
	case next.ID == "":
		next = newRecord(name)
	case !next.invited():
		return Info{}, Link{}, fault.At("name", fault.New(fault.Conflict, "A user is already named %q. If they cannot "+
			`sign in, run "nexusd admin recover --user NAME" on the broker's host.`, next.Name))
	case next.Disabled:
		return Info{}, Link{}, errDisabled(next)
	}
	if err := next.edit(edit); err != nil {
		return Info{}, Link{}, err
	}
	next.Links = nil
	invitation := link{Invitation: true}
	if actor := by.Actor(); !actor.OnHost {
		invitation.InvitedBy = actor.User.ID
	}
	created := a.addLink(&next, invitation, InvitationTTL)
	if err := a.save(next, new(by.AuditRecord("user.invite", next.subject()+" as "+string(next.Role)))); err != nil {
		return Info{}, Link{}, err
	}
	return a.describe(next), created, nil
}

// withdrawInvitations ends the open invitations of an admin who is about to be none, and who could otherwise come back
// through one. It needs a.changing.
func (a *Accounts) withdrawInvitations(before, next record) error {
	if !before.administers() || next.administers() {
		return nil
	}
	theirs := func(l link) bool { return l.InvitedBy == before.ID }
	for _, invited := range a.where(func(r record) bool { return slices.ContainsFunc(r.Links, theirs) }) {
		invited.Links = slices.DeleteFunc(slices.Clone(invited.Links), theirs)
		if err := a.save(invited, nil); err != nil {
			return err
		}
	}
	return nil
}

func errDisabled(r record) error {
	return fault.New(fault.Conflict, `%q is disabled. "nexusd user enable NAME" undoes that.`, r.Name)
}

// Edit renames, disables or enables a user, or changes their role or reach. When it returns, all work that the user may
// no longer do is cancelled. Disabling also ends their sign-ins.
func (a *Accounts) Edit(by *authn.Principal, id string, edit Edit) (Info, error) {
	audited := by.AuditRecord("user.edit", "")
	err := a.change(id, &audited, func(r *record) error {
		before := r.User
		audited.Subject = r.subject()
		err := r.edit(edit)
		if err == nil && r.Role != before.Role && a.followsGroups(*r) {
			return errRoleFollows
		}
		audited.Subject += describeChange(before, r.User)
		if r.Disabled && !before.Disabled {
			audited.Action = "user.disable"
		} else if before.Disabled && !r.Disabled {
			audited.Action = "user.enable"
		}
		return err
	})
	return a.describe(a.get(id)), err
}

func describeChange(before, after authz.User) (text string) {
	if after.Name != before.Name {
		text += ", renamed to " + strings.TrimSpace(after.Name)
	}
	if after.Role != before.Role {
		text += fmt.Sprintf(", from %s to %s", before.Role, after.Role)
	}
	if !reflect.DeepEqual(after.Reach, before.Reach) {
		text += ", reach changed"
	}
	return text
}

// Removal is a user who is gone, and whose nodes and private data may still have to go.
type Removal struct {
	UserID string `json:"user_id"`
	// HeirID is the admin who gets their shared nodes.
	HeirID string `json:"heir_id"`
}

// Remove deletes a user with their sign-ins, tokens and grants, in one transaction. That leaves a Removal, for
// FinishRemovals. allowed runs while no other change of any user does.
func (a *Accounts) Remove(by *authn.Principal, id string, allowed func() error) error {
	return a.exclusively(func() error { return a.remove(by, id, allowed) })
}

func (a *Accounts) remove(by *authn.Principal, id string, allowed func() error) error {
	r := a.get(id)
	if r.ID == "" {
		return ErrUnknown
	}
	if err := allowed(); err != nil {
		return err
	}
	if err := a.keepAnAdmin(r, record{}); err != nil {
		return err
	}
	if err := a.withdrawInvitations(r, record{}); err != nil {
		return err
	}
	removal, audited := Removal{id, a.heir(by.User().ID, id)}, by.AuditRecord("user.remove", r.subject())
	err := a.opts.Credentials.RemoveUser(id, func(deleteCredentials func(store.Tx) error) error {
		return a.opts.Audit.Commit(audited, func(tx store.Tx) error {
			tx.Raise(store.Vital)
			return errors.Join(
				deleteCredentials(tx), tx.Delete(r.key()), store.SetJSON(tx, removalPrefix+id, removal), r.SSO.ban(tx))
		})
	})
	if err == nil {
		a.forget(id)
	}
	return err
}

// heir is the wanted admin, or the oldest if that is no admin any more or is the user who leaves.
func (a *Accounts) heir(wanted, leaving string) string {
	if wanted != leaving && a.get(wanted).administers() {
		return wanted
	}
	return a.first(func(r record) bool { return r.ID != leaving && r.administers() }).ID
}

// FinishRemovals has finish delete what removed users have left. It offers each Removal again, also after a restart,
// until finish succeeds. In a cluster, one broker does so at a time.
func (a *Accounts) FinishRemovals(ctx context.Context, finish func(Removal) error) error {
	// One at a time, so that what passes to an heir who is being removed passes on again.
	a.finishing.Lock()
	defer a.finishing.Unlock()
	if removals, err := a.removals(ctx); len(removals) == 0 {
		return err
	}
	return a.opts.Cluster.Hold(ctx, "user removals", func(ctx context.Context) error {
		return a.finishRemovals(ctx, finish)
	})
}

func (a *Accounts) removals(ctx context.Context) (map[string]Removal, error) {
	return store.ReadAllJSON[Removal](ctx, a.opts.Store, removalPrefix)
}

func (a *Accounts) finishRemovals(ctx context.Context, finish func(Removal) error) error {
	removals, failed := a.removals(ctx)
	// finish must know of all that the users had, and of the last holder's work.
	if err := a.opts.Cluster.CatchUp(ctx); err != nil {
		return err
	}
	for _, removal := range removals {
		removal.HeirID = a.heir(removal.HeirID, removal.UserID)
		err := finish(removal)
		if err == nil {
			err = store.Detached(a.opts.Store)(func(tx store.Tx) error {
				return tx.Delete(removalPrefix + removal.UserID)
			})
		}
		failed = errors.Join(failed, err)
	}
	return failed
}
