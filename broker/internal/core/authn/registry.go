package authn

import (
	"cmp"
	"context"
	"encoding/hex"
	"errors"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/platform/cluster"
	"github.com/nexusd/nexusd/broker/internal/platform/keyring"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/internal/fault"
)

// LocalID is the id of the owner on the local socket.
const LocalID = "local"

// record is a token or a grant. The store has each kind with its own fields only.
type record struct {
	grantRecord
	// Hash is that of a token's secret. A grant has none.
	Hash Hash `json:"hash"`
}

func (r *record) isGrant() bool { return r.Family != "" }

// stored returns the record's key and value in the store.
func (r *record) stored() (key string, value any) {
	if r.isGrant() {
		return grantKeyPrefix + r.ID, r.grantRecord
	}
	return tokenKeyPrefix + r.ID, struct {
		Token
		Hash Hash `json:"hash"`
	}{r.Token, r.Hash}
}

func (r *record) write(tx store.Tx) error {
	key, value := r.stored()
	return store.SetJSON(tx, key, value)
}

// hashes returns those of the secrets that lead to the record.
func (r *record) hashes() []Hash {
	hashes := []Hash{cmp.Or(r.Hash, r.Family)}
	for _, token := range r.Access {
		hashes = append(hashes, token.Hash)
	}
	return hashes
}

// credential is a token or a grant in memory.
type credential struct {
	record    // replaced under both of the Registry's locks, so either allows a read
	principal *Principal
	revoke    context.CancelFunc
	used      atomic.Int64 // when a grant was last used, in Unix seconds
}

func (r *Registry) newCredential(stored record) *credential {
	c := &credential{record: stored}
	valid, revoke := context.WithCancel(context.Background())
	c.principal, c.revoke = NewPrincipal(valid, MCPToken, stored.ID, stored.Name, authz.Scope{}), revoke
	c.principal.Resource = stored.Resource
	c.principal.apply(stored.Token)
	r.Attach(c.principal, stored.Holder)
	if r.MakerLeft(stored.Holder) {
		revoke()
	}
	c.used.Store(stored.LastUsed.Unix())
	return c
}

func (c *credential) usedAt() time.Time { return time.Unix(c.used.Load(), 0).UTC() }

func (c *credential) expired() bool {
	return c.principal.expired() || c.isGrant() && time.Since(c.usedAt()) > grantIdleTimeout
}

// Registry holds the credentials of callers. Those of nodes are the fleet's.
type Registry struct {
	store   store.Store
	cluster *cluster.Cluster
	// unaudited commits the changes that need no audit record.
	unaudited store.Updater
	audit     *audit.Log
	local     *Principal
	api       *Principal // nil if there is no API token
	apiHash   Hash
	// refreshKey signs refresh tokens.
	refreshKey []byte
	registered sync.Map // from id to a *Principal that has no record here
	users      users
	counter    *counter
	// useIsDue is set while some grant's last use may have to be stored.
	useIsDue atomic.Bool

	changing sync.Mutex // held across a write to the store, so that readers never wait for the disk
	mu       sync.RWMutex
	byID     map[string]*credential
	byHash   map[Hash]*credential
}

// Open loads the tokens and grants in s. An empty apiToken closes the management API.
func Open(s store.Store, log *audit.Log, apiToken string) (*Registry, error) {
	return OpenShared(s, nil, log, apiToken)
}

// OpenShared is Open for a broker that may be a member of a cluster.
func OpenShared(s store.Store, members *cluster.Cluster, log *audit.Log, apiToken string) (*Registry, error) {
	ctx := context.Background()
	r := &Registry{
		store: s, cluster: members, unaudited: store.Detached(s), audit: log,
		refreshKey: s.Keyring().Key("refresh tokens"),
		local:      NewPrincipal(ctx, Owner, LocalID, "owner (local)", authz.FullScope()),
		byID:       map[string]*credential{}, byHash: map[Hash]*credential{},
		users: users{
			byID: map[string]authz.User{}, attached: map[string]map[*Principal]context.CancelFunc{},
		},
	}
	r.counter = &counter{store: s, cluster: members, exists: r.exists, byID: map[string]*meter{}}
	r.Register(r.local)
	if apiToken != "" {
		// With another token comes another id, which ends the old one's download links.
		id := "api_" + hex.EncodeToString(keyring.Sign(s.Keyring().Key("api token id"), apiToken)[:4])
		r.api = NewPrincipal(ctx, Owner, id, "owner (API)", authz.FullScope())
		r.apiHash = HashOf(apiToken)
		r.Register(r.api)
	}
	r.applyUser(authz.FirstUser, &authz.User{ID: authz.FirstUser, Name: "admin", Role: authz.Admin})
	return r, errors.Join(r.follow(), r.counter.open())
}

// index makes next the credential's record. With nil it removes the credential.
func (r *Registry) index(c *credential, next *record) {
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.byID, c.ID)
	for _, hash := range c.hashes() {
		delete(r.byHash, hash)
	}
	if next == nil {
		r.counter.forget(c.ID)
		return
	}
	c.record = *next
	r.byID[c.ID] = c
	for _, hash := range c.hashes() {
		r.byHash[hash] = c
	}
}

