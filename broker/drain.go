package broker

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/nexusd/nexusd/broker/internal/platform/cluster"
	"github.com/nexusd/nexusd/internal/clock"
)

const (
	// lastRequests is how long a connection that was open when the listener closed may still bring a request.
	lastRequests = 100 * time.Millisecond
	// othersFirst lets brokers that stop at the same time cancel the calls that this one relays, while it has links.
	othersFirst = 2 * time.Second
)

// drain lets running requests finish, and gives the nodes to the other brokers while one of those is ready. A broker
// that was removed waits for nothing.
func (b *Broker) drain(listeners *servers) {
	member, timeout := b.cluster.Context(), b.config.Timing.Drain
	b.ready.Store(false)
	b.cluster.SetState(cluster.Draining)
	if member.Err() != nil {
		timeout = 0
	} else {
		b.config.Log.Info().Msg("stopping; running requests may finish first")
	}
	var waiting sync.WaitGroup
	draining, drained := context.WithCancel(member)
	replaced, alone := context.WithCancel(draining) // ends when no other broker could take this one's place
	defer alone()
	if b.hasReadyPeer() {
		waiting.Go(func() {
			b.awaitNoReadyPeer(draining)
			alone()
		})
		listeners.shedding.Store(true)
		clock.Sleep(replaced, b.config.Timing.DrainDelay)
		listeners.refuse()
		clock.Sleep(replaced, lastRequests)
	} else {
		alone()
	}

	b.plugins.EndLongRequests()
	b.jobs.Drain()
	b.approvals.Close()
	waiting.Go(func() {
		<-replaced.Done()
		b.nodes.Hub.Drain(b.fleet.Nodes())
	})
	waiting.Go(func() { b.mcpServer.EndStreams(draining) })
	waiting.Go(func() { b.plugins.AwaitRequests(timeout) })
	waiting.Go(func() { b.docks.AwaitForwarded(timeout) })
	var links sync.WaitGroup
	links.Go(func() {
		ctx, cancel := context.WithTimeout(member, timeout+othersFirst)
		defer cancel()
		if replaced.Err() == nil {
			b.nodes.Hub.HandOver(replaced, timeout/2)
		}
		b.nodes.Hub.AwaitRelayed(ctx)
	})
	listeners.drain(member, timeout)
	links.Wait()
	drained()
	waiting.Wait()
}

func (b *Broker) hasReadyPeer() bool {
	return b.cluster.Context().Err() == nil &&
		slices.ContainsFunc(b.cluster.Peers(), func(m cluster.Member) bool { return m.State == cluster.Ready })
}

func (b *Broker) awaitNoReadyPeer(ctx context.Context) {
	for changed := b.cluster.Changed(); b.hasReadyPeer(); changed = b.cluster.Changed() {
		select {
		case <-changed:
		case <-ctx.Done():
			return
		}
	}
}
