package agentdock

import (
	"context"
	"time"

	"github.com/nexusd/nexusd/broker/internal/memory"
)

// roomPatience is short, since nothing else is read from the node meanwhile.
const roomPatience = 10 * time.Second

// makeRoom gets room for the answer that begins with head, if a call waits for it. An AgentDock
// cannot send one again, so the call fails if no room comes; the rest must then be discarded.
func (c *connection) makeRoom(head []byte, limit int64) bool {
	size := int64(len(head))
	if size <= memory.Small {
		return true
	}
	if size > memory.Medium {
		size = limit // its length is unknown
	}
	id := requestOf(head)
	c.mu.Lock()
	r := c.waiting[id]
	c.mu.Unlock()
	if r == nil || !r.counts() {
		return id == "" || r != nil
	}
	ctx, cancel := context.WithTimeout(c.ctx, min(roomPatience, c.peer.hub.Timing.Silence/2))
	defer cancel()
	room, err := c.peer.hub.Results.Wait(ctx, size)
	defer room.Release()
	c.mu.Lock()
	defer c.mu.Unlock()
	if err != nil {
		c.finish(id, outcome{err: memory.ErrResultLost})
	}
	if c.waiting[id] == nil {
		return false
	}
	r.room.Adopt(&room)
	return true
}

// requestOf returns the id at the start of a message, or "".
func requestOf(head []byte) string {
	if id := leadingID.FindSubmatch(head[:min(len(head), 1<<10)]); id != nil {
		return string(id[1])
	}
	return ""
}
