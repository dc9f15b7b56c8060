package mcpserver

import (
	"cmp"
	"context"
	"encoding/json"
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
	// maxPreferences is a fair limit. Past its share, a credential loses those that it changed longest ago.
	maxPreferences       = 1024
	maxURIs, maxURIBytes = 256, 32 << 10
)

// preference is what a legacy session has asked of one server's endpoint.
type preference struct {
	LogLevel string    `json:"log_level,omitempty"`
	URIs     []string  `json:"uris,omitempty"`
	Changed  time.Time `json:"changed"`
	// Credential is empty in what format 1 stored.
	Credential string `json:"credential,omitempty"`
}

// preferences are stored, sealed, because a session outlives the broker's process
// and its client would never learn that its subscriptions were gone.
type preferences struct {
	store       store.Store
	sealer      seal.Sealer
	credentials *authn.Registry
	limit       int64

	changing sync.Mutex // held across a write
	usage    fair.Usage // guarded by changing
	mu       sync.RWMutex
	byKey    map[string]preference
}

func openPreferences(db store.Store, credentials *authn.Registry) (*preferences, error) {
	p := &preferences{
		store: db, sealer: db.Keyring().Sealer("mcp session preferences"), credentials: credentials,
		limit: maxPreferences, byKey: map[string]preference{},
	}
	return p, db.View(context.Background(), func(tx store.Tx) error {
		return store.EachJSON(tx, preferenceKeyPrefix, func(key string, sealed []byte) error {
			var stored preference
			opened, err := p.sealer.Open(sealed, key)
			err = cmp.Or(err, json.Unmarshal(opened, &stored))
			p.byKey[key] = stored
			p.usage.Add(stored.Credential, 1)
			return err
		})
	})
}

func (g *Server) keyOf(s *session) string {
	return preferenceKeyPrefix + s.tag + "/" + g.endpoint.ID()
}

func (p *preferences) get(key string) preference {
	p.mu.RLock()
	defer p.mu.RUnlock()
	return p.byKey[key]
}

func checkURIs(uris []string) error {
	if len(uris) > maxURIs || len(mcp.Encode(uris)) > maxURIBytes {
		return fault.New(fault.RequestTooLarge,
			"A client may subscribe to %d resources, whose URIs have %d KiB in all.", maxURIs, maxURIBytes>>10)
	}
	return nil
}

func (p *preferences) change(credential, key string, change func(*preference)) error {
	p.changing.Lock()
	defer p.changing.Unlock()
	old, exists := p.byKey[key]
	next := preference{old.LogLevel, slices.Clone(old.URIs), time.Now(), credential}
	change(&next)
	if err := checkURIs(next.URIs); err != nil || next.LogLevel == old.LogLevel && slices.Equal(next.URIs, old.URIs) {
		return err
	}
	var dropped []string
	if next.LogLevel == "" && len(next.URIs) == 0 {
		dropped = []string{key}
	} else if !exists && !p.usage.Allows(p.limit, credential, 1) {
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
	p.forget(key)
	p.byKey[key] = next
	p.usage.Add(credential, 1)
	for _, other := range dropped {
		p.forget(other)
	}
	return nil
}

func (p *preferences) forget(key string) {
	if old, exists := p.byKey[key]; exists {
		p.usage.Release(old.Credential, 1)
		delete(p.byKey, key)
	}
}

// replaceable returns the keys that make room for one more of a credential's: those of credentials
// that have ended, or else its own oldest.
func (p *preferences) replaceable(credential string) (keys []string) {
	var oldest string
	for key, stored := range p.byKey {
		if stored.Credential == credential {
			if oldest == "" || stored.Changed.Before(p.byKey[oldest].Changed) {
				oldest = key
			}
		} else if _, holds := p.credentials.Lookup(stored.Credential); !holds && stored.Credential != "" {
			keys = append(keys, key)
		}
	}
	if keys == nil && oldest != "" {
		return []string{oldest}
	}
	return keys
}
