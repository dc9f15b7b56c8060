package edge

import (
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"os"
	"sync"
	"sync/atomic"

	"github.com/rs/zerolog"

	"github.com/nexusd/nexusd/internal/diag"
)

// Certificate returns the one that is being served. It is nil without TLS, and until ACME has brought one.
func (e *Edge) Certificate() (leaf *x509.Certificate, source diag.CertificateSource) {
	s := e.settings
	source = diag.FromFiles
	switch {
	case !s.secure():
		return nil, diag.NoTLS
	case s.Domain != "":
		// The cache is read directly, because certmagic's GetCertificate needs a real handshake.
		for _, cached := range e.acmeCache.AllMatchingCertificates(s.Domain) {
			if leaf == nil || cached.Leaf.NotAfter.After(leaf.NotAfter) {
				leaf = cached.Leaf
			}
		}
		return leaf, diag.FromACME
	case s.SelfSigned:
		source = diag.FromOwnCA
	}
	if served, err := e.TLS.GetCertificate(nil); err == nil {
		leaf = served.Leaf
	}
	return leaf, source
}

// RenewalProblem is why the last attempt at a new certificate failed, or nil if it did not.
func (e *Edge) RenewalProblem() error {
	if problem := e.renewal.Load(); problem != nil {
		return *problem
	}
	return nil
}

// certFiles serves a certificate from files that something else renews.
type certFiles struct {
	certPath, keyPath string
	log               zerolog.Logger
	problem           *atomic.Pointer[error]

	mu      sync.Mutex
	current *tls.Certificate
	tried   [2]os.FileInfo
}

// load reads the files if they have changed since it last tried.
func (c *certFiles) load() error {
	changed := c.current == nil
	for i, path := range []string{c.certPath, c.keyPath} {
		now, _ := os.Stat(path) // LoadX509KeyPair reports a missing file
		changed = changed || !unchanged(c.tried[i], now)
		c.tried[i] = now
	}
	if !changed {
		return nil
	}
	pair, err := tls.LoadX509KeyPair(c.certPath, c.keyPath)
	c.problem.Store(&err)
	if err != nil {
		return fmt.Errorf("cannot use --tls-cert and --tls-key, which must be a matching pair in PEM: %w", err)
	}
	c.current = &pair
	c.log.Info().Time("expires", pair.Leaf.NotAfter).Msg("certificate loaded")
	return nil
}

func unchanged(was, now os.FileInfo) bool {
	if was == nil || now == nil {
		return was == now
	}
	return os.SameFile(was, now) && was.ModTime().Equal(now.ModTime()) && was.Size() == now.Size()
}

// certificate keeps the old pair while a renewal has written only one of the files.
func (c *certFiles) certificate(*tls.ClientHelloInfo) (*tls.Certificate, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := c.load(); err != nil {
		c.log.Warn().Err(err).Msg("keeping the previous certificate")
	}
	return c.current, nil
}
