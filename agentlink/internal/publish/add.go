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
	"time"

	"github.com/nexusd/nexusd/agentlink/internal/private"
)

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
}

// Add takes a snapshot.
func (s *Store) Add(ctx context.Context, source Source) (File, error) {
	if source.Retention < 0 || source.Retention > MaxRetention {
		return File{}, fmt.Errorf("a file can be kept for 1 to %d seconds", MaxRetention/time.Second)
	}
	reserved, err := s.quota.reserve(source.Credential)
	if err != nil {
		return File{}, err
	}
	var random [16]byte
	_, _ = rand.Read(random[:]) // never fails
	file := File{ID: hex.EncodeToString(random[:]), Name: source.Name, Archive: source.Archive}
	snap := &snapshot{File: file, Credential: source.Credential}
	snap.MIMEType = cmp.Or(mime.TypeByExtension(filepath.Ext(source.Name)), "application/octet-stream")
	if source.Archive {
		snap.MIMEType = "application/gzip"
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
	select {
	case s.changed <- struct{}{}:
	default:
	}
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
	out := bufio.NewWriterSize(io.MultiWriter(cancelGuard{ctx}, reserved, data, digest, sums), 256<<10)
	if err := cmp.Or(source.Write(out), out.Flush(), data.Close()); err != nil {
		return err
	}
	snap.Size = sums.size
	snap.BlockSums = sums.finish()
	snap.SHA256 = hex.EncodeToString(digest.Sum(nil))
	expiry := time.Now().Add(cmp.Or(source.Retention, DefaultRetention))
	snap.ExpiresAt = expiry.Add(time.Second - 1).Truncate(time.Second).UTC() // rounded up
	snap.keepUntil = snap.ExpiresAt
	meta, err := json.Marshal(snap)
	if err != nil {
		return err
	}
	return os.WriteFile(s.path(snap.ID, metaSuffix), meta, 0o600)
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
