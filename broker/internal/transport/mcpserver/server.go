// Package mcpserver serves MCP's Streamable HTTP to clients of both eras. It only translates:
// packages call and toolset decide what a caller may see and do, and package session keeps a client's state.
package mcpserver

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"slices"
	"sync"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/session"
	"github.com/nexusd/nexusd/broker/internal/platform/cluster"
	"github.com/nexusd/nexusd/broker/internal/platform/memory"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/broker/internal/platform/web"
	"github.com/nexusd/nexusd/broker/internal/routing/call"
	"github.com/nexusd/nexusd/broker/internal/routing/toolset"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

const (
	maxBatch = 64
	// maxID bounds an id's JSON, which the answer repeats after the request's memory has been released.
	maxID = 1 << 10
)

// Options configure a Server.
type Options struct {
	Calls       *call.Pipeline
	Limits      web.BodyLimits
	Store       store.Store
	Cluster     *cluster.Cluster
	Credentials *authn.Registry
	Version     string
	// BrokerID lets a node recognise its own broker among its servers.
	BrokerID string
	// KeepAlive is the time between keep-alives on a long call's response.
	KeepAlive time.Duration
	// Retry is how long a client should wait before it resumes a call's stream.
	Retry time.Duration
	// MaxOpen is how many unanswered messages one credential may have.
	MaxOpen int64
}

// Server serves one endpoint: /mcp, a plugin's own, or a single server's.
type Server struct {
	endpoint    toolset.Endpoint
	opts        Options
	serverInfo  mcp.Raw
	sessions    *session.Table
	inFlight    *inFlight
	unanswered  *openMessages
	streams     *streams
	preferences *session.Preferences
}

// Open returns the Server of /mcp.
func Open(opts Options) (s *Server, err error) {
	s = &Server{
		opts: opts, unanswered: &openMessages{limit: opts.MaxOpen},
		streams:  &streams{byKey: map[string]*toolset.Watch{}},
		inFlight: &inFlight{},
		serverInfo: mcp.Encode(map[string]string{
			"name": "nexusd", "title": "Nexusd", "version": opts.Version, wire.BrokerIDField: opts.BrokerID,
		}),
	}
	if s.sessions, err = session.Open(opts.Store, opts.Cluster, opts.Credentials.ShareOf); err != nil {
		return nil, err
	}
	if s.preferences, err = session.OpenPreferences(opts.Store, opts.Credentials); err != nil {
		return nil, err
	}
	s.servePeers()
	return s, nil
}

// At returns the Server of a plugin's endpoint.
func (s *Server) At(endpoint string) *Server {
	at := *s
	at.endpoint.Path = endpoint
	return &at
}

// ServeNodeServer is Serve at the endpoint of one server of one node.
func (s *Server) ServeNodeServer(w http.ResponseWriter, r *http.Request, caller *authn.Principal, node, server string) {
	endpoint, err := s.tools(caller).FindServer(r.Context(), node, server)
	if err != nil {
		refuseWith(w, r, err)
		return
	}
	at := *s
	at.endpoint = endpoint
	own := s.tools(caller).Describe(endpoint).Info
	if mcp.Kind(own.Get("name")) == '"' && mcp.Kind(own.Get("version")) == '"' {
		own.Set(wire.BrokerIDField, mcp.Quote(s.opts.BrokerID))
		at.serverInfo = own.JSON()
	}
	at.Serve(w, r, caller)
}

// Serve answers one HTTP request of an authenticated caller.
func (s *Server) Serve(w http.ResponseWriter, r *http.Request, caller *authn.Principal) {
	if r.URL.RawQuery != "" && s.endpoint.IsFleet() {
		list := r.URL.Query().Get("list")
		if err := authz.CheckList(list); err != nil {
			refuseWith(w, r, err)
			return
		}
		at := *s
		at.endpoint.Compact = list == authz.CompactList
		s = &at
	}
	if r.Method == http.MethodPost {
		s.post(w, r, caller)
		return
	}
	at, ours := parsePosition(r.Header.Get("Last-Event-ID"))
	if ours && r.Method == http.MethodGet && acceptsStream(r) && r.Header.Get(mcp.HeaderVersion) != mcp.Modern {
		x := &exchange{caller: caller, session: noSession}
		if refused := s.joinSession(r, x); refused != nil {
			refuse(w, nil, refused)
		} else {
			s.resume(w, r, x, at)
		}
		return
	}
	id := r.Header.Get(mcp.HeaderSession)
	if id == "" || r.Header.Get(mcp.HeaderVersion) == mcp.Modern ||
		r.Method != http.MethodDelete && (r.Method != http.MethodGet || !acceptsStream(r)) {
		w.Header().Set("Allow", http.MethodPost)
		writeError(w, http.StatusMethodNotAllowed, nil, mcp.Errorf(mcp.CodeInvalidRequest,
			"This MCP endpoint takes POST, and within a session also GET and DELETE."))
		return
	}
	sess := s.sessions.Find(caller, id)
	switch {
	case sess == nil:
		refuse(w, nil, errUnknownSession)
	case r.Method == http.MethodGet:
		s.serveStream(w, r, sess)
	default:
		s.endSession(w, r, sess)
	}
}

