package badger

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/gofrs/flock"
	"github.com/rs/zerolog"

	"github.com/nexusd/nexusd/broker/internal/platform/datadir"
	"github.com/nexusd/nexusd/broker/internal/platform/keyring"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/internal/atomicfile"
)

func check(t *testing.T, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

func open(t *testing.T, dir string) *database {
	t.Helper()
	s, err := Open(dir, zerolog.Nop())
	check(t, err)
	return s.(*database)
}

func refuses(t *testing.T, dir, want string) {
	t.Helper()
	if _, err := Open(dir, zerolog.Nop()); err == nil || !strings.Contains(err.Error(), want) {
		t.Fatalf("got %v, want %q", err, want)
	}
}

func set(s store.Store, key string, value []byte) error {
	return s.Update(context.Background(), func(tx store.Tx) error { return tx.Set(key, value) })
}

func get(s store.Store, key string) (value []byte, err error) {
	err = s.View(context.Background(), func(tx store.Tx) error {
		value, err = tx.Get(key)
		return err
	})
	return value, err
}

func sizeOf(dir string) int64 {
	total, _ := diskUse(dir, ".vlog", ".sst", ".mem")
	return total
}

// Too few keys are written for badger to compact by itself, as on any small broker.
func TestTheSpaceOfDeletedValuesComesBackUnasked(t *testing.T) {
	t.Parallel()
	const count, kept = highStaleBytes>>20 + 4, 2
	dir := t.TempDir()
	s := open(t, dir)
	valueOf := func(i int) []byte { return bytes.Repeat([]byte{byte(i)}, 1<<20) }
	for i := range count {
		check(t, set(s, fmt.Sprint(i), valueOf(i)))
	}
	check(t, s.Close()) // only a value log that has been closed is collected
	s = open(t, dir)
	defer s.Close()
	before := sizeOf(dir)
	for i := kept; i < count; i++ {
		check(t, s.Update(t.Context(), func(tx store.Tx) error { return tx.Delete(fmt.Sprint(i)) }))
	}
	for deadline := time.Now().Add(time.Minute); sizeOf(dir) > (kept+2)<<20; time.Sleep(50 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("the database took %d bytes, and still takes %d", before, sizeOf(dir))
		}
	}
	for i := range kept {
		if value, err := get(s, fmt.Sprint(i)); !bytes.Equal(value, valueOf(i)) || before < count<<20 {
			t.Fatalf("value %d has %d bytes, of %d at first: %v", i, len(value), before, err)
		}
	}
}

func TestAThoroughCollectionAlsoTakesTheLogThatIsBeingWritten(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	s := open(t, dir)
	defer s.Close()
	check(t, set(s, "k", make([]byte, 8<<20)), set(s, "k", make([]byte, 4<<10)),
		s.collect(t.Context(), true))
	if value, err := get(s, "k"); len(value) != 4<<10 || sizeOf(dir) > 4<<20 {
		t.Fatalf("the value has %d bytes, and the database %d: %v", len(value), sizeOf(dir), err)
	}
}

func TestALargeLogThatIsMostlyLiveDoesNotKeepSmallStaleOnes(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	s := open(t, dir)
	check(t, set(s, "live", make([]byte, 3<<20)), set(s, "k", make([]byte, 2<<20)))
	for _, size := range []int{3 << 19, 3 << 19, 3 << 19, 0} {
		check(t, s.Close())
		s = open(t, dir)
		check(t, set(s, "k", make([]byte, size)))
	}
	defer s.Close()
	check(t, s.collect(t.Context(), false))
	if logs, _ := diskUse(dir, ".vlog"); logs > 5<<20 {
		t.Fatalf("the logs have %d bytes, for 3 MiB of data", logs)
	}
}

