package agentlink

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/link"
	"github.com/nexusd/nexusd/internal/clock"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

// livenessTimeout is how long a node's link has to answer a ping when another process arrives with the same identity.
const livenessTimeout = time.Second

// maxBoot keeps a boot id small enough to be stored, and passed to other brokers.
const maxBoot = 256

var errDuplicate = fault.New(fault.DuplicateIdentity,
	"Two agentlink processes share this node's identity; the first keeps the link. "+
		"Stop one, or pair it with its own --state-dir.")

// connection is one authenticated session of a node, or stands for one that another broker has.
type connection struct {
	*wire.Conn
	peer    *peer
	authCtx context.Context
	term    link.Term
	// hop is set for another broker's. Conn is then the hop's, which many share, and carries only calls.
	hop      *hop
	features []wire.Feature

	reads, writes       fileStream
	lanes               lanes
	sentAway, expecting atomic.Bool

	// Guarded by peer.mu.
	inbound    map[uint64]*inboundFrame // by frame id; nil if there is none
	stallTimer clock.Timer
}

// serve runs the connection, and releases its peer when no goroutine is left. Over TCP that may follow its return.
// A panic ends only this connection. linked is called if it becomes the node's link.
func (c *connection) serve(linked func()) {
	stop := context.AfterFunc(c.authCtx, func() { c.Goodbye(fault.Public(c.authCtx, context.Cause(c.authCtx))) })
	release := c.peer.hub.Workers.Hold()
	finish := func(cause error) {
		c.unregister(cause)
		c.Wait()
		c.releaseInbound()
		c.writes.wait()
		c.reads.wait()
		stop()
		c.peer.release()
		release()
	}
	c.SetAdmitter(c)
	if err := fault.Contain(c.authCtx, c.handshake); err != nil {
		reject(c.Conn, err)
		finish(err)
		return
	}
	linked()
	c.ServeStreams(c.authCtx, nil) // the broker serves no type of stream, so it refuses all
	c.Serve(c.authCtx, c.handle, finish)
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
	c.SetLimit(hub.maxFrame())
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
	hello, err := wire.Decode[wire.Hello](frame)
	if len(hello.Boot) > maxBoot {
		err = fmt.Errorf("%w: a boot id of %d bytes", wire.ErrProtocol, len(hello.Boot))
	}
	return hello, err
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
	claimed, err := c.consult(hello)
	if err != nil {
		return err
	}
	p.helloMu.Lock()
	defer p.helloMu.Unlock()
	if err := p.checkHello(hello.Boot, hello.Generation); err != nil {
		return err
	}
	manifest := wire.Frame{Kind: wire.KindManifest, Payload: hello.Manifest}
	if err := c.applyManifest(manifest, p.node.Announce); err != nil {
		return err
	}
	hub.LogSaveError(p.node, p.node.SetExpected(true))
	hints := hub.hints()
	c.SetPeerFeatures(hello.Features)
	err = p.attach(c, hello, claimed, wire.Welcome{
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
		if !p.node.Expected() && c.expecting.CompareAndSwap(false, true) {
			hub.Workers.Go(c.expectAgain)
		}
	})
	hub.Log.Info().Str("node", name).Str("transport", c.Session.Transport()).Msg("node linked")
	return nil
}

// expectAgain is for when another broker has stored a goodbye of the node's last process after this link's hello.
func (c *connection) expectAgain() {
	defer c.expecting.Store(false)
	c.peer.helloMu.Lock()
	defer c.peer.helloMu.Unlock()
	if c.Context().Err() == nil {
		c.peer.hub.LogSaveError(c.peer.node, c.peer.node.SetExpected(true))
	}
}

func (c *connection) applyManifest(frame wire.Frame, announce func(wire.Manifest) error) error {
	defer c.releaseManifest()
	if len(frame.Payload) > wire.MaxManifest {
		return fmt.Errorf("%w: a manifest of %d bytes", wire.ErrProtocol, len(frame.Payload))
	}
	manifest, err := wire.Decode[wire.Manifest](frame)
	if err == nil {
		c.peer.mu.Lock()
		if c.authCtx.Err() == nil {
			c.peer.expect()
		}
		c.peer.mu.Unlock()
		c.peer.hub.LogSaveError(c.peer.node, announce(manifest))
	}
	return err
}

func (c *connection) handle(frame wire.Frame) error {
	if frame.Kind == wire.KindManifest {
		return c.updateManifest(frame)
	}
	return c.handleAnswer(frame)
}

// handleAnswer takes what the node says of a call.
func (c *connection) handleAnswer(frame wire.Frame) error {
	p := c.peer
	isOutcome := frame.Kind == wire.KindResult || frame.Kind == wire.KindRPCError || frame.Kind == wire.KindFailure
	switch {
	case !isOutcome && frame.Kind != wire.KindNotice && frame.Kind != wire.KindTiming:
		return fmt.Errorf("%w: frame kind %d from the node", wire.ErrProtocol, frame.Kind)
	case p.hub.isForeign(frame.ID):
		return p.relayFromNode(c, frame)
	case isOutcome:
		p.handleOutcome(c, frame)
	case frame.Kind == wire.KindNotice:
		p.queueNotice(frame)
	default:
		return p.handleTiming(frame)
	}
	return nil
}

// updateManifest never overwrites the manifest of a link that has replaced this one.
func (c *connection) updateManifest(frame wire.Frame) error {
	c.peer.helloMu.Lock()
	defer c.peer.helloMu.Unlock()
	if c.Context().Err() != nil {
		return nil
	}
	return c.applyManifest(frame, c.peer.node.Reannounce)
}

// sendAway has the node link again, to whichever broker it reaches.
func (c *connection) sendAway() {
	c.sentAway.Store(true)
	c.Goodbye(errLinkAgain)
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
	switch {
	case goodbye:
		p.hub.LogSaveError(p.node, p.node.SetExpected(false))
		log.Msg("node said goodbye")
	case c.sentAway.Load():
		log.Msg("node was asked to link again")
	default:
		log.AnErr("cause", cause).Msg("node's link was lost")
	}
}
