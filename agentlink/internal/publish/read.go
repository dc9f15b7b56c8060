package publish

import (
	"encoding/binary"
	"errors"
	"hash/crc32"
	"os"
	"time"

	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/wire"
)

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
	data, err := os.Open(s.path(read.ID, dataSuffix))
	if errors.Is(err, os.ErrNotExist) {
		return errGone
	}
	if err != nil {
		return err
	}
	defer data.Close()
	if len(buffer) == 0 {
		return nil
	}

	first := read.Offset / blockSize
	start, stop := first*blockSize, min(blocks(end)*blockSize, snap.Size)
	whole := buffer
	if stop-start != int64(len(buffer)) {
		whole = make([]byte, stop-start)
	}
	if _, err := data.ReadAt(whole, start); err != nil {
		return errDamaged
	}
	for i, sums := 0, snap.BlockSums[first*sumSize:]; i < len(whole); i, sums = i+blockSize, sums[sumSize:] {
		if crc32.Checksum(whole[i:min(i+blockSize, len(whole))], castagnoli) != binary.BigEndian.Uint32(sums) {
			return errDamaged
		}
	}
	if len(whole) != len(buffer) {
		copy(buffer, whole[read.Offset-start:])
	}
	return nil
}

// use returns a snapshot, and keeps it past its expiry if more reads will follow.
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
