package wire

import (
	"bytes"
	"encoding/binary"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/klauspost/compress/zstd"
)

// A large frame is compressed in sections. Each is a zstd frame of its own, so no state lasts from one to the next:
// callers never share a window, and a link holds no encoder or decoder.
const (
	// maxSection takes a few milliseconds to compress, and one to inflate. Shorter sections shrink less.
	maxSection = 1 << 20
	// firstSection is short, so that the path has something to carry while the next is compressed.
	firstSection = 128 << 10
)

// The sender's budget: it spends no more time compressing than it has lately waited for a slow path.
const (
	// fastRate, in bytes a second, is the least at which a path is never worth compressing for.
	fastRate = 50e6
	// maxDebt keeps a fast link from compressing after a short stall, and maxCredit ends it soon on one that recovers.
	maxDebt, maxCredit = 20 * time.Millisecond, 250 * time.Millisecond
	// The kernel takes a few hundred KiB at once on any path. So one with a round trip of farRoundTrip, which may well
	// be slow, gets trialCredit at each heartbeat.
	farRoundTrip, trialCredit = 5 * time.Millisecond, 10 * time.Millisecond
	// drainPing marks the id of a ping that follows a compressed frame, to time what was still queued on the path.
	drainPing = 1 << 63
)

var (
	// encoderSlots bounds the encoders, of 5 MiB each, and leaves half of the cores to calls.
	encoderSlots = make(chan struct{}, max(1, runtime.GOMAXPROCS(0)/2))
	encoders     = sync.Pool{New: func() any {
		// This is the fastest level that beats gzip. The next shrinks JSON by 5% more, at a tenth of the speed.
		encoder, _ := zstd.NewWriter(nil, zstd.WithEncoderLevel(zstd.SpeedBetterCompression), // the options are valid
			zstd.WithEncoderConcurrency(1), zstd.WithWindowSize(maxSection), zstd.WithLowerEncoderMem(true),
			zstd.WithEncoderCRC(false), zstd.WithAllLitEntropyCompression(true))
		return encoder
	}}
	decoders = sync.Pool{New: func() any {
		decoder, _ := zstd.NewReader(nil, zstd.WithDecoderConcurrency(1), // likewise
			zstd.WithDecoderMaxMemory(maxSection), zstd.WithDecodeAllCapLimit(true))
		return decoder
	}}
	// drainClock is the zero of the drain pings' ids.
	drainClock = time.Now()
)

// compressor is the part of an outbox that compresses.
type compressor struct {
	enabled atomic.Bool
	credit  atomic.Int64 // a Duration

	// The rest is the writer's.
	due       *queuedFrame // the transfer that waits for compressSection
	hasPieces bool         // the last batch has
}

// section is the state of a transfer that is, or has been, compressed.
type section struct {
	// packed is what is left to send of a compressed section.
	packed []byte
	// unannounced is the plain size of that section, until it is on its way.
	unannounced int
	// plainUntil is the end of a section that did not shrink.
	plainUntil int
	everPacked bool
}

func (c *compressor) changeCredit(change func(time.Duration) time.Duration) {
	for {
		old := c.credit.Load()
		if c.credit.CompareAndSwap(old, int64(min(max(change(time.Duration(old)), -maxDebt), maxCredit))) {
			return
		}
	}
}

func (c *compressor) earn(d time.Duration) {
	c.changeCredit(func(credit time.Duration) time.Duration { return credit + d })
}

// noteRoundTrip takes that of a heartbeat.
func (c *compressor) noteRoundTrip(roundTrip time.Duration) {
	if roundTrip >= farRoundTrip {
		c.changeCredit(func(credit time.Duration) time.Duration { return max(credit, trialCredit) })
	}
}

// noteDrained takes the id of a drain ping that was answered, and the path's usual round trip.
func (c *compressor) noteDrained(id uint64, roundTrip time.Duration) {
	c.earn(min(max(time.Since(drainClock)-time.Duration(id&^drainPing)-roundTrip, 0), maxCredit))
}

