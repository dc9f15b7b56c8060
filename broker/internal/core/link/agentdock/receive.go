package agentdock

import (
	"bytes"
	"context"
	"errors"
	"io"
	"regexp"
	"time"

	"github.com/nexusd/nexusd/broker/internal/platform/memory"
	"github.com/nexusd/nexusd/internal/bounds"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

const (
	// memoryTimeout is short, since nothing else is read from the node meanwhile.
	memoryTimeout = 10 * time.Second
	// headSize is how far into a message its request_id is looked for.
	headSize = 1 << 10
)

// leadingID finds the request of a message that has not been read whole.
var leadingID = regexp.MustCompile(`^\s*\{[^{]*"request_id"\s*:\s*"(\w+)"`)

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
	id := requestOf(head)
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
		return hub.Manifests.TryGrow(reservation, c.peer.node.ID, size)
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

// requestOf returns the id at the start of a message, or "".
func requestOf(head []byte) string {
	if id := leadingID.FindSubmatch(head); id != nil {
		return string(id[1])
	}
	return ""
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
