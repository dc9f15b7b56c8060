package wire

import (
	"bytes"
	"context"
	"crypto/tls"
	"encoding/binary"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"runtime"
	"testing"

	"github.com/quic-go/quic-go"

	"github.com/nexusd/nexusd/internal/fault"
)

const (
	unknownRequired = firstOptional - 1
	unknownOptional = Kind(255)
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// dialSessions returns the node's and the broker's end of a connection over loopback.
func dialSessions(t *testing.T, transport string) (node, broker Session) {
	accepted := make(chan Session, 1)
	server := httptest.NewTLSServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		accepted <- must(AcceptWebSocket(w, r))
	}))
	t.Cleanup(server.Close)
	client := server.Client().Transport.(*http.Transport)
	if transport == TransportTCP {
		return must(DialWebSocket(t.Context(), client, server.URL, "token")), <-accepted
	}
	serverTLS := &tls.Config{Certificates: server.TLS.Certificates, NextProtos: []string{ALPN}}
	listener := must(quic.ListenAddr("127.0.0.1:0", serverTLS, QUICConfig(DefaultTiming())))
	t.Cleanup(func() { _ = listener.Close() })
	node = must(DialQUIC(t.Context(), listener.Addr().String(), client.TLSClientConfig))
	return node, NewQUICSession(must(listener.Accept(t.Context())))
}

// inEachDirection runs test over each transport, with each end as the receiver.
func inEachDirection(t *testing.T, test func(t *testing.T, sender, receiver *Conn)) {
	for _, transport := range []string{TransportTCP, TransportQUIC} {
		for _, receiver := range []string{"broker", "node"} {
			t.Run(transport+" to the "+receiver, func(t *testing.T) {
				dialled, accepted := dialSessions(t, transport)
				node := NewConn(dialled, must(dialled.Open(t.Context())), DefaultTiming(), 1<<20)
				node.Ping() // QUIC shows a stream only with its first bytes
				broker := NewConn(accepted, must(accepted.Accept(t.Context())), DefaultTiming(), 1<<20)
				t.Cleanup(func() {
					for _, conn := range []*Conn{node, broker} {
						conn.Close(nil)
						conn.Wait()
					}
				})
				if receiver == "broker" {
					test(t, node, broker)
				} else {
					test(t, broker, node)
				}
			})
		}
	}
}

func expectLinkWorks(t *testing.T, sender, receiver *Conn) {
	t.Helper()
	sender.Send(Frame{KindResult, 7, []byte("still here")})
	if frame, err := receiver.Receive(); err != nil || string(frame.Payload) != "still here" {
		t.Fatalf("got frame kind %d, and the error %v", frame.Kind, err)
	}
}

func TestAnUnknownStreamIsRefusedAndTheLinkLivesOn(t *testing.T) {
	inEachDirection(t, func(t *testing.T, sender, receiver *Conn) {
		receiver.ServeStreams(t.Context(), StreamHandlers{
			FilesStream: func(ctx context.Context, stream io.ReadWriter) error {
				return ServeFiles(ctx, stream, func(FileRead, []byte) error { return nil })
			},
		})
		must(sender.Session.Open(t.Context())) // one that says nothing holds up no other
		// More streams than are served at once, each with more bytes than the broker leaves unread.
		for i := range 2 * maxStreams {
			kind := []Kind{unknownRequired, unknownOptional, KindCall}[i%3]
			stream := must(sender.Session.Open(t.Context()))
			must(stream.Write(append(appendFrame(nil, kind, 1, nil), make([]byte, 2*maxUnread)...)))
			in := inbox{stream: stream, limit: pieceSize}
			answer := must(in.receive())
			if answer.Kind != KindFailure || !fault.Is(DecodeFailure(answer), fault.NotFound) {
				t.Fatalf("a stream of type %d got frame kind %d: %s", kind, answer.Kind, answer.Payload)
			}
			if _, err := in.receive(); !errors.Is(err, io.EOF) {
				t.Fatalf("after the refusal: %v", err)
			}
			must(0, stream.Close())
		}

		files := must(sender.Session.Open(t.Context()))
		must(files.Write(appendFrame(nil, kindRead, 1, FileRead{ID: "f", Size: 4}.encode(4))))
		if chunk := must((&inbox{stream: files, limit: pieceSize}).receive()); chunk.Kind != kindChunk {
			t.Fatalf("a known stream got frame kind %d", chunk.Kind)
		}
		expectLinkWorks(t, sender, receiver)
	})
}

