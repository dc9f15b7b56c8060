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
	"strings"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"

	"github.com/nexusd/nexusd/internal/bounds"
)

const (
	maxDocument                = 16 << 10
	fetchTimeout, documentLife = 5 * time.Second, time.Hour
)

// Documents says how client ID metadata documents are had.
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

func (d *documents) supported() bool { return !d.NoFetch }

func isDocumentURL(id string) bool {
	u, ok := parsePlain(id)
	return ok && u.Scheme == "https" && u.Hostname() != "" && len(u.Path) > 1 &&
		!strings.Contains(u.Path+"/", "/../") && !strings.Contains(u.Path+"/", "/./")
}

func readDocument(text []byte) (client, error) {
	var described metadata
	if json.Unmarshal(bytes.TrimPrefix(text, []byte("\ufeff")), &described) != nil || !isDocumentURL(described.ID) ||
		described.Name == "" {
		return client{}, errors.New("it is not a JSON object with an HTTPS client_id, a client_name and redirect_uris")
	}
	c, usable := described.client(described.ID)
	if !usable {
		return c, errors.New("it has no redirect URI that is allowed")
	}
	return c, nil
}

// find may fetch, so it is only for a request of the owner's.
func (d *documents) find(ctx context.Context, id string) (client, error) {
	if c, ok := d.pinned[id]; ok {
		return c, nil
	}
	if c, ok := d.fetched.Get(id); ok && time.Since(c.Created) < documentLife {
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
	if err == nil && c.ID != id {
		err = errors.New("it names another client_id")
	}
	if err == nil {
		d.fetched.Add(id, c)
	}
	return c, err
}

// fetch uses no proxy, which would dial past the guard, and follows no redirect.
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
