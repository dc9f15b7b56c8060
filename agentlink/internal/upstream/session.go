package upstream

import (
	"context"
	"net/http"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nexusd/nexusd/agentlink/mcp"
	"github.com/nexusd/nexusd/agentlink/mcpconfig"
)

// noticeTimeout bounds the sending of a message that nobody waits for.
const noticeTimeout = 2 * time.Second

var (
	// A request with one of these methods is our own, printed by a server that logs its input.
	ownMethods = []string{"initialize", "server/discover", "subscriptions/listen", "tools/list", "tools/call"}

	errNotRelayed = mcp.Errorf(mcp.CodeMethodNotFound, "agentlink relays no requests to the client.")
)

// transport carries messages to a server, and hands those that come back to
// its session's receive.
type transport interface {
	// send delivers a message. Only HTTP uses header.
	send(ctx context.Context, message mcp.Message, header http.Header) error
	// listen opens a legacy server's stream of notifications, where that is not
	// open already, and returns when it ends.
	listen(ctx context.Context) error
	// startupOutput is what the server wrote to stderr before it was first called.
	startupOutput() string
	close()
}

// notRunError wraps a failure after which the request has certainly not run.
type notRunError struct{ error }

func (e notRunError) Unwrap() error { return e.error }

// session is one life of a server: a process, or an HTTP handshake.
type session struct {
	opts      Options
	transport transport
	overHTTP  bool
	ctx       context.Context
	end       context.CancelCauseFunc
	changed   chan struct{} // the tool list may be out of date
	workers   sync.WaitGroup
	lastID    atomic.Int64
	headers   atomic.Pointer[map[string][]paramHeader] // by tool

	// Set by the handshake.
	version      string
	instructions string
	notifies     bool
	brokerID     string

	mu      sync.Mutex
	pending map[string]*pending
}

type pending struct {
	outcome  chan outcome
	progress func(mcp.Raw)
}

type outcome struct {
	result mcp.Raw
	err    error
}

func newSession(config mcpconfig.Server, opts Options) (*session, error) {
	s := &session{opts: opts, overHTTP: config.URL != "", changed: make(chan struct{}, 1), pending: map[string]*pending{}}
	s.ctx, s.end = context.WithCancelCause(context.Background())
	var err error
	if s.overHTTP {
		s.transport, err = newHTTPTransport(config, s)
	} else {
		s.transport, err = startProcess(config, s)
	}
	return s, err
}

// close ends the session and returns why it ended.
func (s *session) close() error {
	s.end(context.Canceled)
	s.transport.close()
	s.workers.Wait()
	return context.Cause(s.ctx)
}

// request is an outgoing JSON-RPC request.
type request struct {
	version  string // the revision to speak; empty in initialize
	method   string
	params   mcp.Object
	header   http.Header
	progress func(mcp.Raw)
}

// request sends r under a fresh id, which is also its progress token.
func (s *session) request(ctx context.Context, r request) (mcp.Raw, error) {
	id := strconv.FormatInt(s.lastID.Add(1), 10)
	p := &pending{make(chan outcome, 1), r.progress}
	s.mu.Lock()
	s.pending[id] = p
	s.mu.Unlock()
	defer s.claim(id)

	message := mcp.Message{ID: mcp.Raw(id), Method: r.method, Params: s.withMeta(r, id).JSON()}
	err := s.transport.send(ctx, message, s.header(r))
	if err == nil {
		select {
		case got := <-p.outcome:
			return got.result, got.err
		case <-ctx.Done():
		case <-s.ctx.Done():
			err = context.Cause(s.ctx)
		}
	}
	select {
	case got := <-p.outcome: // it came just before the end
		return got.result, got.err
	default:
	}
	if ctx.Err() == nil {
		return nil, err
	}
	// Over modern HTTP, closing the response was the cancel.
	if r.method == "tools/call" && (!s.overHTTP || r.version != mcp.Modern) {
		s.notify("notifications/cancelled", mcp.Object{{Name: "requestId", Value: message.ID}}.JSON())
	}
	return nil, context.Cause(ctx)
}

func (s *session) withMeta(r request, id string) mcp.Object {
	if r.version != mcp.Modern && r.progress == nil {
		return r.params
	}
	meta := r.params.Object("_meta")
	if r.progress != nil {
		meta.Set("progressToken", mcp.Raw(id))
	}
	if r.version == mcp.Modern {
		meta.Set(mcp.MetaVersion, mcp.Quote(r.version))
		meta.Set(mcp.MetaCapabilities, mcp.Raw("{}"))
		meta.Set(mcp.MetaClientInfo, s.clientInfo())
	}
	r.params.Set("_meta", meta.JSON())
	return r.params
}

func (s *session) clientInfo() mcp.Raw {
	return mcp.Object{{Name: "name", Value: mcp.Raw(`"agentlink"`)}, {Name: "version", Value: mcp.Quote(s.opts.Version)}}.JSON()
}

func (s *session) header(r request) http.Header {
	if !s.overHTTP {
		return nil
	}
	if r.header == nil {
		r.header = make(http.Header, 6)
	}
	if r.version == mcp.Modern {
		r.header.Set(mcp.HeaderVersion, r.version)
		r.header.Set(mcp.HeaderMethod, r.method)
	}
	return r.header
}

func (s *session) notify(method string, params mcp.Raw) {
	s.sendNotice(mcp.Message{Method: method, Params: params})
}

func (s *session) sendNotice(message mcp.Message) {
	ctx, cancel := context.WithTimeout(context.Background(), noticeTimeout)
	defer cancel()
	if err := s.transport.send(ctx, message, s.header(request{})); err != nil {
		s.opts.Log.Debug().Err(err).Str("method", message.Method).Msg("MCP server did not take a message")
	}
}

func (s *session) claim(id string) *pending {
	s.mu.Lock()
	defer s.mu.Unlock()
	p := s.pending[id]
	delete(s.pending, id)
	return p
}

func (s *session) settle(id string, got outcome) {
	if p := s.claim(id); p != nil {
		p.outcome <- got
	}
}

// receive takes each message that the server sends.
func (s *session) receive(message mcp.Message) {
	switch {
	case message.Error != nil:
		s.settle(string(message.ID), outcome{err: message.Error})
	case message.Method == "":
		s.settle(string(message.ID), outcome{result: message.Result})
	case message.IsRequest() && message.Method == "ping":
		s.sendNotice(mcp.Message{ID: message.ID, Result: mcp.Raw("{}")})
	case message.IsRequest() && !slices.Contains(ownMethods, message.Method):
		s.sendNotice(mcp.Message{ID: message.ID, Error: errNotRelayed})
	case message.Method == "notifications/progress":
		params := mcp.AsObject(message.Params)
		s.mu.Lock()
		p := s.pending[string(params.Take("progressToken"))]
		s.mu.Unlock()
		if p != nil && p.progress != nil {
			p.progress(params.JSON())
		}
	// The list may have changed before the subscription began.
	case message.Method == "notifications/tools/list_changed", message.Method == "notifications/subscriptions/acknowledged":
		signal(s.changed)
	}
}
