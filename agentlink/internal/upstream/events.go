package upstream

import (
	"bufio"
	"bytes"
	"errors"
	"io"
	"strconv"
	"time"

	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

// linger is how long a server has to end its response after the answer, so that
// the connection can be used again.
const drainTimeout = 20 * time.Millisecond

// eventStream reads MCP messages from server-sent events.
type eventStream struct {
	session *session
	awaited mcp.Raw // the id of the request that the stream answers, if any
	lastID  string
	retry   time.Duration
}

// read delivers messages until the awaited answer or the end, and closes body.
// With answered, there is no use in resuming.
func (e *eventStream) read(body io.ReadCloser) (answered bool, err error) {
	defer body.Close()
	in := bufio.NewReaderSize(body, 1<<10)
	var data []byte
	for {
		line, cut, err := readLine(in, e.session.lineLimit)
		if cut || len(data) > e.session.lineLimit() {
			return true, wire.ResultTooLarge(e.session.opts.MaxResult())
		}
		if errors.Is(err, io.EOF) {
			return false, errNoAnswer
		}
		if err != nil {
			return false, err
		}
		line = bytes.TrimRight(line, "\r\n")
		if len(line) > 0 {
			data = e.field(line, data)
			continue
		}
		if answered, err := e.dispatch(data); answered {
			timer := time.AfterFunc(drainTimeout, func() { _ = body.Close() })
			defer timer.Stop()
			_, _ = in.Discard(1 << 10)
			return true, err
		}
		data = nil
	}
}

func (e *eventStream) field(line, data []byte) []byte {
	name, value, _ := bytes.Cut(line, []byte(":"))
	value = bytes.TrimPrefix(value, []byte(" "))
	switch string(name) {
	case "data":
		if data == nil {
			return value
		}
		return append(append(data, '\n'), value...)
	case "id":
		e.lastID = string(value)
	case "retry":
		if ms, err := strconv.ParseUint(string(value), 10, 16); err == nil {
			e.retry = max(time.Duration(ms)*time.Millisecond, minRestartDelay)
		}
	}
	return data
}

func (e *eventStream) dispatch(data []byte) (answered bool, err error) {
	message, malformed := mcp.ParseMessage(data)
	if malformed != nil {
		return e.awaited != nil && responseID(data) == string(e.awaited), errMalformed
	}
	e.session.receive(message, e.awaited)
	return e.awaited != nil && message.Method == "" && bytes.Equal(message.ID, e.awaited), nil
}
