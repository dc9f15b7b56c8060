package session

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/internal/fair"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/seal"
)

const (
	preferenceKeyPrefix = "session/"
	// maxPreferences is a fair limit. Past its part, a share loses those that it changed longest ago.
	maxPreferences = 1024
	maxURIs        = 256
	maxURIBytes    = 32 << 10
)

// Preference is what a legacy session has asked of one server's endpoint.
type Preference struct {
	LogLevel string    `json:"log_level,omitempty"`
	URIs     []string  `json:"uris,omitempty"`
	Changed  time.Time `json:"changed"`
	// Credential is empty in what format 1 stored.
	Credential string `json:"credential,omitempty"`
}

// Preferences are stored, sealed, because a session outlives the broker's process
// and its client would never learn that its subscriptions were gone.
type Preferences struct {
	store       store.Store
	sealer      seal.Sealer
	credentials *authn.Registry
	limit       int64

	changing sync.Mutex // held across a write
	mu       sync.RWMutex
	byKey    map[string]Preference
}

// OpenPreferences loads them all.
func OpenPreferences(db store.Store, credentials *authn.Registry) (*Preferences, error) {
	p := &Preferences{
		store: db, sealer: db.Keyring().Sealer("mcp session preferences"), credentials: credentials,
		limit: maxPreferences, byKey: map[string]Preference{},
	}
	load := func(tx store.Tx) error { return store.EachJSON(tx, preferenceKeyPrefix, p.set) }
	return p, db.Follow(store.Follower{Prefixes: []string{preferenceKeyPrefix}, Load: load, Apply: p.apply})
}

func (p *Preferences) set(key string, sealed []byte) error {
	var stored Preference
	opened, err := p.sealer.Open(sealed, key)
	if err := cmp.Or(err, json.Unmarshal(opened, &stored)); err != nil {
		return err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.byKey[key] = stored
	return nil
}

// apply takes the changes of other brokers.
func (p *Preferences) apply(tx store.Tx, keys []string) error {
	p.changing.Lock()
	defer p.changing.Unlock()
	for _, key := range keys {
		sealed, err := store.GetJSON[[]byte](tx, key)
		if errors.Is(err, store.ErrNotFound) {
			p.mu.Lock()
			delete(p.byKey, key)
			p.mu.Unlock()
			continue
		}
		if err == nil {
			err = p.set(key, sealed)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// Key names the session's Preference at one endpoint.
func (s *Session) Key(endpointID string) string {
	return preferenceKeyPrefix + s.Tag + "/" + endpointID
}

// Get returns the zero Preference for a session that has asked for nothing.
func (p *Preferences) Get(key string) Preference {
	p.mu.RLock()
	defer p.mu.RUnlock()
	return p.byKey[key]
}

// CheckURIs refuses more subscriptions than one client may have.
func CheckURIs(uris []string) error {
	if len(uris) > maxURIs || len(mcp.Encode(uris)) > maxURIBytes {
		return fault.New(fault.RequestTooLarge,
			"A client may subscribe to %d resources, whose URIs have %d KiB in all.", maxURIs, maxURIBytes>>10)
	}
	return nil
}

// Change stores what change makes of a session's Preference. An empty one is deleted.
func (p *Preferences) Change(credential, key string, change func(*Preference)) error {
	return p.store.Change(func() error { return p.write(credential, key, change) })
}

func (p *Preferences) write(credential, key string, change func(*Preference)) error {
	p.changing.Lock()
	defer p.changing.Unlock()
	old, exists := p.byKey[key]
	next := Preference{old.LogLevel, slices.Clone(old.URIs), time.Now(), credential}
	change(&next)
	if err := CheckURIs(next.URIs); err != nil || next.LogLevel == old.LogLevel && slices.Equal(next.URIs, old.URIs) {
		return err
	}
	var dropped []string
	if next.LogLevel == "" && len(next.URIs) == 0 {
		dropped = []string{key}
	} else if !exists && !p.hasRoom(credential) {
		dropped = p.replaceable(credential)
		if dropped == nil {
			return fault.New(fault.RateLimited,
				"Too many sessions have subscriptions or a log level. Nothing was changed.")
		}
	}
	err := p.store.Update(context.Background(), func(tx store.Tx) error {
		err := store.SetJSON(tx, key, p.sealer.Seal(mcp.Encode(next), key))
		for _, other := range dropped {
			err = cmp.Or(err, tx.Delete(other))
		}
		return err
	})
	if err != nil {
		return err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.byKey[key] = next
	for _, other := range dropped {
		delete(p.byKey, other)
	}
	return nil
}

func (p *Preferences) shareOf(credential string) string {
	share, _ := p.credentials.ShareOf(credential)
	return share
}

// hasRoom counts anew each time, since a credential's share follows its user's role. It needs changing.
func (p *Preferences) hasRoom(credential string) bool {
	var usage fair.Usage
	for _, stored := range p.byKey {
		usage.Add(p.shareOf(stored.Credential), 1)
	}
	return usage.Allows(p.limit, p.shareOf(credential), 1)
}

// replaceable returns the keys to drop so that a credential may store one more: those of credentials
// that have ended, or else the oldest of its share.
func (p *Preferences) replaceable(credential string) (keys []string) {
	var oldest string
	share := p.shareOf(credential)
	for key, stored := range p.byKey {
		older := oldest == "" || stored.Changed.Before(p.byKey[oldest].Changed)
		if _, valid := p.credentials.Lookup(stored.Credential); !valid && stored.Credential != "" {
			keys = append(keys, key)
		} else if older && p.shareOf(stored.Credential) == share {
			oldest = key
		}
	}
	if keys == nil && oldest != "" {
		return []string{oldest}
	}
	return keys
}
