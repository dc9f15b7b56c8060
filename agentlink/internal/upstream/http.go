package upstream

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"net/url"
	"path"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/net/http/httpguts"

	"github.com/nexusd/nexusd/agentlink/mcpconfig"
	"github.com/nexusd/nexusd/internal/bounds"
	"github.com/nexusd/nexusd/internal/clock"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

const (
	maxIdle      = 256
	maxRedirects = 3
	// idleTimeout is below the 5 s of Node.js and uvicorn: a call sent on a
	// connection that the server is just closing could not be repeated.
	idleTimeout = 4 * time.Second
)

var (
	errNoStream    = errors.New("it offers no stream")
	errSessionLost = errors.New("it no longer knows our session")
	errNoAnswer    = errors.New("it closed the response without an answer")
)

// httpTransport speaks Streamable HTTP.
type httpTransport struct {
	session *session
	url     atomic.Pointer[url.URL]
	header  http.Header
	pool    interface {
		http.RoundTripper
		CloseIdleConnections()
	}

	sessionID     atomic.Pointer[string]
	legacyVersion atomic.Pointer[string]
}

func newHTTPTransport(config mcpconfig.Server, s *session) (*httpTransport, error) {
	u, err := url.Parse(config.URL)
	if err != nil {
		return nil, errors.New("its URL is not valid") // it may hold a key, so it is not repeated
	}
	pool := http.DefaultTransport.(*http.Transport).Clone()
	pool.MaxIdleConns = maxIdle
	pool.MaxIdleConnsPerHost = maxIdle
	pool.DisableCompression = true
	pool.IdleConnTimeout = idleTimeout
	t := &httpTransport{session: s, pool: pool}
	t.url.Store(u)
	if canPeek && u.Scheme == "http" && wire.IsLoopback(u.Hostname()) {
		t.pool = &loopbackTransport{address: net.JoinHostPort(u.Hostname(), cmp.Or(u.Port(), "80"))}
	}
	t.header = http.Header{"Content-Type": {"application/json"}, "Accept": {"application/json, text/event-stream"}}
	if u.User != nil {
		password, _ := u.User.Password()
		(&http.Request{Header: t.header}).SetBasicAuth(u.User.Username(), password)
	}
	for name, value := range config.Headers {
		if !httpguts.ValidHeaderFieldName(name) || !httpguts.ValidHeaderFieldValue(value) {
			return nil, fmt.Errorf("its header %q has a character that HTTP does not allow", name)
		}
		t.header.Set(name, value)
	}
	return t, nil
}

// roundTrip follows and remembers a redirect, such as from /mcp to /mcp/, but takes the
// configured headers to no other origin.
func (t *httpTransport) roundTrip(
	ctx context.Context, method string, body []byte, header http.Header,
) (*http.Response, error) {
	for hops := 0; ; hops++ {
		req := &http.Request{Method: method, URL: t.url.Load(), Header: header, ContentLength: int64(len(body))}
		if len(body) > 0 {
			req.GetBody = func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(body)), nil }
			req.Body, _ = req.GetBody()
		}
		resp, err := t.pool.RoundTrip(req.WithContext(ctx))
		if err != nil || hops == maxRedirects ||
			resp.StatusCode != http.StatusTemporaryRedirect && resp.StatusCode != http.StatusPermanentRedirect {
			return resp, err
		}
		next, err := req.URL.Parse(resp.Header.Get("Location"))
		if err != nil || next.Scheme != req.URL.Scheme || next.Host != req.URL.Host {
			return resp, nil
		}
		_ = resp.Body.Close()
		t.url.Store(next)
	}
}

// do sends one HTTP request with the session's headers added to header.
func (t *httpTransport) do(
	ctx context.Context, method string, body []byte, header http.Header,
) (*http.Response, error) {
	maps.Copy(header, t.header)
	if id := t.sessionID.Load(); id != nil {
		header.Set(mcp.HeaderSession, *id)
	}
	if version := t.legacyVersion.Load(); version != nil {
		header.Set(mcp.HeaderVersion, *version)
	}
	resp, err := t.roundTrip(ctx, method, body, header)
	if failed, ok := errors.AsType[*net.OpError](err); ok && failed.Op == "dial" && ctx.Err() == nil {
		t.session.end(err)
		return nil, notRunError{err}
	}
	return resp, err
}

