package cluster

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/broker/internal/platform/store/postgres"
	"github.com/nexusd/nexusd/broker/internal/platform/store/sharedfile"
	"github.com/nexusd/nexusd/internal/clock"
)

const (
	// pollInterval bounds how late a change is seen whose announcement was lost.
	pollInterval  = 250 * time.Millisecond
	pruneInterval = time.Minute
	// beatsPerSilence is how many beats a member must miss.
	beatsPerSilence = 10
)

func (c *Cluster) followMembers() error {
	return c.opts.Store.Follow(store.Follower{
		Prefixes: []string{memberPrefix}, Unguarded: true,
		Load: func(tx store.Tx) error {
			return store.EachJSON(tx, memberPrefix, func(_ string, m record) error {
				c.setMember(m)
				return nil
			})
		},
		Apply: func(tx store.Tx, keys []string) error {
			for _, key := range keys {
				switch m, err := store.GetJSON[record](tx, key); {
				case errors.Is(err, store.ErrNotFound):
					id, _ := strconv.ParseInt(strings.TrimPrefix(key, memberPrefix), 10, 64) // memberKey wrote it
					c.dropMember(ID(id))
				case err != nil:
					return err
				default:
					c.setMember(m)
				}
			}
			return nil
		},
	})
}

func (c *Cluster) setMember(m record) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if p := c.peers[m.ID]; p != nil {
		p.member = m.Member
		p.silent.Store(false) // it may not have answered while it joined
	} else if m.ID != c.self.ID {
		p = c.newPeer(m.Member)
		p.silence, c.peers[m.ID] = m.Silence, p
	}
	c.changed.Broadcast()
}

func (c *Cluster) dropMember(id ID) {
	if id == c.self.ID {
		c.end(ErrRemoved)
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if p := c.peers[id]; p != nil {
		delete(c.peers, id)
		p.end()
		c.changed.Broadcast()
	}
}

// remove deletes a member. Its leases are free from then on.
func (c *Cluster) remove(ctx context.Context, id ID) error {
	err := c.opts.Store.Update(ctx, func(tx store.Tx) error { return tx.Delete(memberKey(id)) })
	if err != nil || id == c.self.ID {
		return err
	}
	// An older snapshot that is being applied must not bring the member back.
	err = c.CatchUp(ctx)
	c.dropMember(id)
	return err
}

// keepUp applies the others' changes.
func (c *Cluster) keepUp() {
	failing := false
	for pruned := time.Now(); clock.Sleep(c.ctx, pollInterval); {
		err := c.CatchUp(c.ctx)
		switch {
		case c.ctx.Err() != nil:
		case errors.Is(err, postgres.ErrChangesLost):
			c.end(fmt.Errorf("%w: %w", ErrRemoved, err))
		case err != nil && !failing:
			c.opts.Log.Error().Err(err).Msg("cannot follow the database; calls go on for 30 s")
		case err == nil && failing:
			c.opts.Log.Info().Msg("the database is back")
		}
		if failing = err != nil; !failing && time.Since(pruned) > pruneInterval {
			pruned = time.Now()
			c.workers.Go(c.prune)
		}
	}
}

// prune deletes what nobody needs any more. It is the oldest member's work, and what fails is left for the next time.
func (c *Cluster) prune() {
	if c.Members()[0].ID != c.self.ID {
		return
	}
	ctx, cancel := context.WithTimeout(c.ctx, pruneInterval)
	defer cancel()
	err := errors.Join(c.opts.Store.Prune(ctx), c.sweepLeases(ctx), sharedfile.Sweep(ctx, c.opts.Store, time.Now()))
	if err != nil && c.ctx.Err() == nil {
		c.opts.Log.Warn().Err(err).Msg("cannot prune the database")
	}
}

// keepBeating shows that this broker lives, and removes the members that do not.
func (c *Cluster) keepBeating() {
	silence := c.opts.Silence
	// Without a beat, the others may be about to remove this broker, so its leases end first.
	lapse := time.AfterFunc(silence, c.endLeases)
	defer lapse.Stop()
	// After an outage of the database everyone looks silent, so only a broker that has been heard itself may judge.
	steadySince, last := time.Now(), time.Now()
	for ok := true; ok; ok = clock.Sleep(c.ctx, silence/beatsPerSilence) {
		var others []int64
		for _, m := range c.Members() {
			if m.ID != c.self.ID {
				others = append(others, int64(m.ID))
			}
		}
		began := time.Now()
		ctx, cancel := context.WithTimeout(c.ctx, silence/2)
		silences, err := c.opts.Store.Beat(ctx, int64(c.self.ID), others)
		cancel()
		if err != nil { // keepUp reports it
			if time.Since(last) > silence { // a lease may have been taken since the lapse
				c.endLeases()
			}
			continue
		}
		lapse.Reset(silence - time.Since(began))
		if time.Since(last) > silence/2 {
			steadySince = time.Now()
		}
		last = began
		for id, silent := range silences {
			if p := c.peer(ID(id)); p != nil && min(silent, time.Since(steadySince)) > p.silence {
				c.workers.Go(func() { c.removeSilent(ID(id), silent) })
			}
		}
	}
}

func (c *Cluster) removeSilent(id ID, silent time.Duration) {
	// The next beat tries again.
	ctx, cancel := context.WithTimeout(c.ctx, c.opts.Silence/beatsPerSilence)
	defer cancel()
	if c.remove(ctx, id) == nil {
		c.opts.Log.Warn().Stringer("broker", id).Dur("silent_ms", silent).Msg("going on without a silent broker")
	}
}

// serveCatchUp answers once this broker has applied a revision.
func (c *Cluster) serveCatchUp(w http.ResponseWriter, r *http.Request) {
	revision, _ := strconv.ParseInt(r.PathValue("revision"), 10, 64) // 0 stands for all
	if c.opts.Store.CatchUp(r.Context(), revision) != nil {
		w.WriteHeader(http.StatusServiceUnavailable)
	}
}
