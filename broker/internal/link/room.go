package link

import (
	"context"

	"github.com/nexusd/nexusd/agentlink/wire"
)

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
	}
	return free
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
		p.current.Send(wire.Frame{Kind: wire.KindResend, ID: c.frame.ID})
	}
}
