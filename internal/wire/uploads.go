package wire

import (
	"context"
	"encoding/binary"
	"io"
	"slices"

	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
)

// The tools that begin a transfer.
const (
	PublishTool = "file_publish"
	UploadTool  = "file_upload"
)

// MetaCopy is the key of _meta that marks the two calls of a copy. PublishTool learns from it that the broker
// itself will read the file, once. Its value there is a text that is the same for each try of the copy.
const MetaCopy = "nexusd/copy"

// The targets of the POST requests to RuntimeServer that belong to FeatureUploads. Each takes a FileRequest.
const (
	FilesPath = "/files/"
	// UploadStatusPath changes nothing. It answers with an UploadState, as do the next two.
	UploadStatusPath = FilesPath + "status"
	// UploadOpenPath discards what follows Offset, and gives the upload to a new Writer.
	UploadOpenPath = FilesPath + "open"
	// UploadCommitPath verifies what the Writer has sent, and puts it in place.
	UploadCommitPath = FilesPath + "commit"
	// DiscardPath removes an upload with its part, or a snapshot.
	DiscardPath = FilesPath + "discard"
)

const (
	// UploadIDSize is the length of an upload's id, in hex digits.
	UploadIDSize = 32
	// Unknown is the Size of a file that has no stated one, and the Offset that means wherever the part ends.
	Unknown = -1
)

// FileRequest is the body of a request under FilesPath.
type FileRequest struct {
	ID     string `json:"id"`
	Offset int64  `json:"offset,omitempty"`
	Size   int64  `json:"size,omitempty"`
	Writer uint64 `json:"writer,omitempty"`
	// SHA256 is that of the bytes as the broker received them, if it was given a HashState.
	SHA256 string `json:"sha256,omitempty"`
}

// UploadState is how far an upload has come.
type UploadState struct {
	Received int64  `json:"received"`
	Writer   uint64 `json:"writer,omitempty"`
	// HashState is the marshalled SHA-256 of what was received, for the broker to continue.
	// It is absent if the node already knows what the sum must be.
	HashState []byte `json:"hash_state,omitempty"`
	// Stored is set once the file is in place.
	Stored *Stored `json:"stored,omitempty"`
}

// Stored describes a file or a folder that has been put in place.
type Stored struct {
	Path string `json:"path"`
	// Size is that of all of a folder's files.
	Size    int64   `json:"size_bytes"`
	SHA256  string  `json:"sha256,omitempty"`
	Files   int     `json:"files,omitempty"`
	Folders int     `json:"folders,omitempty"`
	LeftOut LeftOut `json:"left_out,omitzero"`
}

// FileWrite names a position in an upload. The node takes writes only from the upload's latest Writer,
// so a chunk that was delayed on a lost link cannot land in a later attempt.
type FileWrite struct {
	ID     string
	Writer uint64
	Offset int64
}

const writeFixedSize = 8 + 8 + UploadIDSize

// ServeWrites answers the writes on a writes stream, in order, until it fails.
// store must not keep its buffer. ctx has the logger.
func ServeWrites(ctx context.Context, stream io.ReadWriter, store func(FileWrite, []byte) error) error {
	for {
		var h header
		if err := h.read(stream); err != nil {
			return err
		}
		length := int(h.length())
		if h.kind() != kindWrite || length < writeFixedSize || length > writeFixedSize+MaxChunk {
			return violation("frame kind %d of %d bytes on the writes stream", h.kind(), h.length())
		}
		buffer := buffers.Get().(*[]byte)
		*buffer = slices.Grow(*buffer, length)[:length]
		err := serveWrite(ctx, stream, h.id(), *buffer, store)
		putBuffer(buffer)
		if err != nil {
			return err
		}
	}
}

func serveWrite(
	ctx context.Context, stream io.ReadWriter, id uint64, payload []byte, store func(FileWrite, []byte) error,
) error {
	if _, err := io.ReadFull(stream, payload); err != nil {
		return err
	}
	write := FileWrite{
		Writer: binary.BigEndian.Uint64(payload), Offset: int64(binary.BigEndian.Uint64(payload[8:])),
		ID: string(payload[16:writeFixedSize]),
	}
	if write.Offset < 0 {
		return violation("a write before the start of its file")
	}
	answer := Frame{Kind: kindChunk, ID: id}
	if err := fault.Contain(ctx, func() error { return store(write, payload[writeFixedSize:]) }); err != nil {
		answer = Frame{KindFailure, id, mcp.Encode(fault.Public(ctx, err))}
	}
	_, err := stream.Write(appendFrame(payload[:0], answer.Kind, id, answer.Payload))
	return err
}

// Write sends data, of at most MaxChunk bytes, and returns when the node has stored it. It never touches data after
// it has returned. A FileClient is for either reads or writes.
func (c *FileClient) Write(ctx context.Context, write FileWrite, data []byte) error {
	select {
	case c.writeTurn <- struct{}{}:
	case <-ctx.Done():
		return ctx.Err()
	}
	id, request := c.expect(nil)
	if request != nil {
		frame := buffers.Get().(*[]byte)
		*frame = appendHeader(*frame, kindWrite, id, writeFixedSize+len(data))
		*frame = binary.BigEndian.AppendUint64(*frame, write.Writer)
		*frame = binary.BigEndian.AppendUint64(*frame, uint64(write.Offset))
		*frame = append(append(*frame, write.ID[:UploadIDSize]...), data...)
		if _, err := c.out.stream.Write(*frame); err != nil {
			c.conn.Close(err)
		}
		putBuffer(frame)
	}
	<-c.writeTurn
	return c.await(ctx, id, request)
}
