package broker

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"sync"

	"github.com/rs/zerolog"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/user"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/broker/internal/platform/store/badger"
	"github.com/nexusd/nexusd/broker/internal/platform/store/postgres"
	"github.com/nexusd/nexusd/broker/internal/platform/web"
	"github.com/nexusd/nexusd/broker/internal/service/backup"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
	"github.com/nexusd/nexusd/internal/disk"
	"github.com/nexusd/nexusd/internal/fault"
)

// BackupPath streams a backup before its encryption. It exists on the local socket only.
const BackupPath = "/v1/backup"

func (b *Broker) backupSource() backup.Source {
	return backup.Source{Store: b.store, DataDir: b.config.DataDir, Version: b.config.Version, Shared: b.cluster != nil}
}

func (b *Broker) serveBackup(w http.ResponseWriter, r *http.Request) {
	err := b.credentials.Local().Actor().Check(authz.UseHost, "")
	if err == nil {
		err = recordBackup(b.audit, b.credentials, "backup.create", "")
	}
	if err != nil {
		web.Error(w, r, err)
		return
	}
	release, err := b.plugins.HoldFiles(r.Context())
	if err != nil {
		web.Error(w, r, err)
		return
	}
	release = sync.OnceFunc(release)
	defer release()
	begun := false
	w.Header().Set("Content-Type", "application/gzip")
	err = b.backupSource().Write(pacedWriter{w, r}, func() {
		begun = true
		release()
	})
	if err != nil && !begun { // whoever has the socket may know the paths
		web.Error(w, r, fault.New(fault.Unavailable, "%v", err))
	} else if err != nil {
		b.config.Log.Error().Err(err).Msg("a backup was cut short")
		panic(http.ErrAbortHandler)
	}
}

// pacedWriter gives up on a client that has stopped reading, whose snapshot would keep space from being reclaimed.
type pacedWriter struct {
	w http.ResponseWriter
	r *http.Request
}

func (p pacedWriter) Write(data []byte) (int, error) {
	return len(data), web.Write(p.w, p.r, data)
}

// recordBackup lets a full disk pass, since that is when a backup is wanted most. The record then waits for free space.
func recordBackup(log *audit.Log, credentials *authn.Registry, action, subject string) error {
	record := credentials.Local().AuditRecord(action, subject)
	if err := log.Commit(record, nil); !fault.Is(err, fault.DiskFull) {
		return err
	}
	log.AddManagement(record)
	return nil
}

// recordStopped audits a backup or a restore with no broker running. Data that awaits a migration is not written to.
func recordStopped(db store.Store, action, subject string) error {
	if format, err := store.StoredFormat(context.Background(), db); err != nil || format < store.Format() {
		return err
	}
	return withRecords(db, func(log *audit.Log, credentials *authn.Registry, _ *user.Accounts) error {
		return recordBackup(log, credentials, action, subject)
	})
}

// ArchiveStopped streams what BackupPath would, without a broker. It migrates nothing.
func ArchiveStopped(place Place, version string, w io.Writer) error {
	return place.with(true, func(source backup.Source) error {
		if err := recordStopped(source.Store, "backup.create", ""); err != nil {
			return err
		}
		source.Version = version
		return source.Archive(w)
	})
}

// CheckRestorable refuses a place that Restore would.
func CheckRestorable(ctx context.Context, place Place) error {
	if err := place.Cluster.checkDatabase(); err != nil {
		return err
	} else if place.IsShared() {
		return postgres.CheckEmpty(ctx, place.Cluster.DatabaseURL)
	}
	// Root would leave files that the broker cannot open.
	if dir, err := os.Stat(place.DataDir); err == nil && os.Geteuid() == 0 && !disk.IsOwn(dir) {
		return api.ErrOtherUser(place.DataDir)
	}
	return badger.CheckEmpty(place.DataDir)
}

// Restore fills an empty data directory or database, and opens it once.
func Restore(ctx context.Context, file *backup.File, place Place) error {
	if err := CheckRestorable(ctx, place); err != nil {
		return err
	}
	var db store.Store
	var err error
	if place.IsShared() {
		err = file.RestoreShared(ctx, place.Cluster.DatabaseURL, place.Cluster.SealingKeyFile)
	} else {
		err = file.Restore(ctx, place.DataDir)
	}
	switch {
	case errors.Is(err, postgres.ErrLoadUnknown):
	case err != nil:
		err = fmt.Errorf("nothing was restored: %w", err)
	case place.IsShared(): // the data directory may be the very one that the backup came from
		db, err = postgres.OpenExisting(place.Cluster.DatabaseURL, place.Cluster.SealingKeyFile)
	default:
		db, err = badger.Open(place.DataDir, zerolog.Nop())
	}
	if err != nil {
		return err
	}
	return errors.Join(recordStopped(db, "backup.restore", "of "+file.CreatedAt.Format("2006-01-02 15:04:05 MST")),
		db.Close())
}
