package upstream

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nexusd/nexusd/agentlink/crew"
	"github.com/nexusd/nexusd/agentlink/mcp"
	"github.com/nexusd/nexusd/agentlink/mcpconfig"
)

// noticeTimeout bounds the sending of a message that nobody waits for.
const noticeTimeout = 2 * time.Second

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
	workers   crew.Crew
	lastID    atomic.Int64
	headers   atomic.Pointer[map[string][]mcp.ParamHeader] // by tool
	// toldOfTools is set when the server says that its tools have changed.
	toldOfTools atomic.Bool

	leveling sync.Mutex
	logLevel string

	// Set by the handshake.
	version      string
	instructions string
	capabilities mcp.Object
	info         mcp.Raw
	brokerID     string

	mu            sync.Mutex
	pending       map[string]*pending
	parked        map[string]*parked       // by requestState
	subscriptions map[string]*subscription // by URI
	watchers      []*watcher               // replaced, never changed in place
	shadows       shadows
}

type pending struct {
	outcome      chan outcome
	client       *client
	acknowledged func()
}

type outcome struct {
	result mcp.Raw
	err    error
}

func newSession(config mcpconfig.Server, opts Options) (*session, error) {
	s := &session{
		opts: opts, overHTTP: config.URL != "", changed: make(chan struct{}, 1),
		pending: map[string]*pending{}, parked: map[string]*parked{}, subscriptions: map[string]*subscription{},
		shadows: shadows{cancelled: map[string]trace{}},
	}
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
	s.mu.Lock() // after this no subscription begins
	for _, c := range s.parked {
		c.expiry.Stop()
	}
	s.mu.Unlock()
	s.workers.Wait()
	return context.Cause(s.ctx)
}

// request is an outgoing JSON-RPC request.
type request struct {
	version string // the revision to speak; empty in initialize
	method  string
	params  mcp.Object
	header  http.Header
	// client is nil for a request of our own.
	client *client
	// acknowledged is called when the server has taken a subscriptions/listen.
	acknowledged func()
}

// request sends r under a fresh id, which is also its progress token.
func (s *session) request(ctx context.Context, r request) (mcp.Raw, error) {
	number := s.lastID.Add(1)
	id := strconv.FormatInt(number, 10)
	p := &pending{make(chan outcome, 1), r.client, r.acknowledged}
	s.mu.Lock()
	if s.pending[id] = p; r.client != nil {
		r.client.request = number
	}
	s.mu.Unlock()
	defer s.claim(id, false)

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
	s.claim(id, true)
	// Over modern HTTP, closing the response was the cancel.
	if (r.client != nil || r.acknowledged != nil && s.ctx.Err() == nil) && (!s.overHTTP || r.version != mcp.Modern) {
		s.notify(mcp.Cancelled, mcp.Object{{Name: "requestId", Value: message.ID}}.JSON())
	}
	return nil, context.Cause(ctx)
}

func (s *session) withMeta(r request, id string) mcp.Object {
	var c client
	if r.client != nil {
		c = *r.client
	}
	if r.version != mcp.Modern && !c.wantsProgress {
		return r.params
	}
	meta := r.params.Object("_meta")
	if c.wantsProgress {
		meta.Set("progressToken", mcp.Raw(id))
	}
	if r.version == mcp.Modern {
		meta.Set(mcp.MetaVersion, mcp.Quote(r.version))
		meta.Set(mcp.MetaCapabilities, mcp.Raw(cmp.Or(string(c.Capabilities), "{}")))
		meta.Set(mcp.MetaClientInfo, s.clientInfo())
		if c.LogLevel != "" {
			meta.Set(mcp.MetaLogLevel, mcp.Quote(c.LogLevel))
		}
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

// claim takes a request out of those that run, and leaves its shadow.
func (s *session) claim(id string, cancelled bool) *pending {
	s.mu.Lock()
	defer s.mu.Unlock()
	p := s.pending[id]
	switch delete(s.pending, id); {
	case p == nil || p.client == nil:
	case cancelled:
		s.shadows.cancel(id, p.client.Client)
	default:
		s.shadows.end(p.client.Client)
	}
	return p
}

func (s *session) settle(id string, got outcome) {
	if p := s.claim(id, false); p != nil {
		p.outcome <- got
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if late, ok := s.shadows.cancelled[id]; ok {
		delete(s.shadows.cancelled, id)
		s.shadows.end(late.Client)
	}
}

// spawn runs work in a goroutine that close waits for, unless the session has ended.
func (s *session) spawn(work func()) bool { return s.ctx.Err() == nil && s.workers.Go(work) }

func isRefusal(err error) bool {
	_, refused := errors.AsType[*mcp.Error](err)
	return refused
}
