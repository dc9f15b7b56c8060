package edge

import (
	"crypto/x509"

	"github.com/nexusd/nexusd/internal/diag"
)

// Certificate returns the one that is being served. It is nil without TLS, and until ACME has brought one.
func (e *Edge) Certificate() (leaf *x509.Certificate, source diag.CertificateSource) {
	switch s := e.settings; {
	case !s.secure():
		return nil, diag.NoTLS
	case s.Domain != "":
		// The cache is read directly, because certmagic's GetCertificate needs a real handshake.
		for _, cached := range e.acme.cache.AllMatchingCertificates(s.Domain) {
			if leaf == nil || cached.Leaf.NotAfter.After(leaf.NotAfter) {
				leaf = cached.Leaf
			}
		}
		return leaf, diag.FromACME
	case s.SelfSigned:
		source = diag.FromOwnCA
	default:
		source = diag.FromFiles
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
