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
	if out.canStream {
		out.send([]byte(": keep-alive\n\n"))
	} else {
		out.send([]byte("\n")) // white space before JSON means nothing
	}
	out.timer.Reset(out.interval)
}

// notify sends a message ahead of the answer. The client must accept streams.
func (out *reply) notify(message mcp.Message) {
	encoded := message.JSON()
	out.mu.Lock()
	defer out.mu.Unlock()
	out.sendEvent(encoded)
}

// notifyOf sends a notification ahead of the answer.
func (out *reply) notifyOf(method string, params mcp.Object) {
	out.notify(mcp.Message{Method: method, Params: params.JSON()})
}

func (out *reply) sendEvent(message []byte) {
	out.send([]byte("event: message\ndata: "), message, []byte("\n\n"))
}

// send ignores errors: a client that has left cancels by its context, or not at all.
func (out *reply) send(parts ...[]byte) {
	if !out.started {
		out.started = true
		contentType := "application/json"
		if out.canStream {
			contentType = "text/event-stream"
		}
		web.StartStream(out.w, contentType)
	}
	_ = web.Flush(out.w, out.r, parts...)
}

// stop returns when no other goroutine will write.
func (out *reply) stop() {
	out.mu.Lock()
	defer out.mu.Unlock()
	out.finished = true
	out.timer.Stop()
}

// sendElement sends one of a batch's answers.
func (out *reply) sendElement(answer []byte) {
	out.mu.Lock()
	defer out.mu.Unlock()
	switch {
	case out.canStream:
		out.sendEvent(answer)
	case out.inArray:
		out.send([]byte(","), answer)
	default:
		out.inArray = true
		out.send([]byte("["), answer)
	}
}

// finishBatch sends the answers that sendElement has not.
func (out *reply) finishBatch(answers []mcp.Raw) {
	out.stop()
	if !out.started {
		out.finish(http.StatusOK, mcp.Array(answers))
		return
	}
	for _, answer := range answers {
		out.sendElement(answer)
	}
	if out.inArray {
		out.send([]byte("]"))
	}
}

// finish sends the answer.
func (out *reply) finish(status int, answer []byte) {
	out.stop()
	switch {
	case !out.started:
		header := out.w.Header()
		header["Content-Type"] = jsonType
		if len(answer) > web.Buffered { // net/http knows the length of less
			header.Set("Content-Length", strconv.Itoa(len(answer)))
		}
		out.w.WriteHeader(status)
		_ = web.Write(out.w, out.r, answer)
	case !out.canStream:
		out.send(answer)
	default:
		out.sendEvent(answer)
	}
}