func (t *httpTransport) send(ctx context.Context, _ string, message mcp.Message, header http.Header) error {
	resp, err := t.do(ctx, http.MethodPost, message.JSON(), header)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	if id := resp.Header.Get(mcp.HeaderSession); id != "" && message.Method == "initialize" {
		t.sessionID.Store(&id)
	}
	succeeded := resp.StatusCode/100 == 2
	switch {
	case succeeded && !message.IsRequest():
		return nil
	case succeeded && isEventStream(resp):
		return t.awaitAnswer(ctx, resp.Body, message.ID)
	}
	body, err := bounds.ReadBody(resp.Body, resp.ContentLength, int64(t.session.lineLimit()))
	if errors.Is(err, bounds.ErrTooLarge) {
		return wire.ResultTooLarge(t.session.opts.MaxResult())
	}
	if err != nil {
		return err
	}
	answer, malformed := mcp.ParseMessage(body)
	switch {
	// A 404 under a session may mean its end, whatever id its body repeats.
	case resp.StatusCode == http.StatusNotFound && t.sessionID.Load() != nil:
	case malformed == nil && answer.Method == "" && bytes.Equal(answer.ID, message.ID):
		t.session.receive(answer, message.ID)
		return nil
	case succeeded:
		return errMalformed
	}
	// The specification says 404 for a forgotten session; many servers say 400.
	if t.sessionID.Load() == nil || resp.StatusCode != http.StatusNotFound && resp.StatusCode != http.StatusBadRequest {
		return t.refusal(resp)
	}
	if message.Method == "ping" || t.isSessionLost(ctx) {
		t.session.end(errSessionLost)
		return notRunError{errSessionLost}
	}
	if malformed == nil && answer.Error != nil {
		return answer.Error
	}
	return fault.New(fault.InvalidArgument,
		"The MCP server refused this request with HTTP %d %s. The call did not run.",
		resp.StatusCode, http.StatusText(resp.StatusCode))
}

// isSessionLost pings, since the server may have refused only one caller's request. A server that
// has forgotten the session says so at once, so one that is slow to answer still has it.
func (t *httpTransport) isSessionLost(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	_, err := t.session.request(ctx, request{method: "ping"})
	return err != nil && !isRefusal(err) && ctx.Err() == nil
}

func (t *httpTransport) retract(string, mcp.Raw) bool { return false }

func isEventStream(resp *http.Response) bool {
	return strings.HasPrefix(strings.ToLower(resp.Header.Get("Content-Type")), "text/event-stream")
}

func (t *httpTransport) refusal(resp *http.Response) error {
	if resp.StatusCode == http.StatusRequestEntityTooLarge {
		return fault.New(fault.RequestTooLarge,
			"The request is too large for the tool's MCP server. The call did not run.")
	}
	err := fmt.Errorf("it answered HTTP %d %s", resp.StatusCode, http.StatusText(resp.StatusCode))
	if resp.StatusCode == http.StatusUnauthorized || resp.StatusCode == http.StatusForbidden {
		err = fmt.Errorf(`%w; check its "headers"`, err)
	}
	if path.Base(t.url.Load().Path) == "sse" {
		err = fmt.Errorf("%w; %w", err, mcpconfig.ErrOldSSE)
	}
	if resp.StatusCode < http.StatusInternalServerError {
		return notRunError{err}
	}
	return err
}

// awaitAnswer reads a request's event stream, and resumes it where a legacy server closes it early and says how.
func (t *httpTransport) awaitAnswer(ctx context.Context, body io.ReadCloser, id mcp.Raw) error {
	stream := eventStream{session: t.session, awaited: id, retry: time.Second}
	for {
		answered, err := stream.read(body)
		if answered || stream.lastID == "" || t.legacyVersion.Load() == nil || !sleep(ctx, stream.retry, nil) {
			return err
		}
		if body, err = t.openStream(ctx, http.Header{"Last-Event-Id": {stream.lastID}}); err != nil {
			return errNoAnswer
		}
	}
}

func (t *httpTransport) openStream(ctx context.Context, header http.Header) (io.ReadCloser, error) {
	resp, err := t.do(ctx, http.MethodGet, nil, header)
	if err != nil {
		return nil, err
	}
	if resp.StatusCode != http.StatusOK || !isEventStream(resp) {
		return nil, errors.Join(errNoStream, resp.Body.Close())
	}
	return resp.Body, nil
}

// listen opens a legacy server's stream of notifications, and returns when it ends.
func (t *httpTransport) listen(ctx context.Context) error {
	body, err := t.openStream(ctx, http.Header{})
	if err != nil {
		return err
	}
	clock.Wake(t.session.changed) // the list may have changed before the stream began
	_, err = (&eventStream{session: t.session}).read(body)
	return err
}

func (t *httpTransport) startupOutput() string { return "" }

func (t *httpTransport) close() {
	defer t.pool.CloseIdleConnections()
	// After a failure there is no session to end, or calls may still run in it.
	if t.sessionID.Load() == nil || !errors.Is(context.Cause(t.session.ctx), context.Canceled) {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), noticeTimeout)
	defer cancel()
	if resp, err := t.do(ctx, http.MethodDelete, nil, http.Header{}); err == nil {
		_ = resp.Body.Close()
	}
}
