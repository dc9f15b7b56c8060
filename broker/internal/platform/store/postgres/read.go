package postgres

import (
	"context"
	"errors"
	"strconv"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/nexusd/nexusd/broker/internal/platform/store"
)

// query is one read.
type query struct {
	sql  string
	args []any
	// Each row is scanned into columns, and then each is called.
	columns []any
	each    func()
	// The query reads from one key to before another, in this order.
	from, to string
	order    store.Order
}

func (q query) collect(rows pgx.Rows) error {
	_, err := pgx.ForEachRow(rows, q.columns, func() error {
		if q.each != nil {
			q.each()
		}
		return nil
	})
	return err
}

// reader reads the database as it was at one revision, which its first query sets.
type reader interface {
	// read also returns the first key of the query's range that has changed since that revision, if the rows may show
	// such changes. What comes before that key is right.
	read(query) (changed []byte, err error)
}

var errStandby = errors.New("the server is a read-only standby")

// snapshot is a read-only transaction of the database.
type snapshot struct {
	*connections
	ctx  context.Context
	pool *pgxpool.Pool
	// deadline ends the tries to begin.
	deadline time.Time

	conn     *pgxpool.Conn
	revision int64
}

func (s *snapshot) begin() error {
	if s.conn != nil {
		return nil
	}
	return s.retry(s.ctx, s.deadline, s.tryBegin, ErrUnreachable)
}

func (s *snapshot) tryBegin(timeout time.Duration) error {
	conn, err := s.acquire(s.ctx, s.pool)
	if err != nil {
		return err
	}
	// The timeout keeps a frozen broker from holding back the vacuum. A pooler can lead to a standby at any time.
	const begin = `begin isolation level repeatable read read only;
		set local idle_in_transaction_session_timeout = '10min';
		select revision from nexusd_head where not pg_is_in_recovery()`
	err = s.statement(s.ctx, timeout, func(ctx context.Context) error {
		results, err := conn.Conn().PgConn().Exec(ctx, begin).ReadAll()
		if err != nil {
			return err
		}
		rows := results[len(results)-1].Rows
		if len(rows) == 0 {
			return errStandby
		}
		s.revision, err = strconv.ParseInt(string(rows[0][0]), 10, 64)
		return err
	})
	if err != nil {
		conn.Release()
	} else {
		s.conn = conn
	}
	return err
}

func (s *snapshot) read(q query) ([]byte, error) {
	if err := s.begin(); err != nil {
		return nil, err
	}
	return nil, s.statement(s.ctx, onlyTimeout, func(ctx context.Context) error {
		rows, _ := s.conn.Query(ctx, q.sql, q.args...) // collect returns the error
		return q.collect(rows)
	})
}

func (s *snapshot) end() {
	if s.conn == nil {
		return
	}
	if !s.conn.Conn().IsClosed() {
		// If this fails, the pool closes the connection.
		_ = s.statement(context.WithoutCancel(s.ctx), firstTimeout, func(ctx context.Context) error {
			_, err := s.conn.Exec(ctx, "rollback")
			return err
		})
	}
	s.conn.Release()
	s.conn = nil
}

// latest is the reader of an Update, which can start again. It reads the newest data and asks what has changed since
// its first read, so it keeps no connection between reads, and each is one round trip.
type latest struct {
	*connections
	ctx     context.Context
	timeout time.Duration
	// revision is nil before the first read.
	revision *int64
}

func (l *latest) read(q query) (changed []byte, err error) {
	var batch pgx.Batch
	first := l.revision == nil
	if first {
		batch.Queue("select revision from nexusd_head where not pg_is_in_recovery()").QueryRow(func(row pgx.Row) error {
			err := row.Scan(&l.revision)
			if errors.Is(err, pgx.ErrNoRows) {
				return errStandby
			}
			return err
		})
	}
	batch.Queue(q.sql, q.args...).Query(q.collect)
	if !first {
		sql := `select (select k from nexusd_changes, unnest(keys) k where revision > $1 and k >= $2 and k < $3
			order by k ` + direction(q.order) + " limit 1)"
		batch.Queue(sql, *l.revision, []byte(q.from), []byte(q.to)).QueryRow(func(row pgx.Row) error {
			return row.Scan(&changed)
		})
	}
	err = l.request(l.ctx, l.brief, l.timeout, func(ctx context.Context, conn *pgxpool.Conn) error {
		return conn.SendBatch(ctx, &batch).Close()
	})
	return changed, err
}

func direction(order store.Order) string {
	if order == store.Descending {
		return "desc"
	}
	return "asc"
}
