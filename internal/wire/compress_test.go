package wire

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/klauspost/compress/zstd"
)

// watchedStream counts what is written, and calls before with the size of each write.
type watchedStream struct {
	io.Writer
	before  func(size int)
	written atomic.Int64
}

func (w *watchedStream) Write(p []byte) (int, error) {
	w.before(len(p))
	w.written.Add(int64(len(p)))
	return w.Writer.Write(p)
}

func watch(out *outbox, before func(size int)) *watchedStream {
	watched := &watchedStream{Writer: out.stream, before: before}
	out.stream = watched
	return watched
}

// records shrink to about a quarter.
func records(random *rand.Rand, size int) (text []byte) {
	for len(text) < size {
		text = fmt.Appendf(text, `{"id":%d,"state":"open","score":%d},`, random.IntN(1e9), random.IntN(1e3))
	}
	return text[:size]
}

func noise(size int) []byte {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	return data
}

// ledger refuses each frame whose id is in refused, once, and has the sizes of those that are admitted and open.
type ledger struct {
	refused map[uint64]bool
	open    map[uint64]int64
	ended   map[uint64]int64
	resend  func(id uint64)
}

func (l *ledger) Admit(_ Kind, id uint64, size int64) bool {
	if l.refused[id] {
		delete(l.refused, id)
		l.resend(id)
		return false
	}
	l.open[id] = size
	return true
}

func (l *ledger) Ended(id uint64) {
	l.ended[id] = l.open[id]
	delete(l.open, id)
}

func TestFramesArriveWholeWhicheverPartsAreCompressedHeldOrSentAgain(t *testing.T) {
	const size = firstSection + maxSection + 2*pieceSize
	text, zeros := records(rand.New(rand.NewPCG(1, 1)), size), make([]byte, size)
	sources := [][]byte{text, noise(size), zeros, slices.Concat(noise(firstSection+9), text)}
	var plain, written int64
	for seed := range uint64(6) {
		random, moods := rand.New(rand.NewPCG(seed, 0)), rand.New(rand.NewPCG(seed, 1))
		out, in := pipe(t)
		out.compressor.enabled.Store(true)
		out.compressor.earn(maxCredit)
		stream := watch(out, func(int) {
			out.compressor.credit.Store(int64([]time.Duration{maxCredit, maxCredit, -maxDebt}[moods.IntN(3)]))
		})
		sent := map[uint64][]byte{}
		send := func(id uint64) {
			out.Abort(id)
			out.SendFor(fmt.Sprint(id%3), Frame{KindResult, id, sent[id]})
		}
		memory := &ledger{map[uint64]bool{}, map[uint64]int64{}, map[uint64]int64{}, send}
		in.admit = memory
		for id := uint64(1); id <= 8; id++ {
			length := []int{pieceSize + 1, firstSection, firstSection + 1, pieceSize + 1 + random.IntN(firstSection*3)}
			sent[id] = sources[random.IntN(len(sources))][:length[random.IntN(len(length))]]
			if id == 1 {
				sent[id] = sources[seed%4]
			}
			memory.refused[id] = random.IntN(3) == 0
			plain += int64(len(sent[id]))
			send(id)
		}
		for manyPieces := !bytes.Equal(sent[1], zeros); len(sent) > 0; {
			frame, err := in.receive()
			if frame.Kind == kindPing {
				continue
			}
			want, expected := sent[frame.ID]
			if err != nil || !expected || !bytes.Equal(frame.Payload, want) {
				t.Fatalf("seed %d: frame %d is wrong: %v", seed, frame.ID, err)
			}
			if admitted := memory.ended[frame.ID]; admitted != int64(cap(frame.Payload)) {
				t.Fatalf("seed %d: %d bytes were admitted for %d", seed, admitted, cap(frame.Payload))
			}
			delete(sent, frame.ID)
			// The pipe holds the writer up, so a frame with many pieces to go cannot finish meanwhile.
			if begun := in.partial[1]; begun != nil && begun.left > maxSection && manyPieces && random.IntN(2) == 0 {
				send(1)
			}
		}
		if len(memory.open) > 0 || len(in.partial) > 0 {
			t.Fatalf("seed %d: still open: %v", seed, memory.open)
		}
		written += stream.written.Load()
	}
	if written > plain*9/10 {
		t.Fatalf("%d bytes were written for %d", written, plain)
	}
}

