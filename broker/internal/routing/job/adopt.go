package job

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/platform/cluster"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/internal/clock"
)

const (
	// holderPrefix and a stored job's id are the key of its holder. A single broker has none.
	holderPrefix = store.TransientPrefix + "job/"
	// idLength is that of a job's id on a single broker. In a cluster its maker's ID follows, in hex.
	idLength = len("job_") + 16
	// adoptBatch is small, so that the survivors each get a part of the jobs.
	adoptBatch = 32
	retryPause = 250 * time.Millisecond
)

// holder names the broker that has a job. It changes only when that one is no longer a member, and so cannot write.
type holder struct {
	Broker     cluster.ID `json:"broker"`
	Credential string     `json:"credential"`
	Adopted    time.Time  `json:"adopted,omitzero"`
}

// adoption is a table's state of taking over other brokers' jobs.
type adoption struct {
	adopting sync.Mutex // held across I/O
	// claimed has the jobs that the store may say are this broker's, and that are not loaded yet. It needs Table.mu.
	claimed    map[string]bool
	unfinished chan struct{} // an adoption has failed
	// searched is when the last search for orphans ended, or nil during one.
	searched atomic.Pointer[time.Time]
}

func (t *Table) newID() string {
	id := authn.NewID("job_")
	if self := t.opts.Cluster.Self(); self != 0 {
		id += strconv.FormatInt(int64(self), 16)
	}
	return id
}

// makerOf returns 0 for what is not the id of a cluster's job.
func makerOf(id string) cluster.ID {
	digits, isJob := strings.CutPrefix(id, "job_")
	if !isJob || len(id) <= idLength || strings.Trim(digits, "0123456789abcdef") != "" {
		return 0
	}
	maker, err := strconv.ParseInt(id[idLength:], 16, 64)
	if err != nil {
		return 0
	}
	return cluster.ID(maker)
}

// join serves the other brokers, and adopts the jobs of those that are gone, now and from now on.
func (t *Table) join() error {
	c := t.opts.Cluster
	askJob.Handle(c, t.serve)
	listJobs.Handle(c, t.serveList)
	changed := c.Changed()
	if err := t.adoptOrphans(); err != nil {
		return err
	}
	t.workers.Go(func() {
		for {
			select {
			case <-changed:
			case <-t.unfinished:
			case <-t.ctx.Done():
				return
			}
			changed = c.Changed()
			if err := t.adoptOrphans(); err != nil && clock.Sleep(t.ctx, time.Second) && !t.isStopping() {
				t.opts.Log.Warn().Err(err).Msg("cannot take over another broker's jobs yet")
				clock.Wake(t.unfinished)
			}
		}
	})
	return nil
}

// holders returns them by job, once this broker knows of all the members that they name.
func (t *Table) holders(ctx context.Context) (map[string]holder, error) {
	all := map[string]holder{}
	err := t.opts.Store.View(ctx, func(tx store.Tx) error {
		return store.EachJSON(tx, holderPrefix, func(key string, h holder) error {
			all[strings.TrimPrefix(key, holderPrefix)] = h
			return nil
		})
	})
	if err != nil {
		return nil, err
	}
	return all, t.opts.Cluster.CatchUp(ctx)
}

func (t *Table) adoptOrphans() error {
	t.searched.Store(nil)
	defer func() { t.searched.Store(new(time.Now())) }()
	holders, err := t.holders(t.ctx)
	if err != nil {
		return err
	}
	var orphans []string
	for id, h := range holders {
		if !t.opts.Cluster.Has(h.Broker) || t.isClaimed(id) {
			orphans = append(orphans, id)
		}
	}
	rand.Shuffle(len(orphans), func(a, b int) { orphans[a], orphans[b] = orphans[b], orphans[a] })
	for batch := range slices.Chunk(orphans, adoptBatch) {
		if err := t.adopt(batch, holders); err != nil {
			return err
		}
	}
	return nil
}

func (t *Table) isClaimed(id string) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.claimed[id]
}

// adopt takes those of these jobs whose holder is no member. seen has the holders as of the last CatchUp: a later one
// may only be too new to be known here.
func (t *Table) adopt(ids []string, seen map[string]holder) error {
	t.adopting.Lock()
	defer t.adopting.Unlock()
	if t.isStopping() {
		return errMoving
	}
	self := t.opts.Cluster.Self()
	var taken []string
	err := t.opts.Store.Update(t.ctx, func(tx store.Tx) error {
		taken = nil
		for _, id := range ids {
			h, err := store.GetJSON[holder](tx, holderPrefix+id)
			switch {
			case errors.Is(err, store.ErrNotFound):
				continue
			case err != nil:
				return err
			case h.Broker == self && t.isClaimed(id): // an earlier try has taken it
			case h.Broker != seen[id].Broker, t.opts.Cluster.Has(h.Broker):
				continue
			}
			taken = append(taken, id)
			h.Broker, h.Adopted = self, time.Now()
			if err := store.SetJSON(tx, holderPrefix+id, h); err != nil {
				return err
			}
		}
		t.setClaimed(taken, true) // before the commit, whose outcome may stay unknown
		return nil
	})
	if err == nil && taken != nil {
		err = t.load(taken)
	}
	if err == nil {
		t.setClaimed(ids, false)
	}
	return err
}

func (t *Table) setClaimed(ids []string, claimed bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, id := range ids {
		if claimed {
			t.claimed[id] = true
		} else {
			delete(t.claimed, id)
		}
	}
}

// locate returns the member that has a job, or 0 if none has. A job whose broker is gone is adopted here and now.
func (t *Table) locate(ctx context.Context, id string) (cluster.ID, error) {
	c, maker := t.opts.Cluster, makerOf(id)
	if maker == 0 || c.Has(maker) {
		return maker, nil
	}
	for {
		h, err := store.ReadJSON[holder](ctx, t.opts.Store, holderPrefix+id)
		stored := err == nil
		if !stored && !errors.Is(err, store.ErrNotFound) {
			return 0, err
		} else if !stored {
			h.Broker = maker
		}
		if !c.Has(h.Broker) { // it may be too new to be known here
			if err := c.CatchUp(ctx); err != nil {
				return 0, err
			}
		}
		if c.Has(h.Broker) {
			return h.Broker, nil
		} else if !stored {
			return 0, nil
		}
		if err := t.adopt([]string{id}, map[string]holder{id: h}); err != nil {
			clock.Wake(t.unfinished)
			return 0, err
		}
	}
}
