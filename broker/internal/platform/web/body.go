package web

import (
	"bytes"
	"errors"
	"io"
	"net/http"
	"time"

	"github.com/nexusd/nexusd/broker/internal/platform/memory"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
)

var (
	errNoRoom = fault.New(fault.RateLimited,
		"The broker holds as many large requests as this credential may have. Nothing was run; try again shortly.")
	errCutForRoom = fault.New(fault.RateLimited,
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

// Admit fills room for a body that its reader will keep. One of unknown length, which is often
// small or a stream, takes room as it is read, and cut is called if there is none.
func (l BodyLimits) Admit(
	w http.ResponseWriter, r *http.Request, credential string, room *memory.Reservation, cut func(error),
) error {
	if r.ContentLength < 0 {
		reserving := memory.Reserving(r.Body, l.Bytes, l.reserver(credential, room))
		r.Body = &growingBody{Closer: r.Body, source: reserving, room: room, cut: cut}
		return nil
	}
	if !l.Pool.TryGrow(room, credential, min(r.ContentLength, l.Bytes)) {
		return l.turnAway(w, r)
	}
	return nil
}

func (l BodyLimits) reserver(credential string, room *memory.Reservation) func(int64) bool {
	return func(size int64) bool { return l.Pool.TryGrow(room, credential, size) }
}

// growingBody is a body whose room grows as it is read.
type growingBody struct {
	io.Closer
	source io.Reader
	room   *memory.Reservation
	cut    func(error)
	read   int64
}

func (b *growingBody) Read(p []byte) (int, error) {
	n, err := b.source.Read(p)
	b.read += int64(n)
	if errors.Is(err, memory.ErrExhausted) {
		b.cut(errCutForRoom)
		return 0, errCutForRoom
	}
	if err != nil {
		b.room.Shrink(b.read)
	}
	return n, err
}

// turnAway takes the body first, since many clients read no answer before they have sent it all.
func (l BodyLimits) turnAway(w http.ResponseWriter, r *http.Request) error {
	if r.ProtoMajor == 1 && r.Header.Get("Expect") == "" {
		body := steadily(w, r.Body)
		defer body.end()
		_, _ = io.CopyN(io.Discard, body, l.Bytes) // the refusal stands
	}
	return errNoRoom
}

// Read returns the request's body, or says which limit it breaks. The caller must
// release room when it has answered, whatever the error.
func (l BodyLimits) Read(
	w http.ResponseWriter, r *http.Request, credential string, room *memory.Reservation,
) ([]byte, error) {
	body, err := l.read(w, r, credential, room)
	switch {
	case errors.Is(err, errNoRoom):
		return nil, err
	case errors.Is(err, mcp.ErrTooLarge):
		return nil, fault.New(fault.RequestTooLarge,
			"The request is over the limit of %d bytes. Nothing was run.", l.Bytes)
	case err != nil:
		return nil, fault.New(fault.InvalidArgument, "The request's body did not arrive whole. Nothing was run.")
	}
	r.ContentLength = 0 // nothing is left
	// Windows tools put a byte order mark before the JSON files that they save.
	data := bytes.TrimPrefix(body, []byte("\ufeff"))
	if mcp.DeeperThan(data, l.Depth) {
		return nil, fault.New(fault.InvalidArgument,
			"The request's JSON is nested deeper than the limit of %d levels. Nothing was run.", l.Depth)
	}
	return data, nil
}

func (l BodyLimits) read(
	w http.ResponseWriter, r *http.Request, credential string, room *memory.Reservation,
) ([]byte, error) {
	if l.Bytes <= memory.Small || r.ContentLength > l.Bytes || r.ContentLength >= 0 && r.ContentLength <= memory.Small {
		return mcp.ReadBody(r.Body, r.ContentLength, l.Bytes)
	}
	source := steadily(w, r.Body)
	defer source.end()
	reserve := l.reserver(credential, room)
	if r.ContentLength >= 0 {
		if !reserve(r.ContentLength) {
			return nil, l.turnAway(w, r)
		}
		body := make([]byte, r.ContentLength)
		_, err := io.ReadFull(source, body)
		return body, err
	}
	body, err := io.ReadAll(memory.Reserving(source, l.Bytes, reserve))
	if errors.Is(err, memory.ErrExhausted) {
		room.Release()
		return nil, l.turnAway(w, r)
	}
	room.Shrink(int64(len(body)))
	return body, err
}

// steadyReader fails unless each step of a body comes within stallTimeout, so that a client that has gone quiet frees
// its room.
type steadyReader struct {
	body    io.Reader
	control *http.ResponseController
	due     int
}

func steadily(w http.ResponseWriter, body io.Reader) *steadyReader {
	return &steadyReader{body: body, control: http.NewResponseController(w)}
}

func (s *steadyReader) Read(p []byte) (int, error) {
	if s.due <= 0 {
		s.due = step
		_ = s.control.SetReadDeadline(time.Now().Add(stallTimeout)) // Read reports a dead connection
	}
	n, err := s.body.Read(p)
	s.due -= n
	return n, err
}

func (s *steadyReader) end() {
	_ = s.control.SetReadDeadline(time.Time{}) // likewise
}
