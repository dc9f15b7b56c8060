package wire

import (
	"context"
	"encoding/binary"
	"errors"
	"io"
	"slices"
	"sync"

	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
)

const (
	// MaxChunk is the most that one read or write may move.
	MaxChunk = 256 << 10
	// MinChunk is the unit in which reads cost the node least.
	MinChunk = 16 << 10
)

// ErrLinkLost reports a read or a write whose link ended first. It is safe to repeat.
var ErrLinkLost = errors.New("the link was lost")

// FileRead names a position in a published file.
type FileRead struct {
	ID     string
	Size   int64 // of the whole file, as the reader knows it
	Offset int64
}

const readFixedSize = 8 + 8 + 4

func (r FileRead) encode(length int) []byte {
	out := binary.BigEndian.AppendUint64(make([]byte, 0, readFixedSize+len(r.ID)), uint64(r.Size))
	out = binary.BigEndian.AppendUint64(out, uint64(r.Offset))
	return append(binary.BigEndian.AppendUint32(out, uint32(length)), r.ID...)
}

func decodeRead(f Frame) (read FileRead, length int, err error) {
	if f.Kind != kindRead || len(f.Payload) < readFixedSize {
		return read, 0, violation("frame kind %d on the files stream", f.Kind)
	}
	read.Size = int64(binary.BigEndian.Uint64(f.Payload))
	read.Offset = int64(binary.BigEndian.Uint64(f.Payload[8:]))
	read.ID = string(f.Payload[readFixedSize:])
	asked := int64(binary.BigEndian.Uint32(f.Payload[16:]))
	if asked > MaxChunk || read.Size < 0 || read.Offset < 0 || read.Offset > read.Size-asked {
		return read, 0, violation("a read outside its file")
	}
	return read, int(asked), nil
}

// ServeFiles answers the reads on a files stream, in order, until it fails.
// fill must fill its whole buffer or return an error. ctx has the logger.
func ServeFiles(ctx context.Context, stream io.ReadWriter, fill func(FileRead, []byte) error) error {
	in := inbox{stream: stream, limit: pieceSize}
	for {
		frame, err := in.receive()
		if err != nil {
			return err
		}
		read, length, err := decodeRead(frame)
		if err != nil {
			return err
		}
		buffer := buffers.Get().(*[]byte)
		*buffer = slices.Grow(appendHeader(*buffer, kindChunk, frame.ID, length), length)[:headerSize+length]
		if err := fill(read, (*buffer)[headerSize:]); err != nil {
			*buffer = appendFrame((*buffer)[:0], KindFailure, frame.ID, mcp.Encode(fault.Public(ctx, err)))
		}
		_, err = stream.Write(*buffer)
		putBuffer(buffer)
		if err != nil {
			return err
		}
	}
}

// FileClient sends reads on a link's files stream, or writes on its writes stream.
// Each chunk that is read lands in a buffer that already waits for it, so a slow consumer never holds up the stream.
type FileClient struct {
	conn   *Conn
	stream io.Reader
	out    outbox
	// writeTurn is held by the one write that is being sent.
	writeTurn chan struct{}

	mu      sync.Mutex
	lastID  uint64
	waiting map[uint64]*fileRequest // nil once the stream has failed
}

type fileRequest struct {
	buffer []byte
	done   chan error
}

// NewFileClient wraps a stream of conn. Its owner must call Run.
func NewFileClient(conn *Conn, stream io.ReadWriter) *FileClient {
	return &FileClient{
		conn: conn, stream: stream, out: outbox{stream: stream, fail: conn.Close}, waiting: map[uint64]*fileRequest{},
		writeTurn: make(chan struct{}, 1),
	}
}

// Read fills buffer, which holds at most MaxChunk bytes. It never touches the buffer after it has returned.
func (c *FileClient) Read(ctx context.Context, read FileRead, buffer []byte) error {
	id, request := c.expect(buffer)
	if request != nil {
		c.out.Send(Frame{kindRead, id, read.encode(len(buffer))})
	}
	return c.await(ctx, id, request)
}

// expect registers a request whose answer fills buffer. It returns nil if the stream has failed.
func (c *FileClient) expect(buffer []byte) (uint64, *fileRequest) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.waiting == nil {
		return 0, nil
	}
	c.lastID++
	c.waiting[c.lastID] = &fileRequest{buffer, make(chan error, 1)}
	return c.lastID, c.waiting[c.lastID]
}

func (c *FileClient) await(ctx context.Context, id uint64, request *fileRequest) error {
	if request == nil {
		return ErrLinkLost
	}
	select {
	case err := <-request.done:
		return err
	case <-ctx.Done():
		if c.claim(id) == nil {
			<-request.done // Run is writing into the buffer
		}
		return ctx.Err()
	}
}

func (c *FileClient) claim(id uint64) *fileRequest {
	c.mu.Lock()
	defer c.mu.Unlock()
	request := c.waiting[id]
	delete(c.waiting, id)
	return request
}

// Run delivers chunks until the link ends. ctx has the logger.
func (c *FileClient) Run(ctx context.Context) {
	var err error
	for err == nil {
		err = fault.Contain(ctx, c.deliver)
	}
	c.conn.Close(err) // first, so that a read that is repeated does not come here again
	c.mu.Lock()
	for _, request := range c.waiting {
		request.done <- ErrLinkLost
	}
	c.waiting = nil
	c.mu.Unlock()
	c.out.stopWriting()
}

func (c *FileClient) deliver() (err error) {
	var h header
	if err := h.read(c.stream); err != nil {
		return err
	}
	if h.length() > MaxChunk {
		return violation("a chunk of %d bytes", h.length())
	}
	if h.kind().skipped() {
		return skip(c.stream, h.length())
	}
	request := c.claim(h.id())
	if request == nil {
		return skip(c.stream, h.length())
	}
	outcome := ErrLinkLost
	defer func() { request.done <- outcome }()
	switch {
	case h.kind() == kindChunk && h.length() == int64(len(request.buffer)):
		_, err = io.ReadFull(c.stream, request.buffer)
		outcome = nil
	case h.kind() == KindFailure:
		payload := make([]byte, h.length())
		_, err = io.ReadFull(c.stream, payload)
		outcome = DecodeFailure(Frame{Payload: payload})
	default:
		// Final for this read: on a new link it would only happen again.
		outcome = violation("a chunk of the wrong kind or size")
		return ErrProtocol
	}
	if err != nil {
		outcome = ErrLinkLost
	}
	return err
}
