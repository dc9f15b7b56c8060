package agentlink

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/core/link"
	"github.com/nexusd/nexusd/broker/internal/platform/memory"
	"github.com/nexusd/nexusd/internal/clock"
	"github.com/nexusd/nexusd/internal/fair"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

// maxListeners is the limit of the mcp.Listen calls, which do not count against MaxCalls.
const maxListeners = 256

// call is one tool call, from its start until its caller has the outcome.
type call struct {
	frame      wire.Frame // kept, in case the node never receives it
	credential string
	caller     fleet.Caller
	listener   bool
	wake       chan struct{} // never closed

	// Guarded by peer.mu.
	sent        bool
	notices     []notice
	done        bool
	result      mcp.Raw
	err         error
	reservation memory.Reservation // that of a large outcome, once it has arrived
	// heldSize is the size of an outcome that waits on the node for memory, or zero.
	heldSize   int64
	cancelWait context.CancelFunc
}

func (c *call) sendOn(conn *connection) {
	c.sent = true
	conn.SendFor(c.credential, c.frame)
}

// Call implements fleet.Link.
func (p *peer) Call(ctx context.Context, request wire.Call, caller fleet.Caller) (mcp.Raw, error) {
	c := &call{
		frame: wire.Frame{Kind: wire.KindCall, Payload: request.Encode()}, credential: request.Credential,
		caller: caller, listener: request.Method == mcp.Listen, wake: make(chan struct{}, 1),
	}
	if ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	caller.Memory.Release() // that of an earlier round
	sent, err := p.begin(c)
	if err != nil {
		return nil, err
	}
	defer p.end(c)
	var timeout <-chan time.Time
	if !sent {
		timeout = time.After(p.hub.ReconnectWait)
	}
	for {
		select {
		case <-c.wake:
		case <-timeout:
			p.failIfUnsent(c)
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
		p.mu.Lock()
		notice, hasNotice := p.nextNotice(c)
		done, held := c.done, c.heldSize > 0
		p.mu.Unlock()
		switch {
		case hasNotice:
			caller.Notify(wire.DecodeNotice(notice))
			clock.Wake(c.wake) // more may wait
		case done:
			return c.result, c.err
		case held:
			p.requestHeldOutcome(ctx, c)
		}
	}
}

// Request implements fleet.Link.
func (p *peer) Request(ctx context.Context, credential, method, target string, body mcp.Raw) (mcp.Raw, error) {
	call := wire.Call{Server: wire.RuntimeServer, Tool: method + " " + target, Arguments: body}
	call.Credential = credential
	return p.Call(ctx, call, fleet.Caller{})
}

func (p *peer) begin(c *call) (sent bool, err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	switch {
	// Renaming members can make a call longer than its request, and the node would hang up.
	case int64(len(c.frame.Payload)) > p.hub.MaxRequest+wire.Slack:
		return false, fault.New(fault.RequestTooLarge,
			"The call is over the limit of %d bytes. It did not run.", p.hub.MaxRequest)
	case p.current == nil && !p.reconnecting():
		return false, p.offline()
	case c.listener && !p.listeners.Allows(maxListeners, c.credential, 1):
		return false, fault.New(fault.NodeBusy,
			"This credential has %d streams open on the node %q, which is its limit.",
			p.listeners.Held(c.credential), p.node.Record().Name)
	case !c.listener && !p.hasCapacity(c.credential) && !p.evictOrphan(c.credential):
		return false, link.Busy(p.node, p.running.Held(c.credential))
	case p.calls == nil:
		p.calls = map[uint64]*call{}
	}
	p.lastID++
	p.usageOf(c).Add(c.credential, 1)
	c.frame.ID = p.lastID
	p.calls[p.lastID] = c
	if p.current != nil {
		c.sendOn(p.current)
	}
	return c.sent, nil
}

func (p *peer) hasCapacity(credential string) bool {
	return p.running.Total() < wire.MaxCalls && p.running.Allows(int64(p.hub.MaxCalls), credential, 1)
}

func (p *peer) usageOf(c *call) *fair.Usage {
	if c.listener {
		return &p.listeners
	}
	return &p.running
}

func (p *peer) failIfUnsent(c *call) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !c.sent {
		p.settle(c.frame.ID, nil, p.offline())
	}
}

// end is for a call whose caller returns, for whatever reason. A cancel needs no
// memory of an outage: the next Welcome will not want the call.
func (p *peer) end(c *call) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !c.done {
		p.cancel(c, nil)
	}
	for _, unread := range c.notices {
		p.hub.notices.release(c.credential, unread)
	}
	c.caller.Memory.Replace(&c.reservation)
}

var errEvicted = fault.New(fault.Cancelled, "The client had gone, and a new call needed this one's place.")

// evictOrphan cancels the credential's oldest call whose result nobody can receive any more.
func (p *peer) evictOrphan(credential string) bool {
	var oldest *call
	for id, c := range p.calls {
		if c.credential == credential && c.caller.Gone() && (oldest == nil || id < oldest.frame.ID) {
			oldest = c
		}
	}
	if oldest != nil {
		p.cancel(oldest, errEvicted)
	}
	return oldest != nil
}

func (p *peer) cancel(c *call, reason error) {
	if p.current != nil && c.sent {
		p.current.Abort(c.frame.ID)
		p.current.Send(wire.Frame{Kind: wire.KindCancel, ID: c.frame.ID})
	}
	p.settle(c.frame.ID, nil, reason)
}

func (p *peer) settle(id uint64, result mcp.Raw, err error) {
	if c := p.calls[id]; c != nil {
		delete(p.calls, id)
		p.usageOf(c).Release(c.credential, 1)
		c.done = true
		c.result, c.err = result, err
		if p.current != nil {
			p.current.Abort(id) // a node that answers calls unread must not leave them queued
			p.current.transferReservation(id, &c.reservation)
		}
		if c.cancelWait != nil {
			c.cancelWait()
		}
		clock.Wake(c.wake)
	}
}

// handleOutcome takes a call's outcome from the node, and lets the node forget it.
func (p *peer) handleOutcome(from *connection, frame wire.Frame) {
	var result mcp.Raw
	var err error
	switch frame.Kind {
	case wire.KindResult:
		result = frame.Payload
	case wire.KindRPCError:
		err = mcp.ParseError(frame.Payload)
	default:
		err = wire.DecodeFailure(frame)
		if fault.Is(err, fault.Internal) { // so that its id leads from the broker's log to the node's
			p.hub.Log.Error().Str("node", p.node.Record().Name).Str("error", catalog.Clip(err.Error(), 300)).
				Msg("internal error on a node, whose own log has the cause")
		}
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	ack := wire.Frame{Kind: wire.KindAck, ID: frame.ID}
	switch {
	case p.calls[frame.ID] == nil:
		from.Offer(ack) // the node has been told to forget it already
	case frame.Large():
		from.Send(ack)
	default: // a small outcome costs the node little to keep, so its Ack leaves with the next frame
		from.SendLater(ack)
	}
	p.settle(frame.ID, result, err)
}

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
	if c == nil || c.caller.Notify == nil {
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
