package authn

import (
	"cmp"
	"context"
	"crypto/hmac"
	"encoding/hex"
	"errors"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/platform/keyring"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/internal/fault"
)

const (
	grantKeyPrefix = "grant/"
	grantIDPrefix  = "grant_"
	refreshPrefix  = "nxr_"

	grantIdleTimeout = 90 * 24 * time.Hour
	// saveUseInterval is how often a grant's last use is stored, which spares most calls a write.
	saveUseInterval = 10 * time.Minute
	// maxGrantTokens bounds a grant's access tokens.
	maxGrantTokens = 32
	// graceSteps is how finely a grant remembers when its refresh tokens were replaced, which bounds that memory.
	graceSteps = 120
)

// Why a refresh token is refused. After ErrReused its grant is revoked.
var (
	ErrNoGrant = errors.New("the refresh token is unknown, or its grant has ended")
	ErrReused  = errors.New("the refresh token was used before, so its grant is revoked")
)

// ErrNoSuchGrant is for an id that no grant has.
var ErrNoSuchGrant = fault.New(fault.NotFound, `No grant has that id. "nexusd grant list" shows them.`)

// Grant is the owner's consent to one OAuth client. The client chose its Name.
type Grant struct {
	Token
	ClientID    string `json:"client_id"`
	RedirectURI string `json:"redirect_uri"`
	// Resource is the path of the one endpoint that it opens. It names a node by its id.
	Resource string    `json:"resource"`
	LastUsed time.Time `json:"last_used"`
}

// ForOneServer reports whether the grant is for a single server's endpoint.
func (g Grant) ForOneServer() bool { return isOneServer(g.Resource) }

// Server returns the node and the server of a grant that is ForOneServer.
func (g Grant) Server() (nodeID, name string) {
	segments := strings.Split(g.Resource, "/") // of /nodes/NODE/SERVER/mcp
	name, _ = url.PathUnescape(segments[3])    // the broker has escaped it
	return segments[2], name
}

// IsGrantID tells a grant's id from that of any other credential.
func IsGrantID(id string) bool { return strings.HasPrefix(id, grantIDPrefix) }

type grantRecord struct {
	Grant
	// Family is the hash of the prefix that all its refresh tokens share, by which an old one is recognised.
	Family Hash `json:"family"`
	// Generation is the number of its newest refresh token.
	Generation uint64 `json:"generation"`
	// Replaced has the refresh tokens that are within their grace; Access has access tokens, with their expiry.
	Replaced []replacement `json:"replaced,omitempty"`
	Access   []datedHash   `json:"access"`
}

type datedHash struct {
	Hash Hash      `json:"hash"`
	Time time.Time `json:"time"`
}

// containsAfter reports whether the list has hash with a later time than after.
func containsAfter(list []datedHash, hash Hash, after time.Time) bool {
	return slices.ContainsFunc(list, func(h datedHash) bool { return h.Hash == hash && h.Time.After(after) })
}

// appendAfter returns a bounded copy of the list's entries that are later than after, and added.
func appendAfter(list []datedHash, added datedHash, after time.Time) []datedHash {
	newest := slices.Clone(list[max(len(list)-maxGrantTokens+1, 0):])
	return append(slices.DeleteFunc(newest, func(h datedHash) bool { return !h.Time.After(after) }), added)
}

// replacement is a refresh token with the time at which it was replaced. It also stands for the generations from First
// up to its own, which were replaced within the same step of the grace.
type replacement struct {
	datedHash
	First      uint64 `json:"first,omitempty"`
	Generation uint64 `json:"generation,omitempty"`
}

// withReplacement returns a copy of the list's entries that are within the grace, and of a token that is replaced now.
func withReplacement(list []replacement, hash Hash, generation uint64, grace time.Duration) []replacement {
	now, step := time.Now(), grace/graceSteps
	added := replacement{datedHash{hash, now}, generation, generation}
	list = slices.Clone(list[max(len(list)-2*graceSteps, 0):]) // it is shorter, unless the clock or the grace changed
	list = slices.DeleteFunc(list, func(old replacement) bool { return now.Sub(old.Time) >= grace })
	if last := len(list) - 1; last >= 0 && list[last].Generation+1 == generation &&
		list[last].Time.Truncate(step).Equal(now.Truncate(step)) {
		added.First, list = list[last].First, list[:last]
	}
	return append(list, added)
}

