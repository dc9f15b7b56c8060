package wire

import (
	"encoding/binary"
	"io"
	"sync/atomic"
)

// inbox reads frames from a stream, and joins those that come in pieces.
type inbox struct {
	stream  io.Reader
	limit   int64 // the largest payload
	header  header
	admit   Admitter // nil takes all
	partial map[uint64]*partialFrame
	pieces  atomic.Int64 // the bytes of all so far
}

// Admitter accounts for the memory of frames that come in pieces.
type Admitter interface {
	// Admit decides, at its start, whether a frame is received or passed over.
	Admit(kind Kind, id uint64, size int64) bool
	// Ended is called when a frame that was admitted is whole, or was withdrawn.
	Ended(id uint64)
}

// arrival is a frame of which left bytes are still to come. One that is passed over has no Payload.
type partialFrame struct {
	Frame
	left int
}

func (in *inbox) receive() (Frame, error) {
	for {
		if err := in.header.read(in.stream); err != nil {
			return Frame{}, err
		}
		kind, id, length := in.header.kind(), in.header.id(), in.header.length()
		if length > min(pieceSize, in.limit) {
			return Frame{}, violation("a frame of %d bytes", length)
		}
		if kind == kindPiece {
			whole, err := in.extend(id, int(length))
			if err != nil || whole.Payload != nil {
				return whole, err
			}
			continue
		}
		payload := make([]byte, length)
		if _, err := io.ReadFull(in.stream, payload); err != nil {
			return Frame{}, err
		}
		switch kind {
		case kindBegin:
			if err := in.begin(id, payload); err != nil {
				return Frame{}, err
			}
		case kindAbort:
			in.end(id)
		default:
			return Frame{kind, id, payload}, nil
		}
	}
}

func (in *inbox) begin(id uint64, announcement []byte) error {
	if len(announcement) != 5 || len(in.partial) == maxTransfers || in.partial[id] != nil {
		return violation("an unexpected start of frame %d", id)
	}
	size := int64(binary.BigEndian.Uint32(announcement[1:]))
	if size > in.limit {
		return violation("a payload of %d bytes, over the limit of %d", size, in.limit)
	}
	if in.partial == nil {
		in.partial = map[uint64]*partialFrame{}
	}
	frame := &partialFrame{Frame{Kind: Kind(announcement[0]), ID: id}, int(size)}
	if in.admit == nil || in.admit.Admit(frame.Kind, id, size) {
		frame.Payload = make([]byte, size)
	}
	in.partial[id] = frame
	return nil
}

// extend reads one piece, and returns the frame if that completed it.
func (in *inbox) extend(id uint64, length int) (Frame, error) {
	frame := in.partial[id]
	if frame == nil || length > frame.left {
		return Frame{}, violation("an unexpected piece of frame %d", id)
	}
	var err error
	if frame.Payload == nil {
		_, err = io.CopyN(io.Discard, in.stream, int64(length))
	} else {
		_, err = io.ReadFull(in.stream, frame.Payload[len(frame.Payload)-frame.left:][:length])
	}
	in.pieces.Add(int64(length))
	frame.left -= length
	if err != nil || frame.left > 0 {
		return Frame{}, err
	}
	in.end(id)
	return frame.Frame, nil
}

func (in *inbox) end(id uint64) {
	if frame := in.partial[id]; frame != nil && frame.Payload != nil && in.admit != nil {
		in.admit.Ended(id)
	}
	delete(in.partial, id)
}
