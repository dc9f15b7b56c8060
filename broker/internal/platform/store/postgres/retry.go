package postgres

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"time"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/nexusd/nexusd/internal/clock"
	"github.com/nexusd/nexusd/internal/fault"
)

const (
	// Patience is how long a read or a write waits for a database that is out of reach.
	Patience = 30 * time.Second
	// statementTimeout notices a connection on which nothing comes back.
	statementTimeout = 15 * time.Second
	maxPause         = 250 * time.Millisecond
)

// ErrUnreachable is in the error of each request that the database did not answer.
var ErrUnreachable = fault.New(fault.Unavailable, "The broker cannot reach its database. Try again shortly.")

// statement runs one request to the database, and marks a failure that may pass with ErrUnreachable.
func statement(ctx context.Context, run func(context.Context) error) error {
	limited, cancel := context.WithTimeout(ctx, statementTimeout)
	defer cancel()
	err := run(limited)
	refusal, answered := errors.AsType[*pgconn.PgError](err)
	switch {
	case err == nil:
		return nil
	case ctx.Err() != nil:
		return ctx.Err()
	case answered && refusal.Code == "53100":
		return fault.New(fault.DiskFull, "The database's disk is full. Nothing was written. Free some space there.")
	case answered && !passes(refusal.Code):
		return fmt.Errorf("the database refused a request: %w", err)
	}
	return fmt.Errorf("%w (%w)", ErrUnreachable, err)
}

// passes knows the classes for connections, serialization, resources and shutdown, and a standby's refusal to write.
func passes(code string) bool {
	for _, class := range []string{"08", "40", "53", "57", "25006"} {
		if strings.HasPrefix(code, class) {
			return true
		}
	}
	return false
}

// retry repeats try while it fails with one of these errors, until deadline.
func retry(ctx context.Context, deadline time.Time, try func() error, passing ...error) error {
	for pause := time.Millisecond; ; pause = min(2*pause, maxPause) {
		err := try()
		again := false
		for _, target := range passing {
			again = again || errors.Is(err, target)
		}
		if !again || time.Now().After(deadline) {
			return err
		}
		if !clock.Sleep(ctx, rand.N(pause)) { //nolint:gosec // jitter
			return ctx.Err()
		}
	}
}
