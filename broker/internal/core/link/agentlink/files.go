package agentlink

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/link"
	"github.com/nexusd/nexusd/internal/wire"
)

// ReadFile implements fleet.Link. Reads change nothing, so one that a lost link
// cuts short is simply sent again on the next.
func (p *peer) ReadFile(ctx context.Context, read wire.FileRead, buffer []byte, underWay bool) error {
	timeout := p.hub.ReconnectWait
	if underWay {
		timeout = p.hub.Timing.Grace
	}
	var lost *connection
	for {
		c, err := p.await(ctx, timeout, lost)
		if err != nil {
			return err
		}
		via := c.lanes.choose(c, read.Size, len(buffer))
		if err := via.readFile(ctx, read, buffer); !errors.Is(err, wire.ErrLinkLost) {
			return err
		}
		timeout = p.hub.Timing.Grace
		if via == c {
			lost = c
		}
	}
}

// await returns the node's link, once that is another than lost.
func (p *peer) await(ctx context.Context, timeout time.Duration, lost *connection) (c *connection, err error) {
	err = link.Await(ctx, &p.changed, timeout, func() bool {
		p.mu.Lock()
		defer p.mu.Unlock()
		c = p.current
		return c != nil && c != lost || c == nil && !p.reconnecting()
	})
	if err == nil && (c == nil || c == lost) {
		err = p.offline()
	}
	return c, err
}

// readFile opens the files stream on first use.
func (c *connection) readFile(ctx context.Context, read wire.FileRead, buffer []byte) error {
	defer c.reading.Add(-int64(len(buffer)))
	c.openFiles.Do(func() {
		stream, err := c.Session.Open(c.Context())
		if err != nil {
			c.Close(err)
			return
		}
		c.fileClient = wire.NewFileClient(c.Conn, stream)
		c.fileReader.Go(func() { c.fileClient.Run(c.authCtx) })
	})
	if c.fileClient == nil {
		return wire.ErrLinkLost
	}
	return c.fileClient.Read(ctx, read, buffer)
}

// waitForFiles returns when the files stream has ended, and can no longer start.
func (c *connection) waitForFiles() {
	c.openFiles.Do(func() {})
	c.fileReader.Wait()
}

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
func (l *lanes) choose(primary *connection, fileSize int64, length int) *connection {
	l.mu.Lock()
	defer l.mu.Unlock()
	via := primary
	l.open = slices.DeleteFunc(l.open, func(lane *connection) bool { return lane.Context().Err() != nil })
	if length > 0 && len(l.open) > 0 {
		via = slices.MinFunc(l.open, func(a, b *connection) int {
			return cmp.Compare(a.reading.Load(), b.reading.Load())
		})
	}
	via.reading.Add(int64(length))
	l.usedAt = time.Now()
	if length > 0 && fileSize >= laneFileSize && len(l.open) < wire.MaxLanes &&
		primary.Session.Transport() == wire.TransportTCP && l.usedAt.Sub(l.askedAt) > laneAskEvery {
		l.askedAt = l.usedAt
		primary.Send(wire.Frame{Kind: wire.KindWantLanes})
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

// serveLane adds c to the lanes of its link, and returns why that ended.
func (c *connection) serveLane(boot string, generation uint64) error {
	c.releaseManifest()
	c.SetLimit(wire.Slack)
	primary := c.peer.linkOf(boot, generation)
	if primary == nil || !primary.lanes.add(c) {
		return errNoLink
	}
	defer primary.lanes.remove(c)
	c.OnHeartbeat(func() {
		if c.reading.Load() == 0 && primary.lanes.idle() {
			c.Close(errLaneIdle)
		}
	})
	_, err := c.Receive()
	return cmp.Or(err, wire.ErrProtocol)
}
