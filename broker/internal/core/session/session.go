// Package session keeps the state of legacy MCP clients: which sessions are valid, and what each has subscribed to.
// That state outlives the broker's process, and each Principal.Share has a fair part of it.
package session

import (
	"cmp"
	"context"
	"crypto/hmac"
	"crypto/rand"
	"encoding/base64"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/platform/cluster"
	"github.com/nexusd/nexusd/broker/internal/platform/keyring"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/internal/fair"
	"github.com/nexusd/nexusd/internal/mcp"
)

const (
	// maxCapability bounds what a session id carries of one of its client's capabilities.
	maxCapability = 256
	// maxCached is the fair limit on the sessions that are kept in memory.
	maxCached = 2048
)

var keptCapabilities = []string{"elicitation", "sampling", "roots", "extensions"}

// Session is what a client said in initialize. Its ID holds that, signed, so it costs no memory and survives a restart.
type Session struct {
	ID, Version string
	// Tag tells it from other sessions and says when it began. Unlike the ID, it grants nothing.
	Tag          string
	Caller       *authn.Principal
	Capabilities mcp.Raw
	listing      atomic.Pointer[Listing]
	// used is the value of Table.clock at its last request.
	used atomic.Uint64
	// share is the caller's at the time when it was cached.
	share string
}

// Listing is the tool list that a client last heard of. Digest is zero if that is not known.
type Listing struct {
	Digest uint64
	At     time.Time
}

// Listing returns the latest that this broker knows of.
func (s *Session) Listing() Listing {
	if known := s.listing.Load(); known != nil {
		return *known
	}
	return Listing{}
}

// SetListed notes that the client has just heard of the tool list with this digest.
func (s *Session) SetListed(digest uint64) { s.listing.Store(&Listing{digest, time.Now()}) }

// Learn takes another broker's Listing if that is the later one.
func (s *Session) Learn(other Listing) {
	if other.At.After(s.Listing().At) {
		s.listing.Store(&other)
	}
}

// Listing returns that of the session with this id, for another broker.
func (t *Table) Listing(id string) Listing {
	t.mu.RLock()
	defer t.mu.RUnlock()
	return cmp.Or(t.cached[id], &Session{}).Listing()
}

// beganAt returns the time in a tag, in Unix nanoseconds, or 0 if it has none.
func beganAt(tag string) int64 {
	_, digits, _ := strings.Cut(tag, "-")
	at, _ := strconv.ParseInt(digits, 36, 64)
	return at
}

// Table issues and verifies sessions.
type Table struct {
	key     []byte
	cluster *cluster.Cluster
	deleted *deletedSessions

	mu sync.RWMutex
	// cached has open sessions by id, and spares a request the signature check.
	cached map[string]*Session
	usage  fair.Usage
	clock  uint64 // rises whenever cached gets a session
}

// ShareOf is authn.Registry.ShareOf.
type ShareOf func(credential string) (share string, gone bool)

// Open loads the deleted sessions.
func Open(db store.Store, peers *cluster.Cluster, shareOf ShareOf) (*Table, error) {
	t := &Table{key: db.Keyring().Key("mcp sessions"), cluster: peers, cached: map[string]*Session{}}
	t.deleted = &deletedSessions{store: db, shareOf: shareOf, limit: maxDeleted, byCredential: map[string]*deletions{}}
	listInUse.Handle(peers, func(_ context.Context, credential string) ([]string, error) {
		return t.inUseHere(credential), nil
	})
	return t, db.Follow(store.Follower{Prefixes: []string{deletedKeyPrefix}, Load: t.deleted.load, Apply: t.apply})
}

