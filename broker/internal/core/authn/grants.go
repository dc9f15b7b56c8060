package authn

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/internal/fault"
)

const (
	grantKeyPrefix, grantIDPrefix = "grant/", "grant_"
	// idleGrant is how long a grant lasts without being used.
	idleGrant = 90 * 24 * time.Hour
	// usedEvery spares most calls a write.
	usedEvery = 10 * time.Minute
)

// Grant is the owner's consent to one OAuth client. Its Name is the client's own word.
type Grant struct {
	Token
	ClientID    string `json:"client_id"`
	RedirectURI string `json:"redirect_uri"`
	// Resource is the path of the one endpoint that it opens. It names a node by its id.
	Resource string    `json:"resource"`
	LastUsed time.Time `json:"last_used"`
}

// IsGrantID tells a grant's id from that of any other credential.
func IsGrantID(id string) bool { return strings.HasPrefix(id, grantIDPrefix) }

type datedHash struct {
	Hash Hash      `json:"hash"`
	Time time.Time `json:"time"`
}

type grantRecord struct {
	Grant
	// Family is the part that all its refresh tokens share, by which an old one is recognised.
	Family Hash `json:"family"`
	// Generation is the number of its newest refresh token.
	Generation uint64 `json:"generation"`
	// Replaced has recent refresh tokens, with when; Access has access tokens, with their expiry.
	Replaced []datedHash `json:"replaced,omitempty"`
	Access   []datedHash `json:"access"`
}

type liveGrant struct {
	record    grantRecord // guarded by Registry.mu; changed also under Registry.changing
	principal *Principal
	revoke    context.CancelFunc
	used      atomic.Int64 // in Unix seconds
}

func (g *liveGrant) lastUsed() time.Time { return time.Unix(g.used.Load(), 0).UTC() }

func (g *liveGrant) ended() bool {
	return g.principal.expired() || time.Since(g.lastUsed()) > idleGrant
}

func newLiveGrant(record grantRecord) *liveGrant {
	g := &liveGrant{}
	g.principal, g.revoke = newTokenPrincipal(record.Token, record.Resource)
	g.used.Store(record.LastUsed.Unix())
	return g
}

// indexGrant makes next the grant's record; the zero record removes it.
func (r *Registry) indexGrant(g *liveGrant, next grantRecord) {
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.grants, g.record.ID)
	delete(r.grantsByHash, g.record.Family)
	for _, token := range g.record.Access {
		delete(r.grantsByHash, token.Hash)
	}
	g.record = next
	if next.ID == "" {
		return
	}
	r.grants[next.ID], r.grantsByHash[next.Family] = g, g
	for _, token := range next.Access {
		r.grantsByHash[token.Hash] = g
	}
}

// saveGrant needs Registry.changing. update is the store's, or for a management change the audit log's.
func (r *Registry) saveGrant(g *liveGrant, next grantRecord, update store.Updater) error {
	next.LastUsed = g.lastUsed()
	err := update(func(tx store.Tx) error { return store.SetJSON(tx, grantKeyPrefix+next.ID, next) })
	if err == nil {
		r.indexGrant(g, next)
	}
	return err
}

// authenticateGrant returns nil if hash is not that of an access token that holds.
func (r *Registry) authenticateGrant(hash Hash) *Principal {
	r.mu.RLock()
	g, now := r.grantsByHash[hash], time.Now()
	holds := g != nil && !g.ended() && slices.ContainsFunc(g.record.Access, func(t datedHash) bool {
		return t.Hash == hash && now.Before(t.Time)
	})
	stale := holds && now.Sub(g.record.LastUsed) > usedEvery
	r.mu.RUnlock()
	if !holds {
		return nil
	}
	// The time is stored once in a while, and a failure to is no reason to refuse the call.
	if before := g.used.Swap(now.Unix()); stale && before != now.Unix() && r.changing.TryLock() {
		defer r.changing.Unlock()
		if g.record.ID != "" {
			_ = r.saveGrant(g, g.record, store.Detached(r.store))
		}
	}
	return g.principal
}

// Grants lists those that hold, the newest first.
func (r *Registry) Grants() []Grant {
	r.mu.RLock()
	defer r.mu.RUnlock()
	grants := []Grant{}
	for _, g := range r.grants {
		if grant := g.record.Grant; !g.ended() {
			grant.LastUsed = g.lastUsed()
			grants = append(grants, grant)
		}
	}
	slices.SortFunc(grants, func(a, b Grant) int {
		return cmp.Or(b.CreatedAt.Compare(a.CreatedAt), cmp.Compare(a.ID, b.ID))
	})
	return grants
}

var errNoSuchGrant = fault.New(fault.NotFound, `No grant has that id. "nexusd grant list" shows them.`)

// RevokeGrant ends a grant, with its tokens, its open calls and its download links.
func (r *Registry) RevokeGrant(by *Principal, id string) (Grant, error) {
	r.changing.Lock()
	defer r.changing.Unlock()
	if g := r.grants[id]; g != nil {
		return r.dropGrant(g, r.audit.Updater(by.AuditRecord("grant.revoke", g.record.Name+" "+id)))
	}
	return Grant{}, errNoSuchGrant
}

// RevokeMisused ends a grant, if it still holds, for something that its client did.
func (r *Registry) RevokeMisused(id, why string) error {
	r.changing.Lock()
	defer r.changing.Unlock()
	if g := r.grants[id]; g != nil {
		return r.revokeAsClient(g, why)
	}
	return nil
}

func (r *Registry) revokeAsClient(g *liveGrant, why string) error {
	_, err := r.dropGrant(g, r.audit.Updater(g.principal.AuditRecord("grant.revoke", why)))
	return err
}

func (r *Registry) dropGrant(g *liveGrant, update store.Updater) (Grant, error) {
	grant := g.record.Grant
	if err := update(func(tx store.Tx) error { return tx.Delete(grantKeyPrefix + grant.ID) }); err != nil {
		return grant, err
	}
	r.indexGrant(g, grantRecord{})
	g.revoke()
	return grant, nil
}
