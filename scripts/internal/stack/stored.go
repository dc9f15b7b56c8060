//go:build linux

package stack

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"os"
	"slices"
	"syscall"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/nexusd/nexusd/internal/testservers"
	"github.com/nexusd/nexusd/scripts/internal/netem"
	"github.com/nexusd/nexusd/scripts/internal/proc"
)

// Stored is one broker with no node, whose data can be backed up and replaced. APIToken is its backups' passphrase.
type Stored struct {
	*Broker
	// database is nil unless the data is in PostgreSQL, to which databaseFlags then lead.
	database      *testservers.Postgres
	databaseFlags []string
}

// StartStored starts a broker, on PostgreSQL if asked, and waits until it is ready.
func (e *Env) StartStored(ctx context.Context, postgres bool) (s *Stored, err error) {
	s = &Stored{}
	var flags []string
	if postgres {
		if s.database, err = testservers.StartPostgres(testservers.PostgresOptions{Fsync: true}); err != nil {
			return nil, err
		}
		e.servers = append(e.servers, s.database)
		s.databaseFlags = []string{"--database-url", s.database.URL, "--sealing-key-file", e.Path("sealing.key")}
		flags = slices.Concat(s.databaseFlags,
			[]string{"--peer-url", fmt.Sprint("https://", netem.Loopback, ":", testservers.FreePort())})
	}
	if s.Broker, err = e.StartBroker(ctx, flags...); err != nil {
		return nil, err
	}
	return s, s.AwaitReady(ctx)
}

// Resume starts the stopped broker with further flags, and returns within milliseconds of its being ready.
func (s *Stored) Resume(ctx context.Context, flags ...string) error {
	s.flags = append(s.flags, flags...)
	s.CloseIdleConnections()
	err := s.Start()
	for err == nil && s.Client(0).Do(ctx, http.MethodGet, "/readyz", "").Err() != nil {
		err = cmp.Or(s.Env.Check(), proc.Sleep(ctx, 5*time.Millisecond))
	}
	return err
}

// Erase stops the broker, and removes all of its data.
func (s *Stored) Erase(ctx context.Context) error {
	if err := cmp.Or(s.Stop(ctx, syscall.SIGTERM), os.RemoveAll(s.dataDir)); err != nil || s.database == nil {
		return err
	}
	conn, err := pgx.Connect(ctx, s.database.URL)
	if err != nil {
		return err
	}
	defer conn.Close(ctx)
	_, err = conn.Exec(ctx, "drop schema public cascade; create schema public")
	return err
}

// Backup backs up the running broker.
func (s *Stored) Backup(ctx context.Context, file string) error {
	return s.withPassphrase(ctx, "backup", file)
}

// Restore follows Erase.
func (s *Stored) Restore(ctx context.Context, file string) error {
	return s.withPassphrase(ctx, append([]string{"restore", file}, s.databaseFlags...)...)
}

func (s *Stored) withPassphrase(ctx context.Context, args ...string) error {
	cmd := s.command(ctx, args...)
	cmd.Env = append(cmd.Env, "NEXUS_BACKUP_PASSPHRASE="+s.APIToken)
	return proc.Run(cmd)
}

// Run runs a nexusd command, and returns the JSON that it prints.
func (s *Stored) Run(ctx context.Context, args ...string) (string, error) {
	out, err := proc.Output(s.command(ctx, args...))
	return string(out), err
}
