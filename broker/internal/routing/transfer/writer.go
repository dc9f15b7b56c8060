package transfer

import (
	"context"
	"crypto/sha256"
	"encoding"
	"encoding/hex"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

// flushAfter is how long a source may pause before the start of a chunk is sent on by itself.
const flushAfter = 100 * time.Millisecond

var errBadState = fault.New(fault.InvalidResult, "The node's answer about the upload is not valid.")

// request sends one of the requests under wire.FilesPath about the grant's file.
func (g grant) request(ctx context.Context, path string, body wire.FileRequest) (state wire.UploadState, err error) {
	body.ID = g.fileID
	answer, err := g.node.Link.Request(ctx, g.holderID, http.MethodPost, path, mcp.Encode(body))
	if err == nil && (json.Unmarshal(answer, &state) != nil || state.Received < 0) {
		err = errBadState
	}
	return state, err
}

// writer fills an upload's part from one offset on, and keeps several writes in flight.
type writer struct {
	*window
	file grant
	id   uint64
	size int64 // of the whole file, or wire.Unknown
	// The node had the bytes before first. It has confirmed those before stored, and those before offset are sent.
	first, stored, offset int64
	// progress, if set, is called when stored has grown.
	progress func(stored int64)
}

// openWriter takes an upload over, at an offset that may be wire.Unknown. The writer must be closed.
func (s *Service) openWriter(ctx context.Context, file grant, offset, size int64) (*writer, error) {
	window, err := s.openWindow(ctx, file, Up)
	if err != nil {
		return nil, err
	}
	state, err := file.request(ctx, wire.UploadOpenPath, wire.FileRequest{Offset: offset, Size: size})
	w := &writer{window: window, file: file, id: state.Writer, size: size}
	w.first, w.stored, w.offset = state.Received, state.Received, state.Received
	if err == nil && (offset != wire.Unknown && w.first != offset || size != wire.Unknown && w.first > size) {
		err = errBadState
	}
	if err == nil && state.HashState != nil { // or else the node knows what the sum must be
		w.digest = sha256.New()
		if w.digest.(encoding.BinaryUnmarshaler).UnmarshalBinary(state.HashState) != nil {
			err = errBadState
		}
	}
	if err != nil {
		w.close(err)
		return nil, err
	}
	return w, nil
}

// send returns when the node has all of source. If source fails, what it gave before is still sent, so that a later
// attempt can go on from there. A write that fails calls fail, which must end ctx and any read of source.
func (w *writer) send(ctx context.Context, fail context.CancelCauseFunc, source io.Reader) error {
	for {
		var c *chunk
		if !w.headArrived() {
			c = w.push()
		}
		if c == nil {
			if err := w.confirmHead(ctx); err != nil {
				return err
			}
			continue
		}
		err := w.sendChunk(ctx, fail, c, source)
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		if errors.Is(err, io.EOF) {
			return w.confirmAll(ctx)
		} else if err != nil {
			return err
		}
	}
}

// sendChunk fills c from source as far as it can, starts it, and returns the source's error.
func (w *writer) sendChunk(ctx context.Context, fail context.CancelCauseFunc, c *chunk, source io.Reader) (err error) {
	offset, buffer := w.offset, c.data
	write := func(ctx context.Context, from, to int) error {
		if from == to {
			return nil
		}
		at := wire.FileWrite{ID: w.file.fileID, Writer: w.id, Offset: offset + int64(from)}
		err := fault.Contain(ctx, func() error {
			return w.file.node.Link.(fleet.FileWriter).WriteFile(ctx, at, max(w.size, offset), buffer[from:to])
		})
		if err != nil {
			fail(err)
		}
		return err
	}

	// Without this, the node would lack the last bytes before a pause, for as long as that lasts.
	var (
		filled   atomic.Int64
		flushing sync.Mutex
		flushed  int
		full     bool
	)
	pause := time.AfterFunc(flushAfter, func() {
		flushing.Lock()
		defer flushing.Unlock()
		if to := int(filled.Load()); !full && write(ctx, flushed, to) == nil {
			flushed = to
		}
	})
	length := 0
	for err == nil && length < len(buffer) {
		var n int
		n, err = source.Read(buffer[length:])
		length += n
		filled.Store(int64(length))
		pause.Reset(flushAfter)
	}
	pause.Stop()
	flushing.Lock()
	full = true
	flushing.Unlock()

	c.data = buffer[:length]
	w.offset += int64(length)
	w.start(c, length-flushed, func(ctx context.Context) error { return write(ctx, flushed, length) })
	return err
}

func (w *writer) confirmHead(ctx context.Context) error {
	data, err := w.awaitHead(ctx)
	if err != nil {
		return err
	}
	w.stored += int64(len(data))
	w.pop()
	if w.progress != nil {
		w.progress(w.stored)
	}
	return nil
}

func (w *writer) confirmAll(ctx context.Context) error {
	for len(w.queue) > 0 {
		if err := w.confirmHead(ctx); err != nil {
			return err
		}
	}
	return nil
}

// commit has the node verify the file, which ends with what was sent, and put it in place.
func (w *writer) commit(ctx context.Context) (*wire.Stored, error) {
	request := wire.FileRequest{Writer: w.id, Size: w.offset}
	if w.digest != nil {
		request.SHA256 = hex.EncodeToString(w.digest.Sum(nil))
	}
	state, err := w.file.request(ctx, wire.UploadCommitPath, request)
	if err == nil && state.Stored == nil {
		err = errBadState
	}
	return state.Stored, err
}
