package agentlink

import (
	"cmp"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/nexusd/nexusd/internal/wire"
)

const (
	// A smaller file is done before lanes would be open.
	laneFileSize = 4 << 20
	laneAskEvery = 10 * time.Second
	laneIdle     = 30 * time.Second
)

var (
	errNoLink   = errors.New("the lane's link has ended")
	errLaneIdle = errors.New("the lane is no longer needed")
)

// lanes are the further TCP connections of a link. They lift the limit that the
// kernel puts on one connection, and keep a file's lost packets from delaying calls.
type lanes struct {
	mu      sync.Mutex
	open    []*connection
	askedAt time.Time
	usedAt  time.Time
	closed  bool
}

// choose returns the connection for a read, and counts the read against it.
func (l *lanes) choose(link *connection, fileSize int64, length int) *connection {
	l.mu.Lock()
	defer l.mu.Unlock()
	via := link
	l.open = slices.DeleteFunc(l.open, func(lane *connection) bool { return lane.Context().Err() != nil })
	if length > 0 && len(l.open) > 0 {
		via = slices.MinFunc(l.open, func(a, b *connection) int {
			return cmp.Compare(a.reading.Load(), b.reading.Load())
		})
	}
	via.reading.Add(int64(length))
	l.usedAt = time.Now()
	if length > 0 && fileSize >= laneFileSize && len(l.open) < wire.MaxLanes &&
		link.Session.Transport() == wire.TransportTCP && l.usedAt.Sub(l.askedAt) > laneAskEvery {
		l.askedAt = l.usedAt
		link.Send(wire.Frame{Kind: wire.KindWantLanes})
	}
	return via
}

func (l *lanes) add(lane *connection) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.closed || len(l.open) == wire.MaxLanes {
		return false
	}
	l.open = append(l.open, lane)
	return true
}

func (l *lanes) remove(lane *connection) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.open = slices.DeleteFunc(l.open, func(other *connection) bool { return other == lane })
}

func (l *lanes) idle() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return time.Since(l.usedAt) > laneIdle
}

func (l *lanes) close() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.closed = true
	for _, lane := range l.open {
		lane.Close(errNoLink)
	}
}

// serveLane lends c to its link, and returns why that ended.
func (c *connection) serveLane(boot string, generation uint64) error {
	c.releaseManifest()
	c.SetLimit(wire.Slack)
	link := c.peer.linkOf(boot, generation)
	if link == nil || !link.lanes.add(c) {
		return errNoLink
	}
	defer link.lanes.remove(c)
	c.OnHeartbeat(func() {
		if c.reading.Load() == 0 && link.lanes.idle() {
			c.Close(errLaneIdle)
		}
	})
	_, err := c.Receive()
	return cmp.Or(err, wire.ErrProtocol)
}
