package cluster

import (
	"context"
	"errors"
	"strings"
	"sync"
	"time"

	"github.com/nexusd/nexusd/broker/internal/platform/signal"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/internal/clock"
)

const (
	leasePrefix = store.TransientPrefix + "lease/"
	// releaseTimeout is how long a holder waits for its release, which then goes on without it.
	releaseTimeout = 2 * time.Second
	// retryInterval is for a wait that no change of a lease ends: one behind this broker's own failed try.
	retryInterval = time.Second
)

var errHeld = errors.New("the lease is held")

// leases is the state of this broker's leases. A lease is a record that names a member, and counts as long as that
// member does.
type leases struct {
	leaseMu sync.Mutex
	// held has the leases that this broker holds, or is taking or releasing.
	held  map[string]context.CancelFunc
	freed signal.Signal
}

func (c *Cluster) followLeases() error {
	return c.opts.Store.Follow(store.Follower{
		Prefixes: []string{leasePrefix}, Unguarded: true,
		Apply: func(store.Tx, []string) error {
			c.freed.Broadcast()
			return nil
		},
	})
}

// Hold waits for the lease with this name, runs work, and releases the lease. work's context also ends when the broker
// has been silent for so long that another may get the lease. From the moment that one can, the database refuses this
// broker's writes. A single broker runs work at once, so Hold does not replace a mutex.
func (c *Cluster) Hold(ctx context.Context, name string, work func(context.Context) error) error {
	if c == nil {
		return work(ctx)
	}
	for {
		freed, changed := c.freed.Next(), c.Changed()
		if taken, err := c.TryHold(ctx, name, work); taken || err != nil {
			return err
		}
		select {
		case <-freed:
		case <-changed:
		case <-time.After(retryInterval):
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-c.ctx.Done():
			return context.Cause(c.ctx)
		}
	}
}

// TryHold is Hold, but does not wait for a lease that is held.
func (c *Cluster) TryHold(ctx context.Context, name string, work func(context.Context) error) (taken bool, err error) {
	if c == nil {
		return true, work(ctx)
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(c.ctx, cancel)()
	if !c.reserve(name, cancel) {
		return false, nil
	}
	err = c.opts.Store.Update(ctx, func(tx store.Tx) error {
		if holder, err := holderOf(tx, name); err != nil {
			return err
		} else if holder != 0 && holder != c.self.ID {
			return errHeld
		}
		return store.SetJSON(tx, leasePrefix+name, c.self.ID)
	})
	if errors.Is(err, errHeld) {
		c.unreserve(name)
		return false, nil
	}
	// Also after a failure, since the record may have been written.
	defer c.awaitRelease(name)
	if err != nil {
		return false, err
	}
	return true, work(ctx)
}

// Lead runs work on one broker at a time, until ctx ends. work must return when its context ends, and is started again
// whenever this broker has the lease. A single broker runs it once.
func (c *Cluster) Lead(ctx context.Context, name string, work func(context.Context)) {
	for {
		// Hold fails only while the database is away.
		_ = c.Hold(ctx, name, func(ctx context.Context) error {
			work(ctx)
			return nil
		})
		if c == nil || !clock.Sleep(ctx, pollInterval) || c.ctx.Err() != nil {
			return
		}
	}
}

// Holder asks the database who holds a lease. It returns 0 for nobody, and on a single broker.
func (c *Cluster) Holder(ctx context.Context, name string) (holder ID, err error) {
	if c == nil {
		return 0, nil
	}
	err = c.opts.Store.View(ctx, func(tx store.Tx) error {
		holder, err = holderOf(tx, name)
		return err
	})
	return holder, err
}

func holderOf(tx store.Tx, name string) (ID, error) {
	holder, err := store.GetJSON[ID](tx, leasePrefix+name)
	if err == nil {
		_, err = tx.Get(memberKey(holder))
	}
	if errors.Is(err, store.ErrNotFound) {
		return 0, nil
	}
	return holder, err
}

func (c *Cluster) reserve(name string, cancel context.CancelFunc) bool {
	c.leaseMu.Lock()
	defer c.leaseMu.Unlock()
	if c.held[name] != nil {
		return false
	}
	c.held[name] = cancel
	return true
}

func (c *Cluster) unreserve(name string) {
	c.leaseMu.Lock()
	defer c.leaseMu.Unlock()
	delete(c.held, name)
}

// awaitRelease lets whoever comes next find the lease free.
func (c *Cluster) awaitRelease(name string) {
	released := make(chan struct{})
	if c.workers.Go(func() { c.release(name); close(released) }) {
		select {
		case <-released:
		case <-time.After(releaseTimeout):
		}
	}
}

// release tries for as long as the broker is a member, since until then nobody else could have the lease.
func (c *Cluster) release(name string) {
	defer c.freed.Broadcast()
	defer c.unreserve(name)
	free := func(tx store.Tx) error {
		if holder, err := holderOf(tx, name); err != nil || holder != c.self.ID {
			return err
		}
		return tx.Delete(leasePrefix + name)
	}
	for c.opts.Store.Update(c.ctx, free) != nil {
		if !clock.Sleep(c.ctx, pollInterval) {
			break
		}
	}
}

func (c *Cluster) endLeases() {
	c.leaseMu.Lock()
	defer c.leaseMu.Unlock()
	for _, cancel := range c.held {
		cancel()
	}
}

// sweepLeases deletes the leases of members that are gone. They are free already, but a name may never come again.
func (c *Cluster) sweepLeases(ctx context.Context) error {
	holders, err := store.ReadAllJSON[ID](ctx, c.opts.Store, leasePrefix)
	for key, holder := range holders {
		if err == nil && !c.Has(holder) {
			err = c.opts.Store.Update(ctx, func(tx store.Tx) error {
				if holder, err := holderOf(tx, strings.TrimPrefix(key, leasePrefix)); err != nil || holder != 0 {
					return err
				}
				return tx.Delete(key)
			})
		}
	}
	return err
}
