// Package publish keeps the snapshots that a node offers for download.
package publish

import (
	"bufio"
	"cmp"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"mime"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/nexusd/nexusd/internal/clock"
	"github.com/nexusd/nexusd/internal/disk"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/private"
	"github.com/nexusd/nexusd/internal/wire"
)

const (
	// A download that is under way when its file expires has this long between reads.
	readerGrace = 2 * time.Minute

	dataSuffix = ".data"
	metaSuffix = ".json"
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
	// Origin is the shared file that is read in place of the data, which is then empty.
	Origin string `json:"origin,omitempty"`
	Key    string `json:"key,omitempty"`

	keepUntil time.Time // guarded by Store.mu
}

// diskSize is what the snapshot takes of its credential's share.
func (s *snapshot) diskSize() int64 {
	if s.Origin != "" {
		return 0
	}
	return s.Size
}

// Origin is an open shared file.
type Origin interface {
	io.ReaderAt
	Close()
}

// Store is a folder of snapshots.
type Store struct {
	// OpenOrigin opens the Origin of a Source. It is nil on a node without shares.
	OpenOrigin func(path string) (Origin, error)

	dir     string
	changed chan struct{}
	quota   quota

	mu        sync.Mutex
	snapshots map[string]*snapshot
}

// Open loads the snapshots in dir, and removes what a crash left half-written.
func Open(dir string) (*Store, error) {
	s := &Store{dir: dir, changed: make(chan struct{}, 1), snapshots: map[string]*snapshot{}}
	s.quota.freeSpace = func() (uint64, error) { return disk.FreeSpace(dir) }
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
		s.quota.restore(snap.Credential, snap.diskSize())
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

// sweep returns the time until the next expiry. That is capped, because timers stand still while a laptop sleeps.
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
		s.quota.release(snap.Credential, snap.diskSize())
	}
	return next
}

// Discard removes a credential's snapshot before its time, if it has one with this id.
func (s *Store) Discard(credential, id string) {
	s.mu.Lock()
	snap := s.snapshots[id]
	found := snap != nil && snap.Credential == credential
	if found {
		delete(s.snapshots, id)
	}
	s.mu.Unlock()
	if found {
		s.remove(id)
		s.quota.release(credential, snap.diskSize())
	}
}

// The broker can check SHA-256 only over a whole file. A checksum for each block
// keeps damaged bytes out of ranges and resumed downloads too.
const (
	blockSize = wire.MinChunk
	sumSize   = 4
)

var (
	castagnoli = crc32.MakeTable(crc32.Castagnoli)

	errGone    = fault.New(fault.Expired, "The node no longer has this file. Publish it again.")
	errDamaged = fault.New(fault.FileCorrupt, "The node's copy of this file is damaged. Publish it again.")
	errChanged = fault.New(fault.FileCorrupt,
		"The source changed while it was copied, so nothing was saved. Try again.")
)

func blocks(size int64) int64 { return (size + blockSize - 1) / blockSize }

// Read fills buffer from a snapshot. An empty buffer asks only whether it is there.
func (s *Store) Read(read wire.FileRead, buffer []byte) error {
	end := read.Offset + int64(len(buffer))
	snap := s.touch(read.ID, len(buffer) > 0 && end < read.Size)
	if snap == nil {
		return errGone
	}
	if snap.Size != read.Size {
		return errDamaged
	}
	if snap.Origin != "" {
		return s.readOrigin(snap, read.Offset, buffer)
	}
	data, err := os.Open(s.path(read.ID, dataSuffix))
	if errors.Is(err, os.ErrNotExist) {
		return errGone
	}
	if err != nil {
		return err
	}
	defer data.Close()
	return snap.readChecked(data, read.Offset, buffer)
}

// readOrigin opens the file anew each time, so that the rules of shares apply as they are now.
func (s *Store) readOrigin(snap *snapshot, offset int64, buffer []byte) error {
	if s.OpenOrigin == nil {
		return errGone
	}
	file, err := s.OpenOrigin(snap.Origin)
	if err != nil {
		return errChanged
	}
	defer file.Close()
	if snap.readChecked(file, offset, buffer) != nil {
		return errChanged
	}
	return nil
}

func (s *snapshot) readChecked(data io.ReaderAt, offset int64, buffer []byte) error {
	if len(buffer) == 0 {
		return nil
	}
	end := offset + int64(len(buffer))
	first := offset / blockSize
	start, stop := first*blockSize, min(blocks(end)*blockSize, s.Size)
	whole := buffer
	if stop-start != int64(len(buffer)) {
		whole = make([]byte, stop-start)
	}
	if _, err := data.ReadAt(whole, start); err != nil {
		return errDamaged
	}
	sums := s.BlockSums[first*sumSize:]
	for block := range slices.Chunk(whole, blockSize) {
		if crc32.Checksum(block, castagnoli) != binary.BigEndian.Uint32(sums) {
			return errDamaged
		}
		sums = sums[sumSize:]
	}
	if len(whole) != len(buffer) {
		copy(buffer, whole[offset-start:])
	}
	return nil
}

// touch returns a snapshot, and keeps it past its expiry if more reads will follow.
func (s *Store) touch(id string, more bool) *snapshot {
	s.mu.Lock()
	defer s.mu.Unlock()
	snap := s.snapshots[id]
	if snap == nil {
		return nil
	}
	snap.keepUntil = snap.ExpiresAt
	if until := time.Now().Add(readerGrace); more && until.After(snap.keepUntil) {
		snap.keepUntil = until
	}
	return snap
}