func TestALinkCompressesOnlyWhileItsPathIsSlow(t *testing.T) {
	const (
		size       = 1 << 20
		slow, fast = 2_500_000, 125_000_000 // 20 Mbit/s and 1 Gbit/s
	)
	text, random := records(rand.New(rand.NewPCG(1, 1)), size), noise(size)
	// An encoder or decoder that was first used in the bubble cannot be used outside it.
	defer func() {
		encoders, decoders = sync.Pool{New: encoders.New}, sync.Pool{New: decoders.New}
	}()
	synctest.Test(t, func(t *testing.T) { // only the path takes time
		out, in := pipe(t)
		var rate time.Duration
		stream := watch(out, func(size int) { time.Sleep(time.Duration(size) * time.Second / rate) })
		// share sends a frame, and returns the share of its size that was written.
		share := func(bytesPerSecond time.Duration, payload []byte) float64 {
			t.Helper()
			rate = bytesPerSecond
			before := stream.written.Load()
			out.Send(Frame{KindResult, 1, payload})
			out.Send(Frame{Kind: KindAck})
			for arrived := false; !arrived; {
				frame := must(in.receive())
				if arrived = frame.Kind == KindResult; arrived && !bytes.Equal(frame.Payload, payload) {
					t.Fatal("the frame has changed")
				}
			}
			out.Send(Frame{Kind: KindCancel})
			for must(in.receive()).Kind != KindCancel { //nolint:revive // it reads up to that frame
			}
			synctest.Wait()
			return float64(stream.written.Load()-before) / float64(len(payload))
		}
		expect := func(what string, got, least, most float64) {
			t.Helper()
			if got < least || got > most {
				t.Errorf("%s: %.3f of the size was written", what, got)
			}
		}
		expect("a peer without the feature", share(slow, text), 1, 1.01)
		out.compressor.credit.Store(0)
		out.compressor.enabled.Store(true)
		expect("a fast path", share(fast, text), 1, 1.01)
		expect("a path that has become slow", share(slow, text), 0, 0.4)
		expect("a slow path", share(slow, text), 0, 0.3)
		expect("a small frame", share(slow, text[:pieceSize]), 1, 1.01)
		expect("noise", share(slow, random), 1, 1.01)
		// The library's work takes no time here, so only the writes use the credit up.
		out.compressor.credit.Store(int64(time.Millisecond))
		share(fast, text)
		expect("a path that has become fast", share(fast, text), 1, 1.01)
	})
}

func TestAFarPathIsTriedAndWhatWasQueuedOnItEarnsCredit(t *testing.T) {
	var c compressor
	credit := func() time.Duration { return time.Duration(c.credit.Load()) }
	if c.noteRoundTrip(time.Millisecond); credit() != 0 {
		t.Fatalf("a near path has %v", credit())
	}
	for range 5 {
		c.noteRoundTrip(50 * time.Millisecond)
	}
	if c.noteDrained(drainPing|uint64(time.Since(drainClock)), time.Hour); credit() != trialCredit {
		t.Fatalf("a far path with no queue has %v", credit())
	}
	if c.noteDrained(drainPing, -time.Hour); credit() != maxCredit {
		t.Fatalf("a path with a long queue has %v", credit())
	}
}