var errUnknownSession = mcp.Errorf(mcp.CodeInvalidRequest,
	"The session is unknown or has ended. Send initialize again.")

func writeError(w http.ResponseWriter, status int, id mcp.Raw, err *mcp.Error) {
	web.JSON(w, status, mcp.Raw(mcp.Message{ID: id, Error: err}.JSON()))
}

// refuse answers a message that breaks the protocol's rules.
func refuse(w http.ResponseWriter, id mcp.Raw, err *mcp.Error) {
	status := http.StatusBadRequest
	if errors.Is(err, errUnknownSession) {
		status = http.StatusNotFound
	}
	writeError(w, status, id, err)
}

func refuseWith(w http.ResponseWriter, r *http.Request, err error) {
	failure := fault.Public(r.Context(), err)
	writeError(w, web.Status(failure.Code), nil, rpcError(mcp.CodeInvalidRequest, failure))
}

// rpcError carries a fault's code in the data of a JSON-RPC error.
func rpcError(code int, failure *fault.Error) *mcp.Error {
	data := map[string]any{"code": failure.Code}
	if failure.RetryAfter > 0 {
		data["retry_after_seconds"] = failure.RetryAfter
	}
	return &mcp.Error{Code: code, Message: failure.Error(), Data: mcp.Encode(data)}
}

// internalError is rpcError for what the client may know of err.
func internalError(ctx context.Context, err error) *mcp.Error {
	return rpcError(mcp.CodeInternal, fault.Public(ctx, err))
}

func (s *Server) post(w http.ResponseWriter, r *http.Request, caller *authn.Principal) {
	var requestMemory memory.Reservation
	defer requestMemory.Release()
	share := caller.Share()
	body, err := s.opts.Limits.Read(w, r, share, &requestMemory)
	if err != nil {
		refuseWith(w, r, err)
		return
	}
	if mcp.Kind(body) == '[' {
		s.batch(w, r, caller, body)
		return
	}
	x, refused := s.parse(r, caller, body)
	if refused != nil {
		refuse(w, x.ID, refused)
		return
	}
	if !x.IsRequest() {
		if err := s.receive(r.Context(), x); err != nil {
			refuseWith(w, r, err)
		} else {
			w.WriteHeader(http.StatusAccepted)
		}
		return
	}
	if !s.unanswered.take(share, 1) {
		refuseWith(w, r, errTooManyOpen)
		return
	}
	defer s.unanswered.release(share, 1)
	if x.Method == "initialize" && !x.modern() {
		begun := s.sessions.Begin(caller, x.version, relayable(x.params.Object("capabilities")))
		begun.SetListed(s.tools(caller).List(s.endpoint).Digest)
		w.Header().Set(mcp.HeaderSession, begun.ID)
	}
	out := newReply(w, r, s.opts.KeepAlive)
	defer out.stop() // after a panic too, or its timer would write to a finished response
	defer x.release()
	result, failure := s.answer(r.Context(), x, out)
	status := x.status(failure)
	encoded := x.encode(result, failure)
	// Free the request first: a slow reader must not keep it, and a quick client's next request may need the memory.
	x.Message, x.params, x.meta = mcp.Message{}, nil, nil
	requestMemory.Release()
	x.respond(out, encoded, status)
}

