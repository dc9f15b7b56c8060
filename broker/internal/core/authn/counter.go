package authn

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/platform/cluster"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/internal/fault"
)

const (
	// usageKeyPrefix is followed by the id of a credential or a user.
	usageKeyPrefix = "usage/"
	// usageBatch records fit in one transaction.
	usageBatch = 100

	chargeMethod cluster.Method[charge, *fault.Error]       = "rates/charge"
	recentMethod cluster.Method[struct{}, map[string]usage] = "rates/recent"
)

var errHandedOver = fault.New(fault.Unavailable, "This broker is stopping, and counts no more calls.")

// charge asks for calls to be counted against all of its limits, or none.
type charge struct {
	Limits []limit
	Calls  int
	// Dry only asks whether they would fit.
	Dry bool
}

// limit is the rates of one credential or user.
type limit struct {
	ID    string
	Whose string // "credential" or "user"
	Rates []authz.Rate
}

// counter counts the calls of the credentials and users that have rate limits. In a cluster the oldest broker counts
// for all. The others follow what it stores, so that the next can take over.
type counter struct {
	store   store.Store
	cluster *cluster.Cluster
	// exists reports whether a credential or a user has this id.
	exists func(id string) bool

	// serving is read-locked while a peer is served. handedOver is set under it, with the last save.
	serving    sync.RWMutex
	handedOver bool

	saving sync.Mutex // held across a write
	mu     sync.Mutex
	byID   map[string]*meter
}

func (c *counter) open() error {
	chargeMethod.Handle(c.cluster, func(_ context.Context, asked charge) (*fault.Error, error) {
		c.serving.RLock()
		defer c.serving.RUnlock()
		if c.handedOver {
			return nil, errHandedOver
		}
		return c.chargeHere(time.Now(), asked), nil
	})
	recentMethod.Handle(c.cluster, func(context.Context, struct{}) (map[string]usage, error) { return c.recent(), nil })
	return c.store.Follow(store.Follower{
		Prefixes: []string{usageKeyPrefix},
		Load: func(tx store.Tx) error {
			return store.EachJSON(tx, usageKeyPrefix, func(key string, used usage) error {
				c.put(strings.TrimPrefix(key, usageKeyPrefix), used)
				return nil
			})
		},
		Apply: c.follow,
	})
}

func (c *counter) follow(tx store.Tx, keys []string) error {
	c.saving.Lock()
	defer c.saving.Unlock()
	for _, key := range keys {
		id := strings.TrimPrefix(key, usageKeyPrefix)
		switch used, err := store.GetJSON[usage](tx, key); {
		case errors.Is(err, store.ErrNotFound):
			c.forget(id)
		case err != nil:
			return err
		default:
			c.put(id, used)
		}
	}
	return nil
}

// put takes what is stored, and adds the calls that this broker has yet to store.
func (c *counter) put(id string, stored usage) {
	c.mu.Lock()
	defer c.mu.Unlock()
	next := &meter{usage: stored}
	if old := c.byID[id]; old != nil && old.unsaved > 0 {
		next.add(time.Now().UnixMilli(), old.unsaved)
	}
	c.byID[id] = next
}

func (c *counter) forget(id string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.byID, id)
}

// erase belongs in the transaction that deletes a credential or a user. forget must follow.
func (c *counter) erase(tx store.Tx, id string) error {
	c.mu.Lock()
	counted := c.byID[id] != nil
	c.mu.Unlock()
	if !counted { // so most revocations need not take turns with the counts
		return nil
	}
	return tx.Delete(usageKeyPrefix + id)
}

func (c *counter) charge(asked charge) error {
	refusal, elsewhere := chargeMethod.AskOldest(c.cluster, asked)
	if !elsewhere {
		refusal = c.chargeHere(time.Now(), asked)
	}
	if refusal != nil {
		return refusal
	}
	return nil
}

