package wire

import (
	"context"
	"errors"
	"io"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nexusd/nexusd/internal/clock"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/group"
	"github.com/nexusd/nexusd/internal/mcp"
)

const (
	// Slack is what a frame may hold beyond the request or result in it.
	Slack = 64 << 10
	// goodbyeTimeout is how long a Goodbye may take to reach the peer.
	goodbyeTimeout = time.Second
)

// ErrSilent ends a link whose peer has sent nothing for Timing.Silence.
var ErrSilent = errors.New("the peer went silent")

// Conn is a link's calls stream, with the heartbeat that watches the session.
// One goroutine calls Receive until it fails, or Serve, and then Wait.
type Conn struct {
	Session Session
	outbox  // has the methods that send frames

	in       inbox
	start    time.Time
	ctx      context.Context
	cancel   context.CancelCauseFunc
	closed   chan struct{} // closed once the session is
	rtt      atomic.Int64
	lastPong atomic.Uint64 // the id of the last ping that was answered
	closing  atomic.Bool
	features []Feature   // that both ends have
	streams  group.Group // serves those that the peer has opened

	mu          sync.Mutex
	timing      Timing
	lastPing    time.Time
	timer       *time.Timer
	onHeartbeat func()
}

// NewConn serves stream, the first of session, and accepts payloads up to limit.
func NewConn(session Session, stream io.ReadWriter, timing Timing, limit int64) *Conn {
	c := &Conn{Session: session, start: time.Now(), closed: make(chan struct{}), timing: timing}
	c.ctx, c.cancel = context.WithCancelCause(context.Background())
	c.in = inbox{stream: stream, limit: limit}
	c.outbox = outbox{stream: stream, fail: c.Close}
	context.AfterFunc(c.ctx, func() {
		_ = session.Close() // the cause is already known
		close(c.closed)
	})
	c.mu.Lock()
	defer c.mu.Unlock()
	c.lastPing = c.start
	c.timer = time.AfterFunc(timing.Heartbeat, c.heartbeat)
	return c
}

// SetLimit changes the largest payload. Only the receiving goroutine may call it.
func (c *Conn) SetLimit(limit int64) { c.in.limit = limit }

// SetAdmitter has admit decide on each large frame. Only the receiving goroutine may call it.
func (c *Conn) SetAdmitter(admit Admitter) { c.in.admit = admit }

// PieceBytes is how much of large frames has arrived so far. Pings do not count.
func (c *Conn) PieceBytes() int64 { return c.in.pieces.Load() }

// SetTiming adopts the periods of a Welcome.
func (c *Conn) SetTiming(timing Timing) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.timing = timing
	c.timer.Reset(0)
}

// OnHeartbeat has f called before each heartbeat. It may only send frames, or close the link.
func (c *Conn) OnHeartbeat(f func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.onHeartbeat = f
}

// heartbeat pings and checks for silence. Each end pings by itself, because an
// answer could wait for long behind a large payload.
func (c *Conn) heartbeat() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.ctx.Err() != nil || c.closing.Load() {
		return
	}
	silence := c.Session.Silence()
	if silence >= c.timing.Silence {
		c.Close(ErrSilent)
		return
	}
	if time.Since(c.lastPing) >= c.timing.Heartbeat {
		c.lastPing = time.Now()
		if c.onHeartbeat != nil {
			c.onHeartbeat()
		}
		c.Ping()
	}
	c.timer.Reset(min(c.timing.Silence-silence, c.timing.Heartbeat-time.Since(c.lastPing)))
}

// Ping asks the peer for a Pong, which also measures the round trip.
func (c *Conn) Ping() { c.Offer(Frame{Kind: kindPing, ID: uint64(time.Since(c.start))}) }

// RespondsWithin reports whether the peer answers a ping within timeout.
func (c *Conn) RespondsWithin(timeout time.Duration) bool {
	asked := time.Since(c.start)
	c.Ping()
	for c.lastPong.Load() < uint64(asked) {
		if !clock.Sleep(c.ctx, 5*time.Millisecond) || time.Since(c.start) > asked+timeout {
			return false
		}
	}
	return true
}