func TestWhatAReaderHeldDuringOneCollectionGoesInTheNext(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	s := open(t, dir)
	check(t, set(s, "k", make([]byte, 2<<20)), s.Close())
	s = open(t, dir)
	defer s.Close()
	collect := func() error { return s.collect(t.Context(), false) }
	check(t, s.View(t.Context(), func(store.Tx) error { return errors.Join(set(s, "k", nil), collect()) }), collect())
	if logs, _ := diskUse(dir, ".vlog"); logs > 1<<20 {
		t.Fatalf("the logs still have %d bytes", logs)
	}
}

// A collection copies a deleted value that a reader still holds. In a database with
// several levels, the next merge can drop the record of the delete before it meets that copy.
func TestADeletedValueThatACollectionMovedStaysDeleted(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	s := open(t, dir)
	fill := func(prefix string, megabytes int) {
		for batch := range megabytes {
			check(t, s.Update(t.Context(), func(tx store.Tx) (err error) {
				for i := range 1000 {
					err = errors.Join(err, tx.Set(fmt.Sprint(prefix, batch, "/", i), make([]byte, largeValue-24)))
				}
				return err
			}))
		}
	}
	collect := func() error { return s.collect(t.Context(), false) }
	fill("a", 12)
	check(t, set(s, "gone", make([]byte, 4<<10)), set(s, "stale", make([]byte, 2<<20)), set(s, "stale", nil), s.Close())
	s = open(t, dir)
	defer s.Close()
	check(t, set(s, "tick", nil), set(s, "tick", nil))
	check(t, s.View(t.Context(), func(store.Tx) error {
		return errors.Join(s.Update(t.Context(), func(tx store.Tx) error { return tx.Delete("gone") }), collect())
	}))
	if logs, _ := diskUse(dir, ".vlog"); logs > 1<<20 {
		t.Fatalf("nothing was moved: the logs still have %d bytes", logs)
	}
	fill("b", 3)
	check(t, collect())
	if value, err := get(s, "gone"); !errors.Is(err, store.ErrNotFound) {
		t.Fatalf("it is back, with %d bytes: %v", len(value), err)
	}
}

func TestDeletingAgainSparesAKeyThatHasAValueOnceMore(t *testing.T) {
	t.Parallel()
	s := open(t, t.TempDir())
	defer s.Close()
	remove := func(tx store.Tx) error { return tx.Delete("k") }
	check(t, set(s, "k", make([]byte, largeValue)), s.Update(t.Context(), remove), set(s, "k", []byte("new")))
	check(t, s.renewTombstones(), s.deleteAbsent([]string{"k"}))
	if value, err := get(s, "k"); string(value) != "new" {
		t.Fatalf("it holds %q: %v", value, err)
	}
}

func TestADumpIsOneMomentWhileWritesAndCollectionsGoOn(t *testing.T) {
	t.Parallel()
	s := open(t, t.TempDir())
	defer s.Close()
	const keys = 8
	writeAll := func(round int) error {
		return s.Update(t.Context(), func(tx store.Tx) (err error) {
			for i := range keys { // some go to the value log
				err = errors.Join(err, tx.Set(fmt.Sprint("k", i), bytes.Repeat([]byte{byte(round)}, 1+i*400)))
			}
			return err
		})
	}
	check(t, writeAll(0))
	round, seen := 0, 0
	moveOn := func() error {
		var collection error
		var collecting sync.WaitGroup
		round++
		collecting.Go(func() { collection = s.collect(t.Context(), round == 1) })
		err := writeAll(round)
		collecting.Wait()
		return errors.Join(err, collection)
	}
	check(t, s.Dump(t.Context(), moveOn, func(key string, value []byte) error {
		if key == store.FormatKey {
			return nil
		}
		seen++
		if !bytes.Equal(value, make([]byte, 1+(seen-1)*400)) {
			return fmt.Errorf("%s has %d bytes, of round %v", key, len(value), value[:1])
		}
		return moveOn()
	}))
	if value, err := get(s, "k7"); seen != keys || value[0] != keys+1 {
		t.Fatalf("%d keys were dumped, and the last write is %d: %v", seen, value[0], err)
	}
}

