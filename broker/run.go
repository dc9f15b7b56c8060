package broker

import (
	"context"
	"errors"
	"io"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/user"
	"github.com/nexusd/nexusd/broker/internal/platform/cluster"
	"github.com/nexusd/nexusd/internal/fault"
)

// finalResponseTimeout is how long handlers have to tell callers that their calls were cut off.
const finalResponseTimeout = 2 * time.Second

var errStopping = fault.New(fault.Unavailable, "The broker is stopping. Try again shortly.")

// Run serves until ctx ends or a listener fails. It then lets running requests
// finish, for Timing.Drain at most, and returns with no goroutine left.
func (b *Broker) Run(ctx context.Context) error {
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	listeners := &servers{base: b.lifetime, log: b.config.Log, fail: fail}
	defer context.AfterFunc(b.cluster.Context(), func() { fail(ErrRemoved) })()
	b.plugins.Start()
	if err := b.jobs.Start(b.calls); err != nil {
		return errors.Join(err, b.local.Close(), b.close())
	}
	var quic io.Closer
	if b.edge.UDP != nil {
		var err error
		if quic, err = b.nodes.ListenQUIC(b.edge.UDP, b.edge.TLS); err != nil {
			return errors.Join(err, b.local.Close(), b.close())
		}
	}
	b.nodes.Hub.Start()
	b.cluster.SetState(cluster.Ready)
	b.ready.Store(true)
	listeners.start(b.local, b.localRoutes(), nil)
	listeners.start(b.edge.Listener, b.publicRoutes(), b.edge.TLS)
	if b.edge.Redirects != nil {
		listeners.start(b.edge.Redirects, b.edge.Redirect, nil)
	}
	b.offerSetUp(ctx)
	b.config.Log.Info().Str("mcp", b.URL()+"/mcp").Stringer("listen", b.Addr()).Str("data_dir", b.config.DataDir).
		Int("nodes", b.fleet.Len()).Msg("broker is ready")

	b.monitor.Run(ctx, b.cluster, b.config.Timing.monitorInterval()) // until ctx ends, so the stop itself is no news
	b.drain(listeners)
	b.nodes.Hub.Close(b.fleet.Nodes())
	b.jobs.EndQuestions()
	b.plugins.Close()
	listeners.drain(context.Background(), finalResponseTimeout)
	b.end(errStopping)
	err := errors.Join(listeners.close(), context.Cause(b.cluster.Context()))
	if quic != nil {
		err = errors.Join(err, quic.Close())
	}
	return errors.Join(err, b.close())
}

func (b *Broker) offerSetUp(ctx context.Context) {
	if b.config.ShowSetUpLink == nil || b.users.IsSetUp() {
		return
	}
	if link, err := b.users.Reset(ctx, &authn.Principal{Name: "broker"}, user.Reset{}); err != nil {
		b.config.Log.Error().Err(err).Msg(`cannot make a set-up link; try "nexusd admin init"`)
	} else {
		b.config.ShowSetUpLink(link)
	}
}

// SignInLink returns a link that signs a browser in, once, while this broker runs. It is for a demonstration.
func (b *Broker) SignInLink() string { return b.users.EntryLink() }
