// Package postgres keeps a store in a PostgreSQL database that several brokers share. It seals every value, and keeps
// no state in a session, so it also works through a pooler.
package postgres

import (
	"cmp"
	"context"
	"crypto/rand"
	_ "embed"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/nexusd/nexusd/broker/internal/platform/keyring"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
)

//go:embed schema.sql
var schema string

const (
	// schemaVersion is that of the tables and of how values are sealed. schema.sql states it too.
	schemaVersion = 1

	undefinedTable, duplicateTable = "42P01", "42P07"
)

// ErrEmpty is a database that no broker has used.
var ErrEmpty = errors.New("the database holds no broker's data")

// Store implements store.Store.
type Store struct {
	*connections
	keys   keyring.Keyring
	sealer sealer
	fence  atomic.Pointer[string]
	committing
	following
}

// Open opens the store in a database, or creates it, and then also the key file if there is none. store.Migrate must
// follow.
func Open(url, keyFile string) (*Store, error) { return open(url, keyFile, true) }

// OpenExisting is an Open that creates nothing, and fails with ErrEmpty instead.
func OpenExisting(url, keyFile string) (*Store, error) { return open(url, keyFile, false) }

func open(url, keyFile string, create bool) (_ *Store, err error) {
	s := &Store{}
	if s.connections, err = connect(url); err != nil {
		return nil, err
	}
	s.lanes, s.applying, s.writer = make(chan struct{}, lanes), make(chan struct{}, 1), rand.Text()
	s.caughtUp.Store(new(time.Now()))
	if err := s.prepare(context.Background(), keyFile, create); err != nil {
		return nil, errors.Join(err, s.Close())
	}
	return s, nil
}

func (s *Store) prepare(ctx context.Context, keyFile string, create bool) error {
	revision, hasData, err := s.inspect(ctx)
	if hasClass(err, undefinedTable) && create {
		err = s.request(ctx, s.brief, onlyTimeout, func(ctx context.Context, conn *pgxpool.Conn) error {
			_, err := conn.Exec(ctx, schema)
			return err
		})
		if err == nil || hasClass(err, duplicateTable) {
			revision, hasData, err = s.inspect(ctx)
		}
	}
	if !create && !hasData && (err == nil || hasClass(err, undefinedTable)) {
		return ErrEmpty
	} else if err != nil {
		return fmt.Errorf("cannot open the database: %w", err)
	}
	s.applied = revision
	_, err = os.Stat(keyFile)
	missing := errors.Is(err, fs.ErrNotExist)
	errMissing := fmt.Errorf("the database has data, and its sealing key is not in %s; copy that file from another "+
		"broker, or take it from a backup", keyFile)
	if missing && hasData {
		return errMissing
	}
	if s.keys, err = keyring.Load(keyFile, !hasData); err != nil {
		return err
	}
	s.sealer = sealerOf(s.keys)
	if _, err = store.Init(ctx, s, "the database", keyFile); errors.Is(err, errUnsealed) && missing {
		return errors.Join(errMissing, os.Remove(keyFile)) // another broker was first, with a key of its own
	} else if errors.Is(err, errUnsealed) {
		return store.ErrWrongKey(keyFile)
	}
	return err
}

func (c *connections) inspect(ctx context.Context) (revision int64, hasData bool, err error) {
	version := schemaVersion
	err = c.request(ctx, c.brief, onlyTimeout, func(ctx context.Context, conn *pgxpool.Conn) error {
		// Only this much is the same in every version.
		err := conn.QueryRow(ctx, "select schema from nexusd_head").Scan(&version)
		if err != nil || version != schemaVersion {
			return err
		}
		const query = "select revision, exists (select from nexusd_records) from nexusd_head"
		return conn.QueryRow(ctx, query).Scan(&revision, &hasData)
	})
	if version != schemaVersion {
		err = fmt.Errorf("its tables have version %d, but this nexusd knows only %d; run the nexusd that made them",
			version, schemaVersion)
	}
	return revision, hasData, err
}

// View implements store.Store.
func (s *Store) View(ctx context.Context, read func(store.Tx) error) error {
	return s.view(ctx, func(_ *snapshot, tx store.Tx) error { return read(tx) })
}

func (s *Store) view(ctx context.Context, read func(*snapshot, store.Tx) error) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	view := &snapshot{connections: s.connections, ctx: ctx, pool: s.views, deadline: time.Now().Add(s.outageTimeout)}
	defer view.end()
	tx := &transaction{ctx: ctx, reader: view, sealer: s.sealer}
	err := read(view, tx)
	return cmp.Or(err, tx.broken)
}

// Dump implements store.Store.
func (s *Store) Dump(ctx context.Context, taken func() error, visit func(key string, value []byte) error) error {
	return s.view(ctx, func(view *snapshot, tx store.Tx) error {
		if err := view.begin(); err != nil {
			return err
		}
		if err := taken(); err != nil {
			return err
		}
		return tx.Scan("", "", store.Ascending, func(key string, value []byte) (bool, error) {
			if strings.HasPrefix(key, store.TransientPrefix) {
				return true, nil
			}
			return true, visit(key, value)
		})
	})
}

// Keyring implements store.Store.
func (s *Store) Keyring() keyring.Keyring { return s.keys }
