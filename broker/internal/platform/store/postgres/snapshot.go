package postgres

import (
	"context"
	"strconv"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
)

// snapshot is a read-only transaction of the database, which begins with its first query.
type snapshot struct {
	ctx  context.Context
	pool *pgxpool.Pool
	// deadline ends the tries to begin.
	deadline time.Time

	conn     *pgxpool.Conn
	revision int64
	// broken is the first failure. It stays, so that a caller who overlooks it cannot commit.
	broken error
}

func (s *snapshot) begin() error {
	if s.conn == nil && s.broken == nil {
		s.broken = retry(s.ctx, s.deadline, func() error { return statement(s.ctx, s.tryBegin) }, ErrUnreachable)
	}
	return s.broken
}

func (s *snapshot) tryBegin(ctx context.Context) error {
	conn, err := s.pool.Acquire(ctx)
	if err != nil {
		return err
	}
	// The timeout keeps a frozen broker from holding back the vacuum.
	const begin = `begin isolation level repeatable read read only;
		set local idle_in_transaction_session_timeout = '10min'; select revision from nexusd_head`
	results, err := conn.Conn().PgConn().Exec(ctx, begin).ReadAll()
	if err != nil {
		conn.Release()
		return err
	}
	s.conn = conn
	s.revision, err = strconv.ParseInt(string(results[len(results)-1].Rows[0][0]), 10, 64)
	return err
}

// query scans each row into columns, and then calls each, which must not query.
func (s *snapshot) query(sql string, args, columns []any, each func()) error {
	if err := s.begin(); err != nil {
		return err
	}
	s.broken = statement(s.ctx, func(ctx context.Context) error {
		rows, _ := s.conn.Query(ctx, sql, args...) // ForEachRow returns the error
		_, err := pgx.ForEachRow(rows, columns, func() error {
			each()
			return nil
		})
		return err
	})
	return s.broken
}

func (s *snapshot) end() {
	if s.conn == nil {
		return
	}
	// If this fails, the pool closes the connection.
	_ = statement(context.WithoutCancel(s.ctx), func(ctx context.Context) error {
		_, err := s.conn.Exec(ctx, "rollback")
		return err
	})
	s.conn.Release()
	s.conn = nil
}
