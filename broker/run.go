package broker

import (
	"context"
	"errors"
	"io"
	"time"

	"github.com/nexusd/nexusd/internal/fault"
)

// lastWords is how long handlers have to tell callers that their calls were cut off.
const lastWords = 2 * time.Second

var errStopping = fault.New(fault.Unavailable, "The broker is stopping. Try again shortly.")

// Run serves until ctx ends or a listener fails. It then lets running requests
// finish, for Timing.Drain at most, and returns with no goroutine left.
func (b *Broker) Run(ctx context.Context) error {
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	doors := &servers{base: b.lifetime, log: b.config.Log, fail: fail}
	var quic io.Closer
	if b.edge.UDP != nil {
		var err error
		if quic, err = b.nodes.ListenQUIC(b.edge.UDP, b.edge.TLS); err != nil {
			return errors.Join(err, b.local.Close(), b.close())
		}
	}
	b.plugins.Start()
	b.ready.Store(true)
	doors.start(b.local, b.localRoutes(), nil)
	doors.start(b.edge.Listener, b.publicRoutes(), b.edge.TLS)
	if b.edge.Redirects != nil {
		doors.start(b.edge.Redirects, b.edge.Redirect, nil)
	}
	b.offerSetUp(ctx)
	b.config.Log.Info().Str("mcp", b.URL()+"/mcp").Stringer("listen", b.Addr()).Str("data_dir", b.config.DataDir).
		Int("nodes", b.nodes.Fleet.Len()).Msg("broker is ready")

	<-ctx.Done()
	b.ready.Store(false)
	b.config.Log.Info().Msg("stopping; running requests may finish first")
	b.plugins.EndLongRequests()
	b.mcpServer.EndStreams()
	b.approvals.Close()
	b.nodes.Hub.Drain(b.nodes.Fleet.Nodes())
	doors.drain(b.config.Timing.Drain)
	b.nodes.Hub.Close(b.nodes.Fleet.Nodes())
	b.plugins.Close()
	doors.drain(lastWords)
	b.end(errStopping)
	err := doors.close()
	if quic != nil {
		err = errors.Join(err, quic.Close())
	}
	return errors.Join(err, b.close())
}
