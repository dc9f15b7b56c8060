package mcpserver

import (
	"cmp"
	"net/http"
	"slices"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/session"
	"github.com/nexusd/nexusd/broker/internal/platform/memory"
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
	inBatch bool
	stream  callStream
	// cancelled is set if the client cancelled the request, and so expects no answer. delivered is set once the
	// client has the answer.
	cancelled, delivered bool
	// resultType is set for a modern result that is neither complete nor a question.
	resultType string
	// resultMemory is held for a large answer until it has been sent.
	resultMemory memory.Reservation
}

func (x *exchange) modern() bool { return x.version == mcp.Modern }

// status is the HTTP status of an answer. Only the modern era ties it to errors.
func (x *exchange) status(failure *mcp.Error) int {
	switch {
	case !x.modern() || failure == nil:
	case failure.Code == mcp.CodeMethodNotFound && x.Method != mcp.CallTool:
		return http.StatusNotFound
	case slices.Contains([]int{mcp.CodeInvalidParams, mcp.CodeHeaderMismatch, mcp.CodeMissingCapability}, failure.Code):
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
	return x, s.joinSession(r, x)
}

// joinSession finds a legacy request's session, if it names one, and its revision.
func (s *Server) joinSession(r *http.Request, x *exchange) *mcp.Error {
	if id := r.Header.Get(mcp.HeaderSession); id != "" {
		if x.session = s.sessions.Find(x.caller, id); x.session == nil {
			return errUnknownSession
		}
	}
	x.version = cmp.Or(r.Header.Get(mcp.HeaderVersion), x.session.Version, mcp.March2025)
	return nil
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

// encode returns the answer in parts, of which a large result's are not copies.
func (x *exchange) encode(result mcp.Object, failure *mcp.Error) [][]byte {
	if failure != nil {
		return [][]byte{mcp.Message{ID: x.ID, Error: failure}.JSON()}
	}
	return mcp.Response(x.ID, result)
}

// respond sends the answer, unless the client has cancelled, or will get it by resuming.
func (x *exchange) respond(out *reply, answer [][]byte, status int) {
	fields := x.stream.finalID()
	switch {
	case fields != nil && x.stream.job != nil && x.stream.job.Suspended():
	case x.cancelled && out.canStream: // a stream can end without an answer, which plain JSON cannot
		x.delivered = true
		out.finishUnanswered(fields, x.version == mcp.LatestLegacy)
	default:
		x.delivered = out.finish(status, fields, answer) || x.cancelled
	}
}

// release is for when the response has ended. A modern client that has closed it wants no answer.
func (x *exchange) release() {
	x.resultMemory.Release()
	if j := x.stream.job; j != nil && !x.stream.at.OfTask { // tasks/result only reads
		j.Leave(x.delivered || x.modern())
	}
}
