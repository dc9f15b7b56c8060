package agentlink

import (
	"context"
	"errors"
	"fmt"

	"github.com/nexusd/nexusd/broker/internal/platform/memory"
	"github.com/nexusd/nexusd/internal/clock"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/wire"
)

const (
	// A node that has a reservation must send minProgress in each stallSilences times Timing.Silence.
	minProgress   = 32 << 10
	stallSilences = 3
	// manifestID is the frame id of a Hello and of a Manifest.
	manifestID = 0
	maxHello   = wire.MaxManifest + 16*wire.Slack
)

var (
	errStalled        = errors.New("the node stopped sending a large result")
	errManifestMemory = fault.New(fault.RateLimited, "The broker is reading as many tool lists as its memory allows.")
)

// inboundFrame is the memory that is reserved for a frame that comes in pieces.
// It belongs to the connection, because a frame may outlast its call.
type inboundFrame struct {
	size int64
	// reservation passes to the caller with an outcome. nodeShare is its part of peer.inboundPool.
	reservation, nodeShare memory.Reservation
	// open is set while the connection has a buffer for the frame.
	open bool
}

func (frame *inboundFrame) release() {
	frame.reservation.Release()
	frame.nodeShare.Release()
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
	c.dropInbound(id) // one that the node withdrew
	reservation, free := c.peer.hub.Manifests.Try(c.peer.node.Share(), size)
	if !free {
		c.Goodbye(errManifestMemory)
		return false
	}
	c.addInbound(id, &inboundFrame{size: size, reservation: reservation, open: true})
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
	if call.done { // it is kept, and has arrived before
		c.Offer(wire.Frame{Kind: wire.KindHold, ID: id})
		return false
	}
	if frame := c.inbound[id]; frame != nil && frame.size == size {
		frame.open = true
		return true
	}
	c.dropInbound(id)
	frame := &inboundFrame{size: size, open: true}
	if p.inboundPool().TryGrow(&frame.nodeShare, call.credential, size) &&
		call.results().TryGrow(&frame.reservation, call.credential, size) {
		call.heldSize = 0
		c.addInbound(id, frame)
		return true
	}
	frame.release()
	call.heldSize = size
	c.Offer(wire.Frame{Kind: wire.KindHold, ID: id})
	if clock.Wake(call.wake); call.foreign {
		p.awaitMemory(c, call)
	}
	return false
}

// results is the pool that has the memory for the call's outcome.
func (c *call) results() *memory.Pool {
	if c.foreign {
		return c.peer.hub.relayed
	}
	return c.peer.hub.Results
}

// inboundPool limits the outcomes that are on their way from this node, so that a slow node holds at most half of what
// a credential may have, and half of the whole pool. The caller holds p.mu.
func (p *peer) inboundPool() *memory.Pool {
	if p.inbound == nil {
		p.inbound = memory.NewPool(p.hub.Results.Limit() / 2)
	}
	return p.inbound
}

// Ended implements wire.Admitter.
func (c *connection) Ended(id uint64) {
	c.peer.mu.Lock()
	defer c.peer.mu.Unlock()
	if frame := c.inbound[id]; frame != nil {
		frame.open = false
	}
	if id != manifestID && c.peer.open(id) == nil {
		c.dropInbound(id)
	}
}

// addInbound needs peer.mu, as do the next three methods.
func (c *connection) addInbound(id uint64, frame *inboundFrame) {
	if c.inbound == nil {
		c.inbound = map[uint64]*inboundFrame{}
		c.watchInbound()
	}
	c.inbound[id] = frame
}

// transferReservation gives a call that ends the memory of its outcome, unless the connection still uses that.
func (c *connection) transferReservation(id uint64, to *memory.Reservation) {
	if frame := c.inbound[id]; frame != nil && !frame.open {
		to.Replace(&frame.reservation)
		c.dropInbound(id)
	}
}

func (c *connection) dropInbound(id uint64) {
	frame := c.inbound[id]
	if frame == nil {
		return
	}
	frame.release()
	delete(c.inbound, id)
	if len(c.inbound) == 0 {
		c.stallTimer.Stop()
		c.inbound = nil
	}
}

// watchInbound ends a link that stays up while the frames that have reservations do not come. Its calls survive.
// All of the link's pieces count as progress, because a node sends only a few frames at a time.
func (c *connection) watchInbound() {
	before := c.PieceBytes()
	c.stallTimer.Start(stallSilences*c.peer.hub.Timing.Silence, &c.peer.mu, func() {
		if c.PieceBytes()-before < minProgress {
			c.Close(errStalled)
		} else {
			c.watchInbound()
		}
	})
}

// releaseManifest is for when a hello or a manifest has been applied.
func (c *connection) releaseManifest() {
	c.peer.mu.Lock()
	defer c.peer.mu.Unlock()
	if frame := c.inbound[manifestID]; frame != nil && !frame.open {
		c.dropInbound(manifestID)
	}
}

// releaseInbound is for when the connection is no longer read.
func (c *connection) releaseInbound() {
	c.peer.mu.Lock()
	defer c.peer.mu.Unlock()
	c.dropAllInbound()
}

func (c *connection) dropAllInbound() {
	for id := range c.inbound {
		c.dropInbound(id)
	}
}

// requestHeldOutcome waits for memory for a call's outcome, if Admit found none, and asks for it again.
func (p *peer) requestHeldOutcome(ctx context.Context, c *call) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if c.heldSize == 0 || c.done {
		return
	}
	ctx, c.cancelWait = context.WithCancel(ctx)
	defer c.cancelWait()
	frame := &inboundFrame{size: c.heldSize}
	pool, credential := p.inboundPool(), c.credential
	p.mu.Unlock()
	err := pool.Grow(ctx, &frame.nodeShare, credential, frame.size)
	if err == nil {
		err = c.results().Grow(ctx, &frame.reservation, credential, frame.size)
	}
	p.mu.Lock()
	// Without a link the reservation is of no use, and the next link offers the outcome anew.
	if err != nil || c.heldSize != frame.size || c.done || p.current == nil || p.current.Context().Err() != nil {
		frame.release()
		return
	}
	c.heldSize = 0
	p.current.addInbound(c.frame.ID, frame)
	p.current.Send(wire.Frame{Kind: wire.KindResend, ID: c.frame.ID})
}
