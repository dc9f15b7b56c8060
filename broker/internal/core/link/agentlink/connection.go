package agentlink

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

const (
	// rivalTimeout is how long a node's link has to prove itself alive when
	// another process arrives with the same identity.
	rivalTimeout = time.Second
)

var errDuplicate = fault.New(fault.DuplicateIdentity,
	"Two agentlink processes share this node's identity; the first keeps the link. "+
		"Stop one, or pair it with its own --state-dir.")

// connection is one authenticated session of a node.
type connection struct {
	*wire.Conn
	peer   *peer
	permit context.Context

	openFiles  sync.Once
	fileClient *wire.FileClient
	fileReader sync.WaitGroup
	reading    atomic.Int64 // bytes asked for
	lanes      lanes

	// Guarded by peer.mu.
	arrivals   map[uint64]*arrival // by frame id; nil if there is none
	stallTimer *time.Timer
}

// serve runs the connection to its end, and leaves no goroutine. A panic ends only this connection.
// linked is called if it becomes the node's link.
func (c *connection) serve(linked func()) {
	stop := context.AfterFunc(c.permit, func() { c.Goodbye(fault.Public(c.permit, context.Cause(c.permit))) })
	defer stop()
	defer c.waitForFiles()
	defer c.releaseArrivals()
	c.SetAdmitter(c)
	err := fault.Contain(c.permit, c.handshake)
	if err != nil {
		hangUp(c.Conn, err)
	} else {
		linked()
		err = fault.Contain(c.permit, c.receive)
		c.Close(err)
	}
	c.lanes.close()
	c.part(err)
	c.Wait()
}

// handshake returns nil if c has become the node's link. For a lane it returns when that ends.
func (c *connection) handshake() error {
	hello, err := c.readHello()
	if err != nil {
		return err
	}
	if hello.Lane {
		return c.serveLane(hello.Boot, hello.Generation)
	}
	return c.greet(hello)
}

// hangUp ends a connection that was not welcomed, and gives a coded reason to the node.
func hangUp(conn *wire.Conn, reason error) {
	if coded, ok := errors.AsType[*fault.Error](reason); ok {
		conn.Goodbye(coded)
		_, _ = conn.Receive() // returns when the node has hung up
	}
	conn.Close(reason)
	conn.Wait()
}

func (c *connection) readHello() (wire.Hello, error) {
	opts := c.peer.hub.opts
	deadline := time.AfterFunc(wire.HandshakeTimeout, func() { c.Close(context.DeadlineExceeded) })
	defer deadline.Stop()
	c.SetLimit(max(opts.MaxResult, wire.MaxManifest) + 16*wire.Slack)
	frame, err := c.Receive()
	if err != nil {
		return wire.Hello{}, err
	}
	if frame.Kind != wire.KindHello {
		return wire.Hello{}, fmt.Errorf("%w: frame kind %d in place of a hello", wire.ErrProtocol, frame.Kind)
	}
	// Of another version's hello, only this member has a known form.
	said, err := wire.Decode[struct{ Version int }](frame)
	if err != nil {
		return wire.Hello{}, err
	}
	if said.Version != wire.Version {
		mismatch := errVersion(said.Version)
		if c.peer.noteMismatch(mismatch) {
			opts.Log.Warn().Str("node", c.peer.node.Record().Name).Msg(mismatch.Error())
		}
		return wire.Hello{}, mismatch
	}
	return wire.Decode[wire.Hello](frame)
}

func errVersion(nodes int) *fault.Error {
	older := "agentlink on the node"
	if nodes > wire.Version {
		older = "nexusd"
	}
	return fault.New(fault.VersionMismatch,
		"The node speaks link version %d and the broker %d. Upgrade %s.", nodes, wire.Version, older)
}

func (c *connection) greet(hello wire.Hello) error {
	p, opts := c.peer, c.peer.hub.opts
	name := p.node.Record().Name
	p.greeting.Lock()
	defer p.greeting.Unlock()
	rival, err := p.judge(hello)
	if err != nil {
		return err
	}
	// A restart and a copy look alike, except that a copy's original still answers.
	if rival != nil && rival.Answers(rivalTimeout+2*min(rival.RoundTrip(), rivalTimeout)) {
		if p.noteDuplicate() {
			opts.Log.Warn().Str("node", name).Msg(errDuplicate.Error())
		}
		return errDuplicate
	}
	if err := c.announce(wire.Frame{Kind: wire.KindManifest, Payload: hello.Manifest}); err != nil {
		return err
	}
	c.logSaveError(p.node.SetExpected(true))
	advice := p.hub.advice()
	err = p.attach(c, hello, wire.Welcome{
		Epoch: p.hub.epoch, Name: name, Timing: opts.Timing, Advice: advice,
		MaxRequest: opts.MaxRequest, MaxResult: opts.MaxResult,
	})
	if err != nil {
		return err
	}
	c.OnBeat(func() {
		if latest := p.hub.advice(); latest != advice {
			advice = latest
			c.SendLater(wire.Frame{Kind: wire.KindAdvice, Payload: mcp.Encode(advice)})
		}
	})
	opts.Log.Info().Str("node", name).Str("transport", c.Session.Transport()).Msg("node linked")
	return nil
}

func (c *connection) announce(frame wire.Frame) error {
	defer c.releaseManifest()
	if len(frame.Payload) > wire.MaxManifest {
		return fmt.Errorf("%w: a manifest of %d bytes", wire.ErrProtocol, len(frame.Payload))
	}
	manifest, err := wire.Decode[wire.Manifest](frame)
	if err == nil {
		c.logSaveError(c.peer.node.Announce(manifest))
	}
	return err
}

// logSaveError lets a node work on while the disk does not.
func (c *connection) logSaveError(err error) {
	if err != nil {
		c.peer.hub.opts.Log.Error().Err(err).Str("node", c.peer.node.Record().Name).Msg("cannot save the node's state")
	}
}

func (c *connection) receive() error {
	for {
		frame, err := c.Receive()
		if err != nil {
			return err
		}
		switch frame.Kind {
		case wire.KindResult, wire.KindRPCError, wire.KindFailure:
			c.peer.conclude(c, frame)
		case wire.KindNotice:
			c.peer.report(frame)
		case wire.KindManifest:
			err = c.reannounce(frame)
		default:
			err = fmt.Errorf("%w: frame kind %d from the node", wire.ErrProtocol, frame.Kind)
		}
		if err != nil {
			return err
		}
	}
}

// reannounce never overwrites the manifest of a link that has replaced this one.
func (c *connection) reannounce(frame wire.Frame) error {
	c.peer.greeting.Lock()
	defer c.peer.greeting.Unlock()
	if c.Context().Err() != nil {
		return nil
	}
	return c.announce(frame)
}

func (c *connection) part(cause error) {
	p := c.peer
	p.greeting.Lock()
	defer p.greeting.Unlock()
	goodbye := fault.Is(cause, fault.NodeOffline)
	if !p.detach(c, goodbye) {
		return
	}
	log := p.hub.opts.Log.Info().Str("node", p.node.Record().Name)
	if goodbye {
		c.logSaveError(p.node.SetExpected(false))
		log.Msg("node said goodbye")
	} else {
		log.AnErr("cause", cause).Msg("node's link was lost")
	}
}
