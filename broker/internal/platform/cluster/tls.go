package cluster

import (
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"math/big"
	"net"
	"strings"
	"time"
)

const (
	dialTimeout = 3 * time.Second

	protocolHTTP   = "h2"
	protocolStream = "nexusd-stream/1"
)

// Protocol names a kind of connection that members open to each other.
type Protocol string

// PluginStreams are between the plugin hosts.
const PluginStreams Protocol = "nexusd-plugins/1"

// makeTLS returns the settings for both ends of a connection between members. All have one key, which comes from the
// sealing key and the epoch. A certificate only says which member has it, by its serial number.
func (c *Cluster) makeTLS() (*tls.Config, error) {
	key := ed25519.NewKeyFromSeed(c.opts.Store.Keyring().Key("peers of " + c.epoch))
	template := &x509.Certificate{SerialNumber: big.NewInt(int64(c.self.ID))}
	certificate, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	return &tls.Config{
		MinVersion:   tls.VersionTLS13,
		Certificates: []tls.Certificate{{Certificate: [][]byte{certificate}, PrivateKey: key}},
		NextProtos:   []string{protocolHTTP, protocolStream, string(PluginStreams)},
		ClientAuth:   tls.RequireAnyClientCert,

		SessionTicketsDisabled: true,
		InsecureSkipVerify:     true, //nolint:gosec // VerifyConnection checks the key
		VerifyConnection: func(state tls.ConnectionState) error {
			if !key.Public().(ed25519.PublicKey).Equal(state.PeerCertificates[0].PublicKey) {
				return errors.New("the other end is not a broker of this cluster")
			}
			return nil
		},
	}, err
}

func memberOf(state tls.ConnectionState) ID {
	return ID(state.PeerCertificates[0].SerialNumber.Int64())
}

// dial returns a connection that is closed when lifetime ends.
func (c *Cluster) dial(ctx, lifetime context.Context, to Member, protocol string) (*tls.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	tcp, err := new(net.Dialer).DialContext(ctx, "tcp", strings.TrimPrefix(to.URL, "https://"))
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrNotSent, err)
	}
	config := c.tls.Clone()
	config.NextProtos = []string{protocol}
	conn := tls.Client(boundConn{tcp, context.AfterFunc(lifetime, func() { _ = tcp.Close() })}, config)
	if err = conn.HandshakeContext(ctx); err == nil && memberOf(conn.ConnectionState()) != to.ID {
		err = errors.New("another broker has that address")
	}
	if err != nil {
		_ = conn.Close() // never used
		return nil, fmt.Errorf("%w: %w", ErrNotSent, err)
	}
	return conn, nil
}

// boundConn is a connection that a context would close.
type boundConn struct {
	net.Conn
	unbind func() bool
}

func (c boundConn) Close() error {
	c.unbind()
	return c.Conn.Close()
}
