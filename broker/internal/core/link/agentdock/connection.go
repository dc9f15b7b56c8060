package agentdock

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/coder/websocket"

	"github.com/nexusd/nexusd/broker/internal/platform/memory"
	"github.com/nexusd/nexusd/internal/clock"
	"github.com/nexusd/nexusd/internal/fair"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
)

const (
	writeTimeout = 2 * time.Minute
	// cancelRepeatDelay is when a cancel is repeated: the node loses one that arrives right behind its call.
	cancelRepeatDelay = 250 * time.Millisecond
)

// connection is one WebSocket. Its requests end with it.
type connection struct {
	peer   *peer
	socket *websocket.Conn
	ctx    context.Context
	end    context.CancelCauseFunc
	serves map[string]bool // by operation; set by the hello

	// outbox is unbuffered, so a request that has not been taken has surely not run.
	outbox chan []byte
	// queued bounds the bytes that each credential has waiting for outbox, ahead of the others.
	queued              *memory.Pool
	cancels             chan string
	start               time.Time
	lastRead, roundTrip atomic.Int64 // durations; lastRead counts from start

	mu      sync.Mutex
	lastID  uint64
	waiting map[string]*request
	calls   fair.Usage // those among them that count against the limit
	// cancelWait ends the reader's wait for memory for an answer to the credential waitingCredential.
	cancelWait        context.CancelFunc
	waitingCredential string
}

func newConnection(p *peer) *connection {
	c := &connection{
		peer: p, serves: map[string]bool{}, start: time.Now(), waiting: map[string]*request{},
		outbox: make(chan []byte), cancels: make(chan string, 4*p.hub.MaxCalls),
		queued: memory.NewPool(maxMessage), cancelWait: func() {},
	}
	c.ctx, c.end = context.WithCancelCause(p.hub.Log.WithContext(context.Background()))
	return c
}

func (c *connection) markActive() { c.lastRead.Store(int64(time.Since(c.start))) }

func (c *connection) silence() time.Duration {
	return time.Since(c.start) - time.Duration(c.lastRead.Load())
}

// serve returns when the connection has ended, with no goroutine left. A panic ends only this connection.
func (c *connection) serve() {
	defer c.socket.CloseNow()
	defer c.peer.remove(c)
	log := c.peer.hub.Log.With().Str("node", c.peer.node.Record().Name).Str("transport", Transport).Logger()
	if err := fault.Contain(c.ctx, c.handshake); err != nil {
		log.Warn().Err(err).Msg("link refused")
		return
	}
	log.Info().Msg("node linked")
	var workers sync.WaitGroup
	for _, work := range []func() error{c.send, c.watchSilence, c.ping} {
		workers.Go(func() { c.end(fault.Contain(c.ctx, work)) })
	}
	c.end(fault.Contain(c.ctx, c.receive))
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
	var repeats []repeat // those of the last cancelRepeatDelay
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
			err = c.write(message)
			repeats = append(repeats, repeat{message, time.Now().Add(cancelRepeatDelay)})
		case <-due:
			err = c.write(repeats[0].message)
			repeats = repeats[1:]
		case <-c.ctx.Done():
			err = c.ctx.Err()
		}
	}
	return err
}

func (c *connection) watchSilence() error {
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
		sent := time.Now()
		if c.socket.Ping(c.ctx) == nil { // watchSilence drops a node that does not answer
			c.roundTrip.Store(int64(time.Since(sent)))
			c.markActive()
		}
	}
	return nil
}
