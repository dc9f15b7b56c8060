package sso

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"time"

	"github.com/coreos/go-oidc/v3/oidc"
)

const (
	// timeout is for all the requests of one step together.
	timeout        = 10 * time.Second
	maxResponse    = 1 << 20
	maxHeaders     = 64 << 10
	maxConnections = 32
)

// newTransport keeps no connection open, since sign-ins are rare.
func newTransport() http.RoundTripper {
	return &http.Transport{
		Proxy: http.ProxyFromEnvironment, DisableKeepAlives: true, MaxConnsPerHost: maxConnections,
		MaxResponseHeaderBytes: maxHeaders, TLSHandshakeTimeout: timeout,
	}
}

// connect returns the context of one step, which carries the client that the libraries use.
func (p *Provider) connect(ctx context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithTimeout(ctx, p.timeout)
	return oidc.ClientContext(ctx, p.client(ctx)), cancel
}

func (p *Provider) client(ctx context.Context) *http.Client {
	return &http.Client{Transport: bounded{ctx, p.transport}}
}

// bounded ends each request with its step, even the one for the keys, which the library detaches from its caller.
type bounded struct {
	step context.Context
	next http.RoundTripper
}

// statusError stands in for the libraries' errors, which quote the response's body.
type statusError int

func (s statusError) Error() string { return fmt.Sprint("HTTP status ", int(s)) }

func (b bounded) RoundTrip(request *http.Request) (*http.Response, error) {
	response, err := b.next.RoundTrip(request.WithContext(b.step))
	if err != nil {
		return nil, err
	}
	// A redirect is not followed, since it would take the client's secret along.
	status := response.StatusCode
	refusal := request.Method == http.MethodPost &&
		(status == http.StatusBadRequest || status == http.StatusUnauthorized || status == http.StatusForbidden)
	if status != http.StatusOK && !refusal {
		_ = response.Body.Close() // the status is the error
		return nil, statusError(status)
	}
	response.Body = http.MaxBytesReader(nil, response.Body, maxResponse)
	return response, nil
}

func (p *Provider) checkKeys(ctx context.Context, d *discovered) error {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, d.keysURL, nil)
	if err != nil {
		return p.failed("its keys", err)
	}
	response, err := p.client(ctx).Do(request)
	if err != nil {
		return p.failed("its keys", err)
	}
	defer response.Body.Close()
	var set struct{ Keys []json.RawMessage }
	if err := json.NewDecoder(response.Body).Decode(&set); err != nil || len(set.Keys) == 0 {
		return p.unusable("it publishes no keys to check its ID tokens with")
	}
	return nil
}
