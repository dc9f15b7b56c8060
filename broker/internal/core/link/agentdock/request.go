package agentdock

import (
	"bytes"
	"context"
	"errors"
	"io"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/core/link"
	"github.com/nexusd/nexusd/broker/internal/platform/memory"
	"github.com/nexusd/nexusd/internal/bounds"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/lazyregexp"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

// The operations.
const (
	callTool       = "tool.call"
	readContext    = "context.local"
	requestRuntime = "runtime.request"
	readResource   = "resource.read"
	readArtifact   = "artifact.read"
)

const (
	// maxMessage is the node's limit. Past it the node hangs up, which would fail every other call.
	maxMessage = 8 << 20
	// nodeFailure is the node's own code for a failure that has none.
	nodeFailure fault.Code = "NODE_OPERATION_FAILED"
)

var errTooLarge = fault.New(fault.RequestTooLarge,
	"The call is over the %d MiB that an AgentDock takes. It did not run.", maxMessage>>20)

var codePattern = lazyregexp.New(`^[A-Z][A-Z0-9_]{0,63}$`)

// request is one tool.invoke. It is sent once at most, since the node keeps nothing across links.
type request struct {
	credential string // empty for the broker's own
	operation  string
	arguments  mcp.Raw
	// trace holds the members of a W3C trace context.
	trace mcp.Object
	// timeout is zero for no limit.
	timeout time.Duration
	caller  fleet.Caller
	// origin is set if another broker has the caller, and orphan once that one has said that its client has gone.
	origin origin
	orphan atomic.Bool
	sent   bool

	outcome chan outcome
	// reservation is guarded by connection.mu while the request waits.
	reservation memory.Reservation
}

type outcome struct {
	result mcp.Raw
	err    error
}

// countsAsCall leaves out the reads of downloads, which their own budget bounds.
func (r *request) countsAsCall() bool { return r.operation != readArtifact }

func decodeError(reported mcp.Object) error {
	code := fault.Code(reported.Text("code"))
	switch category := reported.Text("category"); {
	case category == "not_found":
		code = fault.NotFound
	case category == "validation":
		code = fault.InvalidArgument
	case !codePattern.MatchString(string(code)) || code == fault.Unauthorized || code == fault.Internal:
		code = nodeFailure // the last two would pass for the broker's own
	}
	return fault.New(code, "The node says: %s (%.64s)", catalog.Clip(reported.Text("message"), 2000),
		reported.Text("code"))
}

// invoke sends r on the node's link, whichever broker has that.
func (p *peer) invoke(ctx context.Context, r *request) (mcp.Raw, error) {
	c := p.linkHere(ctx)
	ctx, cancel := p.limit(ctx, r.timeout)
	defer cancel()
	if c == nil {
		return p.forward(ctx, r)
	}
	return c.invoke(ctx, r)
}

// limit ends ctx after a timeout, unless that is zero.
func (p *peer) limit(ctx context.Context, timeout time.Duration) (context.Context, context.CancelFunc) {
	if timeout == 0 {
		return ctx, func() {}
	}
	return context.WithTimeoutCause(ctx, timeout,
		link.OutcomeUnknown(p.node, "no answer came within "+timeout.String()))
}

func (c *connection) invoke(ctx context.Context, r *request) (mcp.Raw, error) {
	if !c.serves[r.operation] {
		return nil, fault.New(fault.NotFound,
			"The AgentDock on the node %q does not offer %s.", c.peer.node.Record().Name, r.operation)
	}
	id, err := c.register(r)
	if err != nil && c.markOrphans(ctx, r.credential) {
		id, err = c.register(r)
	}
	if err != nil {
		return nil, err
	}
	r.caller.Memory.Release() // that of an earlier round
	defer r.caller.Memory.Replace(&r.reservation)
	defer c.settle(id, outcome{}, nil)
	message := append(mcp.Object{
		{Name: "type", Value: mcp.Quote("tool.invoke")}, {Name: "request_id", Value: mcp.Quote(id)},
		{Name: "operation", Value: mcp.Quote(r.operation)}, {Name: "arguments", Value: r.arguments},
	}, r.trace...).JSON()
	if len(message) > maxMessage {
		return nil, errTooLarge
	}
	if err := c.enqueue(ctx, r.credential, message); err != nil {
		return nil, err
	}
	r.sent = true
	return c.await(ctx, id, r)
}

// enqueue returns nil once the writer has the message. After an error it has surely not been sent.
func (c *connection) enqueue(ctx context.Context, credential string, message []byte) error {
	turn, err := c.queued.Wait(ctx, credential, int64(len(message)))
	if err != nil {
		return err
	}
	defer turn.Release()
	select {
	case c.outbox <- message:
		return nil
	case <-c.ctx.Done():
		return c.peer.offline()
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

func (c *connection) await(ctx context.Context, id string, r *request) (mcp.Raw, error) {
	select {
	case o := <-r.outcome:
		return o.result, o.err
	case <-ctx.Done():
		c.cancel(id)
		return nil, context.Cause(ctx)
	case <-c.ctx.Done():
	}
	select {
	case o := <-r.outcome: // it came just before the end
		return o.result, o.err
	default:
		return nil, link.OutcomeUnknown(c.peer.node, "its link ended, and an AgentDock cannot resume a call")
	}
}

func (c *connection) cancel(id string) {
	select {
	case c.cancels <- id:
	default: // the node reads nothing, so its link is about to end, which cancels all
	}
}

func (c *connection) register(r *request) (id string, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if r.countsAsCall() {
		if !c.calls.Allows(int64(c.peer.hub.MaxCalls), r.credential, 1) && !c.evictOrphan(r.credential) {
			return "", link.Busy(c.peer.node, c.calls.Held(r.credential))
		}
		c.calls.Add(r.credential, 1)
	}
	if r.credential != c.waitingCredential {
		c.cancelWait()
	}
	c.lastID++
	id = "req_" + strconv.FormatUint(c.lastID, 10)
	r.outcome = make(chan outcome, 1)
	c.waiting[id] = r
	return id, nil
}

// evictOrphan gives up a call of the credential whose client has gone.
func (c *connection) evictOrphan(credential string) bool {
	for id, r := range c.waiting {
		if r.credential == credential && (r.caller.Gone() || r.orphan.Load()) {
			c.cancel(id)
			c.finish(id, outcome{err: context.Canceled})
			return true
		}
	}
	return false
}

// settle gives a request its outcome and, if that is not nil, the outcome's reservation.
// It drops the answer to a request that nobody waits for.
func (c *connection) settle(id string, o outcome, reservation *memory.Reservation) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if r := c.waiting[id]; r != nil && reservation != nil {
		r.reservation.Replace(reservation)
	}
	c.finish(id, o)
}

func (c *connection) finish(id string, o outcome) {
	r := c.waiting[id]
	if r == nil {
		return
	}
	delete(c.waiting, id)
	if r.countsAsCall() {
		c.calls.Release(r.credential, 1)
	}
	r.outcome <- o
}

const (
	// memoryTimeout is short, since nothing else is read from the node meanwhile.
	memoryTimeout = 10 * time.Second
	// headSize is how far into a message its request_id is looked for.
	headSize = 1 << 10
)

// leadingID finds the request of a message that has not been read whole.
var leadingID = lazyregexp.New(`^\s*\{[^{]*"request_id"\s*:\s*"(\w+)"`)

// activityReader counts each part of a long message as activity.
type activityReader struct {
	io.Reader
	*connection
}

func (r activityReader) Read(p []byte) (int, error) {
	defer r.markActive()
	return r.Reader.Read(p)
}

func (c *connection) receive() error {
	for {
		_, reader, err := c.socket.Reader(c.ctx)
		if err != nil {
			return err
		}
		if err := c.readMessage(activityReader{reader, c}); err != nil {
			return err
		}
	}
}

// readMessage reads one message to its end. An AgentDock cannot send an answer
// again, so a call fails if its answer is too large or gets no memory.
func (c *connection) readMessage(message io.Reader) error {
	var reservation memory.Reservation
	defer reservation.Release()
	head, err := io.ReadAll(io.LimitReader(message, headSize))
	if err != nil {
		return err
	}
	if len(head) < headSize {
		return c.handle(head, &reservation)
	}
	var id string
	if match := leadingID.FindSubmatch(head); match != nil {
		id = string(match[1])
	}
	limit := max(c.peer.hub.MaxResult, 2*wire.MaxChunk) + wire.Slack
	whole := io.MultiReader(bytes.NewReader(head), message)
	grow := func(size int64) bool { return c.reserve(&reservation, id, size) }
	data, err := io.ReadAll(memory.Reserving(whole, limit, grow))
	switch {
	case err == nil:
		return c.handle(data, &reservation)
	case !errors.Is(err, memory.ErrExhausted) && !errors.Is(err, bounds.ErrTooLarge):
		return err
	case id == "":
		return errors.New("the node sent a message that is too large and answers no request")
	case errors.Is(err, memory.ErrExhausted):
		c.settle(id, outcome{err: memory.ErrResultLost}, nil)
	default:
		c.settle(id, outcome{err: wire.ResultTooLarge(c.peer.hub.MaxResult)}, nil)
	}
	reservation.Release()
	_, err = io.Copy(io.Discard, whole)
	return err
}

// reserve grows reservation to size, for the answer to the request id.
func (c *connection) reserve(reservation *memory.Reservation, id string, size int64) bool {
	hub := c.peer.hub
	c.mu.Lock()
	r := c.waiting[id]
	c.mu.Unlock()
	switch {
	case id == "":
		return hub.Manifests.TryGrow(reservation, c.peer.node.Share(), size)
	case r == nil:
		return false
	case !r.countsAsCall(): // its download has reserved memory for a chunk
		return size <= memory.Medium
	case hub.Results.TryGrow(reservation, r.credential, size):
		return true
	}
	// One credential's slow client must not hold up the answers to others.
	ctx, cancel := context.WithTimeout(c.ctx, min(memoryTimeout, hub.Timing.Silence/2))
	defer cancel()
	return c.canWait(r.credential, cancel) && hub.Results.Grow(ctx, reservation, r.credential, size) == nil
}

// canWait reports whether no other credential waits for the node, and has stop called when one does.
func (c *connection) canWait(credential string, stop context.CancelFunc) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, r := range c.waiting {
		if r.credential != credential {
			return false
		}
	}
	c.waitingCredential, c.cancelWait = credential, stop
	return true
}

// handle ignores heartbeats, which count as activity by now, and types that it does not know.
func (c *connection) handle(data []byte, reservation *memory.Reservation) error {
	message, err := mcp.ParseObject(data)
	if err != nil {
		return errors.New("the node sent a message that is not a JSON object")
	}
	switch id := message.Text("request_id"); message.Text("type") {
	case "tool.result":
		result := message.Get("result")
		if result == nil { // empty fields are left out
			result = mcp.Raw("{}")
		}
		reservation.Shrink(int64(len(data)))
		c.settle(id, outcome{result: result}, reservation)
	case "tool.error":
		c.settle(id, outcome{err: decodeError(message.Object("error"))}, nil)
	}
	return nil
}