// RoundTrip is the time that the last ping took, or zero.
func (c *Conn) RoundTrip() time.Duration { return time.Duration(c.rtt.Load()) }

// Receive returns the next frame. Any error has closed the link; the peer's Goodbye comes as its *fault.Error.
func (c *Conn) Receive() (Frame, error) { return c.receive(nil) }

// errIdle says that receive has nothing to read, and that its resume will be called when there is.
var errIdle = errors.New("the link is idle")

// Serve gives each frame to handle until that or the link fails. It then closes the link, and calls ended with the
// cause. Over TCP it may return sooner and go on in another goroutine, so that an idle link holds no stack.
// ctx has the logger.
func (c *Conn) Serve(ctx context.Context, handle func(Frame) error, ended func(error)) {
	resume := func() { go c.Serve(ctx, handle, ended) } // the caller owns it, by waiting for ended
	err := fault.Contain(ctx, func() (err error) {
		for err = c.pause(resume); err == nil; {
			var frame Frame
			if frame, err = c.receive(resume); err == nil {
				err = handle(frame)
			}
		}
		return err
	})
	if !errors.Is(err, errIdle) {
		c.Close(err)
		ended(err)
	}
}

// pause returns errIdle if resume will be called. After that, the link belongs to resume.
func (c *Conn) pause(resume func()) error {
	if s, can := c.Session.(*yamuxSession); can && resume != nil && s.afterInput(resume) {
		return errIdle
	}
	return nil
}

func (c *Conn) receive(resume func()) (Frame, error) {
	for c.ctx.Err() == nil {
		frame, err := c.in.receive()
		switch {
		case err != nil:
			c.Close(err)
		case frame.Kind == KindGoodbye:
			reason := DecodeFailure(frame)
			c.Close(reason)
			return Frame{}, reason
		case frame.Kind == kindPing:
			c.Session.Silence() // QUIC dates the peer's last packet only when asked
			c.Offer(Frame{Kind: kindPong, ID: frame.ID})
		case frame.Kind == kindPong && frame.ID&drainPing != 0:
			c.compressor.noteDrained(frame.ID, c.RoundTrip())
		case frame.Kind == kindPong:
			c.lastPong.Store(frame.ID)
			c.rtt.Store(int64(time.Since(c.start)) - int64(frame.ID))
			c.compressor.noteRoundTrip(c.RoundTrip())
		case !c.closing.Load():
			return frame, nil
		}
		if err := c.pause(resume); err != nil { // only after a heartbeat, so a busy link seldom does
			return Frame{}, err
		}
	}
	return Frame{}, context.Cause(c.ctx)
}

// Expect returns the next frame's JSON, and fails if it is of another kind.
func Expect[T any](c *Conn, kind Kind) (T, error) {
	frame, err := c.Receive()
	if err == nil && frame.Kind != kind {
		err = violation("frame kind %d in place of %d", frame.Kind, kind)
	}
	if err != nil {
		return *new(T), err
	}
	return Decode[T](frame)
}

// Goodbye tells the peer why this end is leaving. Receive delivers nothing more,
// and fails when the peer has hung up, or after a second.
func (c *Conn) Goodbye(reason *fault.Error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.closing.Swap(true) {
		c.SendLast(Frame{Kind: KindGoodbye, Payload: mcp.Encode(reason)})
		c.timer.Stop()
		c.timer = time.AfterFunc(goodbyeTimeout, func() { c.Close(reason) })
	}
}

// Close ends the link without a Goodbye. It never blocks, and the first cause counts.
func (c *Conn) Close(cause error) { c.cancel(cause) }

// Context ends when the link does.
func (c *Conn) Context() context.Context { return c.ctx }

// Wait returns when a closed link has no goroutine left.
func (c *Conn) Wait() {
	<-c.closed
	c.mu.Lock()
	c.timer.Stop()
	c.mu.Unlock()
	c.stopWriting()
	c.streams.Wait()
}
