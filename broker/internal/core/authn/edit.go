package authn

import (
	"slices"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/internal/fault"
)

// An Edit changes the scope and the expiry of a credential's copy. No other edit runs meanwhile.
type Edit func(scope *authz.ScopeSpec, expires *time.Time) error

func (e Edit) applyTo(token *Token) error {
	before := token.ExpiresAt
	if err := e(&token.ScopeSpec, &token.ExpiresAt); err != nil || token.ExpiresAt.Equal(before) {
		return err
	}
	token.ExpiresAt = token.ExpiresAt.UTC()
	return checkExpiry(token.ExpiresAt)
}

func checkExpiry(expires time.Time) error {
	if !expires.IsZero() && !expires.After(time.Now()) {
		return fault.New(fault.InvalidArgument, "The expiry, %s, is not in the future.", expires.Format(time.RFC3339))
	}
	return nil
}

// EditToken keeps the token's secret. When it returns, the work that the token no longer allows is cancelled.
func (r *Registry) EditToken(by *Principal, idOrName string, edit Edit) (Token, error) {
	r.changing.Lock()
	defer r.changing.Unlock()
	token := r.find(idOrName)
	if token == nil {
		return Token{}, errNoToken
	}
	next := token.tokenRecord
	if err := edit.applyTo(&next.Token); err != nil {
		return Token{}, err
	}
	err := r.audit.Commit(by.AuditRecord("token.edit", next.Name+" "+next.ID), func(tx store.Tx) error {
		return store.SetJSON(tx, tokenKeyPrefix+next.ID, next)
	})
	if err != nil {
		return Token{}, err
	}
	r.mu.Lock()
	token.tokenRecord = next
	r.mu.Unlock()
	token.principal.apply(next.Token)
	return next.Token, nil
}

// EditGrant is EditToken for a grant.
func (r *Registry) EditGrant(by *Principal, id string, edit Edit) (Grant, error) {
	r.changing.Lock()
	defer r.changing.Unlock()
	g := r.grants[id]
	if g == nil || g.ended() {
		return Grant{}, errNoSuchGrant
	}
	next := g.record
	if err := edit.applyTo(&next.Token); err != nil {
		return Grant{}, err
	}
	if next.ForOneServer() && (!slices.Equal(next.Nodes, g.record.Nodes) || len(next.Permissions) > 0) {
		return Grant{}, fault.New(fault.InvalidArgument,
			"This grant opens one server alone, so it takes no other nodes and no permissions.")
	}
	if err := r.saveGrant(g, next, r.audit.Updater(by.AuditRecord("grant.edit", next.Name+" "+id))); err != nil {
		return Grant{}, err
	}
	g.principal.apply(next.Token)
	return g.record.Grant, nil
}

// ForOneServer reports whether the grant is for a single server's endpoint.
func (g Grant) ForOneServer() bool { return isOneServer(g.Resource) }
