package postgres

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
)

// Health is what the server says of itself.
type Health struct {
	Version   string
	RoundTrip time.Duration
	// Fsync is off on a server that can lose commits with its power.
	Fsync                       bool
	Connections, MaxConnections int
}

func examine(ctx context.Context, conn *pgx.Conn) (h Health, err error) {
	const sql = `
		select split_part(current_setting('server_version'), ' ', 1), current_setting('fsync')::bool,
			current_setting('max_connections')::int, (select sum(numbackends) from pg_stat_database)`
	err = conn.QueryRow(ctx, sql).Scan(&h.Version, &h.Fsync, &h.MaxConnections, &h.Connections)
	if err != nil {
		return h, err
	}
	began := time.Now()
	err = conn.QueryRow(ctx, "select", pgx.QueryExecModeSimpleProtocol).Scan()
	h.RoundTrip = time.Since(began)
	return h, err
}

// Health tries once.
func (s *Store) Health(ctx context.Context) (h Health, err error) {
	err = s.request(ctx, s.brief, firstTimeout, func(ctx context.Context, conn *pgxpool.Conn) error {
		h, err = examine(ctx, conn.Conn())
		return err
	})
	return h, err
}

// Examine is Health for a database that is not open. It creates nothing.
func Examine(ctx context.Context, url string) (Health, error) {
	config, err := parseURL(url)
	if err != nil {
		return Health{}, err
	}
	conn, err := pgx.ConnectConfig(ctx, config.ConnConfig)
	if err != nil {
		return Health{}, err
	}
	defer conn.Close(ctx)
	return examine(ctx, conn)
}

// LastBeats returns when each of these members last beat, by the database's clock. It tries once.
func (s *Store) LastBeats(ctx context.Context, members []int64) (map[int64]time.Time, error) {
	beats := map[int64]time.Time{}
	err := s.request(ctx, s.brief, firstTimeout, func(ctx context.Context, conn *pgxpool.Conn) error {
		var member int64
		var at time.Time
		// ForEachRow returns the error.
		rows, _ := conn.Query(ctx, "select member, at from nexusd_beats where member = any ($1)", members)
		_, err := pgx.ForEachRow(rows, []any{&member, &at}, func() error {
			beats[member] = at
			return nil
		})
		return err
	})
	return beats, err
}