func TestBothEndsCompressOverEachTransport(t *testing.T) {
	text := records(rand.New(rand.NewPCG(1, 1)), 2*firstSection)
	inEachDirection(t, func(t *testing.T, sender, receiver *Conn) {
		expectLinkWorks(t, sender, receiver)
		sender.writer.Wait()
		stream := watch(&sender.outbox, func(int) { sender.compressor.earn(maxCredit) })
		sender.SetPeerFeatures(Features())
		sender.compressor.earn(maxCredit)
		sender.Send(Frame{KindResult, 1, text})
		if frame := must(receiver.Receive()); !bytes.Equal(frame.Payload, text) {
			t.Fatal("the frame has changed")
		}
		if written := stream.written.Load(); written > int64(len(text))/3 || receiver.PieceBytes() != int64(len(text)) {
			t.Fatalf("of %d bytes, %d were written and %d count as progress", len(text), written, receiver.PieceBytes())
		}
	})
}

func squeeze(plain []byte) []byte { return must(zstd.NewWriter(nil)).EncodeAll(plain, nil) }

func sectionFrame(plain, packed int) []byte {
	sizes := binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint32(nil, uint32(plain)), uint32(packed))
	return appendFrame(nil, kindSection, 1, sizes)
}

func beginFrame(size int) []byte {
	return appendFrame(nil, kindBegin, 1, Frame{KindResult, 1, make([]byte, size)}.announcement())
}

// compressedFrame announces a frame of size bytes and a section of plain bytes, and then has packed.
func compressedFrame(size, plain int, packed []byte) []byte {
	return slices.Concat(beginFrame(size), sectionFrame(plain, len(packed)), appendFrame(nil, kindPiece, 1, packed))
}

func TestASectionThatIsNotWhatItAnnouncedIsAViolation(t *testing.T) {
	const size = 2000
	good, tooLong := squeeze(make([]byte, size)), squeeze(make([]byte, maxSection+1))
	var unsized bytes.Buffer // a stream's header does not say how much it holds
	streaming := must(zstd.NewWriter(&unsized, zstd.WithWindowSize(maxSection), zstd.WithEncoderConcurrency(1)))
	must(streaming.Write(make([]byte, 4*maxSection)))
	must(0, streaming.Close())
	receive := func(data []byte) (Frame, error) {
		return (&inbox{stream: bytes.NewReader(data), limit: 8 << 20}).receive()
	}
	if frame, err := receive(compressedFrame(size, size, good)); err != nil || len(frame.Payload) != size {
		t.Fatalf("a correct frame: %v", err)
	}
	stranger := inbox{stream: bytes.NewReader(compressedFrame(size, size, good)), limit: size}
	if _, err := stranger.receive(); !errors.Is(err, ErrProtocol) {
		t.Errorf("where only small frames are allowed: got %v", err)
	}
	open := slices.Concat(beginFrame(2*size), sectionFrame(size, len(good)))
	for name, data := range map[string][]byte{
		"it inflates to more":            compressedFrame(2*size, size-1, good),
		"it inflates to less":            compressedFrame(size+1, size+1, good),
		"it inflates to much more":       compressedFrame(size, size, unsized.Bytes()),
		"a second zstd frame follows":    compressedFrame(2*size, size, slices.Concat(good, good)),
		"it is no zstd":                  compressedFrame(size, size, noise(100)),
		"it is longer than its frame":    compressedFrame(size-1, size, good),
		"it is longer than any may be":   compressedFrame(2*maxSection, maxSection+1, tooLong),
		"it is empty":                    compressedFrame(size, size, nil),
		"it has grown":                   compressedFrame(size, len(good), good),
		"it has no frame":                sectionFrame(size, len(good)),
		"it has no sizes":                appendFrame(beginFrame(size), kindSection, 1, nil),
		"it begins within another":       slices.Concat(open, sectionFrame(size, len(good))),
		"a piece goes on beyond its end": appendFrame(bytes.Clone(open), kindPiece, 1, append(bytes.Clone(good), 0)),
	} {
		if _, err := receive(data); !errors.Is(err, ErrProtocol) {
			t.Errorf("%s: got %v", name, err)
		}
	}
}
