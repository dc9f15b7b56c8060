package upload

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding"
	"encoding/hex"
	"errors"
	"hash"
	"io"
	"math/rand/v2"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nexusd/nexusd/agentlink/internal/share"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/wire"
)

const (
	// maxAhead bounds the chunks that have overtaken a missing one. A broker's window holds far fewer.
	maxAhead = 16_384
	// syncEvery has the disk work while bytes arrive, so that little is left for the commit.
	syncEvery = 16 << 20
)

// upload is one file on its way.
type upload struct {
	store *Store
	id    string
	// first has what never changes when an upload is renewed: see sameFile.
	first Request
	// writer is zero while the part is closed. It changes under mu.
	writer atomic.Uint64

	mu sync.Mutex
	record
	mark    mark
	usedAt  time.Time
	removed bool
	failure error // of the current writer

	// Set while the part is open.
	part     *share.Part
	markFile *os.File
	digest   hash.Hash       // of the bytes before mark.Received
	ahead    map[int64]int64 // the ends of the chunks after a gap, by their starts
	syncedAt int64
	synced   chan error // has the outcome of the last background sync, unless that still runs
}

func (u *upload) checkWriter(writer uint64) error {
	switch u.writer.Load() {
	case 0:
		return errInterrupted
	case writer:
		return nil
	}
	return errTakenOver
}

// close keeps the part on the disk.
func (u *upload) close() {
	u.writer.Store(0)
	u.closePart()
}

func (u *upload) closePart() {
	if u.part == nil {
		return
	}
	<-u.synced // the part is checked when it is opened again
	u.part.Close()
	_ = u.markFile.Close() // the same
	u.part, u.markFile, u.digest, u.ahead = nil, nil, nil, nil
}

// empty removes what has arrived. The upload can then begin again.
func (u *upload) empty() {
	u.closePart()
	u.mark = emptyMark()
	_ = os.Remove(u.store.path(u.id, markSuffix)) // one that stays does not match the part
	u.removePart()
}

func (u *upload) removePart() {
	if err := u.store.folders.RemovePart(u.Target.Path, u.id); err != nil {
		u.store.log.Warn().Str("upload", u.id).Msg("cannot remove an upload's part; its name ends in the upload's id")
	}
}

// remove gives the upload up. The record goes last, so that a crash leaves no part without one.
func (u *upload) remove() {
	if !u.removed {
		u.close()
		u.removePart()
		u.forget(nil)
	}
}

func (u *upload) forget(state *wire.UploadState) {
	u.removed = true
	_ = os.Remove(u.store.path(u.id, recordSuffix)) // one that stays expires
	_ = os.Remove(u.store.path(u.id, markSuffix))
	u.store.forget(u, state)
}

// fail ends the current writer's attempt, and removes the part.
func (u *upload) fail(err error) error {
	u.failure = explain(err)
	u.empty()
	return u.failure
}

// openPart reports whether the part is still there, if anything had arrived.
func (u *upload) openPart() (present bool, err error) {
	if u.part == nil {
		part, err := u.store.folders.OpenPart(u.Target, u.id)
		if err != nil {
			return false, err
		}
		if u.markFile, err = os.OpenFile(u.store.path(u.id, markSuffix), os.O_WRONLY|os.O_CREATE, 0o600); err != nil {
			part.Close()
			return false, err
		}
		u.part, u.synced = part, make(chan error, 1)
		u.synced <- nil
	}
	info, err := u.part.File().Stat()
	return err == nil && (info.Size() > 0 || u.mark.Received == 0), err
}

// dropIfPartIsLost lets a renewed upload begin again where its old link would have been refused.
func (u *upload) dropIfPartIsLost() {
	if u.mark.Received == 0 {
		return
	}
	if present, err := u.openPart(); err == nil && !present {
		u.empty()
	}
	u.closePart()
}

