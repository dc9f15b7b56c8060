package publish

import (
	"bytes"
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"os"
	"testing"
	"testing/synctest"
	"time"

	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/wire"
)

func open(t *testing.T, dir string) *Store {
	t.Helper()
	s, err := Open(dir)
	if err != nil {
		t.Fatal(err)
	}
	return s
}

func add(t *testing.T, s *Store, data []byte) File {
	t.Helper()
	file, err := s.Add(t.Context(), Source{Name: "f", Retention: time.Minute, Write: func(w io.Writer) error {
		_, err := w.Write(data)
		return err
	}})
	if err != nil {
		t.Fatal(err)
	}
	return file
}

func TestAnyRangeReadsRightUnlessItTouchesDamage(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	for _, size := range []int{1, blockSize, 3*blockSize + 17} {
		dir, data := t.TempDir(), make([]byte, size)
		_, _ = rand.NewChaCha8([32]byte{}).Read(data)
		file := add(t, open(t, dir), data)
		s, damaged, at := open(t, dir), bytes.Clone(data), random.IntN(size)
		damaged[at]++
		if err := os.WriteFile(s.path(file.ID, dataSuffix), damaged, 0o600); err != nil {
			t.Fatal(err)
		}
		for range 300 {
			first := random.IntN(size)
			buffer := make([]byte, 1+random.IntN(size-first))
			err := s.Read(wire.FileRead{ID: file.ID, Size: file.Size, Offset: int64(first)}, buffer)
			touches := first/blockSize <= at/blockSize && at/blockSize <= (first+len(buffer)-1)/blockSize
			if touches != fault.Is(err, fault.FileCorrupt) ||
				!touches && !bytes.Equal(buffer, data[first:first+len(buffer)]) {
				t.Fatalf("%d bytes at %d of %d, damaged at %d: %v", len(buffer), first, size, at, err)
			}
		}
	}
}

func count(t *testing.T, dir string) int {
	t.Helper()
	entries, err := os.ReadDir(dir)
	if err != nil {
		t.Fatal(err)
	}
	return len(entries)
}

func TestASnapshotExpiresButNotUnderItsReader(t *testing.T) {
	dir := t.TempDir()
	synctest.Test(t, func(t *testing.T) {
		s := open(t, dir)
		go s.Run(t.Context())
		idle, busy := add(t, s, []byte("ab")), add(t, s, []byte("ab"))
		read := func(file File, offset int64) error {
			return s.Read(wire.FileRead{ID: file.ID, Size: 2, Offset: offset}, make([]byte, 1))
		}
		time.Sleep(50 * time.Second)
		first := read(busy, 0)
		time.Sleep(50 * time.Second)
		if err := errors.Join(first, read(busy, 1)); err != nil || !fault.Is(read(idle, 0), fault.Expired) {
			t.Fatalf("busy: %v; idle: %v", err, read(idle, 0))
		}
		time.Sleep(2 * time.Minute)
		if left := count(t, dir); left != 0 {
			t.Fatalf("%d files are left", left)
		}
	})
}

func TestFailedAndHalfWrittenSnapshotsLeaveNothing(t *testing.T) {
	dir := t.TempDir()
	s := open(t, dir)
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	_, err := s.Add(ctx, Source{Name: "endless", Write: func(w io.Writer) error {
		_, err := io.Copy(w, rand.NewChaCha8([32]byte{}))
		return err
	}})
	if !errors.Is(err, context.Canceled) || count(t, dir) != 0 {
		t.Fatalf("%v, with %d files left", err, count(t, dir))
	}
	if err := os.Remove(s.path(add(t, s, []byte("x")).ID, metaSuffix)); err != nil {
		t.Fatal(err)
	}
	open(t, dir)
	if count(t, dir) != 0 {
		t.Fatal("the half-written snapshot is still there")
	}
}
