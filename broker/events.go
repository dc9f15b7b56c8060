package broker

import (
	"context"
	"sync"

	"github.com/nexusd/nexusd/broker/internal/platform/store/badger"
	"github.com/nexusd/nexusd/broker/internal/service/monitor"
)

// wireEvents lets events flow to the plugins, and makes the monitor.
func (b *Broker) wireEvents() (err error) {
	c := b.config
	b.events.Connect(b.plugins)
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() { b.events.Run(ctx) })
	b.stopEvents = func() {
		cancel()
		running.Wait()
	}
	measure := func() (badger.Space, error) { return badger.MeasureSpace(c.DataDir) }
	b.monitor, err = monitor.Open(b.store, b.events, c.Log,
		monitor.OfflineNodes(b.fleet, c.Timing.offlineAfter()),
		monitor.FailingServers(b.fleet, c.Timing.ReconnectWait),
		monitor.ChangedTools(b.fleet),
		monitor.OnEachBroker(b.cluster, monitor.ExpiringCertificate(b.edge.Certificate)),
		monitor.OnEachBroker(b.cluster, monitor.LowDisk(c.Cluster.PeerURL, measure)),
	)
	return err
}
