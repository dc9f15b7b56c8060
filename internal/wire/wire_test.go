package wire

import (
	"bytes"
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"reflect"
	"testing"
)

// FuzzInbox holds the reader to its limits, whatever a peer sends.
func FuzzInbox(f *testing.F) {
	begin := appendFrame(nil, kindBegin, 1, []byte{byte(KindResult), 0, 0, 0, 4})
	f.Add(appendFrame(nil, KindCall, 7, Call{Server: "s", Tool: "t", Arguments: []byte("{}")}.Encode()))
	f.Add(appendFrame(appendFrame(bytes.Clone(begin), kindPiece, 1, []byte("ab")), kindPiece, 1, []byte("cd")))
	f.Add(appendFrame(appendFrame(bytes.Clone(begin), kindAbort, 1, nil), kindPiece, 1, []byte("cd")))
	f.Add(appendFrame(nil, kindBegin, 1, []byte{byte(KindResult), 255, 255, 255, 255}))
	f.Add(appendFrame(nil, kindRead, 1, FileRead{"id", 10, 2}.encode(8)))
	f.Add(compressedFrame(2000, 2000, squeeze(make([]byte, 2000))))
	f.Fuzz(func(t *testing.T, data []byte) {
		const limit = 1 << 16
		in := inbox{stream: bytes.NewReader(data), limit: limit}
		for {
			frame, err := in.receive()
			if len(in.partial) > maxTransfers || cap(frame.Payload) > limit {
				t.Fatalf("%d partial frames, and a payload of %d", len(in.partial), cap(frame.Payload))
			}
			if err != nil {
				return
			}
			read, length, err := decodeRead(frame)
			if err == nil && (read.Offset < 0 || length > MaxChunk || read.Size-read.Offset < int64(length)) {
				t.Fatalf("accepted %d bytes of %+v", length, read)
			}
			if DecodeFailure(frame) == nil {
				t.Fatal("a failure decoded as success")
			}
		}
	})
}

func FuzzDecodeCall(f *testing.F) {
	f.Add(Call{Server: "s", Tool: "t", WantProgress: true, Arguments: []byte("{}"), Extra: []byte(`{"a":1}`)}.Encode())
	f.Add([]byte{0, 255, 255, 255, 255, 255, 255, 255, 255, 255, 1})
	f.Fuzz(func(t *testing.T, payload []byte) {
		call, err := DecodeCall(payload)
		if err != nil {
			return
		}
		if again, err := DecodeCall(call.Encode()); err != nil || !reflect.DeepEqual(again, call) {
			t.Fatalf("%+v became %+v: %v", call, again, err)
		}
	})
}

// FuzzFileClient checks that a read ends, with its bytes or an error, whatever comes back.
func FuzzFileClient(f *testing.F) {
	f.Add(appendFrame(nil, kindChunk, 1, []byte("four")))
	f.Add(appendFrame(nil, kindChunk, 1, []byte("too long")))
	f.Add(appendFrame(appendFrame(nil, kindChunk, 9, []byte("x")), KindFailure, 1, []byte(`{"code":"EXPIRED"}`)))
	f.Fuzz(func(t *testing.T, answer []byte) {
		conn := &Conn{}
		conn.ctx, conn.cancel = context.WithCancelCause(context.Background())
		requests, requestWriter := io.Pipe()
		client := NewFileClient(conn, struct {
			io.Reader
			io.Writer
		}{bytes.NewReader(answer), requestWriter})
		go func() {
			_, _ = requests.Read(make([]byte, 1024))
			client.Run(t.Context())
		}()
		buffer := make([]byte, 4)
		if client.Read(context.Background(), FileRead{"id", 4, 0}, buffer) == nil &&
			!bytes.Contains(answer, appendFrame(nil, kindChunk, 1, buffer)) {
			t.Fatalf("read %q, which was never sent", buffer)
		}
		<-conn.ctx.Done()
	})
}

func pipe(t *testing.T) (*outbox, *inbox) {
	r, w := io.Pipe()
	out := &outbox{stream: w, fail: func(error) {}}
	t.Cleanup(func() {
		_ = r.Close()
		out.stopWriting()
	})
	return out, &inbox{stream: r, limit: 8 << 20}
}

func TestFramesOfAnySizeArriveWholeAndSmallOnesInOrder(t *testing.T) {
	for seed := range uint64(20) {
		random := rand.New(rand.NewPCG(seed, 0))
		out, in := pipe(t)
		sent := map[uint64][]byte{}
		for id := uint64(1); id <= 40; id++ {
			size := []int{0, random.IntN(100), pieceSize, pieceSize + 1, random.IntN(10 * pieceSize)}[random.IntN(5)]
			sent[id] = make([]byte, size)
			_, _ = rand.NewChaCha8([32]byte{byte(id)}).Read(sent[id])
			out.Send(Frame{KindResult, id, sent[id]})
		}
		for lastSmall := uint64(0); len(sent) > 0; {
			frame, err := in.receive()
			want, expected := sent[frame.ID]
			if err != nil || !expected || frame.Kind != KindResult || !bytes.Equal(frame.Payload, want) {
				t.Fatalf("seed %d: frame %d is wrong: %v", seed, frame.ID, err)
			}
			delete(sent, frame.ID)
			if !frame.Large() {
				if frame.ID < lastSmall {
					t.Fatalf("seed %d: frame %d came after %d", seed, frame.ID, lastSmall)
				}
				lastSmall = frame.ID
			}
		}
	}
}

