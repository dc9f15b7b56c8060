// Package storetest holds the contract of a store, and gives tests a temporary one.
package storetest

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"testing"

	badgerdb "github.com/dgraph-io/badger/v4"
	"github.com/rs/zerolog"

	"github.com/nexusd/nexusd/broker/internal/platform/datadir"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/broker/internal/platform/store/badger"
)

// New returns an empty store that is closed with the test.
func New(tb testing.TB) store.Store {
	tb.Helper()
	s, err := badger.Open(tb.TempDir(), zerolog.Nop())
	check(tb, err)
	tb.Cleanup(func() { check(tb, s.Close()) })
	return s
}

func check(tb testing.TB, errs ...error) {
	tb.Helper()
	if err := errors.Join(errs...); err != nil {
		tb.Fatal(err)
	}
}

// Transactions returns what each transaction of a closed store wrote, with no value for a delete.
// The store must be too young to have been compacted.
func Transactions(dataDir string) (map[uint64]map[string][]byte, error) {
	options := badgerdb.DefaultOptions(filepath.Join(dataDir, datadir.DatabaseFolder))
	db, err := badgerdb.Open(options.WithLogger(nil).WithBypassLockGuard(true))
	if err != nil {
		return nil, err
	}
	byVersion := map[uint64]map[string][]byte{}
	err = db.View(func(txn *badgerdb.Txn) (err error) {
		it := txn.NewIterator(badgerdb.IteratorOptions{AllVersions: true})
		defer it.Close()
		for it.Rewind(); it.Valid() && err == nil; it.Next() {
			item := it.Item()
			if byVersion[item.Version()] == nil {
				byVersion[item.Version()] = map[string][]byte{}
			}
			byVersion[item.Version()][string(item.Key())], err = item.ValueCopy(nil)
		}
		return err
	})
	return byVersion, errors.Join(err, db.Close())
}

// Run tests an implementation of store.Store. open returns an empty one.
func Run(t *testing.T, open func(testing.TB) store.Store) {
	for name, test := range map[string]func(*testing.T, store.Store){
		"scans keep to their prefix, in byte order": testScan,
		"a failed update leaves no trace":           testFailedUpdate,
		"a cancelled context stops reads":           testCancelledRead,
		"an attached value reads like any other":    testAttach,
		"a view is a snapshot":                      testSnapshot,
		"concurrent updates are serialized":         testCommitOrder,
		"a follower is loaded, and hears no echo":   testFollow,
		"transactions do what a map does":           testModel,
		"the longest key takes a large value":       testLargest,
		"an update reads one state":                 testConsistentUpdate,
		"updates with views inside do not block":    testNested,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, open(t))
		})
	}
}

// set gives each key its own name, in capitals, as its value.
func set(t *testing.T, s store.Store, keys ...string) {
	t.Helper()
	check(t, s.Update(t.Context(), func(tx store.Tx) (err error) {
		for _, key := range keys {
			err = errors.Join(err, tx.Set(key, []byte(strings.ToUpper(key))))
		}
		return err
	}))
}

func expect(t *testing.T, got any, want string) {
	t.Helper()
	if fmt.Sprint(got) != want {
		t.Errorf("got %v, want %s", got, want)
	}
}

func testScan(t *testing.T, s store.Store) {
	set(t, s, "a", "a/b", "a/Z", "a/é", "a/c", "a0")
	const limit = 3
	for _, c := range []struct {
		after string
		order store.Order
		want  string
	}{
		{"", store.Ascending, "[a/Z a/b a/c]"},
		{"", store.Descending, "[a/é a/c a/b]"},
		{"a/b", store.Ascending, "[a/c a/é]"},
		{"a/bb", store.Descending, "[a/b a/Z]"},
		{"0", store.Ascending, "[a/Z a/b a/c]"},
		{"z", store.Descending, "[a/é a/c a/b]"},
		{"z", store.Ascending, "[]"},
	} {
		var keys, withValues []string
		check(t, s.View(t.Context(), func(tx store.Tx) error {
			check(t, tx.ScanKeys("a/", c.after, c.order, func(key string) (bool, error) {
				keys = append(keys, key)
				return len(keys) < limit, nil
			}))
			return tx.Scan("a/", c.after, c.order, func(key string, value []byte) (bool, error) {
				expect(t, string(value), strings.ToUpper(key))
				withValues = append(withValues, key)
				return len(withValues) < limit, nil
			})
		}))
		expect(t, keys, c.want)
		expect(t, withValues, c.want)
	}
}

