package testbed

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

// Client speaks plain HTTP to a broker, and shares no code with it.
type Client struct {
	T     *testing.T
	HTTP  *http.Client
	URL   string
	Token string
}

// AtServer returns a client whose /mcp is that of one server.
func (c Client) AtServer(node, server string) Client {
	c.URL += "/nodes/" + node + "/" + server
	return c
}

// WithToken returns a client with another bearer token, or with none.
func (c Client) WithToken(token string) Client {
	c.Token = token
	return c
}

// Response is an HTTP response that has been read to its end, or the error that prevented that.
type Response struct {
	Protocol string
	Status   int
	Header   http.Header
	Body     string
	Err      error
}

// Open sends a request to a path or a whole URL, and leaves the body to the caller. The headers are names and values in
// turn. Open sends a request to a path or a whole URL, and leaves the body to the caller. The headers are names and
// values in turn.
func (c Client) Open(ctx context.Context, method, target, body string, headers ...string) (*http.Response, error) {
	if strings.HasPrefix(target, "/") {
		target = c.URL + target
	}
	req := must.Get(http.NewRequestWithContext(ctx, method, target, strings.NewReader(body)))
	if c.Token != "" {
		req.Header.Set("Authorization", "Bearer "+c.Token)
	}
	for i := 0; i < len(headers); i += 2 {
		req.Header.Set(headers[i], headers[i+1])
	}
	req.Host = cmp.Or(req.Header.Get("Host"), req.Host)
	return c.HTTP.Do(req)
}

// DoContext is Open, and reads the whole response.
func (c Client) DoContext(ctx context.Context, method, target, body string, headers ...string) Response {
	ctx, cancel := context.WithTimeout(ctx, 2*check.Timeout)
	defer cancel()
	resp, err := c.Open(ctx, method, target, body, headers...)
	if err != nil {
		return Response{Err: err}
	}
	defer resp.Body.Close()
	data, err := io.ReadAll(resp.Body)
	return Response{resp.Proto, resp.StatusCode, resp.Header, string(data), err}
}

// Do is DoContext without a context.
func (c Client) Do(method, target, body string, headers ...string) Response {
	return c.DoContext(context.Background(), method, target, body, headers...)
}

// Get is Do for a GET.
func (c Client) Get(target string, headers ...string) Response {
	return c.Do(http.MethodGet, target, "", headers...)
}

// RoundTrip sends a request with the client's token.
func (c Client) RoundTrip(r *http.Request) (*http.Response, error) {
	r = r.Clone(r.Context())
	r.Header.Set("Authorization", "Bearer "+c.Token)
	return c.HTTP.Transport.RoundTrip(r)
}

// NewHTTPClient returns a client that trusts only rootPEM, and follows no redirect.
func NewHTTPClient(t *testing.T, rootPEM []byte) *http.Client {
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(rootPEM)
	transport := &http.Transport{TLSClientConfig: &tls.Config{RootCAs: roots}, ForceAttemptHTTP2: true}
	t.Cleanup(transport.CloseIdleConnections)
	return &http.Client{
		Transport:     transport,
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}
}

// Contains checks the status, and that the body contains words.
func (r Response) Contains(t *testing.T, status int, words ...string) {
	t.Helper()
	check.Contains(t, r.Body, words...)
	check.Equal(t, "the status", r.Status, status)
}

// Equals checks the status and the whole body.
func (r Response) Equals(t *testing.T, status int, body string) {
	t.Helper()
	if r.Err != nil || r.Status != status || r.Body != body {
		t.Fatalf("got status %d, %d bytes, error %v; want status %d and %d other bytes. It began: %.200q", r.Status,
			len(r.Body), r.Err, status, len(body), r.Body)
	}
}

// RootCAs returns the authorities that the client trusts.
func (c Client) RootCAs() *x509.CertPool {
	return c.HTTP.Transport.(*http.Transport).TLSClientConfig.RootCAs
}