func (c *counter) chargeHere(at time.Time, asked charge) *fault.Error {
	c.mu.Lock()
	defer c.mu.Unlock()
	now := at.UnixMilli()
	for _, l := range asked.Limits {
		if refusal := c.meterOf(l.ID).refusal(now, l, asked.Calls); refusal != nil {
			return refusal
		}
	}
	if !asked.Dry {
		for _, l := range asked.Limits {
			c.byID[l.ID].add(now, asked.Calls)
		}
	}
	return nil
}

func (c *counter) use(id string, rates []authz.Rate) (use []RateUse) {
	if len(rates) == 0 {
		return nil
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	m := cmp.Or(c.byID[id], &meter{})
	m.expire(time.Now().UnixMilli())
	for _, rate := range rates {
		used := max(m.usage[rate.Unit].calls(), m.shown[rate.Unit].calls())
		use = append(use, RateUse{rate.String(), rate.Calls, used})
	}
	return use
}

// recent returns the counts that other brokers may not have from the store yet.
func (c *counter) recent() map[string]usage {
	c.mu.Lock()
	defer c.mu.Unlock()
	now, counts := time.Now(), map[string]usage{}
	for id, m := range c.byID {
		if m.unsaved > 0 || now.Sub(m.savedAt) < shareUsageInterval {
			counts[id] = m.snapshot(now)
		}
	}
	return counts
}

// fetch gets the recent counts of the broker that counts.
func (c *counter) fetch() {
	counts, _ := recentMethod.AskOldest(c.cluster, struct{}{})
	c.mu.Lock()
	defer c.mu.Unlock()
	for id, used := range counts {
		c.meterOf(id).shown = used
	}
}

// meterOf needs c.mu.
func (c *counter) meterOf(id string) *meter {
	if c.byID[id] == nil {
		c.byID[id] = &meter{}
	}
	return c.byID[id]
}

// save stores the calls that this broker has counted.
func (c *counter) save() error {
	for batch := range slices.Chunk(c.unsaved(), usageBatch) {
		if err := c.store.Change(func() error { return c.saveBatch(batch) }); err != nil {
			return err
		}
	}
	return nil
}

func (c *counter) unsaved() (ids []string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for id, m := range c.byID {
		if m.unsaved > 0 {
			ids = append(ids, id)
		}
	}
	return ids
}

func (c *counter) saveBatch(ids []string) error {
	c.saving.Lock()
	defer c.saving.Unlock()
	snapshots, saved := map[string]usage{}, map[*meter]int{}
	c.mu.Lock()
	for _, id := range ids {
		if m := c.byID[id]; m != nil {
			snapshots[id], saved[m] = m.snapshot(time.Now()), m.unsaved
		}
	}
	c.mu.Unlock()
	c.dropDeleted(snapshots)
	if err := c.write(snapshots); err != nil {
		return err
	}
	c.mu.Lock()
	for m, calls := range saved {
		m.unsaved, m.savedAt = m.unsaved-calls, time.Now()
	}
	c.mu.Unlock()
	if c.dropDeleted(snapshots) { // during the write
		return c.write(snapshots)
	}
	return nil
}

// dropDeleted sets the counts to nil whose credential or user is gone.
func (c *counter) dropDeleted(counts map[string]usage) (dropped bool) {
	for id, used := range counts {
		if used != nil && !c.exists(id) {
			counts[id], dropped = nil, true
			c.forget(id)
		}
	}
	return dropped
}

func (c *counter) write(counts map[string]usage) error {
	return store.Detached(c.store)(func(tx store.Tx) (err error) {
		for id, used := range counts {
			if used == nil {
				err = cmp.Or(err, tx.Delete(usageKeyPrefix+id))
			} else {
				err = cmp.Or(err, store.SetJSON(tx, usageKeyPrefix+id, used))
			}
		}
		return err
	})
}

// handOver is the last save. Peers wait for it, and then turn to the next broker, which has every count by then.
func (c *counter) handOver() error {
	c.serving.Lock()
	defer c.serving.Unlock()
	c.handedOver = true
	return c.save()
}