// How long a snapshot is kept.
const (
	DefaultRetention = 24 * time.Hour
	MaxRetention     = 7 * 24 * time.Hour
)

// Source is the content of a new snapshot.
type Source struct {
	Name      string
	Archive   bool
	Retention time.Duration // zero means DefaultRetention
	Write     func(io.Writer) error
	// Credential is the one whose share of the limits the snapshot takes.
	Credential string
	// Origin, if set, is the path of the shared file that Write writes. Only its checksums need then be kept,
	// and a read fails if it has changed.
	Origin string
	// Key, if set, has the snapshot replace the credential's earlier ones with that key. A copy that was interrupted
	// could not discard its archive, which would take the room of its next try.
	Key string
}

// maxOrigins bounds a credential's snapshots whose checksums no share of the disk does. Further ones have data.
const maxOrigins = 64

// find returns the ids of a credential's snapshots that match.
func (s *Store) find(credential string, match func(*snapshot) bool) (ids []string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for id, snap := range s.snapshots {
		if snap.Credential == credential && match(snap) {
			ids = append(ids, id)
		}
	}
	return ids
}

// Add takes a snapshot.
func (s *Store) Add(ctx context.Context, source Source) (File, error) {
	if source.Retention < 0 || source.Retention > MaxRetention {
		return File{}, fmt.Errorf("a file can be kept for 1 to %d seconds", MaxRetention/time.Second)
	}
	if source.Key != "" {
		for _, id := range s.find(source.Credential, func(old *snapshot) bool { return old.Key == source.Key }) {
			s.Discard(source.Credential, id)
		}
	}
	reserved, err := s.quota.reserve(source.Credential)
	if err != nil {
		return File{}, err
	}
	var random [16]byte
	_, _ = rand.Read(random[:]) // never fails
	file := File{ID: hex.EncodeToString(random[:]), Name: source.Name, Archive: source.Archive}
	snap := &snapshot{File: file, Credential: source.Credential, Key: source.Key}
	snap.MIMEType = cmp.Or(mime.TypeByExtension(filepath.Ext(source.Name)), "application/octet-stream")
	if source.Archive && strings.HasSuffix(source.Name, ".gz") {
		snap.MIMEType = "application/gzip"
	}
	hasOrigin := func(other *snapshot) bool { return other.Origin != "" }
	if source.Origin != "" && len(s.find(source.Credential, hasOrigin)) < maxOrigins {
		snap.Origin = source.Origin
	}
	stored := false
	defer func() { // also if source.Write panics
		if !stored {
			s.remove(snap.ID)
			s.quota.release(source.Credential, reserved.bytes)
		}
	}()
	if err := s.write(ctx, snap, source, reserved); err != nil {
		if onDisk, ok := errors.AsType[*os.PathError](err); ok && filepath.Dir(onDisk.Path) == s.dir {
			err = fmt.Errorf("cannot store the snapshot: %w", onDisk.Err)
		}
		return File{}, err
	}
	s.mu.Lock()
	s.snapshots[snap.ID] = snap
	s.mu.Unlock()
	stored = true
	clock.Wake(s.changed)
	return snap.File, nil
}

func (s *Store) write(ctx context.Context, snap *snapshot, source Source, reserved *reservation) error {
	if err := private.MkdirAll(s.dir); err != nil {
		return err
	}
	data, err := os.OpenFile(s.path(snap.ID, dataSuffix), os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	digest := sha256.New()
	sums := &blockSummer{}
	kept := io.MultiWriter(reserved, data)
	if snap.Origin != "" {
		kept = io.Discard
	}
	out := bufio.NewWriterSize(io.MultiWriter(cancelGuard{ctx}, kept, digest, sums), 256<<10)
	if err := cmp.Or(source.Write(out), out.Flush(), data.Close()); err != nil {
		return err
	}
	snap.Size = sums.size
	snap.BlockSums = sums.finish()
	snap.SHA256 = hex.EncodeToString(digest.Sum(nil))
	expiry := time.Now().Add(cmp.Or(source.Retention, DefaultRetention))
	snap.ExpiresAt = expiry.Add(time.Second - 1).Truncate(time.Second).UTC() // rounded up
	snap.keepUntil = snap.ExpiresAt
	return os.WriteFile(s.path(snap.ID, metaSuffix), mcp.Encode(snap), 0o600)
}

// cancelGuard fails a snapshot that was cancelled.
type cancelGuard struct{ ctx context.Context }

func (g cancelGuard) Write(p []byte) (int, error) { return len(p), g.ctx.Err() }

// blockSummer takes the checksum of each block that is written to it.
type blockSummer struct {
	size    int64
	current uint32
	sums    []byte
}

func (b *blockSummer) Write(p []byte) (int, error) {
	for rest := p; len(rest) > 0; {
		n := min(len(rest), blockSize-int(b.size%blockSize))
		b.current = crc32.Update(b.current, castagnoli, rest[:n])
		b.size += int64(n)
		rest = rest[n:]
		if b.size%blockSize == 0 {
			b.sums = binary.BigEndian.AppendUint32(b.sums, b.current)
			b.current = 0
		}
	}
	return len(p), nil
}

func (b *blockSummer) finish() []byte {
	if b.size%blockSize == 0 {
		return b.sums
	}
	return binary.BigEndian.AppendUint32(b.sums, b.current)
}
