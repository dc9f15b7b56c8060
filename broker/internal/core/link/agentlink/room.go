package agentlink

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/nexusd/nexusd/broker/internal/platform/memory"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/wire"
)

const (
	// A node that has been given room must send leastProgress in each stallSilences times Timing.Silence.
	leastProgress = 32 << 10
	stallSilences = 3
	// manifestID is the frame id of a Hello and of a Manifest.
	manifestID = 0
	maxHello   = wire.MaxManifest + 16*wire.Slack
)

var (
	errStalled      = errors.New("the node stopped sending a large result")
	errManifestRoom = fault.New(fault.RateLimited, "The broker is reading as many tool lists as its memory allows.")
)

// arrival is the memory that is reserved for a frame that comes in pieces.
// It belongs to the connection, because a frame may outlast its call.
type arrival struct {
	size int64
	// room passes to the caller with an outcome. onNode is its part of peer.arriving.
	room, onNode memory.Reservation
	// open is set while the connection has a buffer for the frame.
	open bool
}

func (a *arrival) release() {
	a.room.Release()
	a.onNode.Release()
}

// Admit implements wire.Admitter. The reader never waits for memory: an outcome stays on its
// node, which keeps it anyway, and a manifest comes again with the node's next hello.
func (c *connection) Admit(kind wire.Kind, id uint64, size int64) bool {
	c.peer.mu.Lock()
	defer c.peer.mu.Unlock()
	switch kind {
	case wire.KindHello, wire.KindManifest:
		return c.admitManifest(id, size)
	case wire.KindResult, wire.KindRPCError, wire.KindFailure:
		return c.admitOutcome(id, size)
	}
	return false // no other frame may be large
}

func (c *connection) admitManifest(id uint64, size int64) bool {
	if id != manifestID || size > maxHello {
		c.Close(fmt.Errorf("%w: a manifest of %d bytes, with the id %d", wire.ErrProtocol, size, id))
		return false
	}
	c.dropArrival(id) // one that the node withdrew
	room, free := c.peer.hub.opts.Manifests.Try(c.peer.node.ID, size)
	if !free {
		c.Goodbye(errManifestRoom)
		return false
	}
	c.expect(id, &arrival{size: size, room: room, open: true})
	return true
}

func (c *connection) admitOutcome(id uint64, size int64) bool {
	p := c.peer
	call := p.calls[id]
	if p.current != c {
		return false // the node sends it on the next link
	}
	if call == nil {
		c.Offer(wire.Frame{Kind: wire.KindAck, ID: id})
		return false
	}
	if a := c.arrivals[id]; a != nil && a.size == size {
		a.open = true
		return true
	}
	c.dropArrival(id)
	a := &arrival{size: size, open: true}
	results := p.hub.opts.Results
	if p.arriving().TryGrow(&a.onNode, call.credential, size) && results.TryGrow(&a.room, call.credential, size) {
		call.postponed = 0
		c.expect(id, a)
		return true
	}
	a.release()
	call.postponed = size
	c.Offer(wire.Frame{Kind: wire.KindHold, ID: id})
	call.signal()
	return false
}

// arriving limits the outcomes that are on their way from this node, so that a slow
// node holds at most half of what a credential may have, and half of the whole pool.
// The caller holds p.mu.
func (p *peer) arriving() *memory.Pool {
	if p.arrivals == nil {
		p.arrivals = memory.NewPool(p.hub.opts.Results.Limit() / 2)
	}
	return p.arrivals
}

// Ended implements wire.Admitter.
func (c *connection) Ended(id uint64) {
	c.peer.mu.Lock()
	defer c.peer.mu.Unlock()
	if a := c.arrivals[id]; a != nil {
		a.open = false
	}
	if id != manifestID && c.peer.calls[id] == nil {
		c.dropArrival(id)
	}
}

// expect needs peer.mu, as do the next three methods.
func (c *connection) expect(id uint64, a *arrival) {
	if c.arrivals == nil {
		c.arrivals = map[uint64]*arrival{}
		c.watchArrivals()
	}
	c.arrivals[id] = a
}

// handOver gives a call that ends the room of its outcome, unless the connection still uses that.
func (c *connection) handOver(id uint64, to *memory.Reservation) {
	if a := c.arrivals[id]; a != nil && !a.open {
		to.Merge(&a.room)
		c.dropArrival(id)
	}
}

func (c *connection) dropArrival(id uint64) {
	a := c.arrivals[id]
	if a == nil {
		return
	}
	a.release()
	delete(c.arrivals, id)
	if len(c.arrivals) == 0 {
		c.stallTimer.Stop()
		c.arrivals, c.stallTimer = nil, nil
	}
}

// watchArrivals ends a link that lives on while the frames that have room do not come. Its calls survive.
// All of the link's pieces count as progress, because a node sends only a few frames at a time.
func (c *connection) watchArrivals() {
	p, before := c.peer, c.PieceBytes()
	var timer *time.Timer
	timer = time.AfterFunc(stallSilences*p.hub.opts.Timing.Silence, func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		switch {
		case c.stallTimer != timer:
		case c.PieceBytes()-before < leastProgress:
			c.Close(errStalled)
		default:
			c.watchArrivals()
		}
	})
	c.stallTimer = timer
}

// releaseManifest is for when a hello or a manifest has been taken in.
func (c *connection) releaseManifest() {
	c.peer.mu.Lock()
	defer c.peer.mu.Unlock()
	if a := c.arrivals[manifestID]; a != nil && !a.open {
		c.dropArrival(manifestID)
	}
}

// releaseArrivals is for when the connection is no longer read.
func (c *connection) releaseArrivals() {
	c.peer.mu.Lock()
	defer c.peer.mu.Unlock()
	for id := range c.arrivals {
		c.dropArrival(id)
	}
}

// fetchPostponed waits for room for a call's outcome, if Admit found none, and asks for it again.
func (p *peer) fetchPostponed(ctx context.Context, c *call) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if c.postponed == 0 || c.done {
		return
	}
	ctx, c.stopWaiting = context.WithCancel(ctx)
	defer c.stopWaiting()
	a, onNode := &arrival{size: c.postponed}, p.arriving()
	p.mu.Unlock()
	err := onNode.Grow(ctx, &a.onNode, c.credential, a.size)
	if err == nil {
		err = p.hub.opts.Results.Grow(ctx, &a.room, c.credential, a.size)
	}
	p.mu.Lock()
	// Without a link the room is of no use, and the next link offers the outcome anew.
	if err != nil || c.postponed != a.size || c.done || p.current == nil || p.current.Context().Err() != nil {
		a.release()
		return
	}
	c.postponed = 0
	p.current.expect(c.frame.ID, a)
	p.current.Send(wire.Frame{Kind: wire.KindResend, ID: c.frame.ID})
}
