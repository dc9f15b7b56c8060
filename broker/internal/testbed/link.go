package testbed

import (
	"context"
	"crypto/tls"
	"net/http"
	"strings"

	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

// DialLink opens a link by hand, for tests that stop halfway or break the rules.
func (b *Broker) DialLink(token string) (*wire.Conn, error) {
	ctx := context.Background()
	tlsConfig := &tls.Config{RootCAs: b.RootCAs()}
	var session wire.Session
	var err error
	if b.Transport == "quic" {
		session, err = wire.DialQUIC(ctx, strings.TrimPrefix(b.URL, "https://"), tlsConfig)
	} else {
		session, err = wire.DialWebSocket(ctx, &http.Transport{TLSClientConfig: tlsConfig, DisableKeepAlives: true},
			b.URL, token)
	}
	if err != nil {
		return nil, err
	}
	conn := wire.NewConn(session, must.Get(session.Open(ctx)), wire.DefaultTiming(), 1<<20)
	b.T.Cleanup(func() {
		conn.Close(nil)
		conn.Wait()
	})
	if b.Transport == "quic" {
		conn.Send(wire.Frame{Kind: wire.KindAuth, Payload: mcp.Quote(token)})
	}
	return conn, nil
}

// SendHello offers tools on a link from DialLink, and waits for the welcome.
func SendHello(conn *wire.Conn, version int, generation uint64, tools ...string) error {
	server := wire.Server{Name: "fake", Status: wire.ServerReady}
	for _, tool := range tools {
		server.Tools = append(server.Tools, mcp.Raw(mock.Definition(tool)))
	}
	conn.Send(wire.Frame{Kind: wire.KindHello, Payload: mcp.Encode(wire.Hello{
		Version: version, Boot: "boot", Generation: generation,
		Manifest: mcp.Encode(wire.Manifest{Servers: []wire.Server{server}}),
	})})
	_, err := wire.Expect[wire.Welcome](conn, wire.KindWelcome)
	return err
}

// OpenLink dials and says hello.
func (b *Broker) OpenLink(token string, generation uint64, tools ...string) (*wire.Conn, error) {
	conn, err := b.DialLink(token)
	if err != nil {
		return nil, err
	}
	return conn, SendHello(conn, wire.Version, generation, tools...)
}

// NextCall waits for a call on a link that was opened by hand.
func NextCall(conn *wire.Conn) uint64 {
	for {
		if frame := must.Get(conn.Receive()); frame.Kind == wire.KindCall {
			return frame.ID
		}
	}
}
