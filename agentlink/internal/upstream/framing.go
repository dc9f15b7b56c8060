package upstream

import (
	"bufio"
	"bytes"
	"errors"
	"io"
	"regexp"
	"strconv"
	"time"

	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

// keptEndSize is how much of each end of an overlong line is kept, to find its id.
const keptEndSize = 256

// lineLimit is the longest message that can hold a result of the allowed size.
func (s *session) lineLimit() int {
	return int(max(s.opts.MaxResult(), wire.MaxManifest)) + wire.Slack
}

// readLine returns the next line in a slice of its own. Of one longer than limit() it returns only both ends, and cut.
func readLine(r *bufio.Reader, limit func() int) (line []byte, cut bool, err error) {
	for {
		part, err := r.ReadSlice('\n')
		line = append(line, part...)
		cut = cut || len(line) > limit()
		if cut && len(line) > 2*keptEndSize {
			line = append(line[:keptEndSize:keptEndSize], line[len(line)-keptEndSize:]...)
		}
		if !errors.Is(err, bufio.ErrBufferFull) {
			return line, cut, err
		}
	}
}

const optionalVersion = `(?:"jsonrpc"\s*:\s*"2.0"\s*,\s*)?`

// A response has three members, so its id stands before or after the large one.
var (
	leadingID = regexp.MustCompile(
		`^\{\s*` + optionalVersion + `"id"\s*:\s*(\d+)\s*,\s*` + optionalVersion + `"(?:result|error)"`)
	leadingEnd = regexp.MustCompile(`^\{\s*` + optionalVersion + `"(?:result|error)"`)
	trailingID = regexp.MustCompile(`,\s*"id"\s*:\s*(\d+)\s*(?:,\s*"jsonrpc"\s*:\s*"2.0"\s*)?\}\s*$`)
)

// responseID finds the id of a response that cannot be parsed, or returns "".
func responseID(line []byte) string {
	head, tail := line[:min(len(line), keptEndSize)], line[max(len(line)-keptEndSize, 0):]
	if match := leadingID.FindSubmatch(head); match != nil {
		return string(match[1])
	}
	if match := trailingID.FindSubmatch(tail); match != nil && leadingEnd.Match(head) {
		return string(match[1])
	}
	return ""
}

// drainTimeout is how long a server has to end its response after the answer, so that the connection can be used again.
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
