package mcpserver

import (
	"cmp"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/session"
	"github.com/nexusd/nexusd/broker/internal/platform/memory"
	"github.com/nexusd/nexusd/broker/internal/platform/web"
	"github.com/nexusd/nexusd/internal/mcp"
)

var (
	legacyVersions = []string{mcp.LatestLegacy, mcp.June2025, mcp.March2025, mcp.November2024}
	allVersions    = append([]string{mcp.Modern}, legacyVersions...)

	// noSession stands in for the session of a client that has none.
	noSession = &session.Session{}
)

// exchange is one message from a client, with the revision that it speaks.
type exchange struct {
	mcp.Message
	caller  *authn.Principal
	params  mcp.Object
	meta    mcp.Object
	version string
	session *session.Session
	// cancelled is set if the client cancelled the request, and so expects no answer.
	cancelled bool
	// resultMemory is held for a large answer until it has been sent.
	resultMemory memory.Reservation
}

func (x *exchange) modern() bool { return x.version == mcp.Modern }

// status is the HTTP status of an answer. Only the modern era ties it to errors.
func (x *exchange) status(answer mcp.Message) int {
	switch {
	case !x.modern() || answer.Error == nil:
	case answer.Error.Code == mcp.CodeMethodNotFound && x.Method != mcp.CallTool:
		return http.StatusNotFound
	case slices.Contains([]int{mcp.CodeInvalidParams, mcp.CodeHeaderMismatch, mcp.CodeMissingCapability},
		answer.Error.Code):
		return http.StatusBadRequest
	}
	return http.StatusOK
}

// parse reads a message and checks it by the rules of its era.
func (s *Server) parse(r *http.Request, caller *authn.Principal, body []byte) (*exchange, *mcp.Error) {
	message, malformed := mcp.ParseMessage(body)
	x := &exchange{Message: message, caller: caller, session: noSession, params: mcp.AsObject(message.Params)}
	if len(x.ID) > maxID {
		x.ID = nil
		malformed = mcp.Errorf(mcp.CodeInvalidRequest, `"id" is over %d bytes long.`, maxID)
	}
	if malformed != nil {
		return x, malformed
	}
	x.meta = x.params.Object("_meta")
	if x.params == nil && mcp.Kind(message.Params) == '{' || x.meta == nil && mcp.Kind(x.params.Get("_meta")) == '{' {
		return x, mcp.Errorf(mcp.CodeInvalidParams, "params, or its _meta, has %v.", mcp.ErrTooMany)
	}
	metaVersion, header := x.meta.Text(mcp.MetaVersion), r.Header.Get(mcp.HeaderVersion)
	switch {
	case x.Method == "initialize" && metaVersion == "":
		x.version = x.params.Text("protocolVersion")
		if !slices.Contains(legacyVersions, x.version) {
			x.version = mcp.LatestLegacy
		}
		return x, nil
	case metaVersion != "" || header == mcp.Modern:
		x.version = mcp.Modern
		return x, x.checkModern(r.Header, metaVersion)
	case header != "" && !slices.Contains(legacyVersions, header):
		return x, unsupported(header)
	}
	if id := r.Header.Get(mcp.HeaderSession); id != "" {
		x.session = s.sessions.Find(caller, id)
		if x.session == nil {
			return x, errUnknownSession
		}
	}
	x.version = cmp.Or(header, x.session.Version, mcp.March2025)
	return x, nil
}

func unsupported(version string) *mcp.Error {
	err := mcp.Errorf(mcp.CodeUnsupportedVersion, "The protocol version %.40q is not supported here.", version)
	err.Data = mcp.Encode(map[string]any{"supported": allVersions, "requested": version})
	return err
}

func headerMismatch(name string) *mcp.Error {
	return mcp.Errorf(mcp.CodeHeaderMismatch, "The %s header is missing, or differs from the body.", name)
}

func (x *exchange) checkModern(header http.Header, metaVersion string) *mcp.Error {
	const missing = "params._meta must hold %s."
	nameParam := mcp.NameParam(x.Method)
	switch {
	case !x.IsRequest():
	case metaVersion == "":
		return mcp.Errorf(mcp.CodeInvalidParams, missing, mcp.MetaVersion)
	case header.Get(mcp.HeaderVersion) != metaVersion:
		return headerMismatch(mcp.HeaderVersion)
	case metaVersion != mcp.Modern:
		return unsupported(metaVersion)
	case mcp.Kind(x.meta.Get(mcp.MetaCapabilities)) != '{':
		return mcp.Errorf(mcp.CodeInvalidParams, missing, mcp.MetaCapabilities)
	case header.Get(mcp.HeaderMethod) != x.Method:
		return headerMismatch(mcp.HeaderMethod)
	case nameParam != "" && mcp.DecodeHeader(header.Get(mcp.HeaderName)) != x.params.Text(nameParam):
		return headerMismatch(mcp.HeaderName)
	}
	return nil
}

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