// batch serves the JSON-RPC batches that the revisions up to March 2025 allow.
func (s *Server) batch(w http.ResponseWriter, r *http.Request, caller *authn.Principal, body []byte) {
	items, err := mcp.ParseArrayUpTo(body, maxBatch)
	if err != nil && !errors.Is(err, mcp.ErrTooMany) {
		refuse(w, nil, mcp.Errorf(mcp.CodeParse, "The batch is not valid JSON: %v.", err))
		return
	}
	if len(items) == 0 {
		refuse(w, nil, mcp.Errorf(mcp.CodeInvalidRequest, "A batch must hold 1 to %d messages.", maxBatch))
		return
	}
	var requests, notifications []*exchange
	for _, item := range items {
		x, refused := s.parse(r, caller, item)
		if refused == nil && (x.version > mcp.March2025 || x.Method == "initialize") {
			refused = mcp.Errorf(mcp.CodeInvalidRequest,
				"Only revisions up to %s have batches, and not for initialize.", mcp.March2025)
		}
		switch {
		case refused != nil:
			refuse(w, nil, refused)
			return
		case x.IsRequest():
			x.inBatch = true
			requests = append(requests, x)
		default:
			notifications = append(notifications, x)
		}
	}
	for _, x := range notifications {
		if err := s.receive(r.Context(), x); err != nil {
			refuseWith(w, r, err)
			return
		}
	}
	if len(requests) == 0 {
		w.WriteHeader(http.StatusAccepted)
		return
	}
	share := caller.Share()
	if !s.unanswered.take(share, len(requests)) {
		refuseWith(w, r, errTooManyOpen)
		return
	}
	defer s.unanswered.release(share, len(requests))
	out := newReply(w, r, s.opts.KeepAlive)
	defer out.stop()
	answers := make([]mcp.Raw, len(requests))
	var handlers sync.WaitGroup
	for i, x := range requests {
		handlers.Go(func() {
			defer x.release()
			// A large answer leaves at once, since the others may be waiting for its memory.
			answer := x.encode(s.answer(r.Context(), x, out))
			x.delivered = x.cancelled || r.Context().Err() == nil
			if x.resultMemory.Held() {
				out.sendElement(answer...)
			} else {
				answers[i] = slices.Concat(answer...)
			}
		})
	}
	handlers.Wait()
	out.finishBatch(slices.DeleteFunc(answers, func(answer mcp.Raw) bool { return answer == nil }))
}

func (s *Server) tools(caller *authn.Principal) toolset.Set { return s.opts.Calls.Tools.For(caller) }

// answer confines a panic to its own message.
func (s *Server) answer(ctx context.Context, x *exchange, out *reply) (result mcp.Object, err *mcp.Error) {
	defer func() {
		if value := recover(); value != nil {
			result, err = nil, rpcError(mcp.CodeInternal, fault.Panicked(ctx, value))
		}
	}()
	if result, err = s.dispatch(ctx, x, out); err == nil && x.modern() {
		meta := result.Object("_meta")
		meta.Set(mcp.MetaServerInfo, s.serverInfo)
		result.Set("_meta", meta.JSON())
		if result.Text("resultType") != mcp.InputRequired {
			result.Set("resultType", mcp.Quote(cmp.Or(x.resultType, "complete")))
		}
	}
	return result, err
}

func (s *Server) dispatch(ctx context.Context, x *exchange, out *reply) (mcp.Object, *mcp.Error) {
	switch {
	case x.Method == mcp.CallTool || mcp.IsRelayed(x.Method):
		return s.relay(ctx, x, out)
	case x.Method == "tools/list":
		return s.listTools(ctx, x)
	case s.hasTaskMethod(x):
		return s.serveTask(ctx, x, out)
	case x.modern() && x.Method == "server/discover":
		return markPrivate(s.handshakeResult(x, "supportedVersions", mcp.Encode(allVersions))), nil
	case x.modern() && x.Method == mcp.Listen:
		return s.listen(ctx, x, out)
	case x.modern(): // the remaining methods are the legacy era's
	case x.Method == "initialize":
		return append(s.handshakeResult(x, "protocolVersion", mcp.Quote(x.version)),
			mcp.Member{Name: "serverInfo", Value: s.serverInfo}), nil
	case x.Method == "ping":
		return nil, nil
	case x.Method == "logging/setLevel" || x.Method == "resources/subscribe" || x.Method == "resources/unsubscribe":
		return nil, s.setPreference(ctx, x)
	}
	return nil, mcp.Errorf(mcp.CodeMethodNotFound, "This endpoint has no method %.100q.", x.Method)
}

func (s *Server) handshakeResult(x *exchange, versionField string, version mcp.Raw) mcp.Object {
	description := s.tools(x.caller).Describe(s.endpoint)
	result := mcp.Object{{Name: versionField, Value: version}}
	s.addTaskCapability(x, &description.Capabilities)
	result.Set("capabilities", description.Capabilities.JSON())
	if description.Instructions != "" {
		result.Set("instructions", mcp.Quote(description.Instructions))
	}
	return result
}

func (s *Server) listTools(ctx context.Context, x *exchange) (mcp.Object, *mcp.Error) {
	if cursor := x.params.Get("cursor"); !mcp.Absent(cursor) && string(cursor) != `""` {
		return nil, mcp.Errorf(mcp.CodeInvalidParams, "The tool list has one page, so no cursor is valid.")
	}
	list := s.tools(x.caller).List(s.endpoint)
	tools := list.Tools
	if !x.modern() {
		tools = list.LegacyTools(s.servesTasks(x))
	}
	if err := s.opts.Calls.ReserveResult(ctx, x.caller, &x.resultMemory, int64(len(tools))); err != nil {
		return nil, internalError(ctx, err)
	}
	if x.modern() {
		return markPrivate(mcp.Object{{Name: "tools", Value: tools}}), nil
	}
	x.session.SetListed(list.Digest)
	return mcp.Object{{Name: "tools", Value: tools}}, nil
}
