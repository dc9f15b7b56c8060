package upstream

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net/http"
	"net/url"
	"sync/atomic"
	"time"

	"github.com/nexusd/nexusd/internal/bounds"
	"github.com/nexusd/nexusd/internal/clock"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

// maxResumeFailures is how many attempts in a row to resume a request's stream may fail.
const maxResumeFailures = 3

var errNoAnswer = errors.New("it closed the response without an answer")

// streamable speaks Streamable HTTP.
type streamable struct {
	*httpClient
	// endpoint is the entry's URL, or where that redirects to.
	endpoint  atomic.Pointer[url.URL]
	sessionID atomic.Pointer[string]
	// notices is the stream that belongs to no request. Only listen uses it.
	notices eventStream
}

func newStreamable(client *httpClient) *streamable {
	t := &streamable{httpClient: client, notices: eventStream{session: client.session}}
	t.endpoint.Store(client.url)
	return t
}

// inSession adds the session's id to the header of any request but a modern one.
func (t *streamable) inSession(header http.Header) http.Header {
	if id := t.sessionID.Load(); id != nil && header.Get(mcp.HeaderVersion) != mcp.Modern {
		header.Set(mcp.HeaderSession, *id)
	}
	return header
}

func (t *streamable) send(ctx context.Context, _ string, message mcp.Message, header http.Header) error {
	modern := header.Get(mcp.HeaderVersion) == mcp.Modern
	resp, err := t.post(ctx, t.endpoint.Load(), message.JSON(), t.inSession(header))
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	succeeded := resp.StatusCode/100 == 2
	if succeeded {
		t.endpoint.Store(resp.Request.URL)
		if id := resp.Header.Get(mcp.HeaderSession); id != "" && !modern {
			t.sessionID.Store(&id)
		}
	}
	id := requestID(message.ID)
	switch {
	case succeeded && !message.IsRequest():
		return nil
	case succeeded && isEventStream(resp) && resp.StatusCode != http.StatusAccepted:
		return t.awaitAnswer(ctx, resp.Body, id)
	}
	body, err := bounds.ReadBody(resp.Body, resp.ContentLength, int64(t.session.lineLimit()))
	if errors.Is(err, bounds.ErrTooLarge) {
		return wire.ResultTooLarge(t.session.opts.MaxResult())
	}
	body = bytes.TrimPrefix(body, byteOrderMark)
	if !succeeded {
		answer, _ := mcp.ParseMessage(body) // most such bodies are not one
		// The modern era gives ordinary refusals an HTTP status.
		if modern && resp.StatusCode < http.StatusInternalServerError && t.isAnswer(answer, id, resp) {
			return answer.Error
		}
		return t.newStatusError(resp, answer.Error)
	}
	// After a 202, the answer comes on the stream of notifications.
	if err != nil || t.deliver(body, id) || resp.StatusCode == http.StatusAccepted && !modern {
		return err
	}
	return errMalformed
}

func (t *streamable) isAnswer(answer mcp.Message, id int64, resp *http.Response) bool {
	return answer.Error != nil && requestID(answer.ID) == id && resp.Header.Get("WWW-Authenticate") == "" &&
		resp.StatusCode != http.StatusTooManyRequests
}

// deliver takes a JSON body, which is one message or an array of them, and reports whether it answered the request.
func (t *streamable) deliver(body []byte, id int64) (answered bool) {
	messages := []mcp.Raw{body}
	if mcp.Kind(body) == '[' {
		messages, _ = mcp.ParseArray(body) // a broken one holds no answer
	}
	for _, raw := range messages {
		answered = t.session.receiveEncoded(raw, id) || answered
	}
	return answered
}

func (t *streamable) retract(string, mcp.Raw) bool { return false }

// awaitAnswer reads a request's event stream, and resumes it where a legacy server closes it early and says how.
func (t *streamable) awaitAnswer(ctx context.Context, body io.ReadCloser, id int64) error {
	stream := eventStream{session: t.session, awaited: id, retry: time.Second}
	answered, err := stream.read(body)
	for failures := 0; !answered && failures < maxResumeFailures && t.session.find(id) != nil; {
		if stream.lastID == "" || t.session.protocol == modernEra || !sleep(ctx, stream.retry, nil) {
			break
		}
		if body, failure := t.resume(ctx, &stream); failure != nil {
			failures++
		} else {
			failures = 0
			answered, err = stream.read(body)
		}
	}
	return err
}

// resume opens a stream, after its last event if it has had one.
func (t *streamable) resume(ctx context.Context, stream *eventStream) (io.ReadCloser, error) {
	header := http.Header{}
	if stream.lastID != "" {
		header.Set("Last-Event-Id", stream.lastID)
	}
	resp, err := t.openStream(ctx, t.endpoint.Load(), t.inSession(header))
	if err != nil {
		return nil, err
	}
	return resp.Body, nil
}

// listen opens a legacy server's stream of notifications, and returns when it ends.
func (t *streamable) listen(ctx context.Context, opened func()) error {
	body, err := t.resume(ctx, &t.notices)
	if err != nil && t.notices.lastID != "" { // not every server that numbers its events can repeat them
		t.notices.lastID = ""
		body, err = t.resume(ctx, &t.notices)
	}
	opened()
	if err != nil {
		return err
	}
	clock.Wake(t.session.changed) // the list may have changed before the stream began
	_, err = t.notices.read(body)
	return err
}

func (t *streamable) close() {
	defer t.pool.CloseIdleConnections()
	// After a failure there is no session to end, or calls may still run in it.
	if t.sessionID.Load() == nil || !errors.Is(context.Cause(t.session.ctx), context.Canceled) {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), noticeTimeout)
	defer cancel()
	if resp, err := t.do(ctx, http.MethodDelete, t.endpoint.Load(), nil, t.inSession(http.Header{})); err == nil {
		_ = resp.Body.Close()
	}
}
