package mcpserver

import (
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/nexusd/nexusd/broker/internal/platform/web"
	"github.com/nexusd/nexusd/internal/mcp"
)

var jsonType = []string{"application/json"}

// reply is the response to a POST, or a GET. It is plain JSON if the answer comes quickly,
// and becomes an event stream at the first progress or keep-alive.
type reply struct {
	w         http.ResponseWriter
	r         *http.Request
	interval  time.Duration
	canStream bool

	mu       sync.Mutex
	timer    *time.Timer
	started  bool
	finished bool
	// inArray is set once the JSON array of a batch has been begun.
	inArray bool
	// numbered is set once an event has had an id, and failed once a write has failed.
	numbered, failed bool
}

func newReply(w http.ResponseWriter, r *http.Request, keepAlive time.Duration) *reply {
	out := &reply{w: w, r: r, interval: keepAlive, canStream: acceptsStream(r)}
	out.mu.Lock()
	defer out.mu.Unlock()
	// The header goes early, because clients wait less for it than for a body.
	out.timer = time.AfterFunc(keepAlive/5, out.keepAlive)
	return out
}

func acceptsStream(r *http.Request) bool {
	return slices.ContainsFunc(r.Header["Accept"], func(types string) bool {
		return strings.Contains(types, "text/event-stream")
	})
}

func (out *reply) keepAlive() {
	out.mu.Lock()
	defer out.mu.Unlock()
	if out.finished {
		return
	}
	switch {
	case out.numbered: // to some clients, a blank line would now be an event without data
		out.send([]byte(": keep-alive\n"))
	case out.canStream:
		out.send([]byte(": keep-alive\n\n"))
	default:
		out.send([]byte("\n")) // white space before JSON means nothing
	}
	out.timer.Reset(out.interval)
}

// notifyWith sends an event with further fields ahead of the answer. The client must accept streams.
func (out *reply) notifyWith(fields, message []byte) {
	out.mu.Lock()
	defer out.mu.Unlock()
	if !out.finished {
		out.sendEvent(fields, message)
	}
}

// notifyOf sends a notification ahead of the answer.
func (out *reply) notifyOf(method string, params mcp.Object) {
	out.notifyWith(nil, mcp.Message{Method: method, Params: params.JSON()}.JSON())
}

func (out *reply) sendEvent(fields []byte, message ...[]byte) {
	out.numbered = out.numbered || fields != nil
	out.send(slices.Concat([][]byte{fields, []byte("event: message\ndata: ")}, message, [][]byte{[]byte("\n\n")})...)
}

// send only notes errors: a client that has left cancels by its context, or not at all.
func (out *reply) send(parts ...[]byte) {
	if !out.started {
		out.started = true
		contentType := "application/json"
		if out.canStream {
			contentType = "text/event-stream"
		}
		web.StartStream(out.w, contentType)
	}
	out.failed = web.Flush(out.w, out.r, parts...) != nil
}

// stop returns when no other goroutine will write.
func (out *reply) stop() {
	out.mu.Lock()
	defer out.mu.Unlock()
	out.finished = true
	out.timer.Stop()
}

// sendElement sends one of a batch's answers.
func (out *reply) sendElement(answer ...[]byte) {
	out.mu.Lock()
	defer out.mu.Unlock()
	switch {
	case out.canStream:
		out.sendEvent(nil, answer...)
	case out.inArray:
		out.send(slices.Insert(answer, 0, []byte(","))...)
	default:
		out.inArray = true
		out.send(slices.Insert(answer, 0, []byte("["))...)
	}
}

// finishBatch sends the answers that sendElement has not.
func (out *reply) finishBatch(answers []mcp.Raw) {
	out.stop()
	if !out.started {
		out.finish(http.StatusOK, nil, [][]byte{mcp.Array(answers)})
		return
	}
	for _, answer := range answers {
		out.sendElement(answer)
	}
	if out.inArray {
		out.send([]byte("]"))
	}
}

// finishUnanswered ends a stream. With mayBeEmpty, its last event has only the fields, if there are any.
func (out *reply) finishUnanswered(fields []byte, mayBeEmpty bool) {
	out.stop()
	if fields != nil && mayBeEmpty {
		out.sendEvent(fields)
	} else {
		out.send()
	}
}

// finish sends the answer, with the fields of its event if it is one. It reports whether the client was still there.
func (out *reply) finish(status int, fields []byte, answer [][]byte) bool {
	out.stop()
	gone := out.r.Context().Err() != nil // asked first, since a client may leave as soon as it has the answer
	switch {
	case !out.started:
		header := out.w.Header()
		header["Content-Type"] = jsonType
		if size := web.Size(answer); size > web.Buffered { // net/http knows the length of less
			header.Set("Content-Length", strconv.Itoa(size))
		}
		out.w.WriteHeader(status)
		out.failed = web.Write(out.w, out.r, answer...) != nil
	case !out.canStream:
		out.send(answer...)
	default:
		out.sendEvent(fields, answer...)
	}
	return !out.failed && !gone
}
