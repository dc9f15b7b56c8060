package edge

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"sync/atomic"
	"syscall"

	"github.com/caddyserver/certmagic"
	"github.com/rs/zerolog"

	"github.com/nexusd/nexusd/broker/internal/platform/web"
	"github.com/nexusd/nexusd/internal/sysdir"
	"github.com/nexusd/nexusd/internal/wire"
)

// Edge is the broker's open listeners.
type Edge struct {
	// Listener serves clients and nodes.
	Listener net.Listener
	// TLS is nil for plain HTTP.
	TLS *tls.Config
	// UDP has Listener's port, for QUIC. It is nil without TLS, or if the port is taken.
	UDP net.PacketConn
	// Redirects is the plain HTTP listener of a Domain, or nil. Redirect serves it.
	Redirects net.Listener
	Redirect  http.Handler
	// OwnCA is a self-signed broker's CA, as PEM, and CAPin its fingerprint.
	OwnCA, CAPin string

	settings settings
	// acmeCache and stopACME are set for a Domain.
	acmeCache *certmagic.Cache
	stopACME  func()
	askedCA   atomic.Bool // since manageCertificate last looked
	renewal   atomic.Pointer[error]
}

// Open binds the listeners and prepares TLS.
func Open(config Config, home Home, log zerolog.Logger) (*Edge, error) {
	s, err := config.parse()
	if err != nil {
		return nil, err
	}
	e := &Edge{settings: s}
	if err = e.bind(log); err == nil {
		err = e.prepareTLS(home, log)
	}
	if err != nil {
		e.Close()
		return nil, err
	}
	return e, nil
}

func (e *Edge) bind(log zerolog.Logger) (err error) {
	s := &e.settings
	for attempt := 1; ; attempt++ {
		e.Listener, err = listen(s.Listen, "--listen")
		if err != nil || !s.secure() {
			break
		}
		_, configuredPort, _ := net.SplitHostPort(s.Listen)
		address := e.Listener.Addr().(*net.TCPAddr)
		udp, udpErr := net.ListenUDP("udp", &net.UDPAddr{IP: address.IP, Port: address.Port, Zone: address.Zone})
		if udpErr == nil {
			e.UDP = udp
			break
		}
		if configuredPort != "0" || attempt == 10 {
			log.Warn().Err(udpErr).Msg("cannot serve QUIC; nodes that prefer it will use TCP")
			break
		}
		_ = e.Listener.Close() // any port will do, so take one that is free for both
	}
	if err == nil && s.Domain != "" {
		e.Redirects, err = listen(s.HTTPListen, "--http-listen")
	}
	if err == nil && s.public == nil {
		e.derivePublicURL(log)
	}
	return err
}

func listen(address, flag string) (net.Listener, error) {
	listener, err := net.Listen("tcp", address) //nolint:noctx // binding does not block
	switch {
	case errors.Is(err, syscall.EADDRINUSE):
		return nil, fmt.Errorf("another program is listening on %s; stop it, or choose another %s", address, flag)
	case errors.Is(err, os.ErrPermission):
		return nil, fmt.Errorf("this user may not listen on %s; allow it with: sudo setcap cap_net_bind_service=+ep "+
			"$(command -v nexusd)", address)
	case err != nil:
		return nil, fmt.Errorf("%s: %w", flag, err)
	}
	return listener, nil
}

func port(listener net.Listener) int { return listener.Addr().(*net.TCPAddr).Port }

func (e *Edge) derivePublicURL(log zerolog.Logger) {
	s := &e.settings
	host, _, _ := net.SplitHostPort(s.Listen)
	if s.Domain == "" && e.Listener.Addr().(*net.TCPAddr).IP.IsUnspecified() {
		host = "127.0.0.1"
		log.Warn().Msg("without --public-url, only requests to a loopback name are answered; " +
			"set it to the address that clients use")
	}
	scheme := "http"
	if s.secure() {
		scheme = "https"
	}
	s.public = origin(scheme, cmp.Or(s.Domain, host), strconv.Itoa(port(e.Listener)))
}