// apply takes the deletions of other brokers.
func (t *Table) apply(tx store.Tx, keys []string) error {
	if err := t.deleted.apply(tx, keys); err != nil {
		return err
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	for id, open := range t.cached {
		if t.deleted.has(open.Caller.ID, open.Tag) {
			t.forget(id)
		}
	}
	return nil
}

func (t *Table) sign(caller *authn.Principal, body string) string {
	return base64.RawURLEncoding.EncodeToString(keyring.Sign(t.key, caller.ID+" "+body)[:18]) + "." + body
}

// Begin starts a session. It keeps only the capabilities that a server can use through the broker.
func (t *Table) Begin(caller *authn.Principal, version string, capabilities mcp.Object) *Session {
	var kept mcp.Object
	for _, m := range capabilities {
		if len(m.Value) <= maxCapability && slices.Contains(keptCapabilities, m.Name) {
			kept.Set(m.Name, m.Value)
		}
	}
	began := max(time.Now().UnixNano(), t.deleted.minStartTime(caller.ID))
	tag := rand.Text() + "-" + strconv.FormatInt(began, 36)
	begun := t.verify(caller, t.sign(caller, version+"."+tag+"."+base64.RawURLEncoding.EncodeToString(kept.JSON())))
	t.remember(begun)
	return begun
}

// Find returns nil unless the session is the caller's and has not ended.
func (t *Table) Find(caller *authn.Principal, id string) *Session {
	t.mu.RLock()
	cached, now := t.cached[id], t.clock
	t.mu.RUnlock()
	if cached != nil && cached.Caller == caller {
		cached.used.Store(now)
		return cached
	}
	if found := t.verify(caller, id); found != nil && t.remember(found) {
		return found
	}
	return nil
}

// verify returns nil unless this broker gave the id to the caller.
func (t *Table) verify(caller *authn.Principal, id string) *Session {
	_, body, _ := strings.Cut(id, ".")
	parts := strings.Split(body, ".")
	if len(parts) != 3 || !hmac.Equal([]byte(id), []byte(t.sign(caller, body))) {
		return nil
	}
	found := &Session{ID: id, Version: parts[0], Tag: parts[1], Caller: caller}
	if capabilities, _ := base64.RawURLEncoding.DecodeString(parts[2]); len(capabilities) > len("{}") {
		found.Capabilities = capabilities
	}
	return found
}

// remember caches a session, unless it has been deleted. It checks that under the lock, so that it cannot undo a
// Delete.
func (t *Table) remember(found *Session) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.deleted.has(found.Caller.ID, found.Tag) {
		return false
	}
	t.forget(found.ID)
	t.clock++
	found.used.Store(t.clock)
	t.cached[found.ID], found.share = found, found.Caller.Share()
	t.usage.Add(found.share, 1)
	for share, excess := range t.usage.Excess(maxCached) {
		all := t.lastUsedFirst(func(open *Session) bool { return open.share == share })
		for _, idle := range all[len(all)-int(trimCount(int64(len(all)), excess)):] {
			t.forget(idle.ID)
		}
	}
	return true
}

// forget needs mu.
func (t *Table) forget(id string) {
	if open := t.cached[id]; open != nil {
		delete(t.cached, id)
		t.usage.Release(open.share, 1)
	}
}

// lastUsedFirst needs mu.
func (t *Table) lastUsedFirst(chosen func(*Session) bool) (sessions []*Session) {
	for _, open := range t.cached {
		if chosen(open) {
			sessions = append(sessions, open)
		}
	}
	slices.SortFunc(sessions, func(a, b *Session) int { return cmp.Compare(b.used.Load(), a.used.Load()) })
	return sessions
}

const listInUse cluster.Method[string, []string] = "session/in-use"

// inUse lists a credential's open sessions, the last used of each broker first.
func (t *Table) inUse(credential string) (tags []string) {
	lists := [][]string{t.inUseHere(credential)}
	for _, answer := range listInUse.Gather(t.cluster.Context(), t.cluster, credential) {
		lists = append(lists, answer.Value)
	}
	for rank := 0; slices.ContainsFunc(lists, func(list []string) bool { return rank < len(list) }); rank++ {
		for _, list := range lists {
			if rank < len(list) {
				tags = append(tags, list[rank])
			}
		}
	}
	return tags
}

func (t *Table) inUseHere(credential string) (tags []string) {
	t.mu.RLock()
	defer t.mu.RUnlock()
	for _, open := range t.lastUsedFirst(func(open *Session) bool { return open.Caller.ID == credential }) {
		tags = append(tags, open.Tag)
	}
	return tags
}

// Delete ends a session for good. If that cannot be stored, it is still ended until the broker restarts.
func (t *Table) Delete(ended *Session) error {
	err := t.deleted.add(ended.Caller.ID, ended.Tag, t.inUse)
	t.mu.Lock()
	defer t.mu.Unlock()
	t.forget(ended.ID)
	return err
}
