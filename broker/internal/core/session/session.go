// Package session keeps the state of legacy MCP clients: which sessions are valid, and what each has subscribed to.
// That state outlives the broker's process, and each credential has a fair share of it.
package session

import (
	"cmp"
	"context"
	"crypto/hmac"
	"crypto/rand"
	"encoding/base64"
	"errors"
	"maps"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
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

	deletedKeyPrefix = "deleted/"
	// maxDeleted is the fair limit on deleted sessions that are listed one by one.
	maxDeleted = 4096
	// maxExempt bounds the sessions that a cutoff leaves open.
	maxExempt = 256
)

var keptCapabilities = []string{"elicitation", "sampling", "roots", "extensions"}

// Session is what a client said in initialize. Its ID holds that, signed, so it costs no memory and survives a restart.
type Session struct {
	ID, Version string
	// Tag tells it from other sessions and says when it began. Unlike the ID, it grants nothing.
	Tag          string
	Caller       *authn.Principal
	Capabilities mcp.Raw
	// Listed is the digest of the tool list that the client last heard of, or zero if that is not known.
	Listed atomic.Uint64
	// used is the value of Table.clock at its last request.
	used atomic.Uint64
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
	deleted *deletedSessions

	mu sync.RWMutex
	// cached has each credential's open sessions by id, and spares a request the signature check.
	cached map[string]map[string]*Session
	usage  fair.Usage
	clock  uint64 // rises whenever cached gets a session
}

// Open loads the deleted sessions.
func Open(db store.Store) (*Table, error) {
	t := &Table{key: db.Keyring().Key("mcp sessions"), cached: map[string]map[string]*Session{}}
	t.deleted = &deletedSessions{store: db, limit: maxDeleted, byCredential: map[string]*deletions{}}
	return t, db.View(context.Background(), t.deleted.load)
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
	cached, now := t.cached[caller.ID][id], t.clock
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
	credential := found.Caller.ID
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.deleted.has(credential, found.Tag) {
		return false
	}
	t.forget(credential, found.ID)
	if t.cached[credential] == nil {
		t.cached[credential] = map[string]*Session{}
	}
	t.clock++
	found.used.Store(t.clock)
	t.cached[credential][found.ID] = found
	t.usage.Add(credential, 1)
	for holder, excess := range t.usage.Excess(maxCached) {
		all := t.lastUsedFirst(holder)
		for _, idle := range all[len(all)-int(trimCount(int64(len(all)), excess)):] {
			t.forget(holder, idle.ID)
		}
	}
	return true
}

// forget needs mu.
func (t *Table) forget(credential, id string) {
	if t.cached[credential][id] == nil {
		return
	}
	delete(t.cached[credential], id)
	t.usage.Release(credential, 1)
	if len(t.cached[credential]) == 0 {
		delete(t.cached, credential)
	}
}

// lastUsedFirst needs mu.
func (t *Table) lastUsedFirst(credential string) []*Session {
	byUse := func(a, b *Session) int { return cmp.Compare(b.used.Load(), a.used.Load()) }
	return slices.SortedFunc(maps.Values(t.cached[credential]), byUse)
}

func (t *Table) inUse(credential string) (tags []string) {
	t.mu.RLock()
	defer t.mu.RUnlock()
	for _, open := range t.lastUsedFirst(credential) {
		tags = append(tags, open.Tag)
	}
	return tags
}

// Delete ends a session for good. If that cannot be stored, it is still ended until the broker restarts.
func (t *Table) Delete(ended *Session) error {
	err := t.deleted.add(ended.Caller.ID, ended.Tag, t.inUse)
	t.mu.Lock()
	defer t.mu.Unlock()
	t.forget(ended.Caller.ID, ended.ID)
	return err
}

// cutoff stands in for a credential's oldest deleted sessions. It ends all that began before it, unless they
// are exempt because they were in use. So no session comes back, and a forgotten one's client has to initialize again.
type cutoff struct {
	Before int64    `json:"before"`
	Exempt []string `json:"exempt,omitempty"`
}

// deletions are those of one credential.
type deletions struct {
	cutoff
	tags map[string]bool
}

