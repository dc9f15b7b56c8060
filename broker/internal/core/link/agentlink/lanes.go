package agentlink

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/link"
	"github.com/nexusd/nexusd/broker/internal/platform/cluster"
	"github.com/nexusd/nexusd/internal/clock"
	"github.com/nexusd/nexusd/internal/wire"
)

const (
	// A smaller file is done before lanes would be open.
	laneFileSize = 4 << 20
	// quic-go slows down at every lost packet, so under loss a far smaller file would not be.
	quicLaneFileSize = 256 << 10
	laneAskEvery     = 10 * time.Second
	laneIdle         = 30 * time.Second
)

var (
	errNoLink   = errors.New("the lane's link has ended")
	errLaneIdle = errors.New("the lane is no longer needed")
	errMoved    = errors.New("the lane's link has moved to another address")
)

// lanes are the further TCP connections of a link. They lift the limit that the
// kernel puts on one connection, and keep a file's lost packets from delaying calls.
// A QUIC link has them for the kernel's congestion control.
type lanes struct {
	mu      sync.Mutex
	open    []*lane
	askedAt time.Time
	usedAt  time.Time
}

// carrier moves a chunk on one connection.
type carrier func(context.Context, link.Chunk, []byte) error

// lane is a connection to this broker or to another.
type lane struct {
	ctx    context.Context
	end    context.CancelCauseFunc
	carry  carrier
	moving atomic.Int64 // bytes of the chunks in flight
}

// choose returns the lane for a chunk, and counts the chunk against it. Nil stands for the link itself.
func (l *lanes) choose(primary *connection, fileSize int64, length int) (via *lane) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.forgetEnded()
	if length > 0 && len(l.open) > 0 {
		var moving int64
		for _, lane := range l.open {
			moving += lane.moving.Load()
		}
		used := l.open[:min(len(l.open), lanesFor(primary.RoundTrip(), moving))]
		via = slices.MinFunc(used, func(a, b *lane) int { return cmp.Compare(a.moving.Load(), b.moving.Load()) })
		via.moving.Add(int64(length))
	}
	l.usedAt = time.Now()
	enough := int64(laneFileSize)
	if primary.Session.Transport() == wire.TransportQUIC {
		enough = quicLaneFileSize
	}
	if length > 0 && fileSize >= enough && len(l.open) < wire.MaxLanes && l.usedAt.Sub(l.askedAt) > laneAskEvery {
		l.askedAt = l.usedAt
		primary.Ping() // for lanesFor
		primary.Send(wire.Frame{Kind: wire.KindWantLanes})
	}
	return via
}

// lanesFor returns how many lanes to use. A short path needs few, and each has buffers that crowd the CPU's caches.
// So do few moving bytes: the kernel paces each lane at its own rate, and the pacer takes a slow lane for a queue.
func lanesFor(roundTrip time.Duration, moving int64) int {
	useful := 2 + int(max(roundTrip, 0)/(8*time.Millisecond))
	switch {
	case moving < 256<<10:
		return 2
	case moving < 1536<<10:
		return min(useful, 4)
	}
	return useful // all at once, since each that joins later holds the window up with its slow start
}

// forgetEnded needs l.mu.
func (l *lanes) forgetEnded() {
	l.open = slices.DeleteFunc(l.open, func(lane *lane) bool { return lane.ctx.Err() != nil })
}

func (l *lanes) add(lane *lane) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.forgetEnded(); len(l.open) == wire.MaxLanes {
		return false
	}
	l.open = append(l.open, lane)
	return true
}

func (l *lanes) remove(lane *lane) {
	lane.end(nil)
	l.mu.Lock()
	defer l.mu.Unlock()
	l.forgetEnded()
}

func (l *lanes) idle() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return time.Since(l.usedAt) > laneIdle
}

// keepLane has the link c use a lane until ctx ends or it no longer needs that, and returns why.
func (c *connection) keepLane(ctx context.Context, carry carrier) error {
	added := &lane{carry: carry}
	added.ctx, added.end = context.WithCancelCause(ctx)
	defer c.lanes.remove(added)
	defer context.AfterFunc(c.Context(), func() { added.end(errNoLink) })()
	if !c.lanes.add(added) {
		return errNoLink
	}
	period, moved := c.peer.hub.Timing.Heartbeat, func() bool { return false }
	// QUIC survives a change of address. A lane does not, and would hold its chunks until it is found silent.
	if session, onQUIC := c.Session.(*wire.QUICSession); onQUIC {
		first := session.PeerAddress()
		period, moved = min(period, wire.MinProbe), func() bool { return session.PeerAddress() != first }
	}
	for clock.Sleep(added.ctx, period) {
		if moved() {
			return errMoved
		}
		if added.moving.Load() == 0 && c.lanes.idle() {
			return errLaneIdle
		}
	}
	return context.Cause(added.ctx)
}

// serveLane adds c to the lanes of its link, and returns why that ended.
func (c *connection) serveLane(boot string, generation uint64) error {
	c.releaseManifest()
	c.SetLimit(wire.Slack)
	var joining sync.WaitGroup
	defer joining.Wait()
	joining.Go(func() {
		if primary := c.peer.linkOf(boot, generation); primary != nil {
			c.Close(primary.keepLane(c.Context(), c.carry))
		} else {
			c.Close(c.lend(boot, generation))
		}
	})
	_, err := c.Receive()
	err = cmp.Or(err, wire.ErrProtocol)
	c.Close(err)
	return err
}

// lendLane offers a lane to the broker that has its link. The lane lasts as long as the request.
const lendLane cluster.Method[lentLane, struct{}] = "agentlink/lane"

type lentLane struct {
	Broker     cluster.ID `json:"broker"`
	Node       string     `json:"node"`
	Boot       string     `json:"boot"`
	Generation uint64     `json:"generation"`
	Number     uint64     `json:"number"`
}

// lentLanes are those that have arrived here, but whose links are at other brokers.
type lentLanes struct {
	lastNumber atomic.Uint64
	byNumber   sync.Map // of *connection
}

// lend lets another broker use the lane c, and returns why that ended.
func (c *connection) lend(boot string, generation uint64) error {
	hub, node := c.peer.hub, c.peer.node.ID
	if broker, found := hub.Directory.Elsewhere(node); found {
		number := hub.lent.lastNumber.Add(1)
		hub.lent.byNumber.Store(number, c)
		defer hub.lent.byNumber.Delete(number)
		offer := lentLane{hub.Cluster.Self(), node, boot, generation, number}
		// Files travel without it, whatever the cause.
		_, _ = lendLane.Ask(c.Context(), hub.Cluster, broker, offer)
	}
	return errNoLink
}

// BorrowLanes lets the links of this broker use their lanes at others.
func (h Handler) BorrowLanes() {
	lendLane.Handle(h.Hub.Cluster, func(ctx context.Context, lent lentLane) (none struct{}, _ error) {
		node, err := h.Fleet.Find(lent.Node)
		if err != nil {
			return none, err
		}
		if primary := node.Link.(*peer).linkOf(lent.Boot, lent.Generation); primary != nil {
			_ = primary.keepLane(ctx, func(ctx context.Context, chunk link.Chunk, data []byte) error { // it just ends
				chunk.Lane = lent.Number
				return h.Hub.PassChunk(ctx, lent.Broker, node, chunk, data)
			})
		}
		return none, nil
	})
}
