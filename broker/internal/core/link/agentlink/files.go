package agentlink

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/link"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/wire"
)

// ReadFile implements fleet.Link.
func (p *peer) ReadFile(ctx context.Context, read wire.FileRead, buffer []byte, underWay bool) error {
	timeout := p.hub.ReconnectWait
	if underWay {
		timeout = p.hub.Timing.Grace
	}
	return p.moveChunk(ctx, timeout, read.Size, len(buffer), func(_, via *connection) error {
		client, err := via.reads.open(via)
		if err != nil {
			return err
		}
		return client.Read(ctx, read, buffer)
	})
}

// WriteFile implements fleet.FileWriter.
func (p *peer) WriteFile(ctx context.Context, write wire.FileWrite, fileSize int64, data []byte) error {
	return p.moveChunk(ctx, p.hub.Timing.Grace, fileSize, len(data), func(primary, via *connection) error {
		if !primary.Supports(wire.FeatureUploads) {
			return fault.New(fault.Expired, "The node now runs an agentlink that takes no uploads.")
		}
		client, err := via.writes.open(via)
		if err != nil {
			return err
		}
		return client.Write(ctx, write, data)
	})
}

// moveChunk runs move on the link or on one of its lanes. A chunk can be read or written twice without harm,
// so one that a lost link cuts short is simply sent again on the next.
func (p *peer) moveChunk(
	ctx context.Context, timeout time.Duration, fileSize int64, length int, move func(primary, via *connection) error,
) error {
	var lost *connection
	for {
		c, err := p.await(ctx, timeout, lost)
		if err != nil {
			return err
		}
		via := c.lanes.choose(c, fileSize, length)
		err = move(c, via)
		via.moving.Add(-int64(length))
		if !errors.Is(err, wire.ErrLinkLost) {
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

// fileStream is a connection's stream for the chunks of one direction.
type fileStream struct {
	opening sync.Once
	client  *wire.FileClient
	reader  sync.WaitGroup
}

// open opens the stream on first use.
func (s *fileStream) open(c *connection) (*wire.FileClient, error) {
	s.opening.Do(func() {
		stream, err := c.Session.Open(c.Context())
		if err != nil {
			c.Close(err)
			return
		}
		s.client = wire.NewFileClient(c.Conn, stream)
		s.reader.Go(func() { s.client.Run(c.authCtx) })
	})
	if s.client == nil {
		return nil, wire.ErrLinkLost
	}
	return s.client, nil
}

// wait returns when the stream has ended, and can no longer start.
func (s *fileStream) wait() {
	s.opening.Do(func() {})
	s.reader.Wait()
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

// choose returns the connection for a chunk, and counts the chunk against it.
func (l *lanes) choose(primary *connection, fileSize int64, length int) *connection {
	l.mu.Lock()
	defer l.mu.Unlock()
	via := primary
	l.open = slices.DeleteFunc(l.open, func(lane *connection) bool { return lane.Context().Err() != nil })
	if length > 0 && len(l.open) > 0 {
		via = slices.MinFunc(l.open, func(a, b *connection) int {
			return cmp.Compare(a.moving.Load(), b.moving.Load())
		})
	}
	via.moving.Add(int64(length))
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
		if c.moving.Load() == 0 && primary.lanes.idle() {
			c.Close(errLaneIdle)
		}
	})
	_, err := c.Receive()
	return cmp.Or(err, wire.ErrProtocol)
}
