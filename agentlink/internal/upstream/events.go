package upstream

import (
	"bufio"
	"bytes"
	"errors"
	"io"
	"strconv"
	"strings"
	"time"

	"github.com/nexusd/nexusd/internal/wire"
)

// drainTimeout is how long a server has to end its response after the answer, so that the connection can be used again.
const drainTimeout = 20 * time.Millisecond

var byteOrderMark = []byte("\ufeff")

// eventStream reads MCP messages from server-sent events.
type eventStream struct {
	session *session
	// awaited is the id of the request that the stream answers, or zero for a stream that all requests share.
	awaited int64
	// onEndpoint is set for the SSE transport.
	onEndpoint func(address string) error

	lastID string
	retry  time.Duration
}

// event is the one that is being read. Of data that is too long, only both ends are kept.
type event struct {
	kind string
	data []byte
	cut  bool
}

// read delivers messages until the awaited answer or the end, and closes body.
// With answered, there is no use in resuming.
func (e *eventStream) read(body io.ReadCloser) (answered bool, err error) {
	defer body.Close()
	in := bufio.NewReaderSize(&lineFeeds{source: body}, 1<<10)
	var next event
	for {
		line, cut, err := readLine(in, e.session.lineLimit)
		if errors.Is(err, io.EOF) {
			return false, errNoAnswer
		}
		if err != nil {
			return false, err
		}
		if line = bytes.TrimPrefix(line[:len(line)-1], byteOrderMark); len(line) > 0 {
			e.addField(&next, line, cut)
			continue
		}
		if answered, err := e.dispatch(next); answered {
			drain(in, body)
			return true, err
		}
		next = event{}
	}
}

func drain(rest io.Reader, body io.Closer) {
	timer := time.AfterFunc(drainTimeout, func() { _ = body.Close() })
	defer timer.Stop()
	_, _ = io.CopyN(io.Discard, rest, 1<<10)
}

func (e *eventStream) addField(to *event, line []byte, cut bool) {
	name, value, _ := bytes.Cut(line, []byte(":"))
	value = bytes.TrimPrefix(value, []byte(" "))
	switch string(name) {
	case "data":
		if to.data != nil {
			value = append(append(to.data, '\n'), value...)
		}
		to.data = value
		to.cut = to.cut || cut || len(value) > e.session.lineLimit()
		if to.cut {
			to.data = keepEnds(value)
		}
	case "event":
		to.kind = string(value)
	case "id":
		e.lastID = string(value)
	case "retry":
		if ms, err := strconv.ParseUint(string(value), 10, 16); err == nil {
			e.retry = max(time.Duration(ms)*time.Millisecond, minRestartDelay)
		}
	}
}

// dispatch reports whether the stream has served its purpose, or has failed.
func (e *eventStream) dispatch(ev event) (done bool, err error) {
	switch {
	case ev.kind == "endpoint" && e.onEndpoint != nil:
		err = e.onEndpoint(strings.TrimSpace(string(ev.data)))
		return err != nil, err
	case ev.kind == "endpoint" && e.awaited != 0 && e.session.version == "":
		return true, errSpeaksSSE
	case ev.cut:
		id := responseID(ev.data)
		e.session.complete(id, outcome{err: wire.ResultTooLarge(e.session.opts.MaxResult())})
		return id != 0 && id == e.awaited, nil
	}
	return e.session.receiveEncoded(ev.data, e.awaited), nil
}

// lineFeeds turns the other two line endings of an event stream, CR and CRLF, into LF.
type lineFeeds struct {
	source  io.Reader
	afterCR bool
}

func (r *lineFeeds) Read(p []byte) (int, error) {
	n, err := r.source.Read(p)
	if !r.afterCR && bytes.IndexByte(p[:n], '\r') < 0 {
		return n, err
	}
	out := p[:0]
	for _, b := range p[:n] {
		if b == '\r' {
			out = append(out, '\n')
		} else if b != '\n' || !r.afterCR {
			out = append(out, b)
		}
		r.afterCR = b == '\r'
	}
	return len(out), err
}
