package store

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/rs/zerolog"
)

func check(t *testing.T, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

func open(t *testing.T, dir string) Store {
	t.Helper()
	s, err := Open(dir, zerolog.Nop())
	check(t, err)
	return s
}

func refuses(t *testing.T, dir, want string) {
	t.Helper()
	if _, err := Open(dir, zerolog.Nop()); err == nil || !strings.Contains(err.Error(), want) {
		t.Fatalf("got %v, want %q", err, want)
	}
}

func TestANewerFormatIsRefused(t *testing.T) {
	dir := t.TempDir()
	s := open(t, dir)
	check(t, s.Update(func(tx Tx) error {
		return SetJSON(tx, FormatKey, formatRecord{Version: Format() + 1})
	}), s.Close())
	refuses(t, dir, "run the newer nexusd")
}

func TestTheSealingKeyIsNeverReplaced(t *testing.T) {
	dir := t.TempDir()
	path := filepath.Join(dir, SecretFile)
	s := open(t, dir)
	key := string(s.Key("purpose"))
	original, err := os.ReadFile(path)
	check(t, err, s.Close(), os.Remove(path))
	refuses(t, dir, "needs its sealing key")
	check(t, os.WriteFile(path, []byte(strings.Repeat("x", 52)), 0o600))
	refuses(t, dir, "not this database's sealing key")

	check(t, os.WriteFile(path, []byte("\ufeff"+string(original)+"\r\n"), 0o600))
	s = open(t, dir)
	defer s.Close()
	if string(s.Key("purpose")) != key || string(s.Key("another")) == key {
		t.Fatal("keys must depend on their purpose, and on nothing else")
	}
}

func TestScansKeepToTheirPrefixInBothOrders(t *testing.T) {
	s := open(t, t.TempDir())
	defer s.Close()
	check(t, s.Update(func(tx Tx) error {
		return errors.Join(tx.Set("a", nil), tx.Set("a/1", nil), tx.Set("a/é", nil), tx.Set("a0", nil))
	}))
	for order, want := range map[Order]string{Ascending: "[a/1 a/é]", Descending: "[a/é a/1]"} {
		var keys []string
		check(t, s.View(func(tx Tx) error {
			return tx.Scan("a/", "", order, func(key string) (bool, error) {
				keys = append(keys, key)
				return true, nil
			})
		}))
		if fmt.Sprint(keys) != want {
			t.Errorf("got %v, want %s", keys, want)
		}
	}
}

func TestConflictingUpdatesAreRepeated(t *testing.T) {
	s := open(t, t.TempDir())
	defer s.Close()
	var writers sync.WaitGroup
	errs := make([]error, 8)
	for i := range errs {
		writers.Go(func() {
			errs[i] = s.Update(func(tx Tx) error {
				count, _ := GetJSON[int](tx, "count")
				return SetJSON(tx, "count", count+1)
			})
		})
	}
	writers.Wait()
	check(t, errs...)
	check(t, s.View(func(tx Tx) error {
		if count, err := GetJSON[int](tx, "count"); count != len(errs) {
			return fmt.Errorf("the count is %d: %w", count, err)
		}
		return nil
	}))
}