func (e *Edge) prepareTLS(home Home, log zerolog.Logger) (err error) {
	s := e.settings
	if !s.secure() {
		return nil
	}
	e.TLS = &tls.Config{MinVersion: tls.VersionTLS12, NextProtos: []string{"h2", "http/1.1"}}
	switch {
	case s.Domain != "":
		err = e.startACME(home, log)
	case s.SelfSigned:
		own, err := openOwnCA(home, s.public.Hostname())
		if err != nil {
			return err
		}
		e.TLS.GetCertificate = own.certificate
		e.OwnCA = string(encodePEM("CERTIFICATE", own.ca.Leaf.Raw))
		e.CAPin = wire.Pin(own.ca.Leaf)
	default:
		files := &certFiles{certPath: s.TLSCert, keyPath: s.TLSKey, log: log, problem: &e.renewal}
		e.TLS.GetCertificate = files.certificate
		err = files.load()
	}
	return err
}

// PublicURL is the broker's origin, with no trailing slash.
func (e *Edge) PublicURL() string { return e.settings.public.String() }

// Close releases whatever is still open.
func (e *Edge) Close() {
	if e.stopACME != nil {
		e.stopACME()
		e.acmeCache.Stop()
	}
	for _, socket := range []io.Closer{e.Listener, e.UDP, e.Redirects} {
		if socket != nil {
			_ = socket.Close() // its server may have closed it
		}
	}
}

// RecordListener goes beneath TLS, so that web.Write needs fewer system calls.
type RecordListener struct{ net.Listener }

// Accept implements net.Listener.
func (l RecordListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	return wire.NewRecordConn(conn), nil
}

// ConnContext is for an http.Server that has a RecordListener.
func ConnContext(ctx context.Context, conn net.Conn) context.Context {
	return web.WithCoalescer(ctx, wire.RecordsOf(conn).WriteThrough)
}

const (
	socketDir  = "run"
	socketName = "nexusd.sock"
	// maxSocketPath is what macOS allows; Linux allows a little more.
	maxSocketPath = 100
)

// ListenLocal opens the owner's socket. The caller must hold the data directory's
// lock, so that a socket found there is a dead broker's.
func ListenLocal(dataDir string) (net.Listener, error) {
	// The folder keeps others out from the first moment, whatever the umask.
	dir := filepath.Join(dataDir, socketDir)
	if err := errors.Join(os.MkdirAll(dir, 0o700), os.Chmod(dir, 0o700)); err != nil { //nolint:gosec // a folder
		return nil, err
	}
	return withSocketPath(dataDir, func(path string) (net.Listener, error) {
		if err := os.Remove(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
		listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: path})
		if err != nil {
			return nil, err
		}
		if err := os.Chmod(path, 0o600); err != nil {
			return nil, errors.Join(err, listener.Close())
		}
		return listener, nil
	})
}

// DialLocal connects to the owner's socket.
func DialLocal(ctx context.Context, dataDir string) (net.Conn, error) {
	dial := func(path string) (net.Conn, error) { return new(net.Dialer).DialContext(ctx, "unix", path) }
	return withSocketPath(dataDir, dial)
}

// withSocketPath reaches a socket whose path is too long through a short-lived link.
func withSocketPath[T any](dataDir string, open func(path string) (T, error)) (none T, err error) {
	dir, err := filepath.Abs(filepath.Join(dataDir, socketDir))
	if err != nil {
		return none, err
	}
	if path := filepath.Join(dir, socketName); len(path) <= maxSocketPath {
		return open(path)
	}
	temp, err := os.MkdirTemp("/tmp", "nexusd")
	if err != nil {
		return none, sysdir.ErrSocketPathTooLong(dataDir)
	}
	defer os.RemoveAll(temp)
	if err := os.Symlink(dir, filepath.Join(temp, socketDir)); err != nil {
		return none, err
	}
	return open(filepath.Join(temp, socketDir, socketName))
}
