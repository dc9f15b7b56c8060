package postgres

import (
	"context"
	"errors"
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/internal/fault"
)

// ErrChangesLost says that the caches cannot be brought up to date, and must be loaded again.
var ErrChangesLost = errors.New("the database no longer has the changes that this broker has missed")

// Announcer tells other processes of the commits that their followers need.
type Announcer interface {
	// Announce must not block.
	Announce(revision int64)
	// Settle waits a while for the others to apply all that has been announced.
	Settle()
}

// following is the state of a Store's followers.
type following struct {
	turn    chan struct{} // is filled while followers are loaded or applied
	applied int64         // needs the turn
	// caughtUp is when the last CatchUp that succeeded began.
	caughtUp atomic.Pointer[time.Time]

	mu        sync.Mutex
	followers []*follower
	announcer Announcer
}

type follower struct {
	store.Follower
	// revision is the last one of which the cache has all that others wrote.
	revision atomic.Int64
}

func (f *follower) follows(key string) bool {
	return slices.ContainsFunc(f.Prefixes, func(prefix string) bool { return strings.HasPrefix(key, prefix) })
}

func (f *following) state() ([]*follower, Announcer) {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.followers, f.announcer
}

// AnnounceTo sets the Announcer.
func (f *following) AnnounceTo(announcer Announcer) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.announcer = announcer
}

func (f *following) announce(revision int64) {
	if _, announcer := f.state(); announcer != nil {
		announcer.Announce(revision)
	}
}

// cachesOf returns the ranges that must not have changed for these writes to stand, and since when.
func (f *following) cachesOf(writes map[string][]byte) (since []int64, ranges spans, followed bool) {
	followers, _ := f.state()
	keys := slices.Collect(maps.Keys(writes))
	for _, follower := range followers {
		if !slices.ContainsFunc(keys, follower.follows) {
			continue
		}
		if followed = true; !follower.Unguarded {
			for _, prefix := range follower.Prefixes {
				since = append(since, follower.revision.Load())
				ranges.add(prefix, end(prefix))
			}
		}
	}
	return since, ranges, followed
}

// Follow implements store.Store.
func (s *Store) Follow(f store.Follower) error {
	s.turn <- struct{}{}
	defer func() { <-s.turn }()
	if f.Load != nil {
		if err := s.View(context.Background(), f.Load); err != nil {
			return err
		}
	}
	added := &follower{Follower: f}
	added.revision.Store(s.applied)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.followers = append(s.followers, added)
	return nil
}

// Change implements store.Store.
func (s *Store) Change(change func() error) error {
	deadline := time.Now().Add(Patience)
	ctx, cancel := context.WithDeadline(context.Background(), deadline)
	defer cancel()
	var err error
	// change has waited for the database by itself, so of its errors only ErrStale is tried again.
	_ = retry(ctx, deadline, func() error {
		if err != nil && s.CatchUp(ctx, 0) != nil {
			return store.ErrStale
		}
		err = change()
		return err
	}, store.ErrStale)
	if _, announcer := s.state(); announcer != nil {
		announcer.Settle()
	}
	return err
}

// Lag is for how long the followers have not been known to be up to date.
func (s *Store) Lag() time.Duration { return time.Since(*s.caughtUp.Load()) }

// CatchUp applies the changes up to revision at least, or with 0 all that there are. It tries once.
func (s *Store) CatchUp(ctx context.Context, revision int64) error {
	began := time.Now()
	select {
	case s.turn <- struct{}{}:
		defer func() { <-s.turn }()
	case <-ctx.Done():
		return ctx.Err()
	}
	if revision != 0 && revision <= s.applied || s.caughtUp.Load().After(began) {
		return nil
	}
	began = time.Now()
	// A follower must not be stopped halfway because one who asked has left.
	tx := &transaction{snapshot: snapshot{ctx: context.WithoutCancel(ctx), pool: s.own}, sealer: s.sealer}
	defer tx.end()
	keys, err := s.changedKeys(tx)
	if err != nil {
		return err
	}
	followers, _ := s.state()
	for _, f := range followers {
		its := slices.DeleteFunc(slices.Clone(keys), func(key string) bool { return !f.follows(key) })
		if len(its) > 0 {
			if err := fault.Contain(ctx, func() error { return f.Apply(tx, its) }); err != nil {
				return err
			}
		}
		f.revision.Store(tx.revision)
	}
	s.applied = tx.revision
	s.caughtUp.Store(&began)
	return nil
}

// changedKeys returns the followed keys that others have written since the last CatchUp.
func (s *Store) changedKeys(tx *transaction) (keys []string, err error) {
	if err := tx.begin(); err != nil || tx.revision == s.applied {
		return nil, err
	}
	var count int64
	var written [][]byte
	followers, _ := s.state()
	changed := map[string]bool{}
	const sql = "select case when writer <> $2 then keys end from nexusd_changes where revision > $1"
	err = tx.query(sql, []any{s.applied, *s.writer.Load()}, []any{&written}, func() {
		count++
		for _, key := range written {
			if slices.ContainsFunc(followers, func(f *follower) bool { return f.follows(string(key)) }) {
				changed[string(key)] = true
			}
		}
	})
	if err == nil && count != tx.revision-s.applied { // they were pruned, or the database went back in time
		err = ErrChangesLost
	}
	return slices.Sorted(maps.Keys(changed)), err
}
