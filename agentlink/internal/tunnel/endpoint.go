package tunnel

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/nexusd/nexusd/internal/wire"
)

var pinPattern = regexp.MustCompile(`^sha256:[0-9a-f]{64}$`)

// ParseEndpoint refuses any address to which the token would travel in the clear.
func ParseEndpoint(endpoint string) (*url.URL, error) {
	u, err := url.Parse(strings.TrimRight(strings.TrimSpace(endpoint), "/"))
	switch {
	case err != nil || u.Hostname() == "" || u.Scheme != "https" && u.Scheme != "http":
		return nil, errors.New("the endpoint must be a URL such as https://nexus.example.com")
	case u.User != nil || u.RawQuery != "" || u.ForceQuery || u.Fragment != "":
		return nil, errors.New("the endpoint must have no user name, query or fragment")
	case u.Path == "/mcp":
		return nil, fmt.Errorf("that is the address for MCP clients; a node's endpoint is %s://%s", u.Scheme, u.Host)
	case u.Scheme == "http" && !wire.IsLoopback(u.Hostname()):
		return nil, fmt.Errorf("plain HTTP to %s would expose the device token; use https://, which nexusd serves "+
			"with --domain or --self-signed", u.Host)
	}
	return u, nil
}

// WhyNotQUIC says why QUIC cannot be used for endpoint, or returns "".
func WhyNotQUIC(endpoint *url.URL) string {
	if endpoint.Scheme != "https" {
		return "the endpoint is plain HTTP"
	}
	if proxy, _ := http.ProxyFromEnvironment(&http.Request{URL: endpoint}); proxy != nil {
		return "a proxy variable is set, and QUIC would go around it"
	}
	return ""
}

// NewHTTPTransport speaks HTTP/1.1, which a WebSocket needs, and keeps no idle connection.
func NewHTTPTransport(tlsConfig *tls.Config) http.RoundTripper {
	return &http.Transport{
		Proxy: http.ProxyFromEnvironment, TLSClientConfig: tlsConfig, DisableKeepAlives: true,
		TLSHandshakeTimeout: 10 * time.Second,
		DialContext: func(ctx context.Context, network, address string) (net.Conn, error) {
			conn, err := (&net.Dialer{Timeout: 5 * time.Second, KeepAlive: -1}).DialContext(ctx, network, address)
			if err != nil {
				return nil, err
			}
			return wire.NewRecordConn(conn), nil
		},
	}
}

// TLSConfig trusts the certificate ca, in PEM, or the system's roots if ca is empty.
func TLSConfig(ca string) (*tls.Config, error) {
	config := &tls.Config{MinVersion: tls.VersionTLS12}
	if ca != "" {
		config.RootCAs = x509.NewCertPool()
		if !config.RootCAs.AppendCertsFromPEM([]byte(ca)) {
			return nil, errors.New("the certificate in the identity file is damaged; remove the file and pair again")
		}
	}
	return config, nil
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

// ExplainTLS adds the usual remedy to the error of an untrusted certificate.
func ExplainTLS(err error) error {
	if _, untrusted := errors.AsType[x509.UnknownAuthorityError](err); untrusted {
		return fmt.Errorf(`%w; for a self-signed broker, pair with the --ca-pin that "nexusd pair" prints`, err)
	}
	return err
}
