package postgres

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/nexusd/nexusd/internal/clock"
	"github.com/nexusd/nexusd/internal/fault"
)

const (
	// OutageTimeout is how long a read or a write waits for a database that is out of reach.
	OutageTimeout = 30 * time.Second
	// stoppingOutageTimeout takes its place while the broker stops.
	stoppingOutageTimeout = 5 * time.Second
	// firstTimeout notices a connection on which nothing comes back. It doubles each time that it runs out.
	firstTimeout = 5 * time.Second
	// onlyTimeout is for a request that cannot be repeated.
	onlyTimeout  = 15 * time.Second
	closeTimeout = time.Second
	maxPause     = 250 * time.Millisecond

	viewConnections, briefConnections, ownConnections = 10, 6, 2
)

// ErrUnreachable is in the error of each request that the database did not answer.
var ErrUnreachable = fault.New(fault.Unavailable, "The broker cannot reach its database. Try again shortly.")

// errBadURL never quotes the URL, as the parser's errors may.
var errBadURL = errors.New("--database-url must look like postgres://USER:PASSWORD@HOST:PORT/DATABASE, " +
	"with special characters such as @ and / percent-encoded, and any file that it names must be readable")

// connections are a process's connections to the database.
type connections struct {
	// A View keeps one of views while its function runs. One of brief is kept for a single request, so nothing that
	// holds one waits for another. own are for following and beating, which other work must not starve.
	views, brief, own *pgxpool.Pool
	outageTimeout     time.Duration

	// sockets ends to close them all, for good.
	sockets      context.Context
	closeSockets context.CancelFunc
	hurried      atomic.Bool
	// awaySince is nil while the database answers.
	awaySince atomic.Pointer[time.Time]
	// answeredAt is nil until it first has.
	answeredAt atomic.Pointer[time.Time]
}

func parseURL(url string) (*pgxpool.Config, error) {
	// With a stray character in the password, the rest of it would pass for the host, which errors name.
	scheme, rest, _ := strings.Cut(url, "://")
	user := rest[:max(strings.LastIndex(rest, "@"), 0)]
	config, err := pgxpool.ParseConfig(url)
	if err != nil || scheme != "postgres" && scheme != "postgresql" || strings.ContainsAny(user, "@/?#") {
		return nil, errBadURL
	}
	if !strings.Contains(url, "pool_max_conns") {
		config.MaxConns = viewConnections
	}
	// A failed request is repeated on a new connection, so a ping would only add a round trip.
	config.ShouldPing = func(context.Context, pgxpool.ShouldPingParams) bool { return false }
	conn := config.ConnConfig
	conn.ConnectTimeout = cmp.Or(conn.ConnectTimeout, firstTimeout)
	conn.DefaultQueryExecMode = pgx.QueryExecModeCacheDescribe // named statements belong to a session
	// A standby would answer with old data. Of several hosts, this finds the primary.
	conn.ValidateConnect = pgconn.ValidateConnectTargetSessionAttrsReadWrite
	conn.RuntimeParams["application_name"] = cmp.Or(conn.RuntimeParams["application_name"], "nexusd")
	return config, nil
}

// connect opens no connection yet.
func connect(url string) (*connections, error) {
	config, err := parseURL(url)
	if err != nil {
		return nil, err
	}
	c := &connections{outageTimeout: OutageTimeout}
	c.sockets, c.closeSockets = context.WithCancel(context.Background())
	dial := config.ConnConfig.DialFunc
	config.ConnConfig.DialFunc = func(ctx context.Context, network, address string) (net.Conn, error) {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		defer context.AfterFunc(c.sockets, cancel)()
		conn, err := dial(ctx, network, address)
		if err != nil {
			return nil, err
		}
		return socket{conn, context.AfterFunc(c.sockets, func() { _ = conn.Close() })}, nil
	}
	newPool := func(least, most int32) *pgxpool.Pool {
		sized := config.Copy()
		sized.MinConns, sized.MaxConns = least, most
		pool, _ := pgxpool.NewWithConfig(c.sockets, sized) // it fails only for a size that ParseConfig refuses
		return pool
	}
	c.views = newPool(config.MinConns, config.MaxConns)
	c.brief, c.own = newPool(0, briefConnections), newPool(0, ownConnections)
	return c, nil
}

type socket struct {
	net.Conn
	unbind func() bool
}

func (s socket) Close() error {
	s.unbind()
	return s.Conn.Close()
}

func (c *connections) pools() []*pgxpool.Pool { return []*pgxpool.Pool{c.views, c.brief, c.own} }

