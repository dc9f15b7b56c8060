package user

import (
	"bytes"
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/rs/zerolog"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/broker/internal/core/sso"
)

// revokedGrace is how long a user has to sign in again after the provider refuses their offline token. Most often they
// were removed there, but such a token can also expire, or be lost with a response.
const revokedGrace = 24 * time.Hour

// confirmedUntil is zero for a user who needs no confirmation.
func (a *Accounts) confirmedUntil(r record) time.Time {
	if r.SSO.Way == "" || r.SSO.Way == ByLinking || r.hasPassword() && !a.usesProvider(r) {
		return time.Time{}
	}
	until := r.SSO.ConfirmedAt.Add(a.opts.SSOMaxAge)
	if sooner := r.SSO.RevokedAt.Add(revokedGrace); !r.SSO.RevokedAt.IsZero() && sooner.Before(until) {
		return sooner
	}
	return until
}

func (a *Accounts) lapsed(r record) bool {
	until := a.confirmedUntil(r)
	return !until.IsZero() && time.Now().After(until)
}

// settled returns r with the role and the suspension that follow from the provider's last answer and its age, and the
// audit record of that change, if it is one. The last admin stays as they are. It needs a.changing.
func (a *Accounts) settled(r record) (record, *audit.Record) {
	next, why := r, ", not confirmed within --oidc-max-age"
	if !r.SSO.RevokedAt.IsZero() {
		why = ", no sign-in since the provider refused their offline token"
	}
	next.SSO.Suspended = a.lapsed(r) || r.SSO.Suspended && !a.usesProvider(r)
	if a.followsGroups(r) && r.SSO.GroupsRole == "" {
		next.SSO.Suspended, why = true, ", in no mapped group"
	} else if a.followsGroups(r) {
		next.Role = r.SSO.GroupsRole
	}
	changed := describeChange(r.User, next.User)
	switch {
	case a.keepAnAdmin(r, next) != nil:
		return r, nil
	case next.SSO.Suspended && !r.SSO.Suspended:
		return next, providerRecord(r, "user.suspend", why+changed)
	case r.SSO.Suspended && !next.SSO.Suspended:
		return next, providerRecord(r, "user.resume", changed)
	case changed != "":
		return next, providerRecord(r, "user.edit", changed)
	}
	return r, nil
}

// saveSettled needs a.changing.
func (a *Accounts) saveSettled(r record) error { return a.save(a.settled(r)) }

// Settle suspends the users whom the provider has not confirmed in time, and makes the changes that had to wait for a
// second admin.
func (a *Accounts) Settle(log zerolog.Logger) {
	for _, r := range a.where(record.hasSSO) {
		err := a.exclusively(func() error {
			if next, audited := a.settled(a.get(r.ID)); audited != nil {
				return a.save(next, audited)
			}
			return nil
		})
		if err != nil {
			log.Error().Err(err).Str("user", r.Name).Msg("cannot apply what the sign-on provider said")
		}
	}
}

func (r record) hasSSO() bool { return r.SSO.Way != "" }

// KeepConfirmed asks the provider about each user who has a refresh token, and calls Settle, until ctx ends. One
// broker of a cluster does so, since a provider may end the session of a refresh token that it sees twice.
func (a *Accounts) KeepConfirmed(ctx context.Context, log zerolog.Logger) {
	if a.opts.Provider == nil && len(a.where(record.hasSSO)) == 0 {
		return
	}
	a.opts.Cluster.Lead(ctx, "single sign-on", func(ctx context.Context) { a.keepConfirmed(ctx, log) })
}

func (a *Accounts) keepConfirmed(ctx context.Context, log zerolog.Logger) {
	round, every := min(time.Minute, a.opts.SSOMaxAge/8), min(time.Hour, a.opts.SSOMaxAge/4)
	ticker := time.NewTicker(round)
	defer ticker.Stop()
	asked := map[string]time.Time{} // by user id
	for {
		maps.DeleteFunc(asked, func(id string, _ time.Time) bool { return a.get(id).ID == "" })
		due := a.where(func(r record) bool {
			return a.usesProvider(r) && r.SSO.RefreshToken != nil && !r.Disabled &&
				min(time.Since(r.SSO.ConfirmedAt), time.Since(asked[r.ID])) > every
		})
		slices.SortStableFunc(due, func(a, b record) int { return asked[a.ID].Compare(asked[b.ID]) })
		// A slow provider must not hold up Settle, so the rest wait for the next round.
		for start := time.Now(); len(due) > 0 && time.Since(start) < round && ctx.Err() == nil; due = due[1:] {
			// The last leader may have replaced the token just now. Nor could a new one be stored without the database.
			if a.opts.Cluster.CatchUp(ctx) != nil || a.opts.Cluster.Context().Err() != nil {
				break
			}
			asked[due[0].ID] = time.Now()
			if err := a.refresh(ctx, a.get(due[0].ID)); err != nil && ctx.Err() == nil {
				log.Warn().Err(err).Str("user", due[0].Name).Msg("the sign-on provider did not confirm a user")
			}
		}
		a.Settle(log)
		select {
		case <-ticker.C:
		case <-ctx.Done():
			return
		}
	}
}

// refresh acts on a refusal only of an offline token. For any other, providers answer alike for a removed person and
// for a session that has ended.
func (a *Accounts) refresh(ctx context.Context, asked record) error {
	token, err := a.ssoSealer.Open(asked.SSO.RefreshToken, asked.key())
	if err != nil {
		return err
	}
	who, failed := a.opts.Provider.Refresh(ctx, asked.SSO.Subject, string(token))
	return a.exclusively(func() error { return a.noteRefresh(asked, string(token), who, failed) })
}

// noteRefresh stores the provider's answer to a refresh with token. It needs a.changing.
func (a *Accounts) noteRefresh(asked record, token string, who sso.Identity, failed error) error {
	r := a.get(asked.ID)
	if !bytes.Equal(r.SSO.RefreshToken, asked.SSO.RefreshToken) { // they have signed in since, or are removed
		return nil
	}
	if failed == nil {
		who.Offline = r.SSO.Offline
		failed = a.confirm(&r, who)
	}
	switch {
	case failed == nil:
	case sso.IsInvalidGrant(failed) && a.lapsed(r):
		r.SSO.RefreshToken = nil
	case sso.IsInvalidGrant(failed) && r.SSO.Offline && r.SSO.RevokedAt.IsZero():
		r.SSO.RevokedAt, r.SignIns = now(), nil
		audited := providerRecord(r, "owner.sign_out", ", the provider refused their offline token")
		return errors.Join(failed, a.save(r, audited))
	case who.RefreshToken != "" && who.RefreshToken != token:
		r.SSO.RefreshToken = a.sealRefreshToken(r, who.RefreshToken)
	default:
		return failed
	}
	return errors.Join(failed, a.saveSettled(r))
}
