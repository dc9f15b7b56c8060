package authn

import (
	"cmp"
	"context"
	"crypto/subtle"
	"encoding/hex"
	"errors"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/platform/keyring"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/internal/fault"
)

const (
	tokenKeyPrefix = "token/"
	tokenIDPrefix  = "token_"
)

// Token describes an MCP token, without its secret.
type Token struct {
	ID   string `json:"id"`
	Name string `json:"name"`
	authz.ScopeSpec
	CreatedAt time.Time `json:"created_at"`
	ExpiresAt time.Time `json:"expires_at,omitzero"`
}

type tokenRecord struct {
	Token
	Hash Hash `json:"hash"`
}

type liveToken struct {
	tokenRecord
	principal *Principal
	revoke    context.CancelFunc
}

// Registry holds the credentials of callers. Those of nodes are the fleet's.
type Registry struct {
	store   store.Store
	audit   *audit.Log
	local   *Principal
	api     *Principal // nil if there is no API token
	apiHash Hash
	// refreshKey signs refresh tokens.
	refreshKey []byte

	changing sync.Mutex // held across a write to the store, so that readers never wait for the disk
	mu       sync.RWMutex
	byID     map[string]*liveToken
	byHash   map[Hash]*liveToken
	// grantsByHash finds a grant by its refresh family or by any of its access tokens.
	grants       map[string]*liveGrant
	grantsByHash map[Hash]*liveGrant
	adopted      sync.Map // from id to *Principal
}

// Open loads the tokens and grants in s. An empty apiToken closes the management API.
func Open(s store.Store, log *audit.Log, apiToken string) (*Registry, error) {
	r := &Registry{
		store: s, audit: log, byID: map[string]*liveToken{}, byHash: map[Hash]*liveToken{},
		grants: map[string]*liveGrant{}, grantsByHash: map[Hash]*liveGrant{},
		refreshKey: s.Keyring().Key("refresh tokens"),
		local:      NewPrincipal(context.Background(), Owner, "local", "owner (local)", authz.FullScope()),
	}
	if apiToken != "" {
		// With another token comes another id, which ends the old one's download links.
		id := "api_" + hex.EncodeToString(keyring.Sign(s.Keyring().Key("api token id"), apiToken)[:4])
		r.api, r.apiHash = NewPrincipal(context.Background(), Owner, id, "owner (API)",
			authz.FullScope()), HashOf(apiToken)
	}
	return r, s.View(context.Background(), func(tx store.Tx) error {
		return errors.Join(
			store.EachJSON(tx, tokenKeyPrefix, func(_ string, record tokenRecord) error {
				r.add(record)
				return nil
			}),
			store.EachJSON(tx, grantKeyPrefix, func(_ string, record grantRecord) error {
				r.indexGrant(newLiveGrant(record), record)
				return nil
			}))
	})
}

// AuditRecord returns the record of an action of p's.
func (p *Principal) AuditRecord(action, subject string) audit.Record {
	return audit.Record{Who: p.Name, WhoID: p.ID, Action: action, Subject: subject}
}

func (r *Registry) add(record tokenRecord) {
	token := &liveToken{tokenRecord: record}
	token.principal, token.revoke = newTokenPrincipal(record.Token, "")
	r.mu.Lock()
	defer r.mu.Unlock()
	r.byID[record.ID], r.byHash[record.Hash] = token, token
}

// Local is the owner, at the data directory's socket.
func (r *Registry) Local() *Principal { return r.local }

// AuthenticateAPI returns the owner if secret is the API token.
func (r *Registry) AuthenticateAPI(secret string) (*Principal, error) {
	if r.api == nil || subtle.ConstantTimeCompare([]byte(HashOf(secret)), []byte(r.apiHash)) != 1 {
		return nil, fault.New(fault.Unauthorized,
			"This route needs the broker's NEXUS_AUTH_TOKEN as a bearer token, and is closed if none is set. "+
				"On the broker's host, the nexusd commands need no token.")
	}
	return r.api, nil
}

