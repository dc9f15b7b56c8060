package edge

import (
	"bytes"
	"cmp"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rs/zerolog"

	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/broker/internal/platform/store/sharedfile"
	"github.com/nexusd/nexusd/internal/atomicfile"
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

const (
	caCertFile = "tls/ca.pem"
	caKeyFile  = "tls/ca.key"

	caLifetime   = 30 * 365 * 24 * time.Hour
	leafLifetime = 90 * 24 * time.Hour
	// maxClockSkew lets in clients whose clocks are behind.
	maxClockSkew = 24 * time.Hour
)

// ownCA is a broker's own certificate authority. Nodes pin it, so it is never
// replaced; the server certificate lives in memory and is issued again as it ages.
type ownCA struct {
	ca         tls.Certificate
	publicHost string

	mu   sync.Mutex
	leaf *tls.Certificate
}

func openOwnCA(home Home, publicHost string) (own *ownCA, err error) {
	own = &ownCA{publicHost: publicHost}
	if home.Cluster == nil {
		own.ca, err = openCAFiles(home.DataDir)
	} else {
		own.ca, err = openSharedCA(home)
	}
	return own, err
}

func openCAFiles(dataDir string) (ca tls.Certificate, err error) {
	certPath, keyPath := filepath.Join(dataDir, caCertFile), filepath.Join(dataDir, caKeyFile)
	if _, err := os.Stat(certPath); errors.Is(err, fs.ErrNotExist) {
		if err := createCAFiles(certPath, keyPath); err != nil {
			return ca, fmt.Errorf("cannot create the broker's CA: %w", err)
		}
	}
	if ca, err = tls.LoadX509KeyPair(certPath, keyPath); err != nil {
		return ca, fmt.Errorf("cannot load the broker's CA; restore %s from a backup, or remove it and pair every "+
			"node again: %w", filepath.Dir(certPath), err)
	}
	return ca, nil
}

// createCAFiles writes the certificate last: until then a crash leaves nothing pinned.
func createCAFiles(certPath, keyPath string) error {
	cert, key, err := newCA()
	if err := cmp.Or(err, os.MkdirAll(filepath.Dir(keyPath), 0o700)); err != nil {
		return err
	}
	if err := atomicfile.WriteFile(keyPath, key, 0o600); err != nil {
		return err
	}
	return atomicfile.WriteFile(certPath, cert, 0o644)
}

// openSharedCA makes the cluster's CA if it has none. Only the certificate goes to the data directory, for clients.
func openSharedCA(home Home) (ca tls.Certificate, err error) {
	var cert, key []byte
	err = store.Detached(home.Store)(func(tx store.Tx) (err error) {
		if cert, err = sharedfile.Get(tx, caCertFile); err == nil {
			key, err = sharedfile.Get(tx, caKeyFile)
		} else if errors.Is(err, fs.ErrNotExist) {
			cert, key, err = newCA()
			err = cmp.Or(err, sharedfile.Set(tx, caCertFile, 0o644, cert), sharedfile.Set(tx, caKeyFile, 0o600, key))
		}
		return err
	})
	if err == nil {
		ca, err = tls.X509KeyPair(cert, key)
	}
	if err != nil {
		return ca, fmt.Errorf("cannot load the cluster's CA from the database: %w", err)
	}
	certPath := filepath.Join(home.DataDir, caCertFile)
	if present, _ := os.ReadFile(certPath); bytes.Equal(present, cert) {
		return ca, nil
	}
	if _, err := os.Stat(filepath.Join(home.DataDir, caKeyFile)); err == nil {
		return ca, fmt.Errorf("%s holds a single broker's CA, which is not the cluster's; give this broker a new "+
			"--data-dir", filepath.Dir(certPath))
	}
	return ca, cmp.Or(os.MkdirAll(filepath.Dir(certPath), 0o700), atomicfile.WriteFile(certPath, cert, 0o644))
}

// newCA returns a certificate and its key, as PEM.
func newCA() (cert, key []byte, err error) {
	ca, err := issue(&x509.Certificate{
		Subject: pkix.Name{CommonName: "Nexusd CA " + rand.Text()[:8]}, NotAfter: time.Now().Add(caLifetime),
		IsCA: true, BasicConstraintsValid: true, MaxPathLenZero: true, KeyUsage: x509.KeyUsageCertSign,
	}, nil)
	if err != nil {
		return nil, nil, err
	}
	key, err = x509.MarshalPKCS8PrivateKey(ca.PrivateKey)
	return encodePEM("CERTIFICATE", ca.Leaf.Raw), encodePEM("PRIVATE KEY", key), err
}

func encodePEM(kind string, der []byte) []byte {
	return pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der})
}

// issue signs template for a new key. With no issuer, that key signs.
func issue(template *x509.Certificate, issuer *tls.Certificate) (*tls.Certificate, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	if issuer == nil {
		issuer = &tls.Certificate{Leaf: template, PrivateKey: key}
	}
	template.NotBefore = time.Now().Add(-maxClockSkew)
	der, err := x509.CreateCertificate(rand.Reader, template, issuer.Leaf, key.Public(), issuer.PrivateKey)
	if err != nil {
		return nil, err
	}
	leaf, err := x509.ParseCertificate(der)
	// The chain includes the CA, which a pairing node knows only by its pin.
	return &tls.Certificate{Certificate: append([][]byte{der}, issuer.Certificate...), PrivateKey: key, Leaf: leaf}, err
}

func (o *ownCA) certificate(*tls.ClientHelloInfo) (_ *tls.Certificate, err error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.leaf != nil && time.Until(o.leaf.Leaf.NotAfter) > leafLifetime/3 {
		return o.leaf, nil
	}
	template := &x509.Certificate{
		Subject: pkix.Name{CommonName: "nexusd"}, NotAfter: time.Now().Add(leafLifetime),
		KeyUsage: x509.KeyUsageDigitalSignature, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
		DNSNames: []string{"localhost"}, IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1), net.IPv6loopback},
	}
	if address := net.ParseIP(o.publicHost); address != nil {
		template.IPAddresses = append(template.IPAddresses, address)
	} else {
		template.DNSNames = append(template.DNSNames, o.publicHost)
	}
	o.leaf, err = issue(template, &o.ca)
	return o.leaf, err
}