// save stores a credential's next record, and then puts it in force. It needs r.changing.
func (r *Registry) save(c *credential, next record, update store.Updater) error {
	next.LastUsed = c.usedAt()
	if err := update(next.write); err != nil {
		if r.byID[c.ID] != c { // it was new, and its user must not keep it
			c.revoke()
		}
		return err
	}
	r.index(c, &next)
	return nil
}

// remove revokes a credential, with its open calls and its download links. It needs r.changing.
func (r *Registry) remove(c *credential, update store.Updater) error {
	key, _ := c.stored()
	err := update(func(tx store.Tx) error { return errors.Join(tx.Delete(key), r.counter.erase(tx, c.ID)) })
	if err != nil {
		return err
	}
	r.index(c, nil)
	c.revoke()
	return nil
}

// audited commits a change to c together with its audit record.
func (r *Registry) audited(by *Principal, action string, c *credential) store.Updater {
	subject := c.Name + " " + c.ID
	if c.UserID != by.User().ID {
		subject += " of " + c.principal.User().Name
	}
	return r.audit.Updater(by.AuditRecord(action, subject))
}

// An Edit changes the scope and the expiry of a credential's copy. No other edit runs meanwhile.
type Edit func(scope *authz.ScopeSpec, expires *time.Time) error

// edit cancels, before it returns, the work that the credential no longer allows. It needs r.changing.
func (r *Registry) edit(c *credential, edit Edit, update store.Updater) error {
	next := c.record
	if err := edit(&next.ScopeSpec, &next.ExpiresAt); err != nil {
		return err
	}
	if err := r.checkSize(c.UserID, c.ScopeSpec, next.ScopeSpec); err != nil {
		return err
	}
	if !slices.Equal(next.Tools, c.Tools) {
		next.stampTools()
	}
	if !next.ExpiresAt.Equal(c.ExpiresAt) {
		next.ExpiresAt = next.ExpiresAt.UTC()
		if err := checkExpiry(next.ExpiresAt); err != nil {
			return err
		}
	}
	if next.ForOneServer() && (!slices.Equal(next.Nodes, c.Nodes) || len(next.Permissions) > 0) {
		return fault.New(fault.InvalidArgument,
			"This grant opens one server alone, so it takes no other nodes and no permissions.")
	}
	if err := r.save(c, next, update); err != nil {
		return err
	}
	c.principal.apply(next.Token)
	return nil
}

func checkExpiry(expires time.Time) error {
	if !expires.IsZero() && !expires.After(time.Now()) {
		return fault.New(fault.InvalidArgument, "The expiry, %s, is not in the future.", expires.Format(time.RFC3339))
	}
	return nil
}

// Local is the owner, at the data directory's socket.
func (r *Registry) Local() *Principal { return r.local }

// AuthenticateAPI returns the owner if secret is the API token.
func (r *Registry) AuthenticateAPI(secret string) (*Principal, error) {
	if r.api == nil || !r.apiHash.Matches(secret) {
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
	c := r.byHash[hash]
	isToken := c != nil && !c.isGrant()
	r.mu.RUnlock()
	switch {
	case c != nil && c.principal.revoked() && r.MakerLeft(Holder{c.principal.User().ID, c.principal.madeBy}):
		return nil, fault.New(fault.Unauthorized, "Whoever made this token is no longer an admin. Make a new one.")
	case c != nil && c.principal.revoked():
		return nil, fault.New(fault.Unauthorized, "The user of this credential is disabled. Ask an admin.")
	case isToken && c.principal.expired():
		return nil, fault.New(fault.Unauthorized, "This token has expired. Ask its user for a new one.")
	case isToken, c != nil && r.useAccessToken(c, hash):
		return c.principal, nil
	}
	return nil, fault.New(fault.Unauthorized,
		`This route needs a sign-in through OAuth, or an MCP token as "Authorization: Bearer TOKEN". `+
			`A user makes one with "nexusd token create NAME".`)
}

// Register lets Lookup find a principal that has no token, such as a plugin's own.
func (r *Registry) Register(p *Principal) {
	for id, other := range r.registered.Range {
		if other.(*Principal).revoked() {
			r.registered.CompareAndDelete(id, other)
		}
	}
	r.registered.Store(p.ID, p)
}

// Lookup returns the principal with this id if its credential is still valid.
func (r *Registry) Lookup(id string) (*Principal, bool) {
	if p, ok := r.registered.Load(id); ok && !p.(*Principal).revoked() {
		return p.(*Principal), true
	}
	r.mu.RLock()
	defer r.mu.RUnlock()
	if c := r.byID[id]; c != nil && !c.expired() && !c.principal.revoked() {
		return c.principal, true
	}
	return nil, false
}

// ShareOf is Principal.Share by id, also for a credential that has expired or whose user is disabled. gone is set for a
// token or a grant that has been deleted, and so never comes back.
func (r *Registry) ShareOf(id string) (share string, gone bool) {
	if p, ok := r.registered.Load(id); ok {
		return p.(*Principal).Share(), false
	}
	r.mu.RLock()
	defer r.mu.RUnlock()
	if c := r.byID[id]; c != nil {
		return c.principal.Share(), false
	}
	return id, strings.HasPrefix(id, tokenIDPrefix) || strings.HasPrefix(id, grantIDPrefix)
}
