package hostcore

import (
	"errors"
	"testing"

	pb "github.com/nexusd/nexusd/sdk/pluginv1"
)

// failingKV refuses writes while it is full.
type failingKV struct {
	KV
	full bool
}

var errFull = errors.New("the disk is full")

func (f *failingKV) Update(change func(Tx) error) error {
	if f.full {
		return errFull
	}
	return f.KV.Update(change)
}

func TestTheOldVersionNeverStartsOnAMigrationThatWasNotCommitted(t *testing.T) {
	s, _ := newServices(t)
	state := s.in.state
	disk := &failingKV{KV: state.KV}
	state.KV = disk
	// The disk fills up at the commit, so the undoing fails too.
	commit := func(change func(Tx) error) error {
		disk.full = true
		return disk.Update(change)
	}
	err := state.migrate(1, commit, func(uint32) error {
		put := &pb.Operation{Key: "a", Kind: pb.Operation_KIND_PUT, Value: []byte("migrated")}
		_, err := s.Apply(t.Context(), &pb.Batch{Handle: testHandle, Operations: []*pb.Operation{put}})
		return err
	})
	if !errors.Is(err, errFull) {
		t.Fatal(err)
	}
	var seen []string
	for _, disk.full = range []bool{true, false} {
		_ = state.migrate(0, disk.Update, func(uint32) error {
			entry, err := s.Get(t.Context(), &pb.GetRequest{Handle: testHandle, Key: "a"})
			seen = append(seen, string(entry.GetValue()))
			return err
		})
	}
	if len(seen) != 1 || seen[0] != "plain" {
		t.Fatalf("the old version started on %q", seen)
	}
}
