package web

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net/http"
	"time"

	"github.com/nexusd/nexusd/broker/internal/platform/memory"
	"github.com/nexusd/nexusd/internal/bounds"
	"github.com/nexusd/nexusd/internal/fault"
)

var (
	errNoMemory = fault.New(fault.RateLimited,
		"The broker holds as many large requests as this credential may have. Nothing was run; try again shortly.")
	errCutOff = fault.New(fault.RateLimited,
		"The broker holds as many large requests as this credential may have, and cut this one's body off. "+
			"Try again shortly.")
)

// BodyLimits bound a request's JSON.
type BodyLimits struct {
	Bytes int64
	Depth int
	// Pool is shared among credentials. It may be nil if Bytes is memory.Small at most.
	Pool *memory.Pool
}

// Admit reserves memory for a body that its reader will keep. A body of unknown length, which is often
// small or a stream, reserves it as it is read, and cut is called if there is none.
func (l BodyLimits) Admit(
	w http.ResponseWriter, r *http.Request, credential string, held *memory.Reservation, cut func(error),
) error {
	if r.ContentLength < 0 {
		source := l.reserving(r.Body, credential, held)
		r.Body = &growingBody{Closer: r.Body, source: source, held: held, cut: cut}
	} else if !l.Pool.TryGrow(held, credential, min(r.ContentLength, l.Bytes)) {
		return l.reject(w, r)
	}
	return nil
}

func (l BodyLimits) reserving(body io.Reader, credential string, held *memory.Reservation) io.Reader {
	return memory.Reserving(body, l.Bytes, func(size int64) bool { return l.Pool.TryGrow(held, credential, size) })
}

// growingBody is a body whose reservation grows as it is read.
type growingBody struct {
	io.Closer
	source io.Reader
	held   *memory.Reservation
	cut    func(error)
	read   int64
}

func (b *growingBody) Read(p []byte) (int, error) {
	n, err := b.source.Read(p)
	b.read += int64(n)
	if errors.Is(err, memory.ErrExhausted) {
		b.cut(errCutOff)
		return 0, errCutOff
	}
	if err != nil {
		b.held.Shrink(b.read)
	}
	return n, err
}

// reject drains the body first, since many clients read no answer before they have sent it all.
func (l BodyLimits) reject(w http.ResponseWriter, r *http.Request) error {
	if r.ProtoMajor == 1 && r.Header.Get("Expect") == "" {
		body := &deadlineReader{body: r.Body, control: http.NewResponseController(w)}
		defer body.control.SetReadDeadline(time.Time{})
		_, _ = io.CopyN(io.Discard, body, l.Bytes) // the refusal stands
	}
	return errNoMemory
}

// Read returns the request's body, or says which limit it breaks. The caller must
// release held when it has answered, whatever the error.
func (l BodyLimits) Read(
	w http.ResponseWriter, r *http.Request, credential string, held *memory.Reservation,
) ([]byte, error) {
	body, err := l.read(w, r, credential, held)
	switch {
	case errors.Is(err, errNoMemory):
		return nil, err
	case errors.Is(err, bounds.ErrTooLarge):
		return nil, fault.New(fault.RequestTooLarge,
			"The request is over the limit of %d bytes. Nothing was run.", l.Bytes)
	case err != nil:
		return nil, fault.New(fault.InvalidArgument, "The request's body did not arrive whole. Nothing was run.")
	}
	r.ContentLength = 0 // nothing is left
	// Windows tools put a byte order mark before the JSON files that they save.
	data := bytes.TrimPrefix(body, []byte("\ufeff"))
	if bounds.DeeperThan(data, l.Depth) {
		return nil, fault.New(fault.InvalidArgument,
			"The request's JSON is nested deeper than the limit of %d levels. Nothing was run.", l.Depth)
	}
	return data, nil
}

func (l BodyLimits) read(
	w http.ResponseWriter, r *http.Request, credential string, held *memory.Reservation,
) ([]byte, error) {
	small := l.Bytes <= memory.Small || r.ContentLength >= 0 && r.ContentLength <= memory.Small
	if small || r.ContentLength > l.Bytes {
		return bounds.ReadBody(r.Body, r.ContentLength, l.Bytes)
	}
	source := &deadlineReader{body: r.Body, control: http.NewResponseController(w)}
	defer source.control.SetReadDeadline(time.Time{})
	if r.ContentLength >= 0 {
		if !l.Pool.TryGrow(held, credential, r.ContentLength) {
			return nil, l.reject(w, r)
		}
		body := make([]byte, r.ContentLength)
		_, err := io.ReadFull(source, body)
		return body, err
	}
	body, err := io.ReadAll(l.reserving(source, credential, held))
	if errors.Is(err, memory.ErrExhausted) {
		held.Release()
		return nil, l.reject(w, r)
	}
	held.Shrink(int64(len(body)))
	return body, err
}