func TestSmallFramesOvertakeALargeOneWhichCanBeAborted(t *testing.T) {
	out, in := pipe(t)
	expect := func(id uint64) {
		t.Helper()
		if frame, err := in.receive(); err != nil || frame.ID != id {
			t.Fatalf("got frame %d, want %d: %v", frame.ID, id, err)
		}
	}
	out.Send(Frame{KindCall, 1, make([]byte, 4<<20)})
	out.Send(Frame{KindCall, 2, make([]byte, 2*pieceSize)})
	expect(2)
	out.Abort(1)
	out.Send(Frame{Kind: KindCancel, ID: 1})
	expect(1)
	if len(in.partial) != 0 {
		t.Fatal("the aborted frame is still held")
	}
}

func TestAPeerThatStopsReadingCostsBoundedMemory(t *testing.T) {
	out, _ := pipe(t)
	var failure error
	out.mu.Lock()
	out.writing, out.fail = true, func(err error) { failure = err } // as if stuck in a write
	out.mu.Unlock()
	frame := Frame{KindNotice, 1, make([]byte, pieceSize)}
	for range 1000 {
		out.Offer(frame)
	}
	if size := len(*out.small); size > congestionLimit+2*pieceSize || failure != nil {
		t.Fatalf("offers queued %d bytes: %v", size, failure)
	}
	for range maxBacklog/pieceSize + 1 {
		out.Send(frame)
	}
	if !errors.Is(failure, errBacklog) {
		t.Fatalf("got %v", failure)
	}
}

func TestOneCredentialsLargeFramesDoNotQueueAheadOfAnothers(t *testing.T) {
	out, in := pipe(t)
	for id := range uint64(50) {
		out.SendFor("greedy", Frame{KindResult, id + 1, make([]byte, 20*pieceSize)})
	}
	out.SendFor("other", Frame{KindResult, 99, make([]byte, 2*pieceSize)})
	if frame, err := in.receive(); err != nil || frame.ID != 99 {
		t.Fatalf("frame %d came first: %v", frame.ID, err)
	}
}

func TestOneCredentialsSmallFramesTakeTurnsWithAnothers(t *testing.T) {
	out, in := pipe(t)
	const count = 200
	for id := range uint64(count) {
		out.SendFor("greedy", Frame{KindResult, id + 1, make([]byte, pieceSize)})
		out.OfferFor("greedy", Frame{KindNotice, id + 1, make([]byte, pieceSize)})
	}
	out.SendFor("other", Frame{KindResult, 1001, make([]byte, 4*pieceSize)})
	out.OfferFor("other", Frame{KindNotice, 1002, nil})
	out.Abort(count)
	var last uint64
	for others := 0; others < 2; {
		frame, err := in.receive()
		if err != nil || frame.ID <= count && (frame.ID < last || frame.ID > 8) {
			t.Fatalf("frame %d came after %d, and before the other credential's: %v", frame.ID, last, err)
		}
		if frame.ID > count {
			others++
		} else {
			last = frame.ID
		}
	}
	out.SendLast(Frame{Kind: KindGoodbye})
	for frame, err := in.receive(); frame.Kind != KindGoodbye; frame, err = in.receive() {
		if err != nil || frame.ID != last && frame.ID != last+1 {
			t.Fatalf("frame %d came after %d: %v", frame.ID, last, err)
		}
		last = frame.ID
	}
	if last != count-1 {
		t.Fatalf("the last frame before the goodbye is %d", last)
	}
}

func TestALargeResultFollowsItsCallsNotices(t *testing.T) {
	out, in := pipe(t)
	const notices = 200
	for range notices {
		out.OfferFor("a", Frame{KindNotice, 1, make([]byte, 1000)})
	}
	out.SendFor("a", Frame{KindResult, 1, make([]byte, pieceSize+1)})
	for i := range notices + 1 {
		if frame, err := in.receive(); err != nil || (frame.Kind == KindResult) != (i == notices) {
			t.Fatalf("frame %d is of kind %d: %v", i, frame.Kind, err)
		}
	}
}

func TestNothingOvertakesAFrameThatIsSentWhole(t *testing.T) {
	out, in := pipe(t)
	sizes := []int{3*pieceSize + 1, 1, pieceSize}
	for _, size := range sizes {
		out.SendWhole(Frame{KindWelcome, 0, make([]byte, size)})
	}
	for _, size := range sizes {
		if frame, err := in.receive(); err != nil || len(frame.Payload) != size {
			t.Fatalf("%d bytes came in place of %d: %v", len(frame.Payload), size, err)
		}
	}
}
