// Package publish keeps the snapshots that a node offers for download.
package publish

import (
	"context"
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"
)

const (
	// A download that is under way when its file expires has this long between reads.
	readerGrace = 2 * time.Minute

	dataSuffix, metaSuffix = ".data", ".json"
)

// File describes a snapshot, in the form of a file_publish result.
type File struct {
	ID        string    `json:"artifact_id"`
	Name      string    `json:"filename"`
	MIMEType  string    `json:"mime_type"`
	Size      int64     `json:"size_bytes"`
	SHA256    string    `json:"sha256"`
	ExpiresAt time.Time `json:"expires_at"`
	Archive   bool      `json:"archive"`
}

// snapshot is what is stored beside the data, so that links outlive a restart.
type snapshot struct {
	File
	BlockSums  []byte `json:"block_sums"`
	Credential string `json:"credential,omitempty"`

	keepUntil time.Time // guarded by Store.mu
}

// Store is a folder of snapshots.
type Store struct {
	dir     string
	changed chan struct{}
	quota   quota

	mu        sync.Mutex
	snapshots map[string]*snapshot
}

// Open loads the snapshots in dir, and removes what a crash left half-written.
func Open(dir string) (*Store, error) {
	s := &Store{dir: dir, changed: make(chan struct{}, 1), snapshots: map[string]*snapshot{}}
	s.quota.freeSpace = func() (uint64, error) { return freeSpace(dir) }
	entries, err := os.ReadDir(dir)
	if err != nil && !errors.Is(err, os.ErrNotExist) {
		return nil, err
	}
	for _, entry := range entries {
		id, isData := strings.CutSuffix(entry.Name(), dataSuffix)
		if !isData {
			continue
		}
		var snap snapshot
		meta, err := os.ReadFile(s.path(id, metaSuffix))
		if err != nil || json.Unmarshal(meta, &snap) != nil || int64(len(snap.BlockSums)) != sumSize*blocks(snap.Size) {
			s.remove(id)
			continue
		}
		snap.keepUntil = snap.ExpiresAt
		s.snapshots[id] = &snap
		s.quota.restore(snap.Credential, snap.Size)
	}
	return s, nil
}

func (s *Store) path(id, suffix string) string { return filepath.Join(s.dir, id+suffix) }

// remove leaves the data for last: Open retries whatever has a data file.
func (s *Store) remove(id string) {
	_ = os.Remove(s.path(id, metaSuffix))
	_ = os.Remove(s.path(id, dataSuffix))
}

// Run removes snapshots as they expire, until ctx ends.
func (s *Store) Run(ctx context.Context) {
	for {
		select {
		case <-time.After(s.sweep()):
		case <-s.changed:
		case <-ctx.Done():
			return
		}
	}
}

// sweep returns the time until the next expiry. That is capped, because timers
// stand still while a laptop sleeps.
func (s *Store) sweep() time.Duration {
	next := time.Minute
	expired := map[string]*snapshot{}
	s.mu.Lock()
	for id, snap := range s.snapshots {
		if left := time.Until(snap.keepUntil); left > 0 {
			next = min(next, left)
		} else {
			expired[id] = snap
			delete(s.snapshots, id)
		}
	}
	s.mu.Unlock()
	for id, snap := range expired {
		s.remove(id)
		s.quota.release(snap.Credential, snap.Size)
	}
	return next
}
