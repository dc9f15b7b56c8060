package agentlink

import (
	"cmp"
	"context"
	"errors"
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

// call is one tool call, from its start until its caller has the outcome. One that is kept lasts until it is released.
type call struct {
	peer       *peer
	frame      wire.Frame // kept, in case the node never receives it
	credential string
	listener   bool
	counted    bool // in Node.Calls
	// reclaimed is set for a call that another broker process has sent, so that there is no frame to send again.
	reclaimed bool
	// foreign is set for a call that another broker has made. It has no caller.
	foreign bool
	wake    chan struct{} // never closed

	// Guarded by peer.mu.
	caller fleet.Caller
	// claim is set once there is a link to send the call on.
	claim          fleet.Claim
	generation     uint64 // of that link
	keepable, kept bool
	// unclaimed is set for a reclaimed call until a welcome has claimed it.
	unclaimed bool
	// unwanted is set for one that is claimed only to be cancelled. It has no caller.
	unwanted bool
	// gone is what the node's broker has been told of caller.Gone.
	gone bool
	// hop is the one on which it was routed, in either direction.
	hop *hop
	// away is set for a kept call until its caller has been told fleet.ErrAway.
	away        bool
	sent        bool
	sentAt      time.Time // only if the node is to report its timing
	notices     []notice
	done        bool
	result      mcp.Raw
	err         error
	reservation memory.Reservation // that of a large outcome, once it has arrived
	// heldSize is the size of an outcome that waits on the node for memory, or zero.
	heldSize   int64
	cancelWait context.CancelFunc

	// Only for a foreign call, and guarded by peer.mu. waiting is its outcome, or the last notice that had no hop.
	waiting                 wire.Frame
	toldStart, awaitsMemory bool
	sweeps                  int8 // that have found its broker gone
}

// Call implements fleet.Link.
func (p *peer) Call(ctx context.Context, request wire.Call, caller fleet.Caller) (mcp.Raw, error) {
	c := &call{
		peer: p, frame: wire.Frame{Kind: wire.KindCall, Payload: request.Encode()},
		credential: cmp.Or(caller.Share, request.Credential), caller: caller,
		listener: request.Method == mcp.Listen, wake: make(chan struct{}, 1),
		counted: request.Method != mcp.Listen && request.Server != wire.RuntimeServer,
	}
	if ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	caller.Memory.Release() // that of an earlier round
	linked, err := p.begin(c)
	if err != nil {
		return nil, err
	}
	if !linked {
		err = c.awaitLink(ctx)
	}
	if err == nil && caller.Recorder != nil {
		err = caller.Recorder.Sending(c)
	}
	for err == nil && !c.send() {
		err = c.awaitLink(ctx)
	}
	if err != nil {
		return nil, c.end(err)
	}
	return c.await(ctx, caller)
}

// awaitLink waits for a node that is reconnecting.
func (c *call) awaitLink(ctx context.Context) error {
	p := c.peer
	p.mu.Lock()
	timeout := time.After(p.hub.ReconnectWait + max(time.Until(p.noticedBy), 0))
	p.mu.Unlock()
	for {
		p.mu.Lock()
		done, linked := c.done, p.address(c)
		p.mu.Unlock()
		if done {
			return c.err
		} else if linked {
			return nil
		}
		select {
		case <-c.wake:
		case <-timeout:
			return p.offline()
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

// address ties a call to the node's process, and reports whether there is a link. The caller holds p.mu.
func (p *peer) address(c *call) bool {
	if p.current != nil && c.claim.Boot == "" {
		c.claim = fleet.Claim{Boot: p.boot, Origin: wire.Origin{Epoch: p.hub.epoch, ID: c.frame.ID}}
		c.generation, c.keepable = p.generation, p.current.Supports(wire.FeatureKeptCalls)
	}
	return p.current != nil
}

// send reports whether there was still a link.
func (c *call) send() bool {
	p := c.peer
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.current != nil && !c.done {
		c.sent = true
		if c.caller.Ran != nil && p.current.Supports(wire.FeatureTimings) {
			c.sentAt = time.Now()
			wire.AskForTiming(c.frame.Payload)
		}
		if c.kept && c.generation != p.generation { // its record may be older than a claim on this link
			p.resend([]*call{c})
		} else {
			c.deliver()
		}
	}
	return c.sent
}

// deliver puts the call on the link. The caller holds p.mu.
func (c *call) deliver() {
	to := c.peer.current
	if to.hop != nil {
		c.route(0)
	}
	to.SendFor(c.credential, c.frame)
}

// await passes on the notices of a call that was sent, and returns its outcome.
func (c *call) await(ctx context.Context, caller fleet.Caller) (_ mcp.Raw, err error) {
	p := c.peer
	defer func() { _ = c.end(err) }() // also after a panic in Notify
	var left <-chan struct{}
	var recheck <-chan time.Time
	if p.hub.Cluster != nil && caller.Connection != nil {
		left = caller.Connection.Done()
	}
	for {
		select {
		case <-c.wake:
			if recheck != nil {
				recheck = c.reportGone()
			}
		case <-left:
			left, recheck = nil, c.reportGone()
		case <-recheck:
			recheck = c.reportGone()
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
		p.mu.Lock()
		notice, hasNotice := p.nextNotice(c)
		done, held, away := c.done, c.heldSize > 0, c.away
		p.mu.Unlock()
		switch {
		case hasNotice:
			if caller.Notify != nil {
				caller.Notify(wire.DecodeNotice(notice))
			}
			clock.Wake(c.wake) // more may wait
		case done:
			return c.result, c.err
		case away:
			return nil, fleet.ErrAway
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

func (p *peer) begin(c *call) (linked bool, err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if err := p.checkSize(c.frame); err != nil {
		return false, err
	}
	if p.current == nil && !p.reconnecting() {
		return false, p.offline()
	}
	if err := p.checkLimits(c); err != nil {
		return false, err
	}
	p.add(c)
	return p.address(c), nil
}

// checkSize is needed because renaming members can make a call longer than its request, and the node would hang up.
func (p *peer) checkSize(call wire.Frame) error {
	if int64(len(call.Payload)) > p.hub.MaxRequest+wire.Slack {
		return fault.New(fault.RequestTooLarge,
			"The call is over the limit of %d bytes. It did not run.", p.hub.MaxRequest)
	}
	return nil
}

// checkLimits says why the node has no place for a call. The caller holds p.mu.
func (p *peer) checkLimits(c *call) error {
	switch {
	case c.listener && !p.listeners.Allows(maxListeners, c.credential, 1):
		return fault.New(fault.NodeBusy,
			"This credential has %d streams open on the node %q, which is its limit.",
			p.listeners.Held(c.credential), p.node.Record().Name)
	case !c.listener && !p.hasCapacity(c.credential) && !p.evictOrphan(c.credential):
		return link.Busy(p.node, p.running.Held(c.credential))
	}
	return nil
}

// add gives a call its id. The caller holds p.mu.
func (p *peer) add(c *call) {
	if p.lastID++; p.hub.Cluster != nil {
		p.lastID = p.hub.nextID()
	}
	p.enter(c, p.lastID)
}

func (p *peer) enter(c *call, id uint64) {
	if p.calls == nil {
		p.calls = map[uint64]*call{}
	}
	p.usageOf(c).Add(c.credential, 1)
	c.frame.ID = id
	p.calls[id] = c
}

// open returns the call with this id if it has no outcome yet. The caller holds p.mu.
func (p *peer) open(id uint64) *call {
	if c := p.calls[id]; c != nil && !c.done {
		return c
	}
	return nil
}

func (p *peer) hasCapacity(credential string) bool {
	held := int64(len(p.calls)) - p.listeners.Total()
	return held < wire.MaxCalls && p.running.Allows(int64(p.hub.MaxCalls), credential, 1)
}

func (p *peer) usageOf(c *call) *fair.Usage {
	if c.listener {
		return &p.listeners
	}
	return &p.running
}

// end is for a call whose caller returns with err, which it returns. A cancel needs no memory of an outage: the next
// Welcome will not want the call.
func (c *call) end(err error) error {
	p := c.peer
	p.mu.Lock()
	defer p.mu.Unlock()
	if errors.Is(err, fleet.ErrAway) {
		c.away, c.caller = false, fleet.Caller{}
		return err
	}
	if !c.done {
		p.cancel(c, nil)
	}
	c.dropNotices()
	c.caller.Memory.Replace(&c.reservation)
	c.frame.Payload, c.result, c.caller = nil, nil, fleet.Caller{} // a record may keep the call for long
	return err
}

var errEvicted = fault.New(fault.Cancelled, "The client had gone, and a new call needed this one's place.")

// evictOrphan cancels the credential's oldest call whose result nobody can receive any more.
func (p *peer) evictOrphan(credential string) bool {
	var oldest *call
	for id, c := range p.calls {
		if c.credential == credential && !c.done && c.isOrphan() && (oldest == nil || id < oldest.frame.ID) {
			oldest = c
		}
	}
	switch {
	case oldest == nil:
	case oldest.foreign: // only its own broker may cancel it, or that one could take it for lost and send it again
		oldest.gone = false
		oldest.hop.Send(wire.Frame{Kind: wire.KindCancel, ID: oldest.frame.ID})
	default:
		p.cancel(oldest, errEvicted)
	}
	return oldest != nil
}

func (c *call) isOrphan() bool { return c.foreign && c.gone && c.hop != nil || c.caller.Gone() }

func (p *peer) cancel(c *call, reason error) {
	// A kept call is no longer this broker's to cancel once the others have gone on without it.
	adopted := c.kept && !c.foreign && p.hub.Cluster.Context().Err() != nil
	if p.current != nil && (c.sent || c.kept) && !adopted {
		p.current.Abort(c.frame.ID)
		p.current.Send(wire.Frame{Kind: wire.KindCancel, ID: c.frame.ID})
	}
	if c.unclaimed && !c.done && !adopted && p.hub.Cluster != nil {
		// Its node knows it by an id that may be on no record, and a welcome wants all the calls of other brokers.
		p.reclaim(c.claim, c.credential).unwanted = true
	}
	p.fail(c, reason)
}

// fail ends a call without an outcome from its node. One that has an outcome keeps it.
func (p *peer) fail(c *call, err error) {
	if !c.done {
		p.settle(c, nil, err)
	}
	if c.foreign {
		if c.hop != nil && c.waiting.Large() {
			c.hop.Abort(c.frame.ID)
		}
		c.reservation.Release()
	}
	c.bind(nil)
	delete(p.calls, c.frame.ID)
}

// settle gives a call its outcome, once. It frees the call's place, which the next round of a kept one may need.
func (p *peer) settle(c *call, result mcp.Raw, err error) {
	p.usageOf(c).Release(c.credential, 1)
	c.done = true
	c.result, c.err = result, err
	if p.current != nil {
		p.current.Abort(c.frame.ID) // a node that answers calls unread must not leave them queued
		p.current.transferReservation(c.frame.ID, &c.reservation)
	}
	if c.cancelWait != nil {
		c.cancelWait()
	}
	clock.Wake(c.wake)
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
	c := p.calls[frame.ID]
	switch {
	case p.current != from && p.current != nil: // the newer link brings it again, and is the one to acknowledge it
		return
	case c == nil:
		from.Offer(ack) // the node has been told to forget it already
		return
	case c.done, !c.sent: // a new link has brought it again, or the node has guessed an id
		return
	case c.kept: // Release acknowledges it, once the record has it
	case frame.Large():
		from.Send(ack)
	default: // a small outcome costs the node little to keep, so its Ack leaves with the next frame
		from.SendLater(ack)
	}
	p.settle(c, result, err)
	if !c.kept {
		c.bind(nil)
		delete(p.calls, c.frame.ID)
	}
}
