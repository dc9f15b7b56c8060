package agentlink

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/link"
	"github.com/nexusd/nexusd/broker/internal/platform/cluster"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/wire"
)

// ReadFile implements fleet.Link.
func (p *peer) ReadFile(ctx context.Context, read wire.FileRead, buffer []byte, underWay bool) error {
	timeout := p.hub.ReconnectWait
	if underWay {
		timeout = p.hub.Timing.Grace
	}
	return p.deliverChunk(ctx, timeout, link.Chunk{Read: read, FileSize: read.Size}, buffer)
}

// WriteFile implements fleet.FileWriter.
func (p *peer) WriteFile(ctx context.Context, write wire.FileWrite, fileSize int64, data []byte) error {
	return p.deliverChunk(ctx, p.hub.Timing.Grace, link.Chunk{Write: &write, FileSize: fileSize}, data)
}

// Probe implements fleet.Prober. An empty read takes no lane, and one that names no file touches no disk.
func (p *peer) Probe(ctx context.Context) error {
	if err := p.ReadFile(ctx, wire.FileRead{}, nil, false); !fault.Is(err, fault.Expired) {
		return err
	}
	return nil
}

// deliverChunk moves a chunk on the node's link, whichever broker has that. A chunk can be read or written twice
// without harm, so one that a lost link cuts short is simply sent again on the next.
func (p *peer) deliverChunk(ctx context.Context, timeout time.Duration, chunk link.Chunk, data []byte) error {
	var lost *connection
	var passing link.Passing
	for {
		c, broker, err := p.await(ctx, timeout, lost)
		if err != nil {
			return err
		}
		if c != nil {
			err = c.moveChunk(ctx, chunk, data)
			lost = c
		} else if err = p.hub.PassChunk(ctx, broker, p.node, chunk, data); passing.GivesUp(p.hub.Host, err) {
			return p.offline()
		}
		if !errors.Is(err, wire.ErrLinkLost) {
			return err
		}
		if !errors.Is(err, link.ErrNoLink) { // a new request must not wait longer because the news was late
			timeout = p.hub.Timing.Grace
		}
	}
}

// await returns the node's link, once that is another than lost, or else the other broker that has it.
func (p *peer) await(
	ctx context.Context, timeout time.Duration, lost *connection,
) (c *connection, broker cluster.ID, err error) {
	var elsewhere bool
	err = link.Await(ctx, &p.changed, timeout, func() bool {
		p.mu.Lock()
		defer p.mu.Unlock()
		c, broker, elsewhere = p.local(), 0, p.current != nil && p.current.hop != nil
		if elsewhere {
			broker = p.current.hop.broker
		}
		return elsewhere || c != nil && c != lost || c == nil && !p.reconnecting()
	})
	switch {
	case err != nil || elsewhere:
		return nil, broker, err
	case c == nil || c == lost:
		return nil, 0, p.offline()
	}
	return c, 0, nil
}

// MoveChunk implements link.ChunkMover.
func (p *peer) MoveChunk(ctx context.Context, chunk link.Chunk, data []byte) error {
	if chunk.Lane != 0 {
		if lane, open := p.hub.lent.byNumber.Load(chunk.Lane); open {
			return lane.(*connection).carry(ctx, chunk, data)
		}
		return wire.ErrLinkLost
	}
	p.mu.Lock()
	c := p.local()
	p.mu.Unlock()
	if c == nil {
		return link.ErrNoLink
	}
	return c.moveChunk(ctx, chunk, data)
}

// moveChunk uses the link c or its lanes. It fails with wire.ErrLinkLost only if c is lost.
func (c *connection) moveChunk(ctx context.Context, chunk link.Chunk, data []byte) error {
	if chunk.Write != nil && !c.Supports(wire.FeatureUploads) {
		return fault.New(fault.Expired, "The node now runs an agentlink that takes no uploads.")
	}
	for {
		via := c.lanes.choose(c, chunk.FileSize, len(data))
		if via == nil {
			return c.carry(ctx, chunk, data)
		}
		err := via.carry(ctx, chunk, data)
		via.moving.Add(-int64(len(data)))
		if !errors.Is(err, wire.ErrLinkLost) {
			return err
		}
		via.end(err)
	}
}

// carry is the carrier of a link or a lane that has arrived here.
func (c *connection) carry(ctx context.Context, chunk link.Chunk, data []byte) error {
	stream := &c.reads
	if chunk.Write != nil {
		stream = &c.writes
	}
	client, err := stream.open(c)
	if err != nil {
		return err
	}
	if chunk.Write != nil {
		return client.Write(ctx, *chunk.Write, data)
	}
	return client.Read(ctx, chunk.Read, data)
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