// appendPiece adds a transfer's next piece to a batch, unless that is to be compressed first.
func (c *compressor) appendPiece(batch []byte, t *queuedFrame) []byte {
	if len(t.packed) == 0 && t.sent >= t.plainUntil && c.enabled.Load() && c.credit.Load() > 0 {
		// One section is compressed between two batches, so that small frames wait no longer than that takes.
		if c.due == nil {
			c.due = t
		}
		return batch
	}
	c.hasPieces = true
	if t.sent == 0 {
		batch = appendFrame(batch, kindBegin, t.ID, t.announcement())
	}
	if t.unannounced > 0 {
		batch = appendHeader(batch, kindSection, t.ID, 8)
		batch = binary.BigEndian.AppendUint32(batch, uint32(t.unannounced))
		batch = binary.BigEndian.AppendUint32(batch, uint32(len(t.packed)))
		t.sent, t.unannounced = t.sent+t.unannounced, 0
	}
	var piece []byte
	if len(t.packed) > 0 {
		piece = t.packed[:min(pieceSize, len(t.packed))]
		t.packed = t.packed[len(piece):]
	} else {
		piece = t.Payload[t.sent:min(t.sent+pieceSize, len(t.Payload))]
		t.sent += len(piece)
	}
	batch = appendFrame(batch, kindPiece, t.ID, piece)
	if t.everPacked && t.finished() {
		batch = appendFrame(batch, kindPing, drainPing|uint64(time.Since(drainClock)), nil)
	}
	return batch
}

func (t *queuedFrame) finished() bool { return t.sent == len(t.Payload) && len(t.packed) == 0 }

// writeBatch writes a batch, and then compresses the section that is due. The writer calls it without the lock.
func (o *outbox) writeBatch(batch []byte) (err error) {
	c := &o.compressor
	switch {
	case c.hasPieces:
		c.hasPieces = false
		start := time.Now()
		_, err = o.stream.Write(batch)
		c.earn(time.Since(start) - time.Duration(len(batch))*time.Second/fastRate)
	case len(batch) > 0:
		_, err = o.stream.Write(batch)
	}
	if t := c.due; t != nil && err == nil {
		c.due = nil
		start := time.Now()
		t.compressSection()
		c.earn(-time.Since(start))
	}
	return err
}

func (t *queuedFrame) compressSection() {
	size := maxSection
	if t.sent == 0 {
		size = firstSection
	}
	plain := t.Payload[t.sent:min(t.sent+size, len(t.Payload))]
	select {
	case encoderSlots <- struct{}{}:
		defer func() { <-encoderSlots }()
	default: // other links have them all; this one's small frames must not wait for that
		t.plainUntil = t.sent + 1
		return
	}
	encoder := encoders.Get().(*zstd.Encoder)
	defer encoders.Put(encoder)
	packed := encoder.EncodeAll(plain, make([]byte, 0, len(plain)/4))
	if len(packed) > len(plain)*7/8 {
		t.plainUntil = t.sent + len(plain)
		return
	}
	t.packed, t.unannounced, t.everPacked = packed, len(plain), true
}

// inboundSection is a compressed section that is arriving. Its bytes gather at the end of its own place in the
// payload, so a slow sender holds no memory beyond what was admitted.
type inboundSection struct {
	plain, packed int64 // its sizes, or zero
	leftAfter     int64 // what follows it in the frame
}

func (in *inbox) beginSection(id uint64, sizes []byte) error {
	frame := in.partial[id]
	takesLarge := in.limit > pieceSize // not before a peer has authenticated, which keeps strangers from the decoder
	if !takesLarge || frame == nil || frame.section.plain > 0 || len(sizes) != 8 {
		return violation("an unexpected compressed section of frame %d", id)
	}
	plain, packed := int64(binary.BigEndian.Uint32(sizes)), int64(binary.BigEndian.Uint32(sizes[4:]))
	if packed == 0 || packed >= plain || plain > min(frame.left, maxSection) {
		return violation("a section of %d bytes, compressed to %d, with %d left of frame %d", plain, packed,
			frame.left, id)
	}
	frame.section = inboundSection{plain, packed, frame.left - plain}
	frame.left -= plain - packed
	return nil
}

// endSection inflates a frame's section, if its last piece has just arrived.
func (in *inbox) endSection(frame *partialFrame) error {
	s := frame.section
	if s.plain == 0 || frame.left > s.leftAfter {
		return nil
	}
	frame.section = inboundSection{}
	in.pieces.Add(s.plain - s.packed)
	if frame.Payload == nil {
		return nil
	}
	end := int64(len(frame.Payload)) - s.leftAfter
	place := frame.Payload[end-s.plain : end : end]
	decoder := decoders.Get().(*zstd.Decoder)
	defer decoders.Put(decoder)
	plain, err := decoder.DecodeAll(bytes.Clone(place[s.plain-s.packed:]), place[:0]) // it stops at the capacity
	if err != nil {
		return violation("a section of frame %d does not inflate to %d bytes: %v", frame.ID, s.plain, err)
	}
	if len(plain) != len(place) {
		return violation("a section of frame %d inflates to %d bytes in place of %d", frame.ID, len(plain), s.plain)
	}
	copy(place, plain) // the library need not have decoded in place
	return nil
}
