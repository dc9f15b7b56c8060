package postgres

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"math"
	"time"

	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/internal/fault"
)

// ErrFenced refuses a write of a broker whose fence is gone.
var ErrFenced = fault.New(fault.Unavailable,
	"This broker was silent for too long, and the others have gone on without it. Nothing was written; try again.")

var errConflict = fault.New(fault.Unavailable, "Too many changes of the same data came at once. Try again shortly.")

// refusals has those of nexusd_commit.
var refusals = map[int64]error{-1: errConflict, -2: store.ErrStale, -3: ErrFenced}

// Fence makes every later commit depend on this key's existence. Whoever deletes it ends this process's writes.
func (s *Store) Fence(key string) { s.fence.Store(&key) }

// Update implements store.Store.
func (s *Store) Update(ctx context.Context, change func(store.Tx) error) error {
	deadline := time.Now().Add(Patience)
	return retry(ctx, deadline, func() error {
		tx := &transaction{sealer: s.sealer, writes: map[string][]byte{}}
		tx.snapshot = snapshot{ctx: ctx, pool: s.pool, deadline: deadline, revision: math.MaxInt64}
		err := func() error {
			defer tx.end()
			return change(tx)
		}()
		if err = cmp.Or(tx.broken, err, ctx.Err()); err != nil || len(tx.writes) == 0 {
			return err
		}
		return s.commit(tx, deadline)
	}, errConflict, ErrUnreachable)
}

// commit repeats its statement, under one id, until it has an answer. It gives ErrUnreachable only after deadline.
func (s *Store) commit(tx *transaction, deadline time.Time) error {
	var set, values, deleted [][]byte
	for key, value := range tx.writes {
		if value == nil {
			deleted = append(deleted, []byte(key))
		} else {
			set, values = append(set, []byte(key)), append(values, s.sealer.Seal(value, key))
		}
	}
	var fence []byte
	if key := s.fence.Load(); key != nil {
		fence = []byte(*key)
	}
	cachedAt, cached, followed := s.cachesOf(tx.writes)
	args := []any{
		rand.Text(), *s.writer.Load(), fence, tx.revision, tx.readKeys, tx.scanned.from, tx.scanned.to,
		cachedAt, cached.from, cached.to, set, values, deleted,
	}
	var revision int64
	ctx := context.WithoutCancel(tx.ctx)
	err := retry(ctx, deadline, func() error {
		return statement(ctx, func(ctx context.Context) error {
			const sql = "select nexusd_commit($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13)"
			return s.pool.QueryRow(ctx, sql, args...).Scan(&revision)
		})
	}, ErrUnreachable)
	if errors.Is(err, ErrUnreachable) { // it may have been written, so the caches must take it for another's
		s.writer.Store(new(rand.Text()))
	}
	if err = cmp.Or(err, refusals[revision]); err == nil && followed {
		s.announce(revision)
	}
	return err
}
