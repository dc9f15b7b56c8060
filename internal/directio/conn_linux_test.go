package directio

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"syscall"
	"testing"
	"time"

	"golang.org/x/net/nettest"
)

func pair() (a, b net.Conn, stop func(), err error) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, nil, nil, err
	}
	defer listener.Close()
	if a, err = net.Dial("tcp", listener.Addr().String()); err != nil {
		return nil, nil, nil, err
	}
	if b, err = listener.Accept(); err != nil {
		return nil, nil, nil, errors.Join(err, a.Close())
	}
	a, b = wrap(a), wrap(b)
	return a, b, func() { _, _ = a.Close(), b.Close() }, nil
}

func connected(t *testing.T) (a, b *conn) {
	t.Helper()
	first, second, stop, err := pair()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(stop)
	return first.(*conn), second.(*conn)
}

func TestItKeepsTheContractOfANetConn(t *testing.T) { nettest.TestConn(t, pair) }

func TestWritesOfAnySizeArriveWholeThroughAFullBuffer(t *testing.T) {
	a, b := connected(t)
	if err := a.SetWriteBuffer(4 << 10); err != nil {
		t.Fatal(err)
	}
	source := rand.NewChaCha8([32]byte{1})
	sent := make([]byte, 1<<20)
	_, _ = source.Read(sent)
	go func() {
		defer a.Close()
		for rest, random := sent, rand.New(source); len(rest) > 0; {
			n, err := a.Write(rest[:min(random.IntN(2*maxWrite), len(rest))])
			if err != nil {
				t.Error(err)
				return
			}
			rest = rest[n:]
		}
	}()
	if got, err := io.ReadAll(b); err != nil || !bytes.Equal(got, sent) {
		t.Errorf("got %d of %d bytes, and %v", len(got), len(sent), err)
	}
}

// net/http tells a client that has left from a fault by these errors.
func TestItFailsAsPackageNetDoes(t *testing.T) {
	a, b := connected(t)
	expect := func(err error, op string, cause error) {
		t.Helper()
		if failure, ok := errors.AsType[*net.OpError](err); !ok || failure.Op != op || !errors.Is(err, cause) {
			t.Errorf("got %v, want %v from a %s", err, cause, op)
		}
	}
	one := []byte{1}
	_ = a.SetReadDeadline(time.Now())
	_, err := a.Read(one)
	expect(err, "read", os.ErrDeadlineExceeded)

	_, _, _ = a.SetReadDeadline(time.Time{}), b.SetLinger(0), b.Close()
	_, err = a.Read(one)
	expect(err, "read", syscall.ECONNRESET)
	_, err = a.Write(one)
	expect(err, "write", syscall.EPIPE)
	_, err = b.Write(one)
	expect(err, "write", net.ErrClosed)
}
