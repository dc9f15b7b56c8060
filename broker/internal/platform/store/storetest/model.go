package storetest

import (
	"bytes"
	"crypto/rand"
	"errors"
	"fmt"
	"maps"
	seeded "math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/nexusd/nexusd/broker/internal/platform/store"
)

// testModel compares transactions with a map. Its keys are not UTF-8, and its scans meet own writes over many pages.
func testModel(t *testing.T, s store.Store) {
	random := seeded.New(seeded.NewPCG(2, 3)) //nolint:gosec // it must repeat
	text := func(most int) (text string) {
		for range random.IntN(most + 1) {
			text += []string{"\x00", "a", "b", "\xfe", "\xff"}[random.IntN(5)]
		}
		return text
	}
	committed, undone := map[string]string{}, errors.New("undone")
	for round := range 12 {
		model := maps.Clone(committed)
		err := s.Update(t.Context(), func(tx store.Tx) error {
			for range 150 {
				switch key, step := "m"+text(5), random.IntN(15); {
				case step < 9:
					model[key] = strings.Repeat(text(2), 1<<random.IntN(16))
					check(t, tx.Set(key, []byte(model[key])))
				case step < 11:
					delete(model, key)
					check(t, tx.Delete(key))
				case step < 14:
					if step == 11 { // which later steps meet too, also after they have written
						tx.Prefetch(append([]string{key, "m" + text(5), key}, slices.Collect(maps.Keys(committed))...))
					}
					want, exists := model[key]
					if got, err := tx.Get(key); string(got) != want || errors.Is(err, store.ErrNotFound) == exists {
						t.Fatalf("%q has %d bytes, not %d: %v", key, len(got), len(want), err)
					}
				default:
					after := []string{"", key}[random.IntN(2)]
					compareScan(t, tx, model, "m"+text(1), after, random.IntN(2) == 0, 1+random.IntN(300))
				}
			}
			if round%4 == 2 {
				return undone
			}
			committed = model
			return nil
		})
		if !errors.Is(err, undone) {
			check(t, err)
		}
		check(t, s.View(t.Context(), func(tx store.Tx) error {
			compareScan(t, tx, committed, "m", "", round%2 == 0, len(committed)+1)
			return nil
		}))
	}
}

func compareScan(
	t *testing.T, tx store.Tx, model map[string]string, prefix, after string, order store.Order, most int,
) {
	t.Helper()
	want := slices.DeleteFunc(slices.Sorted(maps.Keys(model)), func(key string) bool {
		return !strings.HasPrefix(key, prefix) || after != "" && (key == after || key < after != bool(order))
	})
	if order == store.Descending {
		slices.Reverse(want)
	}
	var got []string
	check(t, tx.Scan(prefix, after, order, func(key string, value []byte) (bool, error) {
		if got = append(got, key); string(value) != model[key] {
			t.Errorf("%q has another value", key)
		}
		return len(got) < most, nil
	}))
	if want = want[:min(most, len(want))]; !slices.Equal(got, want) {
		t.Fatalf("%q after %q, descending %v: got %q, want %q", prefix, after, order, got, want)
	}
}

// testLargest uses random bytes, which no index can compress.
func testLargest(t *testing.T, s store.Store) {
	key, value := make([]byte, store.MaxKey), make([]byte, 32<<20)
	_, _ = rand.Read(key) // it never fails
	_, _ = rand.Read(value)
	key[0] = 'k'
	check(t, s.Update(t.Context(), func(tx store.Tx) error { return tx.Set(string(key), value) }))
	found := false
	check(t, s.View(t.Context(), func(tx store.Tx) error {
		return tx.Scan("k", "", store.Descending, func(gotKey string, got []byte) (bool, error) {
			found = gotKey == string(key) && bytes.Equal(got, value)
			return true, nil
		})
	}))
	expect(t, found, "true")
}

// testConsistentUpdate changes two records between an Update's reads of them. Even a try must not see one of each.
func testConsistentUpdate(t *testing.T, s store.Store) {
	write := func(n int) error {
		return s.Update(t.Context(), func(tx store.Tx) error {
			return errors.Join(store.SetJSON(tx, "a", n), store.SetJSON(tx, "b/1", n), store.SetJSON(tx, "b/2", n))
		})
	}
	for _, way := range []string{"get", "scan", "prefetch first", "prefetch later"} {
		check(t, write(1))
		disturb := sync.OnceFunc(func() { check(t, write(2)) })
		check(t, s.Update(t.Context(), func(tx store.Tx) error {
			if way == "prefetch first" {
				tx.Prefetch([]string{"a", "b/1"})
			}
			a, err := store.GetJSON[int](tx, "a")
			check(t, err)
			if disturb(); way == "prefetch later" {
				tx.Prefetch([]string{"b/1", "b/2"})
			}
			compare := func(_ string, b int) error {
				expect(t, b, fmt.Sprint(a))
				return store.SetJSON(tx, "seen", b)
			}
			if way == "scan" {
				return store.EachJSON(tx, "b/", compare)
			}
			b, err := store.GetJSON[int](tx, "b/1")
			if err != nil {
				return err
			}
			return compare("", b)
		}))
		seen, err := store.ReadJSON[int](t.Context(), s, "seen")
		check(t, err)
		expect(t, seen, "2")
	}
}

// testNested has more transactions open at once than a store has connections.
func testNested(t *testing.T, s store.Store) {
	errs := make([]error, 40)
	var all, inside sync.WaitGroup
	inside.Add(len(errs))
	for i := range errs {
		key, arrive := fmt.Sprint("k", i), sync.OnceFunc(inside.Done)
		all.Go(func() {
			errs[i] = s.Update(t.Context(), func(tx store.Tx) error {
				_, _ = tx.Get(key) // missing
				arrive()
				inside.Wait()
				_, err := store.ReadJSON[any](t.Context(), s, store.FormatKey)
				return errors.Join(err, tx.Set(key, nil))
			})
		})
	}
	all.Wait()
	check(t, errs...)
}
