// Package edge is where the network meets the broker: listeners, TLS, and the checks
// of a request's source, host and origin.
package edge

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"net/url"
	"strings"

	"golang.org/x/net/idna"

	"github.com/nexusd/nexusd/internal/wire"
)

// DefaultListen is the address of a broker that has no Domain.
const DefaultListen = "127.0.0.1:18777"

// Config says how the broker is reached. It takes at most one of Domain,
// TLSCert and SelfSigned; with none it serves plain HTTP.
type Config struct {
	// Listen defaults to DefaultListen, or to ":443" with a Domain.
	Listen string
	// PublicURL defaults to the Domain's, or else the listener's.
	PublicURL string
	// TrustedProxies are the addresses and networks whose forwarded headers count.
	TrustedProxies []string
	// AllowedOrigins are those whose pages may call MCP endpoints and fetch download links.
	AllowedOrigins []string

	// Domain gets a certificate by ACME, which accepts the CA's terms.
	Domain    string
	ACMEEmail string
	// ACMECA is the CA's directory URL; the default is Let's Encrypt.
	ACMECA string
	// ACMECARoot is a PEM file with the root of a private CA's own HTTPS.
	ACMECARoot string
	// HTTPListen answers challenges and redirects for a Domain; the default is ":80".
	HTTPListen string

	TLSCert, TLSKey string
	SelfSigned      bool
}

// settings is a Config that has been checked.
type settings struct {
	Config
	public  *url.URL // nil until the listener decides it
	proxies []netip.Prefix
	origins []string
}

func (c Config) secure() bool { return c.Domain != "" || c.TLSCert != "" || c.SelfSigned }

// Check reports what is wrong with the settings, and opens nothing.
func (c Config) Check() error {
	_, err := c.parse()
	return err
}

func (c Config) parse() (s settings, err error) {
	s.Config = c
	switch {
	case (c.TLSCert == "") != (c.TLSKey == ""):
		return s, errors.New("--tls-cert and --tls-key go together")
	case c.Domain != "" && (c.TLSCert != "" || c.SelfSigned) || c.TLSCert != "" && c.SelfSigned:
		return s, errors.New("choose one of --domain, --tls-cert and --self-signed")
	case c.Domain != "":
		if s.Domain, err = cleanHost(c.Domain); err != nil {
			return s, fmt.Errorf("--domain takes a bare name such as nexus.example.com, not %q", c.Domain)
		}
		s.Listen = cmp.Or(c.Listen, ":443")
		s.HTTPListen = cmp.Or(c.HTTPListen, ":80")
	}
	s.Listen = cmp.Or(s.Listen, DefaultListen)
	host, _, err := net.SplitHostPort(s.Listen)
	if err != nil {
		return s, fmt.Errorf("--listen takes an address and a port, such as %s or :443, not %q", DefaultListen,
			s.Listen)
	}
	if s.proxies, err = parseProxies(c.TrustedProxies); err != nil {
		return s, err
	}
	if s.origins, err = parseOrigins(c.AllowedOrigins); err != nil {
		return s, err
	}
	if !c.secure() && !wire.IsLoopback(host) && len(s.proxies) == 0 {
		return s, fmt.Errorf("plain HTTP on %s would expose tokens to the network. "+
			"Serve HTTPS with --domain, --self-signed or --tls-cert; "+
			"or, behind a proxy that ends TLS, name it with --trusted-proxies; or listen on 127.0.0.1", s.Listen)
	}
	if c.PublicURL != "" {
		s.public, err = s.parsePublicURL()
	}
	return s, err
}

// cleanHost returns a name or address as it appears in a Host header.
func cleanHost(host string) (string, error) {
	if address, err := netip.ParseAddr(host); err == nil && address.Zone() == "" {
		return address.String(), nil
	}
	name, err := hostProfile.ToASCII(strings.TrimSuffix(strings.TrimSpace(host), "."))
	if err != nil || name == "" || strings.Trim(name, "abcdefghijklmnopqrstuvwxyz0123456789.-_") != "" {
		return "", fmt.Errorf("%q is not a host name", host)
	}
	return name, nil
}

// Container names have underscores, which the strict rules forbid.
var hostProfile = idna.New(idna.MapForLookup(), idna.StrictDomainName(false))

func (s settings) parsePublicURL() (*url.URL, error) {
	u, err := url.Parse(strings.TrimSpace(s.PublicURL))
	if err != nil || u.Scheme != "https" && u.Scheme != "http" {
		return nil, errors.New("--public-url must be a URL such as https://nexus.example.com")
	}
	host, err := cleanHost(u.Hostname())
	if err != nil {
		return nil, fmt.Errorf("--public-url: %w", err)
	}
	public := origin(u.Scheme, host, u.Port())
	switch {
	case u.User != nil || u.Path != "" && u.Path != "/" || strings.ContainsAny(s.PublicURL, "?#"):
		return nil, fmt.Errorf("--public-url must have no path, query, fragment or user name; use %s", public)
	case u.Scheme == "http" && (s.secure() || !wire.IsLoopback(host)):
		return nil, errors.New("--public-url must start with https://, unless the broker serves plain HTTP on loopback")
	case s.Domain != "" && host != s.Domain:
		return nil, fmt.Errorf("--public-url names %s, but the certificate will be for --domain %s", host, s.Domain)
	}
	return public, nil
}

// origin writes an address as a browser does, without the scheme's own port.
func origin(scheme, host, port string) *url.URL {
	if scheme == "https" && port == "443" || scheme == "http" && port == "80" {
		port = ""
	}
	return &url.URL{Scheme: scheme, Host: strings.TrimSuffix(net.JoinHostPort(host, port), ":")}
}

func parseProxies(texts []string) ([]netip.Prefix, error) {
	var proxies []netip.Prefix
	for _, text := range strings.Fields(strings.Join(texts, " ")) {
		network, err := netip.ParsePrefix(text)
		if address, addressErr := netip.ParseAddr(text); addressErr == nil {
			network, err = address.Unmap().Prefix(address.Unmap().BitLen())
		}
		if err != nil {
			return nil, fmt.Errorf(
				"--trusted-proxies takes addresses and networks such as 127.0.0.1 or 10.0.0.0/8, not %q", text)
		}
		proxies = append(proxies, network)
	}
	return proxies, nil
}

// Plan is what Open would make of a Config.
type Plan struct {
	Listen []Address
	// Public is nil if the listener would decide it.
	Public *url.URL
}

// Address is a TCP address, and the flag that sets it.
type Address struct{ At, Flag string }

// Plan checks the Config without opening anything.
func (c Config) Plan() (Plan, error) {
	s, err := c.parse()
	plan := Plan{[]Address{{s.Listen, "--listen"}}, s.public}
	if s.Domain != "" {
		plan.Listen = append(plan.Listen, Address{s.HTTPListen, "--http-listen"})
		plan.Public = cmp.Or(s.public, origin("https", s.Domain, ""))
	}
	return plan, err
}
