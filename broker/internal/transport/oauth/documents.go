package oauth

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"os"
	"slices"
	"strings"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"

	"github.com/nexusd/nexusd/internal/bounds"
)

const (
	maxDocument  = 16 << 10
	fetchTimeout = 5 * time.Second
	documentTTL  = time.Hour
)

// Documents says how client ID metadata documents are obtained.
type Documents struct {
	// NoFetch leaves only the pinned ones.
	NoFetch bool
	// Pinned are files, each of which stands in for the document at its client_id.
	Pinned []string
	// Resolve, Dial and Roots are the system's unless they are set.
	Resolve func(ctx context.Context, network, host string) ([]netip.Addr, error)
	Dial    func(ctx context.Context, network, address string) (net.Conn, error)
	Roots   *x509.CertPool
}

type documents struct {
	Documents
	pinned  map[string]client
	fetched *lru.Cache[string, client]
}

func newDocuments(opts Documents) (*documents, error) {
	fetched, _ := lru.New[string, client](128) // fails only for a size below 1
	d := &documents{opts, map[string]client{}, fetched}
	if d.Resolve == nil {
		d.Resolve = net.DefaultResolver.LookupNetIP
	}
	if d.Dial == nil {
		d.Dial = new(net.Dialer).DialContext
	}
	for _, path := range opts.Pinned {
		text, err := os.ReadFile(path)
		c, invalid := readDocument(text)
		if err := cmp.Or(err, invalid); err != nil {
			return nil, fmt.Errorf("--oauth-client-document %s: %w", path, err)
		}
		d.pinned[c.ID] = c
	}
	return d, nil
}

func isDocumentURL(id string) bool {
	u, ok := parseUnambiguous(id)
	return ok && u.Scheme == "https" && u.Hostname() != "" && len(u.Path) > 1 &&
		!strings.Contains(u.Path+"/", "/../") && !strings.Contains(u.Path+"/", "/./")
}

func readDocument(text []byte) (client, error) {
	var meta metadata
	if json.Unmarshal(bytes.TrimPrefix(text, []byte("\ufeff")), &meta) != nil || !isDocumentURL(meta.ID) ||
		meta.Name == "" {
		return client{}, errors.New("it is not a JSON object with an HTTPS client_id, a client_name and redirect_uris")
	}
	c, usable := meta.client(meta.ID)
	if !usable {
		return c, errors.New("it has no redirect URI that is allowed")
	}
	return c, nil
}

// find may fetch, so it is only for a user who has signed in.
func (d *documents) find(ctx context.Context, id string) (client, error) {
	if c, ok := d.pinned[id]; ok {
		return c, nil
	}
	if c, ok := d.fetched.Get(id); ok && time.Since(c.Created) < documentTTL {
		return c, nil
	}
	if d.NoFetch {
		return client{}, errors.New("this broker fetches none")
	}
	text, err := d.fetch(ctx, id)
	if err != nil {
		return client{}, err
	}
	c, err := readDocument(text)
	switch {
	case err != nil:
		return client{}, err
	case c.ID != id:
		return client{}, errors.New("it names another client_id")
	}
	d.fetched.Add(id, c)
	return c, nil
}

// fetch uses no proxy, which would dial past dialPublic, and follows no redirect.
func (d *documents) fetch(ctx context.Context, id string) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, fetchTimeout)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, id, nil)
	if err != nil {
		return nil, err
	}
	request.Header.Set("Accept", "application/json")
	transport := &http.Transport{
		DialContext: func(_ context.Context, _, address string) (net.Conn, error) {
			return d.dialPublic(ctx, address)
		},
		TLSClientConfig: &tls.Config{RootCAs: d.Roots}, TLSHandshakeTimeout: fetchTimeout, DisableKeepAlives: true,
		MaxResponseHeaderBytes: maxDocument,
	}
	response, err := transport.RoundTrip(request)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return nil, fmt.Errorf("its server answered HTTP %d; --oauth-client-document can pin a copy",
			response.StatusCode)
	}
	text, err := bounds.ReadBody(response.Body, response.ContentLength, maxDocument)
	if errors.Is(err, bounds.ErrTooLarge) {
		err = fmt.Errorf("it is over %d KiB", maxDocument>>10)
	}
	return text, err
}

var errNotPublic = errors.New("its host is not a public address")

// globalIPv6 leaves out mapped, translated, local and multicast addresses.
var globalIPv6 = netip.MustParsePrefix("2000::/3")

// reserved are the other networks that are not the internet's, or that tunnel to ones that may not be.
var reserved = []string{
	"0.0.0.0/8", "100.64.0.0/10", "168.63.129.16/32", "192.0.0.0/24", "192.0.2.0/24", "192.88.99.0/24", "198.18.0.0/15",
	"198.51.100.0/24", "203.0.113.0/24", "240.0.0.0/4", "2001::/23", "2001:db8::/32", "2002::/16", "3fff::/20",
}

func isNotPublic(address netip.Addr) bool {
	contains := func(network string) bool { return netip.MustParsePrefix(network).Contains(address) }
	return !address.IsGlobalUnicast() || address.IsPrivate() || !address.Is4() && !globalIPv6.Contains(address) ||
		slices.ContainsFunc(reserved, contains)
}

// dialPublic dials the addresses that it has checked, so a name cannot change its answer in between.
func (d *documents) dialPublic(ctx context.Context, hostAndPort string) (conn net.Conn, err error) {
	host, port, err := net.SplitHostPort(hostAndPort)
	if err != nil {
		return nil, err
	}
	addresses, err := d.Resolve(ctx, "ip", host)
	if err != nil {
		return nil, err
	}
	for i := range addresses {
		addresses[i] = addresses[i].Unmap() // the resolver gives IPv4 addresses in either form
	}
	if len(addresses) == 0 || slices.ContainsFunc(addresses, isNotPublic) {
		return nil, errNotPublic
	}
	for _, address := range addresses {
		if conn, err = d.Dial(ctx, "tcp", net.JoinHostPort(address.String(), port)); err == nil {
			break
		}
	}
	return conn, err
}