func (u *upload) open(ctx context.Context, offset, size int64) (wire.UploadState, error) {
	if size == wire.Unknown {
		size = u.Size
	}
	switch {
	case u.Size != wire.Unknown && size != u.Size:
		return wire.UploadState{}, errWrongSize(size, u.Size)
	case offset > u.mark.Received:
		return wire.UploadState{}, fault.New(fault.Conflict,
			"The node has only %d bytes of this file. Resume from there, as with curl -C %[1]d.", u.mark.resumeAt())
	case offset > 0 && u.mark.Size != wire.Unknown && size != u.mark.Size:
		return wire.UploadState{}, fault.New(fault.Conflict,
			"What has arrived is of a file of %d bytes, not %d. Send this one from its start.", u.mark.Size, size)
	}
	if _, err := u.store.folders.CheckTarget(u.Target); err != nil {
		return wire.UploadState{}, explain(err)
	}
	u.writer.Store(rand.Uint64() | 1) //nolint:gosec // it only tells writers apart
	u.usedAt, u.failure = time.Now(), nil
	if err := u.seek(ctx, offset, size); err != nil {
		u.close()
		return wire.UploadState{}, explain(err)
	}
	state := wire.UploadState{Received: u.mark.Received, Writer: u.writer.Load()}
	if u.SHA256 == "" {
		state.HashState, _ = u.digest.(encoding.BinaryMarshaler).MarshalBinary() // never fails
	}
	return state, nil
}

// seek makes the part end at offset, which may be wire.Unknown.
func (u *upload) seek(ctx context.Context, offset, size int64) error {
	present, err := u.openPart()
	if err != nil {
		return err
	}
	if !present { // the process may have died just after it put the file in place, and a link takes only one
		u.remove()
		return errGone
	}
	if offset == wire.Unknown {
		if err = u.rewind(ctx, u.mark.Received); errors.Is(err, errPartLost) {
			err = u.rewind(ctx, 0)
		}
	} else if err = u.rewind(ctx, offset); errors.Is(err, errPartLost) {
		return u.fail(err)
	}
	if err != nil {
		return err
	}
	u.mark.Size, u.ahead, u.syncedAt = size, map[int64]int64{}, u.mark.Received
	if err := cmp.Or(u.mark.save(u.markFile), u.part.File().Truncate(u.mark.Received)); err != nil {
		return u.fail(err)
	}
	if free, err := u.part.FreeSpace(); err == nil && size > u.mark.Received && uint64(size-u.mark.Received) > free {
		return u.fail(errDiskFull)
	}
	return nil
}

// rewind moves the mark and the digest back to offset. A part that was closed is checked against its mark.
func (u *upload) rewind(ctx context.Context, offset int64) error {
	if u.digest != nil && offset == u.mark.Received {
		return nil
	}
	digest := sha256.New()
	if offset > 0 {
		if err := u.hash(ctx, digest, 0, offset); err != nil {
			return err
		}
		whole, _ := digest.(hash.Cloner).Clone() // never fails
		if err := u.hash(ctx, whole, offset, u.mark.Received); err != nil {
			return err
		}
		if [sha256.Size]byte(whole.Sum(nil)) != u.mark.Sum {
			return errPartLost
		}
	}
	u.digest, u.mark.Received = digest, offset
	digest.Sum(u.mark.Sum[:0])
	return nil
}

var buffers = sync.Pool{New: func() any { return new([wire.MaxChunk]byte) }}

// hash adds a range of the part to digest.
func (u *upload) hash(ctx context.Context, digest hash.Hash, start, end int64) error {
	buffer := buffers.Get().(*[wire.MaxChunk]byte)
	defer buffers.Put(buffer)
	for start < end && ctx.Err() == nil {
		n, err := u.part.File().ReadAt(buffer[:min(end-start, wire.MaxChunk)], start)
		if errors.Is(err, io.EOF) {
			return errPartLost
		} else if err != nil {
			return err
		}
		digest.Write(buffer[:n])
		start += int64(n)
	}
	return ctx.Err()
}

