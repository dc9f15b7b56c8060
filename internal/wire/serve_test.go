package wire

import (
	"errors"
	"io"
	"math/rand/v2"
	"testing"
	"time"
)

func TestServeMissesNoFrameAsItsReaderComesAndGoes(t *testing.T) {
	inEachDirection(t, func(t *testing.T, sender, receiver *Conn) {
		arrived, ended, last := make(chan uint64), make(chan error), errors.New("the last frame")
		const count = 300
		go receiver.Serve(t.Context(), func(f Frame) error {
			if arrived <- f.ID; f.ID == count {
				return last
			}
			return nil
		}, func(err error) { ended <- err })
		random := rand.New(rand.NewPCG(1, 2))
		for id := uint64(1); id <= count; id++ {
			sender.Ping() // after which the reader ends, unless the frame has come
			time.Sleep(time.Duration(random.IntN(3)) * 50 * time.Microsecond)
			sender.Send(Frame{KindResult, id, make([]byte, random.IntN(2*pieceSize))})
			if got := <-arrived; got != id {
				t.Fatalf("got frame %d in place of %d", got, id)
			}
		}
		if err := <-ended; !errors.Is(err, last) || receiver.Context().Err() == nil {
			t.Errorf("it ended with %v", err)
		}
	})
}

func TestAnIdleLinkHasNoReaderAndStillNoticesItsEnd(t *testing.T) {
	for name, end := range map[string]func(node Session, stream io.Closer, broker *Conn){
		"the node hangs up":          func(node Session, _ io.Closer, _ *Conn) { _ = node.Close() },
		"the node closes its stream": func(_ Session, stream io.Closer, _ *Conn) { _ = stream.Close() },
		"the broker closes it":       func(_ Session, _ io.Closer, broker *Conn) { broker.Close(ErrSilent) },
	} {
		t.Run(name, func(t *testing.T) {
			node, accepted := dialSessions(t, TransportTCP)
			defer node.Close()
			stream := must(node.Open(t.Context()))
			timing := Timing{Heartbeat: time.Hour, Silence: time.Hour}
			broker := NewConn(accepted, must(accepted.Accept(t.Context())), timing, 1<<20)
			ended := make(chan error, 1)
			broker.Serve(t.Context(), nil, func(err error) { ended <- err }) // it returns
			if len(ended) > 0 {
				t.Fatalf("it ended early, with %v", <-ended)
			}
			end(node, stream, broker)
			if err := <-ended; err == nil {
				t.Error("it ended without a cause")
			}
			broker.Wait()
		})
	}
}
