package link

import (
	"context"
	"time"

	"github.com/nexusd/nexusd/agentlink/fault"
	"github.com/nexusd/nexusd/agentlink/mcp"
	"github.com/nexusd/nexusd/agentlink/wire"
	"github.com/nexusd/nexusd/broker/internal/fleet"
	"github.com/nexusd/nexusd/broker/internal/memory"
)

const (
	// maxNotices bounds those that wait for a slow caller. The oldest go first.
	maxNotices = 256
	// maxListeners bounds the endless calls, which take no place from the others.
	maxListeners = 256
)

// call is one tool call, from its start until its caller has the outcome.
type call struct {
	frame   wire.Frame // kept, in case the node never receives it
	caller  fleet.Caller
	endless bool
	wake    chan struct{} // never closed

	// Guarded by peer.mu.
	sent    bool
	notices [][]byte
	done    bool
	result  mcp.Raw
	err     error
	// A large outcome of size has room while it arrives, or is postponed.
	size        int64
	room        memory.Room
	postponed   bool
	stopWaiting context.CancelFunc
	watch       *time.Timer
}

func (c *call) sendOn(link *connection) {
	c.sent = true
	link.Send(c.frame)
}

func (c *call) signal() {
	select {
	case c.wake <- struct{}{}:
	default:
	}
}

// Call implements fleet.Link.
func (p *peer) Call(ctx context.Context, request wire.Call, caller fleet.Caller) (mcp.Raw, error) {
	c := &call{frame: wire.Frame{Kind: wire.KindCall, Payload: request.Encode()}, caller: caller, endless: request.Method == mcp.Listen, wake: make(chan struct{}, 1)}
	if ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	caller.Room.Release() // that of an earlier round
	sent, err := p.begin(c)
	if err != nil {
		return nil, err
	}
	defer caller.Room.Adopt(&c.room) // the call is settled by then, and nobody else has it
	var patience <-chan time.Time
	if !sent {
		patience = time.After(p.hub.opts.Wait)
	}
	for {
		select {
		case <-c.wake:
		case <-patience:
			p.failIfUnsent(c)
		case <-ctx.Done():
			p.cancel(c)
			return nil, context.Cause(ctx)
		}
		p.mu.Lock()
		notices, done, postponed := c.notices, c.done, c.postponed
		c.notices = nil
		p.mu.Unlock()
		for _, notice := range notices {
			caller.Notify(wire.DecodeNotice(notice))
		}
		if done {
			return c.result, c.err
		}
		if postponed {
			p.fetchPostponed(ctx, c)
		}
	}
}

// Request implements fleet.Link.
func (p *peer) Request(ctx context.Context, method, target string, body mcp.Raw) (mcp.Raw, error) {
	return p.Call(ctx, wire.Call{Server: wire.RuntimeServer, Tool: method + " " + target, Arguments: body}, fleet.Caller{})
}

func (p *peer) begin(c *call) (sent bool, err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	switch {
	// Renaming members can make a call longer than its request, and the node would hang up.
	case int64(len(c.frame.Payload)) > p.hub.opts.MaxRequest+wire.Slack:
		return false, fault.New(fault.RequestTooLarge, "The call is over the limit of %d bytes. It did not run.", p.hub.opts.MaxRequest)
	case p.current == nil && !p.reconnecting():
		return false, p.offline()
	case c.endless && p.listeners >= maxListeners:
		return false, fault.New(fault.NodeBusy, "The servers of the node %q have %d streams open, which is the limit.", p.node.Record().Name, maxListeners)
	case !c.endless && len(p.calls)-p.listeners >= p.hub.opts.MaxCalls && !p.evictOrphan():
		return false, fault.New(fault.NodeBusy,
			"The node %q has %d calls in flight, which is the limit. This one did not run; try again shortly.", p.node.Record().Name, len(p.calls)-p.listeners)
	case p.calls == nil:
		p.calls = map[uint64]*call{}
	}
	if p.lastID++; c.endless {
		p.listeners++
	}
	c.frame.ID, p.calls[p.lastID] = p.lastID, c
	if p.current != nil {
		c.sendOn(p.current)
	}
	return c.sent, nil
}

func (p *peer) failIfUnsent(c *call) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !c.sent {
		p.settle(c.frame.ID, nil, p.offline())
	}
}

// cancel needs no memory of an outage: the next Welcome will not want the call.
func (p *peer) cancel(c *call) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.withdraw(c, nil)
}

var errEvicted = fault.New(fault.Cancelled, "The client had gone, and a new call needed this one's place.")

// evictOrphan cancels the oldest call whose result nobody can receive any more.
func (p *peer) evictOrphan() bool {
	var oldest *call
	for id, c := range p.calls {
		if c.caller.Connection != nil && c.caller.Connection.Err() != nil && (oldest == nil || id < oldest.frame.ID) {
			oldest = c
		}
	}
	if oldest != nil {
		p.withdraw(oldest, errEvicted)
	}
	return oldest != nil
}

func (p *peer) withdraw(c *call, reason error) {
	defer p.settle(c.frame.ID, nil, reason)
	if p.current != nil && c.sent && !c.done {
		p.current.Abort(c.frame.ID)
		p.current.Send(wire.Frame{Kind: wire.KindCancel, ID: c.frame.ID})
	}
}

func (p *peer) settle(id uint64, result mcp.Raw, err error) {
	if c := p.calls[id]; c != nil {
		if delete(p.calls, id); c.endless {
			p.listeners--
		}
		c.done, c.result, c.err = true, result, err
		c.stopWatching()
		if c.stopWaiting != nil {
			c.stopWaiting()
		}
		c.signal()
	}
}

// conclude takes a call's outcome from the node, and lets the node forget it.
func (p *peer) conclude(from *connection, frame wire.Frame) {
	var result mcp.Raw
	var err error
	switch frame.Kind {
	case wire.KindResult:
		result = frame.Payload
	case wire.KindRPCError:
		err = mcp.ParseError(frame.Payload)
	default:
		err = wire.DecodeFailure(frame)
	}
	p.mu.Lock()
	p.settle(frame.ID, result, err)
	p.mu.Unlock()
	// A small outcome costs the node little to keep, so its Ack waits for a lift.
	if ack := (wire.Frame{Kind: wire.KindAck, ID: frame.ID}); frame.Large() {
		from.Send(ack)
	} else {
		from.SendLater(ack)
	}
}

func (p *peer) report(frame wire.Frame) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if c := p.calls[frame.ID]; c != nil && c.caller.Notify != nil && !frame.Large() {
		if len(c.notices) == maxNotices {
			c.notices = c.notices[1:]
		}
		c.notices = append(c.notices, frame.Payload)
		c.signal()
	}
}
