package postgres

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/nexusd/nexusd/broker/internal/platform/keyring"
)

const loadBytes, loadRecords = 1 << 20, 1_000 // in one statement

var errNotEmpty = errors.New("the database is not empty: a broker has used it; name a new database, or stop its " +
	"brokers, and drop and create it")

// CheckEmpty refuses a database that Load would.
func CheckEmpty(ctx context.Context, url string) error {
	c, err := connect(url)
	if err != nil {
		return err
	}
	defer c.Close()
	_, err = c.checkEmpty(ctx)
	return err
}

// checkEmpty lets pass the tables of a broker that failed to start.
func (c *connections) checkEmpty(ctx context.Context) (hasTables bool, err error) {
	switch _, hasData, err := c.inspect(ctx); {
	case hasClass(err, undefinedTable):
		return false, nil
	case err != nil:
		return false, fmt.Errorf("cannot open the database: %w", err)
	case hasData:
		return true, errNotEmpty
	}
	return true, nil
}

// Load fills an empty database with the records of a Dump, which fill gives it. It is one transaction, which also makes
// the tables, so a failure or a crash leaves nothing. fill's put keeps no value.
func Load(
	ctx context.Context, url string, keys keyring.Keyring, fill func(put func(string, []byte) error) error,
) error {
	c, err := connect(url)
	if err != nil {
		return err
	}
	defer c.Close()
	hasTables, err := c.checkEmpty(ctx)
	if err != nil {
		return err
	}
	conn, err := c.acquire(ctx, c.brief)
	if err != nil {
		return err
	}
	defer conn.Release() // which closes a connection whose transaction has not ended
	l := &loader{connections: c, ctx: ctx, conn: conn, sealer: sealerOf(keys)}
	if err := l.begin(hasTables); err != nil {
		return err
	}
	if err := fill(l.put); err != nil {
		return err
	}
	if err := l.flush(); err != nil {
		return err
	}
	l.ctx = context.WithoutCancel(ctx)
	if _, err = l.run("analyze nexusd_records; select nexusd_flush()"); err != nil {
		return err
	}
	if _, err = l.run("commit"); errors.Is(err, ErrUnreachable) {
		return fmt.Errorf("%w: %w", ErrLoadUnknown, err)
	}
	return err
}

// ErrLoadUnknown is the failure of a Load that may have succeeded.
var ErrLoadUnknown = errors.New("the database did not answer the last step, so it holds either all of the backup or " +
	"nothing; a second restore is refused if it holds all")

type loader struct {
	*connections
	ctx    context.Context
	conn   *pgxpool.Conn
	sealer sealer

	keys, values [][]byte
	size         int
}

func (l *loader) run(sql string, args ...any) (rows int64, err error) {
	err = l.statement(l.ctx, 2*OutageTimeout, func(ctx context.Context) error {
		done, err := l.conn.Exec(ctx, sql, args...)
		rows = done.RowsAffected()
		return err
	})
	return rows, err
}

func (l *loader) begin(hasTables bool) error {
	// The timeout frees the database of a restore whose machine has gone.
	steps := []string{"begin isolation level read committed; set local idle_in_transaction_session_timeout = '10min';"}
	if !hasTables {
		steps = append(steps, schema)
	}
	// A revision with no change makes a broker that has found the database empty look again.
	steps = append(steps, "update nexusd_head set revision = revision + 1; select from nexusd_records limit 1")
	rows, err := l.run(strings.Join(steps, "\n"))
	if rows > 0 || hasClass(err, duplicateTable) {
		return errNotEmpty
	}
	return err
}

func (l *loader) put(key string, value []byte) error {
	if err := checkKey(key); err != nil {
		return err
	}
	l.keys, l.values = append(l.keys, []byte(key)), append(l.values, l.sealer.seal(key, value))
	if l.size += len(key) + len(value); l.size < loadBytes && len(l.keys) < loadRecords {
		return nil
	}
	return l.flush()
}

func (l *loader) flush() error {
	_, err := l.run("insert into nexusd_records select * from unnest($1::bytea[], $2::bytea[])", l.keys, l.values)
	l.keys, l.values, l.size = nil, nil, 0
	return err
}
