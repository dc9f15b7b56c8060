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
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/broker/internal/platform/store/badger"
	"github.com/nexusd/nexusd/broker/internal/service/backup"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
	"github.com/nexusd/nexusd/broker/internal/transport/edge"
	"github.com/nexusd/nexusd/internal/disk"
)

// withStopped opens the store of a broker that is not running, as it is.
func withStopped(dataDir string, mustExist bool, use func(store.Store) error) error {
	_, missing := os.Stat(filepath.Join(dataDir, badger.DatabaseFolder))
	switch lock, err := os.Stat(filepath.Join(dataDir, badger.LockFile)); {
	case missing != nil && mustExist:
		return fmt.Errorf("no broker has used %s; name its --data-dir", dataDir)
	case err == nil && !disk.IsOwn(lock):
		return api.ErrOtherUser(dataDir) // root would leave files that the broker cannot open
	}
	db, err := badger.Open(dataDir, zerolog.Nop())
	if err != nil {
		return err
	}
	return errors.Join(use(db), db.Close())
}

// withRecords opens a stopped broker's audit log, credentials and accounts.
func withRecords(db store.Store, use func(*audit.Log, *authn.Registry, *user.Accounts) error) error {
	// The broker's own retention is not known here, so nothing is pruned.
	everything := audit.Retention{Age: maxAuditAge, Bytes: math.MaxInt64, ManagementBytes: math.MaxInt64}
	log, err := audit.Open(db, everything, zerolog.Nop())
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
func ResetOwner(ctx context.Context, dataDir string, reset user.Reset) (link SetUpLink, err error) {
	err = withStopped(dataDir, reset.Recover, func(db store.Store) error {
		if err := upgrade(backup.Source{Store: db, DataDir: dataDir}, nil, zerolog.Nop()); err != nil {
			return err
		}
		return withRecords(db, func(_ *audit.Log, credentials *authn.Registry, users *user.Accounts) (err error) {
			link, err = users.Reset(ctx, credentials.Local(), reset)
			return err
		})
	})
	if link.URL != "" && link.URL[0] == '/' { // it has never run
		link.URL = "http://" + edge.DefaultListen + link.URL
	}
	return link, err
}
