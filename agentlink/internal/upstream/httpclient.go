package upstream

import (
	"bytes"
	"cmp"
	"compress/gzip"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"net/url"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/net/http/httpguts"

	"github.com/nexusd/nexusd/agentlink/mcpconfig"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

const (
	maxIdle      = 256
	maxRedirects = 5
	// idleTimeout is below the 5 s of Node.js and uvicorn: a call sent on a
	// connection that the server is just closing could not be repeated.
	idleTimeout = 4 * time.Second
)

// httpClient makes the requests of both HTTP transports, all to one origin.
type httpClient struct {
	session *session
	url     *url.URL
	header  http.Header
	pool    interface {
		http.RoundTripper
		CloseIdleConnections()
	}
	legacyVersion atomic.Pointer[string]
}

func newHTTPClient(config mcpconfig.Server, s *session) (*httpClient, error) {
	u, err := url.Parse(config.URL)
	if err != nil {
		return nil, errors.New("its URL is not valid") // it may hold a key, so it is not repeated
	}
	pool := http.DefaultTransport.(*http.Transport).Clone()
	pool.MaxIdleConns = maxIdle
	pool.MaxIdleConnsPerHost = maxIdle
	pool.DisableCompression = true
	pool.IdleConnTimeout = idleTimeout
	c := &httpClient{session: s, url: u, pool: pool}
	switch {
	case u.Scheme == "unix": // as VS Code writes it: unix:///path/to.sock#/mcp
		pool.Proxy = nil
		pool.DialContext = func(ctx context.Context, _, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "unix", u.Path)
		}
		c.url = &url.URL{Scheme: "http", Host: "localhost", Path: cmp.Or(u.Fragment, "/")}
	case canPeek && u.Scheme == "http" && wire.IsLoopback(u.Hostname()):
		c.pool = &loopbackTransport{address: net.JoinHostPort(u.Hostname(), portOf(u))}
	}
	c.header = http.Header{"User-Agent": {"agentlink/" + s.opts.Version}}
	if u.User != nil {
		password, _ := u.User.Password()
		(&http.Request{Header: c.header}).SetBasicAuth(u.User.Username(), password)
	}
	for name, value := range config.Headers {
		value = strings.TrimSpace(value) // a token from a file often ends in a line break
		if !httpguts.ValidHeaderFieldName(name) || !httpguts.ValidHeaderFieldValue(value) {
			return nil, fmt.Errorf("its header %q has a character that HTTP does not allow", name)
		}
		c.header.Set(name, value)
	}
	// Each request has its own, which the official client also puts before an entry's.
	c.header.Del("Accept")
	c.header.Del("Content-Type")
	return c, nil
}

func portOf(u *url.URL) string {
	if u.Scheme == "https" {
		return cmp.Or(u.Port(), "443")
	}
	return cmp.Or(u.Port(), "80")
}

func sameOrigin(a, b *url.URL) bool {
	return a.Scheme == b.Scheme && strings.EqualFold(a.Hostname(), b.Hostname()) && portOf(a) == portOf(b)
}

var (
	jsonType    = []string{"application/json"}
	streamType  = []string{"text/event-stream"}
	eitherType  = []string{"application/json, text/event-stream"}
	errNoStream = errors.New("it offers no event stream")
)

func (c *httpClient) post(ctx context.Context, to *url.URL, body []byte, header http.Header) (*http.Response, error) {
	header["Content-Type"] = jsonType
	header["Accept"] = eitherType
	return c.do(ctx, http.MethodPost, to, body, header)
}

// openStream returns a response that is an event stream.
func (c *httpClient) openStream(ctx context.Context, at *url.URL, header http.Header) (*http.Response, error) {
	header["Accept"] = streamType
	resp, err := c.do(ctx, http.MethodGet, at, nil, header)
	if err != nil || resp.StatusCode == http.StatusOK && isEventStream(resp) {
		return resp, err
	}
	_ = resp.Body.Close()
	if resp.StatusCode != http.StatusOK {
		return nil, fmt.Errorf("%w: %w", errNoStream, c.newStatusError(resp, nil))
	}
	return nil, errNoStream
}

