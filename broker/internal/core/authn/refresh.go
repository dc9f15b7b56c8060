package authn

import (
	"cmp"
	"crypto/hmac"
	"encoding/hex"
	"errors"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/nexusd/nexusd/broker/internal/platform/keyring"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
)

// kept bounds a grant's access tokens, and its refresh tokens that are within their grace.
const kept = 32

// Why a refresh token is refused. After ErrReused its grant is revoked.
var (
	ErrNoGrant = errors.New("the refresh token is unknown, or its grant has ended")
	ErrReused  = errors.New("the refresh token was used before, so its grant is revoked")
)

// TokenTTLs are those of a grant's tokens.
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

// CreateGrant gives grant its id and its first tokens.
func (r *Registry) CreateGrant(grant Grant, ttls TokenTTLs) (Issued, error) {
	r.changing.Lock()
	defer r.changing.Unlock()
	for _, old := range slices.Collect(maps.Values(r.grants)) {
		if old.ended() {
			if _, err := r.dropGrant(old, store.Detached(r.store)); err != nil {
				return Issued{}, err
			}
		}
	}
	grant.ID, grant.CreatedAt = NewID(grantIDPrefix), time.Now().UTC().Truncate(time.Second)
	family, familyHash := NewSecret("nxr_")
	record := grantRecord{Grant: grant, Family: familyHash}
	g := newLiveGrant(record)
	return r.issue(g, record, family, ttls, r.audit.Updater(g.principal.AuditRecord("grant.create", grant.Resource)))
}

// issue gives out the refresh token of next's generation.
func (r *Registry) issue(
	g *liveGrant, next grantRecord, family string, ttls TokenTTLs, save store.Updater,
) (Issued, error) {
	secret, hash := NewSecret("nxa_")
	now := time.Now()
	next.Access = append(newest(next.Access, now), datedHash{hash, now.Add(ttls.Access)})
	g.used.Store(now.Unix())
	return Issued{next.Grant, secret, r.refreshToken(family, next.Generation)}, r.saveGrant(g, next, save)
}

// newest returns a copy of those after a time, with room for one more.
func newest(all []datedHash, after time.Time) []datedHash {
	return slices.DeleteFunc(slices.Clone(all[max(len(all)-kept+1, 0):]), func(h datedHash) bool {
		return !h.Time.After(after)
	})
}

// refreshToken is computed, so that it can be given again although none is stored, and
// so that a broker restored from a backup recognises those that it issued later.
func (r *Registry) refreshToken(family string, generation uint64) string {
	numbered := family + "." + strconv.FormatUint(generation, 10) + "_"
	return numbered + hex.EncodeToString(keyring.Sign(r.refreshKey, numbered)[:24])
}

// parseRefresh reports whether this broker issued refresh.
func (r *Registry) parseRefresh(refresh string) (family string, generation uint64, ours bool) {
	family, rest, _ := strings.Cut(refresh, ".")
	number, _, _ := strings.Cut(rest, "_")
	generation, _ = strconv.ParseUint(number, 10, 64) // a bad one fails the comparison
	return family, generation, hmac.Equal([]byte(refresh), []byte(r.refreshToken(family, generation)))
}

// grantOf needs Registry.changing. It takes either kind of token.
func (r *Registry) grantOf(clientID, token string) *liveGrant {
	family, _, _ := strings.Cut(token, ".")
	if g := r.grantsByHash[HashOf(family)]; g != nil && g.record.ClientID == clientID {
		return g
	}
	return nil
}

// Refresh replaces a refresh token, and issues an access token. check may refuse first.
func (r *Registry) Refresh(clientID, refresh string, ttls TokenTTLs, check func(Grant) error) (Issued, error) {
	r.changing.Lock()
	defer r.changing.Unlock()
	g := r.grantOf(clientID, refresh)
	if g == nil || g.ended() || !strings.HasPrefix(refresh, "nxr_") {
		return Issued{}, ErrNoGrant
	}
	if err := check(g.record.Grant); err != nil {
		return Issued{}, err
	}
	next, hash, since := g.record, HashOf(refresh), time.Now().Add(-ttls.Grace)
	family, generation, ours := r.parseRefresh(refresh)
	if ours && generation >= next.Generation {
		next.Generation, next.Replaced = generation+1, append(newest(next.Replaced, since), datedHash{hash, time.Now()})
		return r.issue(g, next, family, ttls, store.Detached(r.store))
	}
	if slices.ContainsFunc(next.Replaced, func(h datedHash) bool { return h.Hash == hash && h.Time.After(since) }) {
		return r.issue(g, next, family, ttls, store.Detached(r.store))
	}
	return Issued{}, cmp.Or(r.revokeAsClient(g, "an old refresh token was used"), ErrReused)
}

// RevokeByToken revokes the grant of a client's token, if there is one.
func (r *Registry) RevokeByToken(clientID, token string) error {
	r.changing.Lock()
	defer r.changing.Unlock()
	if g := r.grantOf(clientID, token); g != nil {
		return r.revokeAsClient(g, "by its client")
	}
	return nil
}
