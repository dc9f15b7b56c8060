package broker

import (
	"errors"

	"github.com/nexusd/nexusd/broker/internal/platform/cluster"
	"github.com/nexusd/nexusd/broker/internal/platform/store/badger"
	"github.com/nexusd/nexusd/broker/internal/platform/store/postgres"
)

// ErrRemoved ends the Run of a broker that the others have gone on without. Nothing that it held counts any more, so it
// must start again from New.
var ErrRemoved = cluster.ErrRemoved

// openStore also joins the cluster, if there is one.
func (b *Broker) openStore() (err error) {
	c := b.config
	if c.Cluster.DatabaseURL == "" {
		b.store, err = badger.Open(c.DataDir, c.Log)
		return err
	}
	lock, err := badger.LockDir(c.DataDir)
	if err != nil {
		return err
	}
	b.unlockDir = lock.Unlock
	db, err := postgres.Open(c.Cluster.DatabaseURL, c.Cluster.SealingKeyFile)
	if err != nil {
		return err
	}
	b.store = db
	b.cluster, err = cluster.Join(cluster.Options{
		Store: db, URL: c.Cluster.PeerURL, Listen: c.Cluster.PeerListen, Version: c.Version,
		Silence: c.Timing.PeerSilence, Log: c.Log,
	})
	return err
}

func (b *Broker) closeStore() (err error) {
	b.cluster.Leave()
	if b.store != nil {
		err = b.store.Close()
	}
	if b.unlockDir != nil {
		err = errors.Join(err, b.unlockDir())
	}
	return err
}