func isEventStream(resp *http.Response) bool {
	return strings.HasPrefix(strings.ToLower(resp.Header.Get("Content-Type")), "text/event-stream")
}

// do sends one request with the entry's headers and its OAuth token, if it has one.
// A request that was refused for its token, or for having none, has not run. It is repeated if there is a new one.
func (c *httpClient) do(
	ctx context.Context, method string, to *url.URL, body []byte, header http.Header,
) (*http.Response, error) {
	maps.Copy(header, c.header)
	if version := c.legacyVersion.Load(); version != nil && header.Get(mcp.HeaderVersion) != mcp.Modern {
		header.Set(mcp.HeaderVersion, *version)
	}
	tokens := c.session.opts.OAuth
	token, err := tokens.Token()
	for repeated := false; err == nil; repeated = true {
		if token != "" {
			header.Set("Authorization", "Bearer "+token)
		}
		resp, failure := c.roundTrip(ctx, method, to, body, header)
		if failure != nil || tokens == nil {
			return resp, failure
		}
		if resp.StatusCode != http.StatusUnauthorized {
			tokens.Accepted()
			return resp, nil
		}
		refused := token
		if !repeated {
			token, err = tokens.Replace(refused)
		}
		if err == nil && (token == "" || token == refused) {
			return resp, nil
		}
		_ = resp.Body.Close()
		header = header.Clone() // net/http may still read it
	}
	return nil, notRunError{err}
}

// roundTrip follows redirects, such as from /mcp to /mcp/, but takes the headers to no other origin.
func (c *httpClient) roundTrip(
	ctx context.Context, method string, to *url.URL, body []byte, header http.Header,
) (*http.Response, error) {
	for hops := 0; ; hops++ {
		req := &http.Request{Method: method, URL: to, Header: header, ContentLength: int64(len(body))}
		if len(body) > 0 {
			req.GetBody = func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(body)), nil }
			req.Body, _ = req.GetBody()
		}
		resp, err := c.pool.RoundTrip(req.WithContext(ctx))
		if failed, ok := errors.AsType[*net.OpError](err); ok && failed.Op == "dial" && ctx.Err() == nil {
			c.session.end(err)
			return nil, notRunError{err}
		}
		if err != nil {
			return nil, err
		}
		if to = c.redirectOf(resp); to == nil || hops == maxRedirects {
			decompress(resp)
			return resp, nil
		}
		_ = resp.Body.Close()
	}
}

// redirectOf returns where a response leads, if that keeps the method, and the origin or its HTTPS twin.
func (c *httpClient) redirectOf(resp *http.Response) *url.URL {
	switch resp.StatusCode {
	case http.StatusTemporaryRedirect, http.StatusPermanentRedirect:
	case http.StatusMovedPermanently, http.StatusFound, http.StatusSeeOther:
		if resp.Request.Method != http.MethodGet {
			return nil
		}
	default:
		return nil
	}
	from := resp.Request.URL
	next, err := resp.Location()
	if err != nil {
		return nil
	}
	_, plainOnly := c.pool.(*loopbackTransport)
	upgrades := !plainOnly && from.Port() == "" && sameOrigin(&url.URL{Scheme: "https", Host: from.Host}, next)
	if !sameOrigin(from, next) && !upgrades {
		return nil
	}
	return next
}

// decompress serves a server that compresses although it was not asked to.
func decompress(resp *http.Response) {
	if strings.EqualFold(resp.Header.Get("Content-Encoding"), "gzip") {
		resp.Body = &gzipBody{ReadCloser: resp.Body}
		resp.ContentLength = -1
	}
}

type gzipBody struct {
	io.ReadCloser
	plain *gzip.Reader
}

func (b *gzipBody) Read(p []byte) (n int, err error) {
	if b.plain == nil {
		if b.plain, err = gzip.NewReader(b.ReadCloser); err != nil {
			return 0, err
		}
	}
	return b.plain.Read(p)
}
