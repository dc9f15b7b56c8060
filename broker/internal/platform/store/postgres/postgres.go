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
	"strings"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/nexusd/nexusd/broker/internal/platform/keyring"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/internal/seal"
)

//go:embed schema.sql
var schema string

const (
	defaultConnections = 16
	// ownConnections are for following and beating, which other work must not starve.
	ownConnections = 2
	connectTimeout = 5 * time.Second
)

// Store implements store.Store.
type Store struct {
	pool, own *pgxpool.Pool
	keys      keyring.Keyring
	sealer    seal.Sealer
	// writer marks this process's commits, which its followers need not hear of.
	writer atomic.Pointer[string]
	fence  atomic.Pointer[string]
	following
}

// Open opens the store in a database, or creates it. store.Migrate must follow.
func Open(url, keyFile string) (*Store, error) {
	config, err := pgxpool.ParseConfig(url)
	if err != nil { // which may quote the password
		return nil, errors.New("--database-url must look like postgres://USER:PASSWORD@HOST:PORT/DATABASE, " +
			"with special characters percent-encoded, and any file that it names must be readable")
	}
	if !strings.Contains(url, "pool_max_conns") {
		config.MaxConns = defaultConnections
	}
	config.ConnConfig.ConnectTimeout = cmp.Or(config.ConnConfig.ConnectTimeout, connectTimeout)
	config.ConnConfig.DefaultQueryExecMode = pgx.QueryExecModeCacheDescribe // named statements belong to a session
	own := config.Copy()
	own.MaxConns, own.MinConns = ownConnections, 0
	s := &Store{following: following{turn: make(chan struct{}, 1)}}
	s.writer.Store(new(rand.Text()))
	ctx := context.Background()
	if s.pool, err = pgxpool.NewWithConfig(ctx, config); err != nil {
		return nil, err
	}
	if s.own, err = pgxpool.NewWithConfig(ctx, own); err != nil {
		s.pool.Close()
		return nil, err
	}
	if err := s.prepare(ctx, keyFile); err != nil {
		return nil, errors.Join(err, s.Close())
	}
	return s, nil
}

func (s *Store) prepare(ctx context.Context, keyFile string) error {
	var hasTables, hasData bool
	err := s.pool.QueryRow(ctx, "select to_regclass('nexusd_head') is not null").Scan(&hasTables)
	if err == nil && !hasTables {
		_, err = s.pool.Exec(ctx, schema)
	}
	if err == nil {
		const query = "select revision, exists (select from nexusd_records) from nexusd_head"
		err = s.pool.QueryRow(ctx, query).Scan(&s.applied, &hasData)
	}
	if err != nil {
		return fmt.Errorf("cannot open the database: %w", err)
	}
	s.caughtUp.Store(new(time.Now()))
	if s.keys, err = keyring.Load(keyFile, !hasData); err != nil {
		return err
	}
	s.sealer = s.keys.Sealer("database values")
	if _, err = store.Init(ctx, s, "the database", keyFile); errors.Is(err, errUnsealed) {
		return store.ErrWrongKey(keyFile)
	}
	return err
}

// View implements store.Store.
func (s *Store) View(ctx context.Context, read func(store.Tx) error) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	tx := &transaction{snapshot: snapshot{ctx: ctx, pool: s.pool, deadline: time.Now().Add(Patience)}, sealer: s.sealer}
	defer tx.end()
	return read(tx)
}

// Dump implements store.Store.
func (s *Store) Dump(ctx context.Context, taken func() error, visit func(key string, value []byte) error) error {
	return s.View(ctx, func(tx store.Tx) error {
		if err := tx.(*transaction).begin(); err != nil {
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

// Close implements store.Store.
func (s *Store) Close() error {
	s.pool.Close()
	s.own.Close()
	return nil
}
