package agentdock

import (
	"context"
	"net"
	"net/http/httptest"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nexusd/nexusd/internal/wire"
)

// stallingListener's connections block in one write after stall is set, as a full socket does.
type stallingListener struct {
	net.Listener
	stall *atomic.Bool
}

func (l stallingListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	return stallingConn{conn, l.stall}, err
}

type stallingConn struct {
	net.Conn
	stall *atomic.Bool
}

func (c stallingConn) Write(p []byte) (int, error) {
	if c.stall.Swap(false) {
		time.Sleep(5500 * time.Millisecond) // the library's limit for a control frame is 5 s
	}
	return c.Conn.Write(p)
}

func TestPingsGoOnAfterADroppedPongAndAFullSocket(t *testing.T) {
	t.Parallel()
	var stall atomic.Bool
	timing := wire.Timing{Heartbeat: 50 * time.Millisecond, Silence: time.Minute}
	d := newFakeDockWith(t, timing, func(s *httptest.Server) { s.Listener = stallingListener{s.Listener, &stall} })
	pings := 0
	enough := make(chan struct{})
	d.onPing = func(context.Context, []byte) bool {
		switch pings++; pings {
		case 3:
			stall.Store(true)
		case 20:
			close(enough)
		}
		return pings != 1
	}
	d.mustConnect()
	select {
	case <-enough:
	case <-d.socket.CloseRead(t.Context()).Done():
		t.Fatal("the link has ended")
	}
}
