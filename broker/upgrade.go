package broker

import (
	"context"
	"errors"
	"fmt"

	"github.com/rs/zerolog"

	"github.com/nexusd/nexusd/broker/internal/platform/cluster"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/broker/internal/service/backup"
	"github.com/nexusd/nexusd/broker/internal/service/pluginhost"
)

// upgrade migrates the store. One backup comes before that, and before the migrations that bundled plugins will run
// when they start. In a cluster it takes a member, since only those keep out the brokers of an older format.
func upgrade(source backup.Source, member *cluster.Cluster, bundled []Bundled, log zerolog.Logger) error {
	ctx := context.Background() // a migration is not interrupted
	format, err := store.StoredFormat(ctx, source.Store)
	if err != nil {
		return err
	}
	if format < store.Format() && source.Shared && member == nil {
		return errors.New(`the database needs a migration, which only "nexusd serve" runs; start a broker first`)
	} else if format < store.Format() {
		log.Info().Int("from", format).Int("to", store.Format()).Msg("migrating the data")
		// Whoever waits for the lease finds that nothing is left to do.
		return member.Hold(ctx, "migration", func(context.Context) error {
			return store.Migrate(ctx, source.Store, func() error { return backUpFirst(source, format, "", log) })
		})
	}
	outdated, err := pluginhost.Outdated(source.Store, bundled)
	if err != nil || outdated == "" {
		return err
	}
	return backUpFirst(source, format, outdated, log)
}

// backUpFirst names the backup after the formats that are about to be left.
func backUpFirst(source backup.Source, format int, plugins string, log zerolog.Logger) error {
	path, err := source.BeforeUpgrade(fmt.Sprintf("format-%d%s", format, plugins))
	if err == nil {
		log.Info().Str("file", path).Msg("took a backup before migrating; its passphrase is the sealing key")
	}
	return err
}