// deadlineReader fails unless each chunk arrives within stallTimeout, so that a stalled client frees its memory.
type deadlineReader struct {
	body      io.Reader
	control   *http.ResponseController
	chunkLeft int
}

func (s *deadlineReader) Read(p []byte) (int, error) {
	if s.chunkLeft <= 0 {
		s.chunkLeft = chunkSize
		_ = s.control.SetReadDeadline(time.Now().Add(stallTimeout)) // Read reports a dead connection
	}
	n, err := s.body.Read(p)
	s.chunkLeft -= n
	return n, err
}

// StreamBody returns the body of a request that may be of any length. A read fails if the client stalls, or when ctx
// ends. The handler must call done before it returns.
func StreamBody(ctx context.Context, w http.ResponseWriter, r *http.Request) (body io.Reader, done func()) {
	// Over HTTP/2 each deadline is a message to the connection's goroutine, so one is set only to interrupt.
	ctx, stalled := context.WithCancel(ctx)
	interrupted := make(chan struct{})
	stop := context.AfterFunc(ctx, func() {
		defer close(interrupted)
		_ = http.NewResponseController(w).SetReadDeadline(time.Now()) // Read reports a dead connection
	})
	stream := &bodyStream{body: r.Body, stall: time.AfterFunc(stallTimeout, stalled)}
	stream.stall.Stop()
	return stream, func() {
		if !stop() {
			<-interrupted
		}
		stalled()
	}
}

// bodyStream times only the waits for the client, since its reader may itself be held up for long.
type bodyStream struct {
	body  io.Reader
	stall *time.Timer
	// What is left of the current chunk, and of the time that it may take.
	chunkLeft int
	timeLeft  time.Duration
}

func (s *bodyStream) Read(p []byte) (int, error) {
	if s.chunkLeft <= 0 {
		s.chunkLeft, s.timeLeft = chunkSize, stallTimeout
	}
	start := time.Now()
	s.stall.Reset(s.timeLeft)
	n, err := s.body.Read(p)
	s.stall.Stop()
	s.chunkLeft -= n
	s.timeLeft -= time.Since(start)
	return n, err
}

// A client must read or send each chunk of a body within stallTimeout. There is no limit on the whole.
const (
	stallTimeout = time.Minute
	chunkSize    = 64 << 10
)

// Buffered bytes fit in net/http's own buffer, so such a write never waits.
const Buffered = 1 << 10

// A Coalescer writes p to w, and sends all the TLS records of that write in one system call.
type Coalescer = func(w io.Writer, p []byte) (int, error)

type coalescerKey struct{}

// WithCoalescer returns the context for a connection's requests, which lets Write use that connection's c.
func WithCoalescer(ctx context.Context, c Coalescer) context.Context {
	return context.WithValue(ctx, coalescerKey{}, c)
}

// Write writes parts however slowly the client reads, as long as it does.
func Write(w http.ResponseWriter, r *http.Request, parts ...[]byte) error {
	if len(parts) == 1 && len(parts[0]) <= Buffered {
		_, err := w.Write(parts[0])
		return err
	}
	return write(w, r, false, parts...)
}

// Size is the length of all parts together.
func Size(parts [][]byte) (size int) {
	for _, part := range parts {
		size += len(part)
	}
	return size
}

// StartStream sets the headers of a response whose parts no proxy should hold back.
func StartStream(w http.ResponseWriter, contentType string) {
	header := w.Header()
	header.Set("Content-Type", contentType)
	header.Set("Cache-Control", "no-store, no-transform")
	header.Set("X-Accel-Buffering", "no")
}

// Flush writes parts, as Write does, and sends them at once.
func Flush(w http.ResponseWriter, r *http.Request, parts ...[]byte) error {
	return write(w, r, true, parts...)
}

func write(w http.ResponseWriter, r *http.Request, flush bool, parts ...[]byte) error {
	send := io.Writer.Write
	if c, ok := r.Context().Value(coalescerKey{}).(Coalescer); ok && r.ProtoMajor == 1 { // HTTP/2 shares its connection
		send = c
	}
	control := http.NewResponseController(w)
	// Over HTTP/2 a deadline fires even when nothing is being written.
	defer control.SetWriteDeadline(time.Time{})
	for _, data := range parts {
		for len(data) > 0 {
			_ = control.SetWriteDeadline(time.Now().Add(stallTimeout)) // Write reports a dead connection
			n, err := send(w, data[:min(len(data), chunkSize)])
			if err != nil {
				return err
			}
			data = data[n:]
		}
	}
	if flush {
		return control.Flush()
	}
	return nil
}
