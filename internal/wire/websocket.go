package wire

import (
	"bufio"
	"bytes"
	"context"
	"io"
	"net"
	"net/http"
	"net/http/httptrace"

	"github.com/coder/websocket"

	"github.com/nexusd/nexusd/internal/fault"
)

// DialWebSocket opens a Session to the broker at endpoint. The transport must
// speak HTTP/1.1. A refusal comes as the broker's *fault.Error.
func DialWebSocket(ctx context.Context, transport http.RoundTripper, endpoint, token string) (Session, error) {
	upgrade := &upgradeTransport{next: transport}
	//nolint:bodyclose // the library owns the body
	ws, resp, err := websocket.Dial(ctx, endpoint+LinkPath, &websocket.DialOptions{
		HTTPClient: &http.Client{Transport: upgrade, CheckRedirect: NoRedirects},
		HTTPHeader: http.Header{"Authorization": {"Bearer " + token}},
	})
	if err != nil && resp != nil && resp.StatusCode != http.StatusSwitchingProtocols {
		return nil, fault.FromResponse(resp)
	}
	if err != nil {
		return nil, err
	}
	return newYamuxSession(newCarrier(ws, upgrade.socket), true)
}

// NoRedirects keeps a client from taking its credential to another address.
func NoRedirects(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }

// AcceptWebSocket turns an authenticated request into a Session. If it fails,
// the request has been answered.
func AcceptWebSocket(w http.ResponseWriter, r *http.Request) (Session, error) {
	upgrade := &upgradeWriter{ResponseWriter: w}
	ws, err := websocket.Accept(upgrade, r, nil)
	if err != nil {
		return nil, err
	}
	return newYamuxSession(newCarrier(ws, upgrade.socket), false)
}

// upgradeTransport puts a socket beneath the client's WebSocket.
type upgradeTransport struct {
	next   http.RoundTripper
	socket *socket
}

func (t *upgradeTransport) RoundTrip(r *http.Request) (*http.Response, error) {
	var records *RecordConn
	trace := &httptrace.ClientTrace{GotConn: func(got httptrace.GotConnInfo) {
		records = RecordsOf(got.Conn)
		limitUnsent(got.Conn)
	}}
	resp, err := t.next.RoundTrip(r.WithContext(httptrace.WithClientTrace(r.Context(), trace)))
	if err != nil {
		return nil, err
	}
	if conn, upgraded := resp.Body.(io.ReadWriteCloser); upgraded {
		t.socket = newSocket(conn, records)
		resp.Body = t.socket
	}
	return resp, nil
}

// upgradeWriter puts a socket beneath the server's WebSocket.
type upgradeWriter struct {
	http.ResponseWriter
	socket *socket
}

func (w *upgradeWriter) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	conn, buffered, err := http.NewResponseController(w.ResponseWriter).Hijack()
	if err != nil {
		return nil, nil, err
	}
	limitUnsent(conn)
	w.socket = newSocket(conn, RecordsOf(conn))
	// The 101 has gone, and a quick client's first bytes may have been read ahead.
	if early, _ := buffered.Peek(buffered.Reader.Buffered()); len(early) > 0 {
		w.socket.source = io.MultiReader(bytes.NewReader(bytes.Clone(early)), conn)
	}
	// The layers on both sides buffer already, and a fleet multiplies every byte here.
	const size = 256
	small := bufio.NewReadWriter(bufio.NewReaderSize(w.socket, size), bufio.NewWriterSize(w.socket, size))
	return socketConn{conn, w.socket}, small, nil
}

type socketConn struct {
	net.Conn
	socket *socket
}

func (c socketConn) Read(p []byte) (int, error) { return c.socket.Read(p) }