func TestADamagedValueIsAnErrorAndNeverAnEmptyOne(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	s := open(t, dir)
	check(t, set(s, "large", bytes.Repeat([]byte("x"), 4<<10)), set(s, "empty", nil), s.Close())
	check(t, open(t, dir).Close()) // the newest log would be cut at the damage instead
	log := filepath.Join(dir, datadir.DatabaseFolder, "000001.vlog")
	data, err := os.ReadFile(log)
	check(t, err, os.WriteFile(log, bytes.Replace(data, []byte("xx"), []byte("xy"), 1), 0o600))
	s = open(t, dir)
	defer s.Close()
	_, err = get(s, "empty")
	check(t, err)
	err = s.Dump(t.Context(), func() error { return nil }, func(string, []byte) error { return nil })
	if !strings.Contains(fmt.Sprint(err), `"large" is damaged`) {
		t.Fatalf("the dump ended with %v", err)
	}
}

func TestTheEmptyLogsOfACrashDoNotStopTheStart(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	s := open(t, dir)
	check(t, set(s, "k", []byte("v")), s.Close())
	for _, name := range []string{"00009.mem", "000009.vlog"} {
		check(t, os.WriteFile(filepath.Join(dir, datadir.DatabaseFolder, name), nil, 0o600))
	}
	s = open(t, dir)
	_, err := get(s, "k")
	check(t, err, s.Close())
}

func TestOnlyWhatDeletesOrAmendsMayUseTheReserve(t *testing.T) {
	for name, c := range map[string]struct {
		cost
		want store.Priority
	}{
		"a new record":                 {cost{written: 100, added: 1}, store.Ordinary},
		"a new record that was raised": {cost{written: 100, added: 1, raised: store.Routine}, store.Routine},
		"a delete":                     {cost{written: 20, replaced: 100, deleted: 1}, store.Vital},
		"a small change":               {cost{written: 300, replaced: 100}, store.Vital},
		"a record that grows much":     {cost{written: 5000, replaced: 100}, store.Ordinary},
		"deletes that each leave a trace": {
			cost{written: 30_000, replaced: 10_000, added: 120, deleted: 60}, store.Vital,
		},
		"much new data beside a delete": {
			cost{written: 30_000, replaced: 100, added: 1, deleted: 1}, store.Ordinary,
		},
		"a small change to a large record":    {cost{written: 1 << 20, replaced: 1 << 20}, store.Routine},
		"a large record that becomes smaller": {cost{written: 1 << 19, replaced: 1 << 20}, store.Vital},
	} {
		if got := c.priority(); got != c.want {
			t.Errorf("%s: got %d, want %d", name, got, c.want)
		}
	}
}

func TestALoadThatFailsOrIsCutShortLeavesNothingThatOpens(t *testing.T) {
	t.Parallel()
	dir, crashed, failure := t.TempDir(), t.TempDir(), errors.New("no more")
	check(t, os.Mkdir(filepath.Join(dir, "lost+found"), 0o700))
	err := Load(dir, func(put func(string, []byte) error) error {
		refuses(t, dir, "already running")
		check(t, put("k", nil), atomicfile.WriteFile(filepath.Join(dir, keyring.File), nil, 0o600),
			os.Link(filepath.Join(dir, loadingFile), filepath.Join(crashed, loadingFile)))
		return failure
	})
	if !errors.Is(err, failure) {
		t.Fatal(err)
	}
	check(t, CheckEmpty(dir))
	refuses(t, crashed, "did not finish")
}

// Between fork and exec, a child process holds whatever its parent had locked and then merely closed.
func TestALockOnTheDatabaseFolderIsIgnored(t *testing.T) {
	dir := t.TempDir()
	check(t, open(t, dir).Close())
	inherited := flock.New(filepath.Join(dir, datadir.DatabaseFolder), flock.SetFlag(os.O_RDONLY))
	check(t, inherited.Lock())
	defer inherited.Close()
	check(t, open(t, dir).Close())
}
