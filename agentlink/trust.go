package agentlink

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/nexusd/nexusd/internal/wire"
)

var pinForm = regexp.MustCompile(`^sha256:[0-9a-f]{64}$`)

func (i Identity) tlsConfig() (*tls.Config, error) {
	config := &tls.Config{MinVersion: tls.VersionTLS12}
	if i.CA != "" {
		config.RootCAs = x509.NewCertPool()
		if !config.RootCAs.AppendCertsFromPEM([]byte(i.CA)) {
			return nil, errors.New("the certificate in the identity file is damaged; remove the file and pair again")
		}
	}
	return config, nil
}

// pinnedTLS trusts the one certificate with this pin, which the broker must
// present in its chain, and passes that certificate to found.
func pinnedTLS(pin, host string, found func(certificatePEM string)) (*tls.Config, error) {
	pin = strings.ToLower(strings.TrimSpace(pin))
	if !pinForm.MatchString(pin) {
		return nil, errors.New(`the CA pin must be "sha256:" and 64 hex digits, as "nexusd pair" prints it`)
	}
	return &tls.Config{
		MinVersion:         tls.VersionTLS12,
		InsecureSkipVerify: true, //nolint:gosec // VerifyConnection does the whole check
		VerifyConnection: func(state tls.ConnectionState) error {
			chain := state.PeerCertificates
			i := slices.IndexFunc(chain, func(c *x509.Certificate) bool { return wire.Pin(c) == pin })
			if i < 0 {
				return errors.New("the server's certificate does not match the CA pin; check the endpoint and the pin")
			}
			options := x509.VerifyOptions{DNSName: host, Roots: x509.NewCertPool(), Intermediates: x509.NewCertPool()}
			options.Roots.AddCert(chain[i])
			for _, certificate := range chain[1:] {
				options.Intermediates.AddCert(certificate)
			}
			if _, err := chain[0].Verify(options); err != nil {
				return err
			}
			found(string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: chain[i].Raw})))
			return nil
		},
	}, nil
}

func explainTLS(err error) error {
	if _, untrusted := errors.AsType[x509.UnknownAuthorityError](err); untrusted {
		return fmt.Errorf(`%w; for a self-signed broker, pair with the --ca-pin that "nexusd pair" prints`, err)
	}
	return err
}
