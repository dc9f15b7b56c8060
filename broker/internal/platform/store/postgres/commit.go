package postgres

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/internal/fault"
)

const (
	// Commits that wait together go in one statement, and so share one flush of the database's log.
	groupCommits, groupBytes = 32, 1 << 20
	// lanes is how many such statements are under way. The second is already there when the first has ended.
	lanes = 2
	// timePerByte lengthens the timeout of a large commit.
	timePerByte = time.Second / (1 << 20)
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
	deadline := time.Now().Add(s.outageTimeout)
	return s.retry(ctx, deadline, func(timeout time.Duration) error {
		reads := &latest{connections: s.connections, ctx: ctx, timeout: timeout}
		tx := &transaction{ctx: ctx, reader: reads, sealer: s.sealer, writes: map[string][]byte{}}
		tx.attached = map[string]bool{}
		err := change(tx)
		if err = cmp.Or(tx.broken, err, ctx.Err()); err != nil || len(tx.writes) == 0 {
			return err
		}
		return s.commit(tx, reads.revision, deadline)
	}, errConflict, ErrUnreachable)
}

// commit repeats its statement, under one id, until it has an answer. It gives ErrUnreachable only when retry would not
// try again, so a change that may have been written is never made a second time.
func (s *Store) commit(tx *transaction, readAt *int64, deadline time.Time) error {
	var set, values, deleted [][]byte
	size := 0
	for key, value := range tx.writes {
		size += len(key) + len(value)
		switch {
		case value == nil:
			deleted = append(deleted, []byte(key))
		case tx.attached[key]:
			set, values = append(set, []byte(key)), append(values, s.sealer.sealCompressed(key, value))
		default:
			set, values = append(set, []byte(key)), append(values, s.sealer.seal(key, value))
		}
	}
	var fence []byte
	if key := s.fence.Load(); key != nil {
		fence = []byte(*key)
	}
	caches := s.cachesOf(tx.writes)
	args := []any{
		rand.Text(), caches.writer, fence, readAt, tx.readKeys, tx.scanned.from, tx.scanned.to,
		caches.since, caches.from, caches.to, caches.starved, set, values, deleted,
	}
	var revision int64
	var unanswered error
	err := s.retry(context.Background(), deadline, func(timeout time.Duration) (err error) {
		try := append(slices.Clip(args), unanswered != nil)
		revision, err = s.send(&queued{args: try, size: size, timeout: timeout, done: make(chan struct{})})
		if errors.Is(err, ErrUnreachable) {
			unanswered = err
		} else if err != nil { // this failure says nothing of an earlier try
			return cmp.Or(unanswered, err)
		}
		return err
	}, ErrUnreachable)
	if errors.Is(err, ErrUnreachable) && caches.followed {
		s.doubt(caches.applied)
	}
	err = cmp.Or(err, refusals[revision])
	caches.count(err)
	if err == nil && caches.followed {
		s.announce(revision)
	}
	return err
}

// committing is the queue of commits. Each has a caller who waits, and whoever gets a lane sends for the others too.
type committing struct {
	lanes   chan struct{}
	queueMu sync.Mutex
	queue   []*queued
}

type queued struct {
	args    []any
	size    int
	timeout time.Duration
	taken   bool // needs queueMu

	done     chan struct{}
	revision int64
	err      error
}

func (s *Store) send(own *queued) (int64, error) {
	s.queueMu.Lock()
	s.queue = append(s.queue, own)
	s.queueMu.Unlock()
	for lanes := s.lanes; ; {
		select {
		case <-own.done:
			return own.revision, own.err
		case lanes <- struct{}{}:
			if group := s.takeGroup(own); len(group) > 0 {
				s.sendGroup(group)
			} else {
				lanes = nil
			}
			<-s.lanes
		}
	}
}

// takeGroup returns the oldest commits, or none once own has been taken.
func (c *committing) takeGroup(own *queued) (group []*queued) {
	c.queueMu.Lock()
	defer c.queueMu.Unlock()
	if own.taken {
		return nil
	}
	for size := 0; len(c.queue) > 0 && len(group) < groupCommits && size < groupBytes; c.queue = c.queue[1:] {
		next := c.queue[0]
		next.taken, c.queue[0] = true, nil
		group, size = append(group, next), size+next.size
	}
	return group
}

func (s *Store) sendGroup(group []*queued) {
	var calls []string
	var args, revisions []any
	var timeout, transfer time.Duration
	for _, commit := range group {
		places := make([]string, len(commit.args))
		for i := range places {
			places[i] = fmt.Sprint("$", len(args)+i+1)
		}
		calls = append(calls, "nexusd_commit("+strings.Join(places, ",")+")")
		args, revisions = append(args, commit.args...), append(revisions, &commit.revision)
		timeout, transfer = max(timeout, commit.timeout), transfer+time.Duration(commit.size)*timePerByte
	}
	err := s.request(context.Background(), s.brief, timeout+transfer, func(ctx context.Context, c *pgxpool.Conn) error {
		sql := "select " + strings.Join(calls, ",") + ",nexusd_flush()"
		return c.QueryRow(ctx, sql, args...).Scan(append(revisions, nil)...)
	})
	if errors.Is(err, ErrUnreachable) { // the rest must not wait out one timeout after another
		s.queueMu.Lock()
		for _, commit := range s.queue {
			commit.taken = true
		}
		group, s.queue = append(group, s.queue...), nil
		s.queueMu.Unlock()
	}
	for _, commit := range group {
		commit.err = err
		close(commit.done)
	}
}
