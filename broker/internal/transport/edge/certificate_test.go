package edge

import (
	"path/filepath"
	"testing"

	"github.com/rs/zerolog"

	"github.com/nexusd/nexusd/internal/diag"
)

func TestTheServedCertificateAndItsSourceAreTold(t *testing.T) {
	dir := t.TempDir()
	// The self-signed broker leaves the files that the next one serves.
	for _, c := range []struct {
		config       Config
		source       diag.CertificateSource
		served, isCA bool
	}{
		{Config{}, diag.NoTLS, false, false},
		{Config{SelfSigned: true}, diag.FromOwnCA, true, false},
		{
			Config{TLSCert: filepath.Join(dir, "tls", "ca.pem"), TLSKey: filepath.Join(dir, "tls", "ca.key")},
			diag.FromFiles, true, true,
		},
	} {
		c.config.Listen = "127.0.0.1:0"
		e, err := Open(c.config, Home{DataDir: dir}, zerolog.Nop())
		if err != nil {
			t.Fatal(err)
		}
		leaf, source := e.Certificate()
		if source != c.source || (leaf != nil) != c.served || c.served && leaf.IsCA != c.isCA {
			t.Errorf("%+v: got %v from %s", c.config, leaf, source)
		}
		e.Close()
	}
}
