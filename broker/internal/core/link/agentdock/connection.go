package agentdock

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"mime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/coder/websocket"

	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/core/link"
	"github.com/nexusd/nexusd/broker/internal/platform/memory"
	"github.com/nexusd/nexusd/internal/clock"
	"github.com/nexusd/nexusd/internal/fair"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

const (
	writeTimeout = 2 * time.Minute
	// pingTimeout closes the socket if it ends during the write, so it allows for a message ahead of the ping.
	pingTimeout = 2 * writeTimeout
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
	term   link.Term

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

// outlast returns when the connection or ctx has ended.
func (c *connection) outlast(ctx context.Context) {
	select {
	case <-c.ctx.Done():
	case <-ctx.Done():
	}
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

// ping measures the round trip, and gives proxies traffic in this direction too. No ping waits for the one before,
// since a node that is busy writing drops its pong.
func (c *connection) ping() error {
	var pings sync.WaitGroup // at most pingTimeout / Heartbeat at once
	defer pings.Wait()
	for more := true; more; more = clock.Sleep(c.ctx, c.peer.hub.Timing.Heartbeat) {
		pings.Go(func() {
			ctx, cancel := context.WithTimeout(c.ctx, pingTimeout)
			defer cancel()
			sent := time.Now()
			if c.socket.Ping(noShorterTimeout{ctx}) == nil { // watchSilence drops a node that does not answer
				c.roundTrip.Store(int64(time.Since(sent)))
				c.markActive()
			}
		})
	}
	return nil
}

// noShorterTimeout keeps context.WithTimeout from adding a timer, by reporting a deadline that is earlier than any.
// The library would give a ping 5 s to be written, and then close a socket that is only full.
type noShorterTimeout struct{ context.Context }

func (noShorterTimeout) Deadline() (time.Time, bool) { return time.Time{}, true }

const (
	protocolVersion = "2"
	helloTimeout    = 15 * time.Second
	// listsFeatures marks a node that names all that it can do. An older one names only readArtifact.
	listsFeatures = "bridge.capabilities.v1"

	maxViewURI = 512
)

// errVersion is short enough for a WebSocket's close frame.
var errVersion = fault.New(fault.VersionMismatch,
	"The node's protocol version is not the broker's, %s. Upgrade the older of AgentDock and nexusd.", protocolVersion)

type hello struct {
	DeviceID        string      `json:"device_id"`
	Version         string      `json:"version"`
	OS              string      `json:"os"`
	Arch            string      `json:"arch"`
	ProtocolVersion string      `json:"protocol_version"`
	Features        []string    `json:"bridge_capabilities"`
	Tools           []mcp.Raw   `json:"tools"`
	Views           []wire.View `json:"ui_resources"`
}

func (h hello) serves(operation string) bool {
	return operation == callTool || slices.Contains(h.Features, "bridge."+operation+".v1") ||
		operation != readArtifact && !slices.Contains(h.Features, listsFeatures)
}

// manifest leaves out a malformed view, which is no reason to lose the node's tools.
func (h hello) manifest() wire.Manifest {
	server := wire.Server{
		Name: Transport, Status: wire.ServerReady, Tools: append([]mcp.Raw{}, h.Tools...),
		Capabilities: mcp.Raw(`{"tools":{}}`),
	}
	for _, view := range h.Views[:min(len(h.Views), catalog.MaxViews)] {
		_, _, malformed := mime.ParseMediaType(view.MIMEType)
		repeated := slices.ContainsFunc(server.Views, func(other wire.View) bool { return other.URI == view.URI })
		if h.serves(readResource) && strings.HasPrefix(view.URI, "ui://") &&
			len(view.URI)+len(view.MIMEType) <= maxViewURI && malformed == nil && !repeated {
			server.Views = append(server.Views, view)
			server.Capabilities = mcp.Raw(`{"tools":{},"resources":{}}`)
		}
	}
	return wire.Manifest{Version: h.Version, OS: h.OS, Arch: h.Arch, Servers: []wire.Server{server}}
}

// firstMessage is what the node sends before any other.
type firstMessage struct {
	Type    string `json:"type"`
	Version string `json:"protocol_version"`
	Hello   hello  `json:"hello"`
}

func parseFirst(data []byte) (first firstMessage, err error) {
	if mcp.WiderThan(data, 256, 256, wire.MaxTools) {
		return first, errors.New("its hello has too many tools or members")
	}
	// Of another version's hello, only the version has a known form.
	if json.Unmarshal(data, &first) != nil && first.Version == protocolVersion || first.Type != "node.hello" {
		return first, errors.New("its first message is not a node.hello")
	}
	return first, nil
}

// readHello fills reservation, which the caller must release.
func (c *connection) readHello(reservation *memory.Reservation) (hello, error) {
	ctx, cancel := context.WithTimeout(c.ctx, helloTimeout)
	defer cancel()
	c.socket.SetReadLimit(-1) // each message has a limit of ours, which for an answer costs only its call
	_, message, err := c.socket.Reader(ctx)
	if err != nil {
		return hello{}, err
	}
	data, err := io.ReadAll(memory.Reserving(message, wire.MaxManifest, func(size int64) bool {
		return c.peer.hub.Manifests.TryGrow(reservation, c.peer.node.Share(), size)
	}))
	if err != nil {
		return hello{}, err
	}
	first, err := parseFirst(data)
	switch {
	case err != nil:
		return hello{}, err
	case first.Version != protocolVersion || first.Hello.ProtocolVersion != protocolVersion:
		c.peer.recordMismatch()
		_ = c.socket.Close(websocket.StatusPolicyViolation, errVersion.Error()) // it is refused in any case
		return hello{}, errVersion
	case first.Hello.DeviceID != c.peer.node.DeviceID():
		return hello{}, errors.New("its device_id is not the one that was paired")
	}
	return first.Hello, nil
}

// handshake makes c the node's link. Its first message has to be node.ready.
func (c *connection) handshake() error {
	var reservation memory.Reservation
	defer reservation.Release()
	received, err := c.readHello(&reservation)
	if err != nil {
		return err
	}
	p := c.peer
	p.helloMu.Lock()
	defer p.helloMu.Unlock()
	p.attaching.Store(true)
	defer p.attaching.Store(false)
	p.hub.LogSaveError(p.node, p.node.Announce(received.manifest()))
	for _, operation := range []string{callTool, readContext, requestRuntime, readResource, readArtifact} {
		c.serves[operation] = received.serves(operation)
	}
	ready := map[string]any{
		"type": "node.ready", "protocol_version": protocolVersion,
		"heartbeat_ms": p.hub.Timing.Heartbeat.Milliseconds(),
	}
	if strings.HasPrefix(p.hub.PublicURL, "https:") { // it takes no other
		ready["public_url"] = p.hub.PublicURL
	}
	// Attaching first leaves no moment in which the node is ready but offline.
	// Nothing is sent before serve's writer runs.
	evictions := p.evictionsElsewhere(c.ctx)
	c.markActive()
	p.attach(c, evictions)
	return c.write(mcp.Encode(ready))
}