func testFailedUpdate(t *testing.T, s store.Store) {
	refused := errors.New("refused")
	err := s.Update(t.Context(), func(tx store.Tx) error { return errors.Join(store.SetJSON(tx, "k", 1), refused) })
	if !errors.Is(err, refused) {
		t.Errorf("a refused update returned %v", err)
	}
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	err = s.Update(ctx, func(tx store.Tx) error {
		defer cancel()
		return store.SetJSON(tx, "k", 2)
	})
	if !errors.Is(err, context.Canceled) {
		t.Errorf("a cancelled update returned %v", err)
	}
	if value, err := store.ReadJSON[int](t.Context(), s, "k"); !errors.Is(err, store.ErrNotFound) {
		t.Errorf("the key has %d: %v", value, err)
	}
}

func testCancelledRead(t *testing.T, s store.Store) {
	set(t, s, "a", "b")
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	during := s.Dump(ctx, func() error { return nil }, func(key string, _ []byte) error {
		expect(t, key, "a")
		cancel()
		return nil
	})
	before := s.View(ctx, func(store.Tx) error { return nil })
	if !errors.Is(during, context.Canceled) || !errors.Is(before, context.Canceled) {
		t.Errorf("got %v and %v", during, before)
	}
}

func testSnapshot(t *testing.T, s store.Store) {
	check(t, s.View(t.Context(), func(tx store.Tx) error {
		for range 2 {
			if value, err := tx.Get("k"); !errors.Is(err, store.ErrNotFound) {
				t.Errorf("the view sees %q: %v", value, err)
			}
			set(t, s, "k")
		}
		return nil
	}))
}

func testCommitOrder(t *testing.T, s store.Store) {
	const rounds = 10
	increment := func(tx store.Tx) error {
		count, _ := store.GetJSON[int](tx, "count") // missing at first
		return store.SetJSON(tx, "count", count+1)
	}
	errs := make([]error, 8)
	for range rounds {
		var writers sync.WaitGroup
		for i := range errs {
			writers.Go(func() { errs[i] = s.Update(t.Context(), increment) })
		}
		writers.Wait()
		check(t, errs...)
	}
	count, err := store.ReadJSON[int](t.Context(), s, "count")
	check(t, err)
	expect(t, count, strconv.Itoa(rounds*len(errs)))
}

func testFollow(t *testing.T, s store.Store) {
	set(t, s, "a/old")
	var loaded []byte
	check(t, s.Follow(store.Follower{
		Prefixes: []string{"a/"},
		Load: func(tx store.Tx) (err error) {
			loaded, err = tx.Get("a/old")
			return err
		},
		Apply: func(_ store.Tx, keys []string) error {
			t.Errorf("its own changes came back: %v", keys)
			return nil
		},
	}))
	expect(t, string(loaded), "A/OLD")
	runs := 0
	for range 2 {
		check(t, s.Change(func() error {
			runs++
			set(t, s, "a/new")
			return nil
		}))
	}
	expect(t, runs, "2")
}

func testAttach(t *testing.T, s store.Store) {
	for _, value := range []string{"", "short", strings.Repeat("a line that repeats\n", 100_000)} {
		key := "attached/" + strconv.Itoa(len(value))
		check(t, s.Update(t.Context(), func(tx store.Tx) error { return tx.Attach(key, []byte(value)) }))
		check(t, s.View(t.Context(), func(tx store.Tx) error {
			got, err := tx.Get(key)
			expect(t, string(got) == value, "true")
			return err
		}))
	}
}
