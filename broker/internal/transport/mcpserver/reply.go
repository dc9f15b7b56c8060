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
// and becomes an event stream at the first progress or sign of life.
type reply struct {
	w     http.ResponseWriter
	r     *http.Request
	every time.Duration

	mu       sync.Mutex
	timer    *time.Timer
	started  bool
	finished bool
	// inArray is set once the JSON array of a batch has been begun.
	inArray bool
}

func newReply(w http.ResponseWriter, r *http.Request, keepAlive time.Duration) *reply {
	out := &reply{w: w, r: r, every: keepAlive}
	out.mu.Lock()
	defer out.mu.Unlock()
	// The header goes early, because clients wait less for it than for a body.
	out.timer = time.AfterFunc(keepAlive/5, out.keepAlive)
	return out
}

func (o *reply) canStream() bool { return acceptsStream(o.r) }

func acceptsStream(r *http.Request) bool {
	return slices.ContainsFunc(r.Header["Accept"], func(types string) bool {
		return strings.Contains(types, "text/event-stream")
	})
}

func (o *reply) keepAlive() {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.finished {
		return
	}
	if o.canStream() {
		o.send([]byte(": keep-alive\n\n"))
	} else {
		o.send([]byte("\n")) // white space before JSON means nothing
	}
	o.timer.Reset(o.every)
}

// notify sends a message ahead of the answer. The client must accept streams.
func (o *reply) notify(message []byte) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.sendEvent(message)
}

func (o *reply) sendEvent(message []byte) {
	o.send([]byte("event: message\ndata: "), message, []byte("\n\n"))
}

// send ignores errors: a client that has left cancels by its context, or not at all.
func (o *reply) send(parts ...[]byte) {
	if !o.started {
		o.started = true
		contentType := "application/json"
		if o.canStream() {
			contentType = "text/event-stream"
		}
		web.StartStream(o.w, contentType)
	}
	_ = web.Flush(o.w, o.r, parts...)
}

// finishEmpty ends a stream without an answer, which plain JSON cannot do.
func (o *reply) finishEmpty() {
	o.stop()
	o.send()
}

// stop returns when no other goroutine will write.
func (o *reply) stop() {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.finished = true
	o.timer.Stop()
}

// sendElement sends one of a batch's answers.
func (o *reply) sendElement(answer []byte) {
	o.mu.Lock()
	defer o.mu.Unlock()
	switch {
	case o.canStream():
		o.sendEvent(answer)
	case o.inArray:
		o.send([]byte(","), answer)
	default:
		o.inArray = true
		o.send([]byte("["), answer)
	}
}

// finishBatch sends the answers that sendElement has not.
func (o *reply) finishBatch(answers []mcp.Raw) {
	o.stop()
	if !o.started {
		o.finish(http.StatusOK, mcp.Array(answers))
		return
	}
	for _, answer := range answers {
		o.sendElement(answer)
	}
	if o.inArray {
		o.send([]byte("]"))
	}
}

// finish sends the answer.
func (o *reply) finish(status int, answer []byte) {
	o.stop()
	switch {
	case !o.started:
		header := o.w.Header()
		header["Content-Type"] = jsonType
		if len(answer) > web.Buffered { // net/http knows the length of less
			header.Set("Content-Length", strconv.Itoa(len(answer)))
		}
		o.w.WriteHeader(status)
		_ = web.Write(o.w, o.r, answer)
	case !o.canStream():
		o.send(answer)
	default:
		o.sendEvent(answer)
	}
}
