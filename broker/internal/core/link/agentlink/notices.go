package agentlink

import (
	"slices"
	"sync"

	"github.com/nexusd/nexusd/internal/clock"
	"github.com/nexusd/nexusd/internal/fair"
	"github.com/nexusd/nexusd/internal/wire"
)

const (
	maxNotices     = 256     // that wait for one slow caller
	maxNoticeBytes = 8 << 20 // that wait for one credential
	// freeNotices of a call are not counted, so that one slow client silences no other of its credential.
	freeNotices = 2
)

// notice is a notification that waits for its caller.
type notice struct {
	payload []byte
	counted bool
}

// noticeBudget counts the bytes of the notices that wait, on all nodes.
type noticeBudget struct {
	mu    sync.Mutex
	usage fair.Usage
}

func (b *noticeBudget) take(credential string, payload []byte) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.usage.Take(maxNoticeBytes, credential, int64(len(payload)))
}

func (b *noticeBudget) release(credential string, n notice) {
	if !n.counted {
		return
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	b.usage.Release(credential, int64(len(n.payload)))
}

// queueNotice queues a notice for its caller, and drops older ones if there are too many.
// The first always stays, since it may be a stream's acknowledgement.
func (p *peer) queueNotice(frame wire.Frame) {
	p.mu.Lock()
	defer p.mu.Unlock()
	c := p.calls[frame.ID]
	budget := &p.hub.notices
	if c == nil || c.done || c.caller.Notify == nil && !c.kept {
		return
	}
	for len(c.notices) == maxNotices || len(c.notices) >= freeNotices && !budget.take(c.credential, frame.Payload) {
		budget.release(c.credential, c.notices[1])
		c.notices = slices.Delete(c.notices, 1, 2)
	}
	c.notices = append(c.notices, notice{frame.Payload, len(c.notices) >= freeNotices})
	clock.Wake(c.wake)
}

// nextNotice takes the oldest that waits. The caller holds p.mu.
func (p *peer) nextNotice(c *call) (payload []byte, ok bool) {
	if len(c.notices) == 0 {
		return nil, false
	}
	first := c.notices[0]
	c.notices = slices.Delete(c.notices, 0, 1)
	p.hub.notices.release(c.credential, first)
	return first.payload, true
}

// dropNotices needs peer.mu.
func (c *call) dropNotices() {
	for _, unread := range c.notices {
		c.peer.hub.notices.release(c.credential, unread)
	}
	c.notices = nil
}