// Close implements store.Store.
func (c *connections) Close() error {
	defer c.closeSockets()
	defer time.AfterFunc(closeTimeout, c.closeSockets).Stop() // pgx would wait 15 s for each silent connection
	for _, pool := range c.pools() {
		pool.Close()
	}
	return nil
}

// Hurry is for a process that stops. Once the database has been away for a few seconds, every request fails at once.
func (c *connections) Hurry() { c.hurried.Store(true) }

// acquire waits for a connection. The caller releases it.
func (c *connections) acquire(ctx context.Context, pool *pgxpool.Pool) (*pgxpool.Conn, error) {
	if c.sockets.Err() != nil {
		return nil, ErrUnreachable
	}
	began := time.Now()
	limited, cancel := context.WithTimeout(ctx, 2*firstTimeout) // the first of several hosts may be silent
	defer cancel()
	conn, err := pool.Acquire(limited)
	return conn, c.explain(ctx, began, err)
}

// statement runs one request to the database, and marks a failure that may pass with ErrUnreachable.
func (c *connections) statement(ctx context.Context, timeout time.Duration, run func(context.Context) error) error {
	began := time.Now()
	limited, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	err := c.explain(ctx, began, run(limited))
	if err == nil {
		c.answeredAt.Store(new(time.Now()))
		c.awaySince.Store(nil)
	} else if errors.Is(err, ErrUnreachable) && !hasClass(err, "40", "53") {
		// What broke this connection has likely broken the others, and each would take its own timeout to show it.
		for _, pool := range c.pools() {
			pool.Reset()
		}
	}
	return err
}

// request is statement on a connection that it needs only for that.
func (c *connections) request(ctx context.Context, pool *pgxpool.Pool, timeout time.Duration,
	run func(context.Context, *pgxpool.Conn) error,
) error {
	conn, err := c.acquire(ctx, pool)
	if err != nil {
		return err
	}
	defer conn.Release()
	return c.statement(ctx, timeout, func(ctx context.Context) error { return run(ctx, conn) })
}

func (c *connections) explain(ctx context.Context, began time.Time, err error) error {
	switch {
	case err == nil:
		return nil
	case ctx.Err() != nil:
		return ctx.Err()
	case isCrash(err): // whatever its code, the commit may be in the log that the server recovers from
	case hasClass(err, "53100"):
		return fault.New(fault.DiskFull, "The database's disk is full. Nothing was written. Free some space there.")
	// These pass: trouble with connections, serialization or resources, a shutdown, and a standby's refusal to write.
	case hasClass(err, "") && !hasClass(err, "08", "40", "53", "57", "25006", "25P03"):
		return fmt.Errorf("the database refused a request: %w", err)
	}
	since := began
	if answered := c.answeredAt.Load(); answered != nil && answered.After(since) { // on another connection
		since = *answered
	}
	c.awaySince.CompareAndSwap(nil, &since)
	if since := c.awaySince.Load(); c.hurried.Load() && since != nil && time.Since(*since) >= stoppingOutageTimeout {
		c.closeSockets()
	}
	return fmt.Errorf("%w (%w)", ErrUnreachable, err)
}

func isCrash(err error) bool {
	refusal, answered := errors.AsType[*pgconn.PgError](err)
	return answered && refusal.SeverityUnlocalized == "PANIC"
}

// hasClass reports whether the database has answered with a code that starts with one of these.
func hasClass(err error, classes ...string) bool {
	refusal, answered := errors.AsType[*pgconn.PgError](err)
	return answered && slices.ContainsFunc(classes, func(class string) bool {
		return strings.HasPrefix(refusal.Code, class)
	})
}

// retry repeats try while it fails with one of these errors, until deadline. It gives try the timeout for its requests.
func (c *connections) retry(ctx context.Context, deadline time.Time, try func(time.Duration) error, passing ...error,
) error {
	timeout := firstTimeout
	for pause := time.Millisecond; ; pause = min(2*pause, maxPause) {
		began := time.Now()
		err := try(timeout)
		again := slices.ContainsFunc(passing, func(target error) bool { return errors.Is(err, target) })
		if !again || time.Now().After(deadline) || c.sockets.Err() != nil {
			return err
		}
		if time.Since(began) >= timeout {
			timeout = max(min(2*timeout, time.Until(deadline)), firstTimeout)
		}
		if !sleepUpTo(ctx, pause) {
			return ctx.Err()
		}
	}
}

func sleepUpTo(ctx context.Context, longest time.Duration) bool {
	return clock.Sleep(ctx, rand.N(longest)) //nolint:gosec // jitter
}
