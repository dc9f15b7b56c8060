package store_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/rs/zerolog"

	"github.com/nexusd/nexusd/broker/internal/platform/keyring"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/broker/internal/platform/store/badger"
)

func check(t *testing.T, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

func open(t *testing.T, dir string) store.Store {
	t.Helper()
	s, err := badger.Open(dir, zerolog.Nop())
	check(t, err)
	return s
}

func refuses(t *testing.T, dir, want string) {
	t.Helper()
	if _, err := badger.Open(dir, zerolog.Nop()); err == nil || !strings.Contains(err.Error(), want) {
		t.Fatalf("got %v, want %q", err, want)
	}
}

func TestANewerFormatIsRefused(t *testing.T) {
	dir := t.TempDir()
	s := open(t, dir)
	check(t, s.Update(t.Context(), func(tx store.Tx) error {
		return store.SetJSON(tx, store.FormatKey, map[string]int{"version": store.Format() + 1})
	}), s.Close())
	refuses(t, dir, "run the newer nexusd")
}

func TestTheSealingKeyIsNeverReplaced(t *testing.T) {
	dir := t.TempDir()
	path := filepath.Join(dir, keyring.File)
	s := open(t, dir)
	key := string(s.Keyring().Key("purpose"))
	original, err := os.ReadFile(path)
	check(t, err, s.Close(), os.Remove(path))
	refuses(t, dir, "needs its sealing key")
	check(t, os.WriteFile(path, []byte(strings.Repeat("x", 52)), 0o600))
	refuses(t, dir, "not this database's sealing key")

	check(t, os.WriteFile(path, []byte("\ufeff"+string(original)+"\r\n"), 0o600))
	s = open(t, dir)
	defer s.Close()
	if string(s.Keyring().Key("purpose")) != key || string(s.Keyring().Key("another")) == key {
		t.Fatal("keys must depend on their purpose, and on nothing else")
	}
}

type migration = func(context.Context, store.Store) error

func TestAMigrationTakesOneBackupFirstAndResumes(t *testing.T) {
	dir, present := t.TempDir(), *store.Migrations
	defer func() { *store.Migrations = present }()
	check(t, open(t, dir).Close())
	var events []string
	failing := "backup"
	event := func(name string) error {
		events = append(events, name)
		if name == failing {
			return errors.New(name + " fails")
		}
		return nil
	}
	later := slices.Concat(present, []migration{
		func(context.Context, store.Store) error { return event("a") },
		func(context.Context, store.Store) error { return event("b") },
	})
	start := func(known []migration, want string) {
		t.Helper()
		*store.Migrations, events = known, nil
		s, err := badger.Open(dir, zerolog.Nop())
		got := "refused"
		if err == nil {
			err = store.Migrate(t.Context(), s, func() error { return event("backup") })
			reached, readErr := store.StoredFormat(t.Context(), s)
			check(t, readErr, s.Close())
			got = fmt.Sprint(events, " +", reached-len(present)-1, " ", err == nil)
		}
		if got != want {
			t.Fatalf("got %s (%v), want %s", got, err, want)
		}
	}
	start(later, "[backup] +0 false")
	start(present, "[] +0 true")
	failing = "b"
	start(later, "[backup a b] +1 false")
	start(present, "refused")
	start(later[:len(later)-1], "refused")
	failing = ""
	start(later, "[b] +2 true")
	start(later, "[] +2 true")
	dir = t.TempDir()
	start(later, "[] +2 true")
}