// deletedSessions are stored, because a signed id would work again after a restart. Reading them touches no disk.
type deletedSessions struct {
	store store.Store
	limit int64

	changing     sync.Mutex // held across a write
	usage        fair.Usage // guarded by changing
	mu           sync.RWMutex
	byCredential map[string]*deletions
}

func deletedKey(credential, tag string) string { return deletedKeyPrefix + credential + "/" + tag }

func (d *deletedSessions) load(tx store.Tx) error {
	return tx.ScanKeys(deletedKeyPrefix, "", store.Ascending, func(key string) (_ bool, err error) {
		credential, tag, isSession := strings.Cut(strings.TrimPrefix(key, deletedKeyPrefix), "/")
		if isSession {
			d.mark(credential, tag)
		} else {
			d.of(credential).cutoff, err = store.GetJSON[cutoff](tx, key)
		}
		return true, err
	})
}

// of returns a credential's deletions. It needs changing and mu.
func (d *deletedSessions) of(credential string) *deletions {
	if d.byCredential[credential] == nil {
		d.byCredential[credential] = &deletions{tags: map[string]bool{}}
	}
	return d.byCredential[credential]
}

// mark needs changing.
func (d *deletedSessions) mark(credential, tag string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if own := d.of(credential); !own.tags[tag] {
		own.tags[tag] = true
		d.usage.Add(credential, 1)
	}
}

func (d *deletedSessions) has(credential, tag string) bool {
	d.mu.RLock()
	defer d.mu.RUnlock()
	own := d.byCredential[credential]
	return own != nil && (own.tags[tag] || beganAt(tag) < own.Before && !slices.Contains(own.Exempt, tag))
}

// minStartTime keeps a new session past the cutoff, even if the clock has been set back.
func (d *deletedSessions) minStartTime(credential string) int64 {
	d.mu.RLock()
	defer d.mu.RUnlock()
	return cmp.Or(d.byCredential[credential], &deletions{}).Before
}

// add takes effect in this process even if it fails. inUse lists a credential's open sessions, the last used first.
func (d *deletedSessions) add(credential, tag string, inUse func(credential string) []string) error {
	d.changing.Lock()
	defer d.changing.Unlock()
	d.mark(credential, tag)
	err := d.store.Update(context.Background(), func(tx store.Tx) error {
		tx.Raise(store.Routine)
		return tx.Set(deletedKey(credential, tag), []byte("{}"))
	})
	for holder, excess := range d.usage.Excess(d.limit) {
		err = errors.Join(err, d.advanceCutoff(holder, trimCount(d.usage.Held(holder), excess), inUse(holder)))
	}
	return err
}

// trimCount adds to an excess, so that the next trim is not due at once.
func trimCount(held, excess int64) int64 { return max(excess, held/4) }

// advanceCutoff replaces a credential's oldest count deletions by its cutoff. It needs changing.
func (d *deletedSessions) advanceCutoff(credential string, count int64, inUse []string) error {
	own := d.byCredential[credential]
	byStart := func(a, b string) int { return cmp.Compare(beganAt(a), beganAt(b)) }
	oldest := slices.SortedFunc(maps.Keys(own.tags), byStart)[:count]
	next := cutoff{Before: max(own.Before, beganAt(oldest[count-1])+1)}
	for _, tag := range slices.Concat(inUse, own.Exempt) {
		isOpen := beganAt(tag) < next.Before && !d.has(credential, tag)
		if isOpen && len(next.Exempt) < maxExempt && !slices.Contains(next.Exempt, tag) {
			next.Exempt = append(next.Exempt, tag)
		}
	}
	err := d.store.Update(context.Background(), func(tx store.Tx) error {
		err := store.SetJSON(tx, deletedKeyPrefix+credential, next)
		for _, tag := range oldest {
			err = cmp.Or(err, tx.Delete(deletedKey(credential, tag)))
		}
		return err
	})
	// Memory stays bounded on a full disk too. What the disk still has only ends fewer sessions.
	d.mu.Lock()
	defer d.mu.Unlock()
	own.cutoff = next
	for _, tag := range oldest {
		delete(own.tags, tag)
	}
	d.usage.Release(credential, count)
	return err
}
