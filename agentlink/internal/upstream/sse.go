package upstream

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"sync/atomic"
	"time"

	"github.com/nexusd/nexusd/internal/clock"
	"github.com/nexusd/nexusd/internal/mcp"
)

var (
	errSpeaksSSE  = errors.New("it answered a POST with the stream of the SSE transport")
	errNoEndpoint = errors.New("its event stream names no endpoint")
)

// sseTransport speaks HTTP+SSE, where one stream is the session and carries all that the server says.
type sseTransport struct {
	*httpClient
	// endpoint takes our messages. The stream names it.
	endpoint atomic.Pointer[url.URL]
}

// open returns when the stream has named its endpoint.
func (t *sseTransport) open(ctx context.Context) error {
	s := t.session
	named := make(chan struct{}, 1)
	s.workers.Go(func() { s.end(t.read(named)) })
	select {
	case <-named:
		return nil
	case <-time.After(callTimeout):
		return reopenError{errNoEndpoint, detectEra}
	case <-ctx.Done():
		return context.Cause(ctx)
	case <-s.ctx.Done():
	}
	err := context.Cause(s.ctx)
	if isWrongTransport(err) {
		return reopenError{err, detectEra}
	}
	return err
}

// read returns why the stream has ended.
func (t *sseTransport) read(named chan struct{}) error {
	resp, err := t.openStream(t.session.ctx, t.url, http.Header{}) //nolint:bodyclose // the reader does
	if err != nil {
		return err
	}
	base := *t.url
	base.Scheme = resp.Request.URL.Scheme // it may have moved to HTTPS
	stream := eventStream{session: t.session, onEndpoint: func(address string) error {
		endpoint, err := base.Parse(address)
		if err != nil || !sameOrigin(&base, endpoint) {
			return errors.New("its event stream names an endpoint on another origin, which must not get its headers")
		}
		t.endpoint.Store(endpoint)
		clock.Wake(named)
		return nil
	}}
	_, err = stream.read(resp.Body)
	if errors.Is(err, errNoAnswer) {
		err = io.EOF
	}
	return fmt.Errorf("its event stream ended: %w", err)
}

func (t *sseTransport) send(ctx context.Context, _ string, message mcp.Message, _ http.Header) error {
	if cause := context.Cause(t.session.ctx); cause != nil {
		return notRunError{cause}
	}
	resp, err := t.post(ctx, t.endpoint.Load(), message.JSON(), http.Header{})
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	if resp.StatusCode/100 != 2 {
		return t.newStatusError(resp, nil)
	}
	drain(resp.Body, resp.Body)
	return nil
}

func (t *sseTransport) retract(string, mcp.Raw) bool { return false }

func (t *sseTransport) close() { t.pool.CloseIdleConnections() }
