package storetest

import (
	"context"
	"crypto/rand"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"

	"github.com/nexusd/nexusd/broker/internal/platform/keyring"
	"github.com/nexusd/nexusd/broker/internal/platform/store/postgres"
	"github.com/nexusd/nexusd/internal/testservers"
)

// ServerVariable has the URL of a PostgreSQL server on which tests may make databases. scripts/cluster sets it.
const ServerVariable = testservers.PostgresVariable

// Database is a PostgreSQL database, with the path for its sealing key.
type Database struct{ URL, KeyFile string }

// NewDatabase makes an empty database that is dropped with the test.
func NewDatabase(tb testing.TB) Database {
	tb.Helper()
	server := os.Getenv(ServerVariable)
	if server == "" {
		tb.Fatalf("this test needs PostgreSQL at %s; run it through scripts/cluster", ServerVariable)
	}
	run := func(sql string) {
		ctx := context.Background()
		conn, err := pgx.Connect(ctx, server)
		check(tb, err)
		_, err = conn.Exec(ctx, sql)
		check(tb, err, conn.Close(ctx))
	}
	name := "test_" + strings.ToLower(rand.Text())
	run("create database " + name)
	tb.Cleanup(func() { run("drop database " + name + " with (force)") })
	address, err := url.Parse(server)
	check(tb, err)
	address.Path = "/" + name
	return Database{address.String(), filepath.Join(tb.TempDir(), keyring.File)}
}

// Connect returns a connection for a test's own statements. It names none, so that it works through PgBouncer.
func Connect(tb testing.TB, url string) *pgx.Conn {
	tb.Helper()
	config, err := pgx.ParseConfig(url)
	check(tb, err)
	config.DefaultQueryExecMode = pgx.QueryExecModeCacheDescribe
	conn, err := pgx.ConnectConfig(tb.Context(), config)
	check(tb, err)
	tb.Cleanup(func() { check(tb, conn.Close(context.Background())) })
	return conn
}

// Open returns a store that is closed with the test. Each is like another broker's.
func (d Database) Open(tb testing.TB) *postgres.Store {
	tb.Helper()
	s, err := postgres.Open(d.URL, d.KeyFile)
	check(tb, err)
	tb.Cleanup(func() { check(tb, s.Close()) })
	return s
}
