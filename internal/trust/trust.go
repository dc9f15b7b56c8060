// Package trust decides whether a credential may be sent to an address, for a node and for "nexusd login".
package trust

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"net/url"
	"slices"
	"strings"

	"github.com/nexusd/nexusd/internal/lazyregexp"
	"github.com/nexusd/nexusd/internal/wire"
)

var pinPattern = lazyregexp.New(`^sha256:[0-9a-f]{64}$`)

// ParseEndpoint refuses any address of a broker to which the named credential would travel in the clear.
func ParseEndpoint(endpoint, credential string) (*url.URL, error) {
	u, err := url.Parse(strings.TrimRight(strings.TrimSpace(endpoint), "/"))
	switch {
	case err != nil || u.Hostname() == "" || u.Scheme != "https" && u.Scheme != "http":
		return nil, errors.New("the endpoint must be a URL such as https://nexus.example.com")
	case u.User != nil || u.RawQuery != "" || u.ForceQuery || u.Fragment != "":
		return nil, errors.New("the endpoint must have no user name, query or fragment")
	case u.Path == "/mcp":
		return nil, fmt.Errorf("that is the address for MCP clients; the endpoint is %s://%s", u.Scheme, u.Host)
	case u.Scheme == "http" && !wire.IsLoopback(u.Hostname()):
		return nil, fmt.Errorf("plain HTTP to %s would expose the %s; use https://, which nexusd serves "+
			"with --domain or --self-signed", u.Host, credential)
	}
	return u, nil
}

// TLS trusts the certificate ca, in PEM, or the system's roots if ca is empty. It is not ok if ca is damaged.
func TLS(ca string) (config *tls.Config, ok bool) {
	config = &tls.Config{MinVersion: tls.VersionTLS12}
	if ca == "" {
		return config, true
	}
	config.RootCAs = x509.NewCertPool()
	return config, config.RootCAs.AppendCertsFromPEM([]byte(ca))
}

// PinnedTLS trusts the one certificate with this pin, which the broker must
// present in its chain, and passes that certificate to found.
func PinnedTLS(pin, host string, found func(certificatePEM string)) (*tls.Config, error) {
	pin = strings.ToLower(strings.TrimSpace(pin))
	if !pinPattern.MatchString(pin) {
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