func (u *upload) write(write wire.FileWrite, data []byte) error {
	if err := cmp.Or(u.checkWriter(write.Writer), u.failure); err != nil {
		return err
	}
	u.usedAt = time.Now()
	if err := u.storeChunk(write.Offset, data); err != nil {
		return u.fail(err)
	}
	return nil
}

func (u *upload) storeChunk(offset int64, data []byte) error {
	end := offset + int64(len(data))
	switch {
	case u.mark.Size != wire.Unknown && end > u.mark.Size:
		return fault.New(fault.InvalidArgument,
			"The file has more than the %d bytes that this link takes. Nothing was changed.", u.mark.Size)
	case offset < u.mark.Received || len(data) == 0: // it was sent again, because a link was lost with its answer
		return nil
	case len(u.ahead) >= maxAhead:
		return fault.New(fault.InvalidArgument, "The upload's chunks have too many gaps between them.")
	}
	if _, err := u.part.File().WriteAt(data, offset); err != nil {
		return err
	}
	if offset > u.mark.Received {
		u.ahead[offset] = end
		return nil
	}
	u.digest.Write(data)
	joined := end
	for next, found := u.ahead[joined]; found; next, found = u.ahead[joined] {
		delete(u.ahead, joined)
		joined = next
	}
	if err := u.hash(context.Background(), u.digest, end, joined); err != nil {
		return err
	}
	u.mark.Received = joined
	u.digest.Sum(u.mark.Sum[:0])
	return cmp.Or(u.mark.save(u.markFile), u.syncBehind())
}

// syncBehind starts a sync if one is due and none runs, and returns the failure of the last.
func (u *upload) syncBehind() error {
	if u.mark.Received-u.syncedAt < syncEvery || len(u.synced) == 0 || u.Target.Folder {
		return nil
	}
	err := <-u.synced
	u.syncedAt = u.mark.Received
	file, synced := u.part.File(), u.synced
	go func() { synced <- file.Sync() }() // closePart waits
	return err
}

func (u *upload) commit(ctx context.Context, request wire.FileRequest) (wire.UploadState, error) {
	if err := cmp.Or(u.checkWriter(request.Writer), u.failure); err != nil {
		return wire.UploadState{}, err
	}
	// The system reports a failed write to only one sync.
	syncErr := <-u.synced
	u.synced <- nil
	if err := cmp.Or(syncErr, u.verify(request)); err != nil {
		return wire.UploadState{}, u.fail(err)
	}
	stored := wire.Stored{Path: u.Target.Path, Size: u.mark.Received, SHA256: hex.EncodeToString(u.mark.Sum[:])}
	var err error
	if u.Target.Folder {
		stored, err = u.unpack(ctx)
	} else {
		err = u.part.Commit(u.Attributes)
	}
	u.close()
	switch {
	case err != nil && ctx.Err() != nil:
		return wire.UploadState{}, context.Cause(ctx)
	case err != nil:
		return wire.UploadState{}, u.fail(err)
	}
	remembered := wire.Stored{Path: stored.Path, Size: stored.Size, SHA256: stored.SHA256}
	u.forget(&wire.UploadState{Received: u.mark.Received, Stored: &remembered})
	return wire.UploadState{Received: u.mark.Received, Stored: &stored}, nil
}

func (u *upload) verify(request wire.FileRequest) error {
	sum, expected := hex.EncodeToString(u.mark.Sum[:]), cmp.Or(u.SHA256, request.SHA256)
	switch {
	case u.mark.Size != wire.Unknown && request.Size != u.mark.Size:
		return errWrongSize(request.Size, u.mark.Size)
	case request.Size != u.mark.Received || len(u.ahead) > 0 || sum != expected:
		return fault.New(fault.FileCorrupt, "The bytes that arrived have the SHA-256 %s, not %s. "+
			"They were discarded, and nothing was changed.", sum, expected)
	}
	return nil
}
