package agentlink

import (
	"context"
	"errors"
	"time"

	"github.com/nexusd/nexusd/internal/wire"
)

// ReadFile implements fleet.Link. Reads change nothing, so one that a lost link
// cuts short is simply sent again on the next.
func (p *peer) ReadFile(ctx context.Context, read wire.FileRead, buffer []byte, underWay bool) error {
	limit := p.hub.opts.Wait
	if underWay {
		limit = p.hub.opts.Timing.Grace
	}
	var lost *connection
	for {
		c, err := p.await(ctx, limit, lost)
		if err != nil {
			return err
		}
		via := c.lanes.choose(c, read.Size, len(buffer))
		if err := via.readFile(ctx, read, buffer); !errors.Is(err, wire.ErrLinkLost) {
			return err
		}
		limit = p.hub.opts.Timing.Grace
		if via == c {
			lost = c
		}
	}
}

// await returns the node's link, once that is another than lost.
func (p *peer) await(ctx context.Context, limit time.Duration, lost *connection) (*connection, error) {
	var timeout <-chan time.Time
	for {
		p.mu.Lock()
		c, expected := p.current, p.current != nil || p.reconnecting()
		if p.changed == nil {
			p.changed = make(chan struct{})
		}
		changed := p.changed
		p.mu.Unlock()
		switch {
		case c != nil && c != lost:
			return c, nil
		case !expected:
			return nil, p.offline()
		case timeout == nil:
			timeout = time.After(limit)
		}
		select {
		case <-changed:
		case <-timeout:
			return nil, p.offline()
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
}

func (c *connection) readFile(ctx context.Context, read wire.FileRead, buffer []byte) error {
	defer c.reading.Add(-int64(len(buffer)))
	if files := c.files(); files != nil {
		return files.Read(ctx, read, buffer)
	}
	return wire.ErrLinkLost
}

// files opens the files stream on first use. It is nil if the link has ended.
func (c *connection) files() *wire.FileClient {
	c.openFiles.Do(func() {
		stream, err := c.Session.Open(c.Context())
		if err != nil {
			c.Close(err)
			return
		}
		c.fileClient = wire.NewFileClient(c.Conn, stream)
		c.fileReader.Go(func() { c.fileClient.Run(c.authCtx) })
	})
	return c.fileClient
}

// waitForFiles returns when the files stream has ended, and can no longer start.
func (c *connection) waitForFiles() {
	c.openFiles.Do(func() {})
	c.fileReader.Wait()
}