// TokenTTLs say how long a grant's tokens work.
type TokenTTLs struct {
	Access time.Duration
	// Grace is how long a refresh token still works once it has been replaced, for processes that share it.
	Grace time.Duration
}

// Issued is a grant with its newest tokens.
type Issued struct {
	Grant
	AccessToken, RefreshToken string
}

// Grants lists those that are valid, the newest first.
func (r *Registry) Grants() []Grant {
	r.mu.RLock()
	defer r.mu.RUnlock()
	grants := []Grant{}
	for _, c := range r.byID {
		if c.isGrant() && !c.expired() {
			grant := c.describe()
			grant.LastUsed = c.usedAt()
			grants = append(grants, grant)
		}
	}
	slices.SortFunc(grants, func(a, b Grant) int {
		return cmp.Or(b.CreatedAt.Compare(a.CreatedAt), cmp.Compare(a.ID, b.ID))
	})
	return grants
}

// useAccessToken reports whether hash is that of a valid access token of the grant, and notes the use.
func (r *Registry) useAccessToken(c *credential, hash Hash) bool {
	now := time.Now()
	r.mu.RLock()
	valid := !c.expired() && containsAfter(c.Access, hash, now)
	saveDue := now.Sub(c.LastUsed) > saveUseInterval
	r.mu.RUnlock()
	if !valid {
		return false
	}
	if c.used.Store(now.Unix()); saveDue {
		r.useIsDue.Store(true)
	}
	return true
}

// useIsDue reports whether a grant's last use is to be stored. It needs one of the Registry's locks.
func (c *credential) useIsDue() bool {
	return c.isGrant() && c.usedAt().Sub(c.LastUsed) >= saveUseInterval
}

// A Claim runs in the transaction that creates a grant, and may refuse it.
type Claim func(tx store.Tx, grantID string) error

// CreateGrant gives grant its id and its first tokens. It also deletes the grants that have expired. claim may be nil.
func (r *Registry) CreateGrant(grant Grant, ttls TokenTTLs, claim Claim) (Issued, error) {
	return changed(r, func() (Issued, error) { return r.createGrant(grant, ttls, claim) })
}

func (r *Registry) createGrant(grant Grant, ttls TokenTTLs, claim Claim) (Issued, error) {
	for _, old := range r.byID {
		if old.isGrant() && old.expired() {
			if err := r.remove(old, r.unaudited); err != nil {
				return Issued{}, err
			}
		}
	}
	grant.ID = NewID(grantIDPrefix)
	grant.UserID = cmp.Or(grant.UserID, authz.FirstUser)
	if _, known := r.User(grant.UserID); !known { // removed just now, which would leave the grant behind
		return Issued{}, ErrNoGrant
	}
	if err := r.checkRoom(grant.UserID, grant.ScopeSpec, true); err != nil {
		return Issued{}, err
	}
	grant.CreatedAt = time.Now().UTC().Truncate(time.Second)
	family, familyHash := NewSecret(refreshPrefix)
	grant.stampTools()
	c := r.newCredential(record{grantRecord: grantRecord{Grant: grant, Family: familyHash}})
	return r.issue(c, c.record, family, ttls, func(write func(store.Tx) error) error {
		return r.audit.Commit(c.principal.AuditRecord("grant.create", grant.Resource), func(tx store.Tx) (err error) {
			if claim != nil {
				err = claim(tx, grant.ID)
			}
			return cmp.Or(err, write(tx))
		})
	})
}

// issue saves next with a new access token, and returns that with the refresh token of next's generation.
func (r *Registry) issue(c *credential, next record, family string, ttls TokenTTLs, by store.Updater) (Issued, error) {
	secret, hash := NewSecret("nxa_")
	now := time.Now()
	next.Access = appendAfter(next.Access, datedHash{hash, now.Add(ttls.Access)}, now)
	c.used.Store(now.Unix())
	return Issued{next.Grant, secret, r.refreshToken(family, next.Generation)}, r.save(c, next, by)
}

