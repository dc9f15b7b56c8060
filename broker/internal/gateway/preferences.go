package gateway

import (
	"cmp"
	"encoding/json"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/nexusd/nexusd/agentlink/fault"
	"github.com/nexusd/nexusd/agentlink/mcp"
	"github.com/nexusd/nexusd/broker/internal/store"
)

const (
	preferenceKeyPrefix = "session/"
	// Past maxPreferences, the session that changed its own longest ago loses them.
	maxPreferences       = 1024
	maxURIs, maxURIBytes = 256, 32 << 10
)

// preference is what a legacy session has asked of one server's endpoint.
type preference struct {
	LogLevel string    `json:"log_level,omitempty"`
	URIs     []string  `json:"uris,omitempty"`
	Changed  time.Time `json:"changed"`
}

// preferences are stored, sealed, because a session outlives the broker's process
// and its client would never learn that its subscriptions were gone.
type preferences struct {
	store  store.Store
	sealer store.Sealer

	changing sync.Mutex // held across a write
	mu       sync.RWMutex
	byKey    map[string]preference
}

func openPreferences(db store.Store) (*preferences, error) {
	p := &preferences{store: db, sealer: store.NewSealer(db.Key("mcp session preferences")), byKey: map[string]preference{}}
	return p, db.View(func(tx store.Tx) error {
		return store.EachJSON(tx, preferenceKeyPrefix, func(key string, sealed []byte) error {
			var stored preference
			opened, err := p.sealer.Open(sealed, key)
			err = cmp.Or(err, json.Unmarshal(opened, &stored))
			p.byKey[key] = stored
			return err
		})
	})
}

func (g *Gateway) keyOf(s *session) string { return preferenceKeyPrefix + s.tag + "/" + g.place.ID() }

func (p *preferences) get(key string) preference {
	p.mu.RLock()
	defer p.mu.RUnlock()
	return p.byKey[key]
}

func checkURIs(uris []string) error {
	if len(uris) > maxURIs || len(mcp.Encode(uris)) > maxURIBytes {
		return fault.New(fault.RequestTooLarge, "A client may subscribe to %d resources, whose URIs have %d KiB in all.", maxURIs, maxURIBytes>>10)
	}
	return nil
}

func (p *preferences) change(key string, change func(*preference)) error {
	p.changing.Lock()
	defer p.changing.Unlock()
	old := p.byKey[key]
	next := preference{old.LogLevel, slices.Clone(old.URIs), time.Now()}
	change(&next)
	if err := checkURIs(next.URIs); err != nil || next.LogLevel == old.LogLevel && slices.Equal(next.URIs, old.URIs) {
		return err
	}
	var dropped string
	if next.LogLevel == "" && len(next.URIs) == 0 {
		dropped = key
	} else if old.Changed.IsZero() && len(p.byKey) >= maxPreferences {
		dropped = slices.MinFunc(slices.Collect(maps.Keys(p.byKey)), func(a, b string) int { return p.byKey[a].Changed.Compare(p.byKey[b].Changed) })
	}
	err := p.store.Update(func(tx store.Tx) error {
		err := store.SetJSON(tx, key, p.sealer.Seal(mcp.Encode(next), key))
		if err == nil && dropped != "" {
			err = tx.Delete(dropped)
		}
		return err
	})
	if err == nil {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.byKey[key] = next
		delete(p.byKey, dropped)
	}
	return err
}