func TestAStreamHandlersViolationEndsTheLink(t *testing.T) {
	inEachDirection(t, func(t *testing.T, sender, receiver *Conn) {
		receiver.ServeStreams(t.Context(), StreamHandlers{
			FilesStream: func(ctx context.Context, stream io.ReadWriter) error { return ServeFiles(ctx, stream, nil) },
		})
		stream := must(sender.Session.Open(t.Context()))
		_, _ = stream.Write(appendFrame(nil, kindRead, 1, nil)) // the link may end first
		if _, err := receiver.Receive(); !errors.Is(err, ErrProtocol) {
			t.Fatalf("got %v", err)
		}
	})
}

func TestAnUnknownOptionalFrameIsSkipped(t *testing.T) {
	inEachDirection(t, func(t *testing.T, sender, receiver *Conn) {
		const large = 4 << 20 // over the receiver's limit
		sender.Send(Frame{unknownOptional, 1, []byte("small")})
		sender.Send(Frame{unknownOptional, 2, make([]byte, large)})
		received := make(chan Frame, 1)
		go func() {
			frame, _ := receiver.Receive() // after an error it is empty
			received <- frame
		}()
		for receiver.PieceBytes() < large && len(received) == 0 {
			runtime.Gosched()
		}
		sender.Send(Frame{Kind: KindResult, ID: 3})
		if frame := <-received; frame.ID != 3 {
			t.Fatalf("got frame %d: %v", frame.ID, context.Cause(receiver.Context()))
		}
	})
}

func TestAnUnknownRequiredFrameEndsTheLink(t *testing.T) {
	for name, size := range map[string]int{"small": 1, "in pieces": 2 * pieceSize} {
		t.Run(name, func(t *testing.T) {
			inEachDirection(t, func(t *testing.T, sender, receiver *Conn) {
				sender.Send(Frame{unknownRequired, 1, make([]byte, size)})
				if _, err := receiver.Receive(); !errors.Is(err, ErrProtocol) {
					t.Fatalf("got %v", err)
				}
			})
		})
	}
}

func TestASkippedFrameTakesNoMemory(t *testing.T) {
	const pieces = 1 << 12 // 128 MiB
	announcement := binary.BigEndian.AppendUint32([]byte{byte(unknownOptional)}, pieces*pieceSize)
	parts := []io.Reader{bytes.NewReader(appendFrame(nil, kindBegin, 1, announcement))}
	piece := appendFrame(nil, kindPiece, 1, make([]byte, pieceSize))
	for range pieces {
		parts = append(parts, bytes.NewReader(piece))
	}
	in := inbox{stream: io.MultiReader(parts...), limit: 1 << 30}
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	_, err := in.receive()
	runtime.ReadMemStats(&after)
	// Under the race detector, pools drop a part of what they are given.
	if allocated := after.TotalAlloc - before.TotalAlloc; allocated > pieces*pieceSize/8 {
		t.Errorf("%d bytes were allocated", allocated)
	}
	if !errors.Is(err, io.EOF) || len(in.partial) > 0 {
		t.Errorf("%d frames are left, after %v", len(in.partial), err)
	}
}

func TestAnOptionalFrameDoesNotAnswerAFileRead(t *testing.T) {
	answers := appendFrame(appendFrame(nil, unknownOptional, 1, []byte("else")), kindChunk, 1, []byte("data"))
	request := &fileRequest{make([]byte, 4), make(chan error, 1)}
	client := &FileClient{stream: bytes.NewReader(answers), waiting: map[uint64]*fileRequest{1: request}}
	if err := errors.Join(client.deliver(), client.deliver(), <-request.done); err != nil {
		t.Fatal(err)
	}
	if string(request.buffer) != "data" {
		t.Fatalf("read %q", request.buffer)
	}
}

func TestALinkSupportsOnlyWhatBothEndsAnnounce(t *testing.T) {
	var conn Conn
	conn.SetPeerFeatures([]Feature{"from-the-future", FeatureTypedStreams})
	if !conn.Supports(FeatureTypedStreams) || conn.Supports(FeatureOptionalFrames) || conn.Supports("from-the-future") {
		t.Errorf("the link supports %v", conn.features)
	}
	conn.SetPeerFeatures(nil)
	if len(conn.features) > 0 {
		t.Errorf("with a peer that announces nothing, the link supports %v", conn.features)
	}
}
