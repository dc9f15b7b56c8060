package agentdock

import (
	"bytes"
	"context"
	"errors"
	"io"
	"regexp"
	"sync"
	"sync/atomic"
	"time"

	"github.com/coder/websocket"

	"github.com/nexusd/nexusd/agentlink/clock"
	"github.com/nexusd/nexusd/agentlink/mcp"
	"github.com/nexusd/nexusd/agentlink/wire"
	"github.com/nexusd/nexusd/broker/internal/memory"
)

const (
	writeTimeout = 2 * time.Minute
	// cancelAgain is when a cancel is repeated: the node loses one that arrives right behind its call.
	cancelAgain = 250 * time.Millisecond
)

// leadingID finds the request of a message that has not been read whole.
var leadingID = regexp.MustCompile(`^\s*\{[^{]*"request_id"\s*:\s*"(\w+)"`)

// connection is one WebSocket. Its requests end with it.
type connection struct {
	peer   *peer
	socket *websocket.Conn
	ctx    context.Context
	end    context.CancelCauseFunc
	serves map[string]bool // by operation; set by the hello

	// outbox is unbuffered, so a request that has not been taken has surely not run.
	outbox           chan []byte
	cancels          chan string
	born             time.Time
	heard, roundTrip atomic.Int64 // durations; heard counts from born

	mu      sync.Mutex
	lastID  uint64
	waiting map[string]*request
	calls   int // those among them that count against the limit
}

func newConnection(p *peer) *connection {
	c := &connection{
		peer: p, serves: map[string]bool{}, born: time.Now(), waiting: map[string]*request{},
		outbox: make(chan []byte), cancels: make(chan string, 2*p.hub.MaxCalls),
	}
	c.ctx, c.end = context.WithCancelCause(context.Background())
	return c
}

func (c *connection) hear() { c.heard.Store(int64(time.Since(c.born))) }

func (c *connection) silence() time.Duration {
	return time.Since(c.born) - time.Duration(c.heard.Load())
}

// serve returns when the connection has ended, with no goroutine left.
func (c *connection) serve() {
	defer c.socket.CloseNow()
	defer c.peer.forget(c)
	log := c.peer.hub.Log.With().Str("node", c.peer.node.Record().Name).Str("transport", Transport).Logger()
	if err := c.greet(); err != nil {
		log.Warn().Err(err).Msg("link refused")
		return
	}
	log.Info().Msg("node linked")
	var workers sync.WaitGroup
	for _, work := range []func() error{c.send, c.watch, c.ping} {
		workers.Go(func() { c.end(work()) })
	}
	c.end(c.receive())
	workers.Wait()
	log.Info().AnErr("cause", context.Cause(c.ctx)).Msg("link ended")
}

func (c *connection) write(message []byte) error {
	ctx, cancel := context.WithTimeout(c.ctx, writeTimeout)
	defer cancel()
	return c.socket.Write(ctx, websocket.MessageText, message)
}

func (c *connection) send() (err error) {
	type repeat struct {
		message []byte
		due     time.Time
	}
	var repeats []repeat // those of the last cancelAgain
	for err == nil {
		var due <-chan time.Time
		if len(repeats) > 0 {
			due = time.After(time.Until(repeats[0].due))
		}
		select {
		case message := <-c.outbox:
			err = c.write(message)
		case id := <-c.cancels:
			message := mcp.Encode(map[string]string{"type": "tool.cancel", "request_id": id})
			err, repeats = c.write(message), append(repeats, repeat{message, time.Now().Add(cancelAgain)})
		case <-due:
			err, repeats = c.write(repeats[0].message), repeats[1:]
		case <-c.ctx.Done():
			err = c.ctx.Err()
		}
	}
	return err
}

func (c *connection) watch() error {
	for limit := c.peer.hub.Timing.Silence; c.silence() < limit; {
		if !clock.Sleep(c.ctx, limit-c.silence()) {
			return nil
		}
	}
	return errors.New("the node has gone silent")
}

// ping measures the round trip, and gives proxies traffic in this direction too.
func (c *connection) ping() error {
	for more := true; more; more = clock.Sleep(c.ctx, c.peer.hub.Timing.Heartbeat) {
		if sent := time.Now(); c.socket.Ping(c.ctx) == nil { // watch judges a node that does not answer
			c.roundTrip.Store(int64(time.Since(sent)))
			c.hear()
		}
	}
	return nil
}

// heardReader counts each part of a long message as a sign of life.
type heardReader struct {
	io.Reader
	*connection
}

func (r heardReader) Read(p []byte) (int, error) {
	defer r.hear()
	return r.Reader.Read(p)
}

func (c *connection) receive() error {
	limit := max(c.peer.hub.MaxResult, 2*wire.MaxChunk) + wire.Slack
	for {
		_, reader, err := c.socket.Reader(c.ctx)
		if err != nil {
			return err
		}
		if err := c.take(heardReader{reader, c}, limit); err != nil {
			return err
		}
	}
}

// take reads one message to its end.
func (c *connection) take(message io.Reader, limit int64) error {
	data, err := io.ReadAll(io.LimitReader(message, memory.Medium+1))
	if err != nil {
		return err
	}
	if c.makeRoom(data, limit) {
		if len(data) > memory.Medium {
			data, err = io.ReadAll(io.LimitReader(io.MultiReader(bytes.NewReader(data), message), limit))
		}
		switch {
		case err != nil:
			return err
		case int64(len(data)) < limit:
			return c.handle(data)
		case requestOf(data) == "":
			return errors.New("the node sent a message over the limit that answers no request")
		}
		c.settle(requestOf(data), nil, wire.ResultTooLarge(c.peer.hub.MaxResult))
	}
	_, err = io.Copy(io.Discard, message)
	return err
}

// handle ignores heartbeats, which have been heard, and types that it does not know.
func (c *connection) handle(data []byte) error {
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
		c.settle(id, result, nil)
	case "tool.error":
		c.settle(id, nil, failureOf(message.Object("error")))
	}
	return nil
}
