package broker

import (
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"

	"github.com/rs/zerolog"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/user"
	"github.com/nexusd/nexusd/broker/internal/platform/datadir"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/broker/internal/platform/store/badger"
	"github.com/nexusd/nexusd/broker/internal/service/backup"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
	"github.com/nexusd/nexusd/broker/internal/transport/edge"
	"github.com/nexusd/nexusd/internal/disk"
)

// Place is where a broker's data is: in Cluster's database if it names one, and otherwise in DataDir.
type Place struct {
	DataDir string
	Cluster Cluster
}

// IsShared reports whether the data is in PostgreSQL.
func (p Place) IsShared() bool { return p.Cluster.DatabaseURL != "" }

func (p Place) open(mustExist bool) (store.Store, error) {
	if err := p.Cluster.checkDatabase(); err != nil {
		return nil, err
	}
	if p.IsShared() {
		return p.Cluster.open(p.DataDir, !mustExist)
	}
	switch lock, err := os.Stat(filepath.Join(p.DataDir, datadir.LockFile)); {
	case datadir.IsMember(p.DataDir):
		return nil, datadir.CheckNotMember(p.DataDir)
	case mustExist && !datadir.IsSingle(p.DataDir):
		return nil, fmt.Errorf("no broker has used %s; name its --data-dir", p.DataDir)
	case err == nil && !disk.IsOwn(lock):
		return nil, api.ErrOtherUser(p.DataDir) // root would leave files that the broker cannot open
	}
	return badger.Open(p.DataDir, zerolog.Nop())
}

// with opens the store as it is, without a broker. Those of a cluster may be running.
func (p Place) with(mustExist bool, use func(backup.Source) error) error {
	db, err := p.open(mustExist)
	if err != nil {
		return err
	}
	return errors.Join(use(backup.Source{Store: db, DataDir: p.DataDir, Shared: p.IsShared()}), db.Close())
}

// withRecords opens a stopped broker's audit log, credentials and accounts.
func withRecords(db store.Store, use func(*audit.Log, *authn.Registry, *user.Accounts) error) error {
	// The broker's own retention is not known here, so nothing is pruned.
	everything := audit.Retention{Age: maxAuditAge, Bytes: math.MaxInt64, ManagementBytes: math.MaxInt64}
	log, err := audit.OpenAsGuest(db, everything)
	if err != nil {
		return err
	}
	defer log.Close()
	credentials, err := authn.Open(db, log, "")
	if err != nil {
		return err
	}
	users, err := user.Open(user.Options{
		Store: db, Credentials: credentials, Audit: log, LinkTTL: DefaultConfig().Timing.SetUpLinkTTL,
	})
	if err != nil {
		return err
	}
	return use(log, credentials, users)
}

// ResetOwner sets up or recovers an account of a broker that is stopped.
func ResetOwner(ctx context.Context, place Place, reset user.Reset) (link SetUpLink, err error) {
	err = place.with(reset.Recover, func(source backup.Source) error {
		if err := upgrade(source, nil, nil, zerolog.Nop()); err != nil {
			return err
		}
		return withRecords(source.Store, func(_ *audit.Log, all *authn.Registry, users *user.Accounts) (err error) {
			link, err = users.Reset(ctx, all.Local(), reset)
			return err
		})
	})
	if link.URL != "" && link.URL[0] == '/' { // it has never run
		link.URL = "http://" + edge.DefaultListen + link.URL
	}
	return link, err
}