// AuthenticateMCP returns the principal of an MCP token, or of a grant's access token.
func (r *Registry) AuthenticateMCP(secret string) (*Principal, error) {
	hash := HashOf(secret)
	r.mu.RLock()
	token := r.byHash[hash]
	r.mu.RUnlock()
	if token == nil {
		if granted := r.authenticateGrant(hash); granted != nil {
			return granted, nil
		}
		return nil, fault.New(fault.Unauthorized,
			`This route needs a sign-in through OAuth, or an MCP token as "Authorization: Bearer TOKEN". The owner makes one with "nexusd token create NAME".`)
	}
	if token.principal.expired() {
		return nil, fault.New(fault.Unauthorized, "This token has expired. Ask the owner for a new one.")
	}
	return token.principal, nil
}

// Register lets Lookup find a principal that has no token, such as a plugin's own.
func (r *Registry) Register(p *Principal) {
	r.adopted.Range(func(id, other any) bool {
		if other.(*Principal).valid.Err() != nil {
			r.adopted.CompareAndDelete(id, other)
		}
		return true
	})
	r.adopted.Store(p.ID, p)
}

// Lookup returns the principal with this id if its credential still holds.
func (r *Registry) Lookup(id string) (*Principal, bool) {
	found, _ := r.adopted.Load(id)
	adopted, _ := found.(*Principal)
	for _, p := range []*Principal{r.local, r.api, adopted} {
		if p != nil && p.ID == id && p.valid.Err() == nil {
			return p, true
		}
	}
	r.mu.RLock()
	defer r.mu.RUnlock()
	if token := r.byID[id]; token != nil && !token.principal.expired() {
		return token.principal, true
	}
	if g := r.grants[id]; g != nil && !g.ended() {
		return g.principal, true
	}
	return nil, false
}

// Tokens lists the MCP tokens by name.
func (r *Registry) Tokens() []Token {
	r.mu.RLock()
	defer r.mu.RUnlock()
	tokens := make([]Token, 0, len(r.byID))
	for _, token := range r.byID {
		tokens = append(tokens, token.Token)
	}
	slices.SortFunc(tokens, func(a, b Token) int {
		return cmp.Compare(strings.ToLower(a.Name), strings.ToLower(b.Name))
	})
	return tokens
}

func (r *Registry) find(idOrName string) *liveToken {
	r.mu.RLock()
	defer r.mu.RUnlock()
	for _, token := range r.byID {
		if token.ID == idOrName || strings.EqualFold(token.Name, idOrName) {
			return token
		}
	}
	return nil
}

// Create makes an MCP token and returns its secret, for the only time. With a
// zero expires it lasts until it is revoked.
func (r *Registry) Create(by *Principal, name string, scope authz.ScopeSpec, expires time.Time) (Token, string, error) {
	name, err := CleanName(name, tokenIDPrefix)
	if err := cmp.Or(err, scope.Check(), checkExpiry(expires)); err != nil {
		return Token{}, "", err
	}
	r.changing.Lock()
	defer r.changing.Unlock()
	if r.find(name) != nil {
		return Token{}, "", fault.New(fault.Conflict,
			"A token is already named %q. Revoke it, or choose another name.", name)
	}
	secret, hash := NewSecret("nxm_")
	record := tokenRecord{
		Token{NewID(tokenIDPrefix), name, scope, time.Now().UTC().Truncate(time.Second), expires.UTC()}, hash,
	}
	err = r.audit.Commit(by.AuditRecord("token.create", name+" "+record.ID), func(tx store.Tx) error {
		return store.SetJSON(tx, tokenKeyPrefix+record.ID, record)
	})
	if err != nil {
		return Token{}, "", err
	}
	r.add(record)
	return record.Token, secret, nil
}

// errNoToken does not repeat the name: people paste the secret itself.
var errNoToken = fault.New(fault.NotFound, `No token has that id or name. "nexusd token list" shows them.`)

// Revoke ends a token, with its open calls and its download links.
func (r *Registry) Revoke(by *Principal, idOrName string) (Token, error) {
	r.changing.Lock()
	defer r.changing.Unlock()
	token := r.find(idOrName)
	if token == nil {
		return Token{}, errNoToken
	}
	err := r.audit.Commit(by.AuditRecord("token.revoke", token.Name+" "+token.ID), func(tx store.Tx) error {
		return tx.Delete(tokenKeyPrefix + token.ID)
	})
	if err != nil {
		return Token{}, err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.byID, token.ID)
	delete(r.byHash, token.Hash)
	token.revoke()
	return token.Token, nil
}
