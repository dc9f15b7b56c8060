package postgres

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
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

const (
	// starvedAfter is how many writes in a row a follower's staleness refuses before it asks for the next turn.
	starvedAfter = 3
	// stalePause is the longest between the tries of a Change. A turn lasts for several.
	stalePause = 20 * time.Millisecond
)

// following is the state of a Store's followers.
type following struct {
	applying chan struct{} // is filled while followers are loaded or applied
	// caughtUp is when the last CatchUp that succeeded began.
	caughtUp atomic.Pointer[time.Time]

	mu sync.Mutex
	position
	followers []*follower
	announcer Announcer
}

// position is how far the followers have come.
type position struct {
	// writer marks this process's commits, which its followers need not hear of.
	writer string
	// applied is a revision, and appliedID the id of its commit, if that is known.
	applied   int64
	appliedID string
}

type follower struct {
	store.Follower
	// revision is the last one of which the cache has all that others wrote. It needs mu.
	revision int64
	refused  atomic.Int32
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

// caches are what a commit must know of the followers of its keys.
type caches struct {
	position
	followed bool
	guarded  []*follower
	// The spans must not have changed since these revisions.
	spans
	since   []int64
	starved bool
}

func (f *following) cachesOf(writes map[string][]byte) caches {
	keys := slices.Collect(maps.Keys(writes))
	f.mu.Lock()
	defer f.mu.Unlock()
	c := caches{position: f.position}
	for _, follower := range f.followers {
		if !slices.ContainsFunc(keys, follower.follows) {
			continue
		}
		if c.followed = true; !follower.Unguarded {
			c.guarded = append(c.guarded, follower)
			c.starved = c.starved || follower.refused.Load() >= starvedAfter
			for _, prefix := range follower.Prefixes {
				c.since = append(c.since, follower.revision)
				c.add(prefix, end(prefix))
			}
		}
	}
	return c
}

func (c caches) count(outcome error) {
	for _, f := range c.guarded {
		if errors.Is(outcome, store.ErrStale) {
			f.refused.Add(1)
		} else if outcome == nil {
			f.refused.Store(0)
		}
	}
}

// doubt is for a commit that may have been written after this revision, though its caller takes it for failed. The
// followers go back to there, and take all of this process's commits so far for another's.
func (f *following) doubt(revision int64) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.writer = rand.Text(); revision < f.applied {
		f.applied, f.appliedID = revision, ""
	}
	for _, follower := range f.followers {
		follower.revision = min(follower.revision, revision)
	}
}

// advance runs move, unless doubt has come since the followers were at this position.
func (f *following) advance(from position, move func()) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.writer == from.writer {
		move()
	}
}

func (f *following) at() position {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.position
}

// Follow implements store.Store.
func (s *Store) Follow(f store.Follower) error {
	s.applying <- struct{}{}
	defer func() { <-s.applying }()
	if f.Load != nil {
		if err := s.View(context.Background(), f.Load); err != nil {
			return err
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.followers = append(s.followers, &follower{Follower: f, revision: s.applied})
	return nil
}

// Change implements store.Store.
func (s *Store) Change(change func() error) error {
	deadline := time.Now().Add(s.outageTimeout)
	ctx, cancel := context.WithDeadline(context.Background(), deadline)
	defer cancel()
	err := change()
	// change has waited for the database by itself, so of its errors only ErrStale is tried again.
	for pause := time.Millisecond; errors.Is(err, store.ErrStale) && sleepUpTo(ctx, pause); {
		pause = min(2*pause, stalePause)
		failure := s.retry(ctx, deadline, func(time.Duration) error { return s.CatchUp(ctx, 0) }, ErrUnreachable)
		if failure == nil {
			err = change()
		} else if ctx.Err() == nil || s.awaySince.Load() != nil {
			return fmt.Errorf("%w (%w)", ErrUnreachable, failure)
		}
	}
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
	case s.applying <- struct{}{}:
		defer func() { <-s.applying }()
	case <-ctx.Done():
		return ctx.Err()
	}
	from := s.at()
	if revision != 0 && revision <= from.applied || s.caughtUp.Load().After(began) {
		return nil
	}
	began = time.Now()
	// A follower must not be stopped halfway because one who asked has left.
	ctx = context.WithoutCancel(ctx)
	view := &snapshot{connections: s.connections, ctx: ctx, pool: s.own}
	defer view.end()
	followers, _ := s.state()
	keys, reached, err := changesAfter(view, from, followers)
	if err != nil {
		return err
	}
	tx := &transaction{ctx: ctx, reader: view, sealer: s.sealer}
	for _, f := range followers {
		its := slices.DeleteFunc(slices.Clone(keys), func(key string) bool { return !f.follows(key) })
		if len(its) > 0 {
			err := fault.Contain(ctx, func() error { return f.Apply(tx, its) })
			if err = cmp.Or(err, tx.broken); err != nil {
				return err
			}
		}
		s.advance(from, func() { f.revision = reached.applied })
	}
	s.advance(from, func() { s.position = reached })
	s.caughtUp.Store(&began)
	return nil
}

// changesAfter returns the followed keys that others have written.
func changesAfter(view *snapshot, from position, followers []*follower) (keys []string, reached position, err error) {
	if err := view.begin(); err != nil {
		return nil, from, err
	}
	reached = from
	var revision int64
	var id string
	var written [][]byte
	changed, whole := map[string]bool{}, true
	_, err = view.read(query{
		sql: `select revision, id, case when revision > $1 and writer <> $2 then keys end from nexusd_changes
			where revision >= $1 order by revision`,
		args: []any{from.applied, from.writer}, columns: []any{&revision, &id, &written},
		each: func() {
			if revision == from.applied { // after a failover that lost commits, others may have taken their revisions
				whole = from.appliedID == "" || from.appliedID == id
			} else if revision != reached.applied+1 {
				whole = false
			}
			reached.applied, reached.appliedID = revision, id
			for _, key := range written {
				if slices.ContainsFunc(followers, func(f *follower) bool { return f.follows(string(key)) }) {
					changed[string(key)] = true
				}
			}
		},
	})
	if err == nil && (!whole || reached.applied != view.revision) {
		err = ErrChangesLost
	}
	return slices.Sorted(maps.Keys(changed)), reached, err
}
