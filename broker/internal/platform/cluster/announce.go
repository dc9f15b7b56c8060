package cluster

import (
	"context"
	"net/http"
	"slices"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/nexusd/nexusd/broker/internal/platform/signal"
	"github.com/nexusd/nexusd/internal/clock"
)

// settleTimeout is how long a change waits for a member that does not answer. Later changes do not wait for that one
// until it has answered again.
const settleTimeout = 2 * time.Second

// announcing is the state of what the members tell each other of their commits. Polling alone would keep the caches
// right, but a client could then get ahead of them by changing brokers.
type announcing struct {
	announced atomic.Int64
	// told is broadcast when a peer has answered an announcement, or has failed to.
	told signal.Signal
}

// Announce implements postgres.Announcer.
func (c *Cluster) Announce(revision int64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.announced.Store(max(revision, c.announced.Load()))
	for _, p := range c.peers {
		clock.Wake(p.wake)
	}
}

// Settle returns when the members that answer have applied what this broker has written under a follower's prefixes.
// Store.Change ends with it. The caller must hold no lock that a follower takes.
func (c *Cluster) Settle() {
	if c == nil {
		return
	}
	revision := c.announced.Load()
	behind := func(m Member) bool {
		p := c.peer(m.ID)
		return p != nil && p.applied.Load() < revision && !p.silent.Load()
	}
	for next := c.told.Next(); slices.ContainsFunc(c.Members(), behind); next = c.told.Next() {
		select {
		case <-next:
		case <-c.ctx.Done():
			return
		}
	}
}

// keepTelling passes the announcements to one peer.
func (c *Cluster) keepTelling(p *peer) {
	defer c.told.Broadcast()
	for {
		if revision := c.announced.Load(); revision > p.applied.Load() {
			answered := c.tell(p, revision)
			if p.silent.Store(!answered); answered {
				p.applied.Store(revision)
			}
			c.told.Broadcast()
			if !answered && clock.Sleep(p.ctx, pollInterval) {
				continue
			}
		}
		select {
		case <-p.wake:
		case <-p.ctx.Done():
			return
		}
	}
}

func (c *Cluster) tell(p *peer, revision int64) bool {
	ctx, cancel := context.WithTimeout(p.ctx, settleTimeout)
	defer cancel()
	response, err := p.post(ctx, "/catch-up/"+strconv.FormatInt(revision, 10), nil)
	if err != nil {
		return false
	}
	defer response.Body.Close()
	return response.StatusCode == http.StatusOK
}
