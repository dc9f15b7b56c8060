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
	// Admit decides, at its start, whether a frame is received or skipped.
	Admit(kind Kind, id uint64, size int64) bool
	// Ended is called when a frame that was admitted is whole, or was withdrawn.
	Ended(id uint64)
}

// partialFrame is a frame of which left bytes are still to come. One that is skipped has no Payload.
type partialFrame struct {
	Frame
	left    int64
	section inboundSection
}

func (in *inbox) receive() (Frame, error) {
	for {
		if frame, err := in.next(); err != nil || frame.Kind != 0 {
			return frame, err
		}
	}
}

// next reads one header and what follows it. It returns the zero Frame unless that completed a frame.
func (in *inbox) next() (Frame, error) {
	if err := in.header.read(in.stream); err != nil {
		return Frame{}, err
	}
	kind, id, length := in.header.kind(), in.header.id(), in.header.length()
	switch {
	case length > min(pieceSize, in.limit):
		return Frame{}, violation("a frame of %d bytes", length)
	case kind.invalid():
		return Frame{}, violation("unknown frame kind %d", kind)
	case kind.skipped():
		return Frame{}, skip(in.stream, length)
	case kind == kindPiece:
		return in.extend(id, length)
	}
	payload := make([]byte, length)
	if _, err := io.ReadFull(in.stream, payload); err != nil {
		return Frame{}, err
	}
	switch kind {
	case kindBegin:
		return Frame{}, in.begin(id, payload)
	case kindSection:
		return Frame{}, in.beginSection(id, payload)
	case kindAbort:
		in.end(id)
		return Frame{}, nil
	}
	return Frame{kind, id, payload}, nil
}

func (in *inbox) begin(id uint64, announcement []byte) error {
	if len(announcement) != 5 || len(in.partial) == maxTransfers || in.partial[id] != nil {
		return violation("an unexpected start of frame %d", id)
	}
	kind, size := Kind(announcement[0]), int64(binary.BigEndian.Uint32(announcement[1:]))
	if kind.invalid() {
		return violation("unknown frame kind %d", kind)
	}
	if size > in.limit && !kind.skipped() {
		return violation("a payload of %d bytes, over the limit of %d", size, in.limit)
	}
	if in.partial == nil {
		in.partial = map[uint64]*partialFrame{}
	}
	frame := &partialFrame{Frame: Frame{Kind: kind, ID: id}, left: size}
	if !kind.skipped() && (in.admit == nil || in.admit.Admit(kind, id, size)) {
		frame.Payload = make([]byte, size)
	}
	in.partial[id] = frame
	return nil
}

// extend reads one piece, and returns the frame if that completed it.
func (in *inbox) extend(id uint64, length int64) (Frame, error) {
	frame := in.partial[id]
	if frame == nil || length > frame.left-frame.section.leftAfter {
		return Frame{}, violation("an unexpected piece of frame %d", id)
	}
	var err error
	if frame.Payload == nil {
		err = skip(in.stream, length)
	} else {
		_, err = io.ReadFull(in.stream, frame.Payload[int64(len(frame.Payload))-frame.left:][:length])
	}
	in.pieces.Add(length)
	frame.left -= length
	if err == nil {
		err = in.endSection(frame)
	}
	if err != nil || frame.left > 0 {
		return Frame{}, err
	}
	in.end(id)
	if frame.Payload == nil {
		return Frame{}, nil
	}
	return frame.Frame, nil
}

func (in *inbox) end(id uint64) {
	if frame := in.partial[id]; frame != nil && frame.Payload != nil && in.admit != nil {
		in.admit.Ended(id)
	}
	delete(in.partial, id)
}