// refreshToken is computed, so that it can be given again although none is stored, and
// so that a broker restored from a backup recognises those that it issued later.
func (r *Registry) refreshToken(family string, generation uint64) string {
	numbered := family + "." + strconv.FormatUint(generation, 10) + "_"
	return numbered + hex.EncodeToString(keyring.Sign(r.refreshKey, numbered)[:24])
}

// grantOf takes an access token or a refresh token. It needs r.changing.
func (r *Registry) grantOf(clientID, token string) *credential {
	family, _, _ := strings.Cut(token, ".")
	if c := r.byHash[HashOf(family)]; c != nil && c.isGrant() && c.ClientID == clientID {
		return c
	}
	return nil
}

// Refresh replaces a refresh token, and issues an access token. check may refuse first.
func (r *Registry) Refresh(clientID, refresh string, ttls TokenTTLs, check func(Grant) error) (Issued, error) {
	return changed(r, func() (Issued, error) { return r.refresh(clientID, refresh, ttls, check) })
}

func (r *Registry) refresh(clientID, refresh string, ttls TokenTTLs, check func(Grant) error) (Issued, error) {
	c := r.grantOf(clientID, refresh)
	if c == nil || c.expired() || c.principal.revoked() || !strings.HasPrefix(refresh, refreshPrefix) {
		return Issued{}, ErrNoGrant
	}
	if err := check(c.Grant); err != nil {
		return Issued{}, err
	}
	next := c.record
	family, rest, _ := strings.Cut(refresh, ".")
	number, _, _ := strings.Cut(rest, "_")
	generation, _ := strconv.ParseUint(number, 10, 64) // a bad one fails the comparison
	hash := HashOf(refresh)
	ours := hmac.Equal([]byte(refresh), []byte(r.refreshToken(family, generation)))
	inGrace := func(old replacement) bool {
		return time.Since(old.Time) < ttls.Grace &&
			(old.Hash == hash || ours && old.First <= generation && generation < old.Generation)
	}
	if ours && generation >= next.Generation {
		next.Generation = generation + 1
		next.Replaced = withReplacement(next.Replaced, hash, generation, ttls.Grace)
	} else if !slices.ContainsFunc(next.Replaced, inGrace) {
		return Issued{}, cmp.Or(r.revokeAsClient(c, "an old refresh token was used"), ErrReused)
	}
	return r.issue(c, next, family, ttls, r.unaudited)
}

// EditGrant is EditToken for a grant.
func (r *Registry) EditGrant(by *Principal, id string, edit Edit) (Grant, error) {
	return changed(r, func() (Grant, error) {
		if c := r.byID[id]; c != nil && c.isGrant() && !c.expired() {
			err := r.edit(c, edit, r.audited(by, "grant.edit", c))
			return c.describe(), err
		}
		return Grant{}, ErrNoSuchGrant
	})
}

// RevokeGrant ends a grant, with its tokens, its open calls and its download links.
func (r *Registry) RevokeGrant(by *Principal, id string) (Grant, error) {
	return changed(r, func() (Grant, error) {
		if c := r.byID[id]; c != nil && c.isGrant() {
			return c.describe(), r.remove(c, r.audited(by, "grant.revoke", c))
		}
		return Grant{}, ErrNoSuchGrant
	})
}

// RevokeMisused ends a grant, if it still exists, for something that its client did.
func (r *Registry) RevokeMisused(id, why string) error {
	return r.revokeFound(func() *credential { return r.byID[id] }, why)
}

// RevokeByToken revokes the grant of a client's token, if there is one.
func (r *Registry) RevokeByToken(clientID, token string) error {
	return r.revokeFound(func() *credential { return r.grantOf(clientID, token) }, "by its client")
}

// revokeFound succeeds if there is no such grant, so it must not miss one that another broker has only just made.
func (r *Registry) revokeFound(find func() *credential, why string) error {
	r.changing.Lock()
	unknown := find() == nil
	r.changing.Unlock()
	if unknown {
		if err := r.cluster.CatchUp(context.Background()); err != nil {
			return err
		}
	}
	return r.change(func() error { return r.revokeAsClient(find(), why) })
}

func (r *Registry) revokeAsClient(c *credential, why string) error {
	if c == nil || !c.isGrant() {
		return nil
	}
	return r.remove(c, r.audit.Updater(c.principal.AuditRecord("grant.revoke", why)))
}
