// Package mcpserver serves MCP's Streamable HTTP to clients of both eras. It
// translates, and leaves every rule to package tools.
package mcpserver

import (
	"errors"
	"net/http"
	"slices"
	"sync"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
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

// Options are a Server's parts and limits.
type Options struct {
	Calls       *call.Pipeline
	Limits      web.BodyLimits
	Store       store.Store
	Credentials *authn.Registry
	Version     string
	// BrokerID lets a node recognise its own broker among its servers.
	BrokerID string
	// KeepAlive is the time between signs of life on a long call's response.
	KeepAlive time.Duration
	// MaxOpen is how many unanswered messages one credential may have.
	MaxOpen int64
}

// Server serves one endpoint: /mcp, a plugin's own, or a single server's.
type Server struct {
	endpoint    toolset.Endpoint
	opts        Options
	serverInfo  mcp.Raw
	sessions    *sessions
	running     *running
	unanswered  *openMessages
	streams     *streams
	preferences *preferences
}

// Open returns the Server of /mcp.
func Open(opts Options) (g *Server, err error) {
	g = &Server{
		opts: opts, running: newRunning(), streams: newStreams(), unanswered: &openMessages{limit: opts.MaxOpen},
		serverInfo: mcp.Encode(map[string]string{
			"name": "nexusd", "title": "Nexusd", "version": opts.Version, wire.BrokerIDField: opts.BrokerID,
		}),
	}
	if g.sessions, err = openSessions(opts.Store); err != nil {
		return nil, err
	}
	g.preferences, err = openPreferences(opts.Store, opts.Credentials)
	return g, err
}

// At returns the Server of a plugin's endpoint.
func (g *Server) At(endpoint string) *Server {
	at := *g
	at.endpoint.Path = endpoint
	return &at
}

// ServeNodeServer is Serve at the endpoint of one server of one node.
func (g *Server) ServeNodeServer(w http.ResponseWriter, r *http.Request, caller *authn.Principal, node, server string) {
	endpoint, err := g.tools(caller).FindServer(r.Context(), node, server)
	if err != nil {
		refuseWith(w, r, err)
		return
	}
	at := *g
	at.endpoint, at.serverInfo = endpoint, g.presenting(g.tools(caller).Describe(endpoint).Info)
	at.Serve(w, r, caller)
}

// Serve answers one HTTP request of an authenticated caller.
func (g *Server) Serve(w http.ResponseWriter, r *http.Request, caller *authn.Principal) {
	if r.Method == http.MethodPost {
		g.post(w, r, caller)
		return
	}
	id := r.Header.Get(mcp.HeaderSession)
	if id == "" || r.Header.Get(mcp.HeaderVersion) == mcp.Modern ||
		r.Method != http.MethodDelete && (r.Method != http.MethodGet || !acceptsStream(r)) {
		w.Header().Set("Allow", http.MethodPost)
		refuse(w, nil, &refusal{
			http.StatusMethodNotAllowed,
			mcp.Errorf(mcp.CodeInvalidRequest,
				"This MCP endpoint takes POST, and within a session also GET and DELETE."),
		})
		return
	}
	if s := g.sessions.find(caller, id); s == nil {
		refuse(w, nil, errUnknownSession)
	} else if r.Method == http.MethodGet {
		g.serveStream(w, r, caller, s)
	} else if err := g.endSession(s); err != nil {
		refuseWith(w, r, err)
	} else {
		w.WriteHeader(http.StatusNoContent)
	}
}

// refusal is a JSON-RPC error that goes with an HTTP status.
type refusal struct {
	status int
	*mcp.Error
}

func badRequest(err *mcp.Error) *refusal { return &refusal{http.StatusBadRequest, err} }

func refuse(w http.ResponseWriter, id mcp.Raw, why *refusal) {
	web.JSON(w, why.status, mcp.Raw(mcp.Message{ID: id, Error: why.Error}.JSON()))
}

func refuseWith(w http.ResponseWriter, r *http.Request, err error) {
	failure := fault.Public(r.Context(), err)
	refuse(w, nil, &refusal{web.Status(failure.Code), rpcError(mcp.CodeInvalidRequest, failure)})
}

// rpcError carries a fault's code in the data of a JSON-RPC error.
func rpcError(code int, failure *fault.Error) *mcp.Error {
	return &mcp.Error{
		Code: code, Message: failure.Error(), Data: mcp.Encode(map[string]fault.Code{"code": failure.Code}),
	}
}

func (g *Server) post(w http.ResponseWriter, r *http.Request, caller *authn.Principal) {
	var room memory.Reservation
	defer room.Release()
	body, err := g.opts.Limits.Read(w, r, caller.ID, &room)
	if err != nil {
		refuseWith(w, r, err)
		return
	}
	if mcp.Kind(body) == '[' {
		g.batch(w, r, caller, body)
		return
	}
	x, why := g.open(r, caller, body)
	if why != nil {
		refuse(w, x.ID, why)
		return
	}
	if !x.IsRequest() {
		g.running.notice(x)
		w.WriteHeader(http.StatusAccepted)
		return
	}
	if !g.unanswered.take(caller.ID, 1) {
		refuseWith(w, r, errTooManyOpen)
		return
	}
	defer g.unanswered.release(caller.ID, 1)
	if x.Method == "initialize" && !x.modern() {
		begun := g.sessions.begin(caller, x.version, x.params.Object("capabilities"))
		begun.listed.Store(g.tools(caller).List(g.endpoint).Digest)
		w.Header().Set(mcp.HeaderSession, begun.id)
	}
	out := newReply(w, r, g.opts.KeepAlive)
	defer out.stop() // after a panic too, or its timer would write to a finished response
	defer x.room.Release()
	answer := g.answer(r.Context(), x, out)
	if x.withdrawn && out.canStream() {
		out.finishEmpty()
		return
	}
	status, encoded := x.status(answer), answer.JSON()
	// A client that reads slowly must not keep its request in memory, nor a quick one find its own in the way.
	x.Message, x.params, x.meta = mcp.Message{}, nil, nil
	room.Release()
	out.finish(status, encoded)
}

// batch serves the JSON-RPC batches that the revision of March 2025 requires.
func (g *Server) batch(w http.ResponseWriter, r *http.Request, caller *authn.Principal, body []byte) {
	items, err := mcp.ParseArrayUpTo(body, maxBatch)
	if err != nil && !errors.Is(err, mcp.ErrTooMany) {
		refuse(w, nil, badRequest(mcp.Errorf(mcp.CodeParse, "The batch is not valid JSON: %v.", err)))
		return
	}
	if len(items) == 0 {
		refuse(w, nil, badRequest(mcp.Errorf(mcp.CodeInvalidRequest, "A batch must hold 1 to %d messages.", maxBatch)))
		return
	}
	var requests, notices []*exchange
	for _, item := range items {
		x, why := g.open(r, caller, item)
		if why == nil && (x.version != mcp.March2025 || x.Method == "initialize") {
			why = badRequest(mcp.Errorf(mcp.CodeInvalidRequest,
				"Only the revision %s has batches, and not for initialize.", mcp.March2025))
		}
		switch {
		case why != nil:
			refuse(w, nil, why)
			return
		case x.IsRequest():
			requests = append(requests, x)
		default:
			notices = append(notices, x)
		}
	}
	for _, x := range notices {
		g.running.notice(x)
	}
	if len(requests) == 0 {
		w.WriteHeader(http.StatusAccepted)
		return
	}
	if !g.unanswered.take(caller.ID, len(requests)) {
		refuseWith(w, r, errTooManyOpen)
		return
	}
	defer g.unanswered.release(caller.ID, len(requests))
	out := newReply(w, r, g.opts.KeepAlive)
	defer out.stop()
	answers := make([]mcp.Raw, len(requests))
	var running sync.WaitGroup
	for i, x := range requests {
		running.Go(func() {
			defer x.room.Release()
			// A large answer leaves at once, since the others may be waiting for its room.
			if answer := g.answer(r.Context(), x, out).JSON(); x.room.Held() {
				out.sendElement(answer)
			} else {
				answers[i] = answer
			}
		})
	}
	running.Wait()
	out.finishBatch(slices.DeleteFunc(answers, func(answer mcp.Raw) bool { return answer == nil }))
}

func (g *Server) tools(caller *authn.Principal) toolset.Set { return g.opts.Calls.Tools.For(caller) }
