package wire

import (
	"encoding/binary"
	"io"
)

// inbox reads frames from a stream, and joins those that come in pieces.
type inbox struct {
	stream  io.Reader
	limit   int64 // the largest payload
	header  header
	partial map[uint64]*Frame // each payload's capacity is its announced size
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
			delete(in.partial, id)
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
		in.partial = map[uint64]*Frame{}
	}
	in.partial[id] = &Frame{Kind(announcement[0]), id, make([]byte, 0, size)}
	return nil
}

// extend reads one piece, and returns the frame if that completed it.
func (in *inbox) extend(id uint64, length int) (Frame, error) {
	frame := in.partial[id]
	if frame == nil || length > cap(frame.Payload)-len(frame.Payload) {
		return Frame{}, violation("an unexpected piece of frame %d", id)
	}
	start := len(frame.Payload)
	frame.Payload = frame.Payload[:start+length]
	if _, err := io.ReadFull(in.stream, frame.Payload[start:]); err != nil {
		return Frame{}, err
	}
	if len(frame.Payload) < cap(frame.Payload) {
		return Frame{}, nil
	}
	delete(in.partial, id)
	return *frame, nil
}
