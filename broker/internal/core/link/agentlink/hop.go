package agentlink

import (
	"encoding/binary"
	"fmt"
	"maps"
	"slices"
	"sync"

	"github.com/nexusd/nexusd/broker/internal/core/link"
	"github.com/nexusd/nexusd/broker/internal/platform/cluster"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

// hop is one end of a connection between two brokers. Calls travel on it in the frames that a link has for them.
type hop struct {
	*wire.Conn
	hub    *Hub
	broker cluster.ID // the other one

	mu sync.Mutex // taken after peer.mu
	// calls has those that were routed on it. No id that a node has merely named gets in here, so no node can answer
	// another's call.
	calls map[uint64]*call
}

func newHop(hub *Hub, broker cluster.ID, conn *wire.Conn) *hop {
	return &hop{Conn: conn, hub: hub, broker: broker, calls: map[uint64]*call{}}
}

func (h *hop) find(id uint64) *call {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.calls[id]
}

func (h *hop) all() []*call {
	h.mu.Lock()
	defer h.mu.Unlock()
	return slices.Collect(maps.Values(h.calls))
}

// bind has the frames of h lead to c, or none if h is nil. The caller holds peer.mu.
func (c *call) bind(h *hop) {
	if old := c.hop; old != nil {
		old.mu.Lock()
		if old.calls[c.frame.ID] == c {
			delete(old.calls, c.frame.ID)
		}
		old.mu.Unlock()
	}
	if c.hop = h; h != nil {
		h.mu.Lock()
		h.calls[c.frame.ID] = c
		h.mu.Unlock()
	}
}

func unexpected(frame wire.Frame) error {
	return fmt.Errorf("%w: frame kind %d from another broker", wire.ErrProtocol, frame.Kind)
}

// linkNews is the payload of a Link frame.
type linkNews struct {
	Event linkEvent `json:"event"`
	Node  string    `json:"node"`
	Term  link.Term `json:"term"`

	Boot       string         `json:"boot,omitempty"`
	Generation uint64         `json:"generation,omitempty"`
	Features   []wire.Feature `json:"features,omitempty"`
	// Held has those calls of the receiver that the node has, or will get.
	Held []uint64 `json:"held,omitempty"`

	// Why is set if no link is expected to follow.
	Why      string       `json:"why,omitempty"`
	Mismatch *fault.Error `json:"mismatch,omitempty"`
}

type linkEvent string

const (
	// linkHolds comes before linkBegan, if Held would not fit into one small frame.
	linkHolds linkEvent = "holds"
	linkBegan linkEvent = "began"
	linkEnded linkEvent = "ended"
	// linkAgain goes the other way, and asks for a new hello.
	linkAgain linkEvent = "again"

	maxHeldInNews = 1_000
)

// tell sends news behind every small frame that is queued, so that no outcome of a link follows its end.
func (h *hop) tell(news linkNews) {
	for len(news.Held) > maxHeldInNews {
		h.tell(linkNews{Event: linkHolds, Held: news.Held[:maxHeldInNews], Node: news.Node})
		news.Held = news.Held[maxHeldInNews:]
	}
	h.SendLast(wire.Frame{Kind: wire.KindLink, Payload: mcp.Encode(news)})
}

// route is the payload of a Route frame, which comes before any other frame of a call on a hop. It names the link, so
// that a call which was delayed cannot reach a later one.
type route struct {
	flags       routeFlags
	term        int64
	node, share string
}

type routeFlags byte

const (
	// routeHeld is for a call that the node has. For any other, a Call follows.
	routeHeld routeFlags = 1 << iota
	// routeUnwanted is for a held call that nobody waits for.
	routeUnwanted
	routeListener
	routeKept
	// routeGone is for a call whose client has left. The node's broker may then ask for its place, with a Cancel.
	routeGone
	// routeCounted is for a call that counts in Node.Calls.
	routeCounted
)

const routeHeader = 1 + 8 + 1

func (r route) frame(id uint64) wire.Frame {
	out := append(make([]byte, 0, routeHeader+len(r.node)+len(r.share)), byte(r.flags))
	out = append(binary.BigEndian.AppendUint64(out, uint64(r.term)), byte(len(r.node)))
	return wire.Frame{Kind: wire.KindRoute, ID: id, Payload: append(append(out, r.node...), r.share...)}
}

func decodeRoute(frame wire.Frame) (route, error) {
	in := frame.Payload
	if len(in) < routeHeader || len(in) < routeHeader+int(in[routeHeader-1]) {
		return route{}, fmt.Errorf("%w: a truncated route", wire.ErrProtocol)
	}
	names, split := string(in[routeHeader:]), in[routeHeader-1]
	return route{routeFlags(in[0]), int64(binary.BigEndian.Uint64(in[1:])), names[:split], names[split:]}, nil
}
