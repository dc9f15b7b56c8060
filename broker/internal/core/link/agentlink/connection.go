package agentlink

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/nexusd/nexusd/internal/clock"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

// livenessTimeout is how long a node's link has to answer a ping when another process arrives with the same identity.
const livenessTimeout = time.Second

var errDuplicate = fault.New(fault.DuplicateIdentity,
	"Two agentlink processes share this node's identity; the first keeps the link. "+
		"Stop one, or pair it with its own --state-dir.")

// connection is one authenticated session of a node.
type connection struct {
	*wire.Conn
	peer    *peer
	authCtx context.Context

	reads, writes fileStream
	lanes         lanes

	// Guarded by peer.mu.
	inbound    map[uint64]*inboundFrame // by frame id; nil if there is none
	stallTimer clock.Timer
}

// serve runs the connection to its end, and leaves no goroutine. A panic ends only this connection.
// linked is called if it becomes the node's link.
func (c *connection) serve(linked func()) {
	stop := context.AfterFunc(c.authCtx, func() { c.Goodbye(fault.Public(c.authCtx, context.Cause(c.authCtx))) })
	defer stop()
	defer c.reads.wait()
	defer c.writes.wait()
	defer c.releaseInbound()
	c.SetAdmitter(c)
	err := fault.Contain(c.authCtx, c.handshake)
	if err != nil {
		reject(c.Conn, err)
	} else {
		linked()
		c.ServeStreams(c.authCtx, nil) // the broker serves no type of stream, so it refuses all
		err = fault.Contain(c.authCtx, c.receive)
		c.Close(err)
	}
	c.unregister(err)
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
	return c.register(hello)
}

// reject ends a connection that was not welcomed, and gives a coded reason to the node.
func reject(conn *wire.Conn, reason error) {
	if coded, ok := errors.AsType[*fault.Error](reason); ok {
		conn.Goodbye(coded)
		_, _ = conn.Receive() // returns when the node has hung up
	}
	conn.Close(reason)
	conn.Wait()
}

func (c *connection) readHello() (wire.Hello, error) {
	hub := c.peer.hub
	deadline := time.AfterFunc(wire.HandshakeTimeout, func() { c.Close(context.DeadlineExceeded) })
	defer deadline.Stop()
	c.SetLimit(max(hub.MaxResult, wire.MaxManifest) + 16*wire.Slack)
	frame, err := c.Receive()
	if err != nil {
		return wire.Hello{}, err
	}
	if frame.Kind != wire.KindHello {
		return wire.Hello{}, fmt.Errorf("%w: frame kind %d in place of a hello", wire.ErrProtocol, frame.Kind)
	}
	// Of another version's hello, only this member has a known form.
	versioned, err := wire.Decode[struct{ Version int }](frame)
	if err != nil {
		return wire.Hello{}, err
	}
	if versioned.Version != wire.Version {
		mismatch := errVersion(versioned.Version)
		if c.peer.recordMismatch(mismatch) {
			hub.Log.Warn().Str("node", c.peer.node.Record().Name).Msg(mismatch.Error())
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

// register makes c the node's link, unless its hello is stale or another process has the link.
func (c *connection) register(hello wire.Hello) error {
	p := c.peer
	hub := p.hub
	name := p.node.Record().Name
	p.helloMu.Lock()
	defer p.helloMu.Unlock()
	existing, err := p.checkHello(hello)
	if err != nil {
		return err
	}
	// A restart and a copy look alike, except that a copy's original still answers.
	if existing != nil && existing.RespondsWithin(livenessTimeout+2*min(existing.RoundTrip(), livenessTimeout)) {
		if p.recordDuplicate() {
			hub.Log.Warn().Str("node", name).Msg(errDuplicate.Error())
		}
		return errDuplicate
	}
	if err := c.applyManifest(wire.Frame{Kind: wire.KindManifest, Payload: hello.Manifest}); err != nil {
		return err
	}
	hub.LogSaveError(p.node, p.node.SetExpected(true))
	hints := hub.hints()
	c.SetPeerFeatures(hello.Features)
	err = p.attach(c, hello, wire.Welcome{
		Epoch: hub.epoch, Name: name, Timing: hub.Timing, FleetHints: hints, PublicURL: hub.PublicURL,
		Features: wire.Features(), MaxRequest: hub.MaxRequest, MaxResult: hub.MaxResult,
	})
	if err != nil {
		return err
	}
	c.OnHeartbeat(func() {
		if latest := hub.hints(); latest != hints {
			hints = latest
			c.SendLater(wire.Frame{Kind: wire.KindFleetHints, Payload: mcp.Encode(hints)})
		}
	})
	hub.Log.Info().Str("node", name).Str("transport", c.Session.Transport()).Msg("node linked")
	return nil
}

func (c *connection) applyManifest(frame wire.Frame) error {
	defer c.releaseManifest()
	if len(frame.Payload) > wire.MaxManifest {
		return fmt.Errorf("%w: a manifest of %d bytes", wire.ErrProtocol, len(frame.Payload))
	}
	manifest, err := wire.Decode[wire.Manifest](frame)
	if err == nil {
		c.peer.expect(c)
		c.peer.hub.LogSaveError(c.peer.node, c.peer.node.Announce(manifest))
	}
	return err
}

func (c *connection) receive() error {
	for {
		frame, err := c.Receive()
		if err != nil {
			return err
		}
		switch frame.Kind {
		case wire.KindResult, wire.KindRPCError, wire.KindFailure:
			c.peer.handleOutcome(c, frame)
		case wire.KindNotice:
			c.peer.queueNotice(frame)
		case wire.KindTiming:
			err = c.peer.handleTiming(frame)
		case wire.KindManifest:
			err = c.updateManifest(frame)
		default:
			err = fmt.Errorf("%w: frame kind %d from the node", wire.ErrProtocol, frame.Kind)
		}
		if err != nil {
			return err
		}
	}
}

// updateManifest never overwrites the manifest of a link that has replaced this one.
func (c *connection) updateManifest(frame wire.Frame) error {
	c.peer.helloMu.Lock()
	defer c.peer.helloMu.Unlock()
	if c.Context().Err() != nil {
		return nil
	}
	return c.applyManifest(frame)
}

// unregister records the end of c, if it was the node's link.
func (c *connection) unregister(cause error) {
	p := c.peer
	p.helloMu.Lock()
	defer p.helloMu.Unlock()
	goodbye := fault.Is(cause, fault.NodeOffline)
	if !p.detach(c, goodbye) {
		return
	}
	log := p.hub.Log.Info().Str("node", p.node.Record().Name)
	if goodbye {
		p.hub.LogSaveError(p.node, p.node.SetExpected(false))
		log.Msg("node said goodbye")
	} else {
		log.AnErr("cause", cause).Msg("node's link was lost")
	}
}
