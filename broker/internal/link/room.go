package link

import (
	"context"
	"errors"
	"time"

	"github.com/nexusd/nexusd/agentlink/wire"
)

// A node that has been given room must send leastProgress in each stallSilences times Timing.Silence.
const (
	leastProgress = 32 << 10
	stallSilences = 3
)

var errStalled = errors.New("the node stopped sending a large result")

// admit decides whether a frame that comes in pieces is taken now. An outcome for
// which there is no room stays on its node, which keeps it anyway, until there is.
func (c *connection) admit(kind wire.Kind, id uint64, size int64) bool {
	if kind != wire.KindResult && kind != wire.KindRPCError && kind != wire.KindFailure {
		return true
	}
	p := c.peer
	p.mu.Lock()
	defer p.mu.Unlock()
	call := p.calls[id]
	switch {
	case call == nil:
		c.Send(wire.Frame{Kind: wire.KindAck, ID: id})
		return false
	case p.current != c:
		return false // the node sends it on the next link
	case call.room.Held() && call.size == size:
		return true
	}
	call.room.Release()
	var free bool
	call.room, free = p.hub.opts.Results.Try(size)
	if call.size, call.postponed = size, !free; call.postponed {
		c.Send(wire.Frame{Kind: wire.KindHold, ID: id})
		call.signal()
	} else {
		c.watchArrival(call)
	}
	return free
}

// watchArrival ends a link that lives on while an outcome with room does not come, since other
// nodes' calls wait for that room. The call survives. All of the link's pieces count as
// progress, because a node sends only a few outcomes at a time. The caller holds peer.mu.
func (c *connection) watchArrival(call *call) {
	p, before := c.peer, c.PieceBytes()
	call.stopWatching()
	var timer *time.Timer
	timer = time.AfterFunc(stallSilences*p.hub.opts.Timing.Silence, func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		switch {
		case call.watch != timer || !call.room.Held():
		case c.PieceBytes()-before < leastProgress:
			c.Close(errStalled)
		default:
			c.watchArrival(call)
		}
	})
	call.watch = timer
}

func (c *call) stopWatching() {
	if c.watch != nil {
		c.watch.Stop()
		c.watch = nil
	}
}

// fetchPostponed waits for room for a call's outcome, if admit found none, and asks for it again.
func (p *peer) fetchPostponed(ctx context.Context, c *call) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !c.postponed || c.done {
		return
	}
	ctx, c.stopWaiting = context.WithCancel(ctx)
	defer c.stopWaiting()
	size := c.size
	p.mu.Unlock()
	room, err := p.hub.opts.Results.Wait(ctx, size)
	p.mu.Lock()
	defer room.Release()
	// Without a link the room is of no use, and the next link offers the outcome anew.
	if err == nil && c.postponed && !c.done && c.size == size && p.current != nil {
		c.postponed = false
		c.room.Adopt(&room)
		p.current.watchArrival(c)
		p.current.Send(wire.Frame{Kind: wire.KindResend, ID: c.frame.ID})
	}
}
