package publish

import (
	"errors"
	"io"
	"testing"
	"testing/synctest"
	"time"
)

// openOnDisk gives the store a disk with so many bytes beside the spare space.
func openOnDisk(t *testing.T, dir string, available int64) *Store {
	s := open(t, dir)
	s.quota.freeSpace = func() (uint64, error) { return uint64(minFreeSpace + available - s.quota.bytes.Total()), nil }
	return s
}

func addFor(t *testing.T, s *Store, credential string, size int) error {
	write := func(w io.Writer) error {
		_, err := w.Write(make([]byte, size))
		return err
	}
	_, err := s.Add(t.Context(), Source{Name: "f", Credential: credential, Retention: time.Minute, Write: write})
	return err
}

func TestOneCredentialsSnapshotsLeaveSpaceForAnothers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dir := t.TempDir()
		s := openOnDisk(t, dir, 1000)
		expect := func(credential string, size int, want error) {
			t.Helper()
			if err := addFor(t, s, credential, size); !errors.Is(err, want) {
				t.Errorf("%d bytes for %s: %v, want %v", size, credential, err, want)
			}
		}
		expect("greedy", 1001, errNoSpace)
		expect("greedy", 501, errNoShare)
		expect("greedy", 500, nil)
		expect("greedy", 1, errNoShare)
		s = openOnDisk(t, dir, 1000)
		expect("greedy", 1, errNoShare)
		expect("other", 400, nil)
		time.Sleep(2 * time.Minute)
		s.sweep()
		if files, bytes := s.quota.files.Total(), s.quota.bytes.Total(); files != 0 || bytes != 0 {
			t.Errorf("%d files and %d bytes still count", files, bytes)
		}
		expect("greedy", 500, nil)
	})
}

func TestOneCredentialsFilesDoNotUseUpAnothersShare(t *testing.T) {
	s := openOnDisk(t, t.TempDir(), 1000)
	for range maxFiles - 1 {
		s.quota.restore("greedy", 0)
	}
	last, past, others := addFor(t, s, "greedy", 1), addFor(t, s, "greedy", 1), addFor(t, s, "other", 1)
	if last != nil || !errors.Is(past, errTooMany) || others != nil {
		t.Errorf("the last: %v; one more: %v; another's: %v", last, past, others)
	}
}
