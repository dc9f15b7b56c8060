package wire

import (
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"testing"
)

const openStream1 = "\x00\x01\x00\x01\x00\x00\x00\x01\x00\x00\x00\x00"

func TestBytesThatWereReadAheadOfTheUpgradeAreKept(t *testing.T) {
	if err := acceptAfter(t, openStream1); err != nil {
		t.Fatal(err)
	}
}

func TestAYamuxPingEndsTheSession(t *testing.T) {
	if err := acceptAfter(t, "\x00\x02\x00\x01\x00\x00\x00\x00\x00\x00\x00\x07"); !errors.Is(err, ErrProtocol) {
		t.Fatalf("got %v", err)
	}
}

// acceptAfter sends a yamux header together with the upgrade, and waits for a stream.
func acceptAfter(t *testing.T, header string) error {
	accepted := make(chan error, 1)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		session, err := AcceptWebSocket(w, r)
		if err == nil {
			defer session.Close()
			_, err = session.Accept(t.Context())
		}
		accepted <- err
	}))
	defer server.Close()
	conn, err := net.Dial("tcp", server.Listener.Addr().String())
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()
	const masked12Bytes = "\x82\x8c\x00\x00\x00\x00"
	fmt.Fprint(conn, "GET / HTTP/1.1\r\nHost: a\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"+
		"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n"+masked12Bytes+header)
	return <-accepted
}
