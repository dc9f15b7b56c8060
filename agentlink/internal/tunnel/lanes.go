package tunnel

import (
	"context"
	"io"

	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

// serveStreams answers the streams that the broker opens on the link, or on one of its lanes.
func (l *link) serveStreams(conn *wire.Conn) {
	conn.ServeStreams(l.calls.base, wire.StreamHandlers{
		wire.FilesStream: func(ctx context.Context, stream io.ReadWriter) error {
			return wire.ServeFiles(ctx, stream, l.opts.ReadFile)
		},
	})
}

func (l *link) openLanes() {
	for range wire.MaxLanes - l.lanes.Load() {
		l.lanes.Add(1)
		l.workers.Go(func() {
			defer l.lanes.Add(-1)
			// Without lanes, files still travel over the link itself.
			l.opts.Log.Debug().Err(l.serveLane(l.conn.Context())).Msg("a lane for files ended")
		})
	}
}

// serveLane runs a further connection until the broker closes it, or ctx ends.
func (l *link) serveLane(ctx context.Context) error {
	session, err := l.dialer.dialTCP(ctx)
	if err != nil {
		return err
	}
	lane, err := openConn(ctx, session, l.timing)
	if err != nil {
		return err
	}
	defer lane.Wait()
	stop := context.AfterFunc(ctx, func() { lane.Close(context.Cause(ctx)) })
	defer stop()
	hello := wire.Hello{Version: wire.Version, Boot: l.boot, Generation: l.generation, Lane: true}
	lane.Send(wire.Frame{Kind: wire.KindHello, Payload: mcp.Encode(hello)})
	l.serveStreams(lane)
	_, err = lane.Receive()
	lane.Close(err)
	return err
}
