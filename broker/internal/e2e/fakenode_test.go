package e2e

import (
	"context"
	"crypto/tls"
	"net/http"
	"strings"

	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

// dial opens a link by hand, for tests that stop halfway or break the rules.
func (w *world) dial(token string) (*wire.Conn, error) {
	ctx := context.Background()
	tlsConfig := &tls.Config{RootCAs: w.http.Transport.(*http.Transport).TLSClientConfig.RootCAs}
	var session wire.Session
	var err error
	if w.transport == "quic" {
		session, err = wire.DialQUIC(ctx, strings.TrimPrefix(w.url, "https://"), tlsConfig)
	} else {
		session, err = wire.DialWebSocket(ctx, &http.Transport{TLSClientConfig: tlsConfig, DisableKeepAlives: true},
			w.url, token)
	}
	if err != nil {
		return nil, err
	}
	conn := wire.NewConn(session, value(session.Open(ctx)), wire.DefaultTiming(), 1<<20)
	w.t.Cleanup(func() {
		conn.Close(nil)
		conn.Wait()
	})
	if w.transport == "quic" {
		conn.Send(wire.Frame{Kind: wire.KindAuth, Payload: mcp.Quote(token)})
	}
	return conn, nil
}

func hello(conn *wire.Conn, version int, generation uint64, tools ...string) error {
	server := wire.Server{Name: "fake", Status: wire.ServerReady}
	for _, tool := range tools {
		server.Tools = append(server.Tools, mcp.Raw(definition(tool)))
	}
	conn.Send(wire.Frame{Kind: wire.KindHello, Payload: mcp.Encode(wire.Hello{
		Version: version, Boot: "boot", Generation: generation,
		Manifest: mcp.Encode(wire.Manifest{Servers: []wire.Server{server}}),
	})})
	_, err := wire.Expect[wire.Welcome](conn, wire.KindWelcome)
	return err
}

// link dials and says hello.
func (w *world) link(token string, generation uint64, tools ...string) (*wire.Conn, error) {
	conn, err := w.dial(token)
	if err != nil {
		return nil, err
	}
	return conn, hello(conn, wire.Version, generation, tools...)
}

// nextCall waits for a call on a link that was opened by hand.
func nextCall(conn *wire.Conn) uint64 {
	for {
		if frame := value(conn.Receive()); frame.Kind == wire.KindCall {
			return frame.ID
		}
	}
}
