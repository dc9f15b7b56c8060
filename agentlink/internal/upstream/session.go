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

	"github.com/nexusd/nexusd/agentlink/mcpconfig"
	"github.com/nexusd/nexusd/internal/fair"
	"github.com/nexusd/nexusd/internal/group"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

// noticeTimeout bounds the sending of a message that nobody waits for.
const noticeTimeout = 2 * time.Second

// cancelReason also tells our cancels from the server's, where a server prints its input.
const cancelReason = "The request was cancelled at agentlink."

// transport carries messages to a server, and hands those that come back to its session's receive.
type transport interface {
	// send delivers a message for a credential, which is empty for our own. Only HTTP uses header.
	send(ctx context.Context, credential string, message mcp.Message, header http.Header) error
	// retract takes a request back, if it has not left yet.
	retract(credential string, id mcp.Raw) bool
	close()
}

// notRunError wraps a failure after which the request has certainly not run.
type notRunError struct{ error }

func (e notRunError) Unwrap() error { return e.error }

// session is one connection to a server: a process, or an HTTP handshake and what follows it.
type session struct {
	opts      Options
	transport transport
	http      *streamable // the transport, or nil if it is another
	remote    *httpClient // nil for a process
	ctx       context.Context
	end       context.CancelCauseFunc
	changed   chan struct{} // the tool list may be out of date
	suspect   chan struct{} // the server should be probed
	workers   group.Group
	calls     group.Group // the interactive ones, which over HTTP may outlast the session
	lastID    atomic.Int64
	received  atomic.Int64 // counts the server's messages
	tools     atomic.Pointer[toolFacts]
	// toolsNotified is set when the server says that its tools have changed.
	toolsNotified atomic.Bool
	// withheld is set once a question or log message has been dropped because the session is shared.
	withheld atomic.Bool
	// refusing is set while the last tool call has ended in a JSON-RPC error.
	refusing atomic.Bool

	logLevelMu sync.Mutex
	logLevel   string

	// Set by the handshake.
	protocol     protocol
	version      string
	instructions string
	capabilities mcp.Object
	info         mcp.Raw

	mu                     sync.Mutex
	pending                map[int64]*pending
	hold                   chan struct{}            // set while new calls must wait
	parked                 map[string]*parked       // by requestState
	subscriptions          map[string]*subscription // by URI
	watchers               []*watcher               // replaced, never changed in place
	served                 credentialHistory
	parkedBy, subscribedBy fair.Usage
}

type pending struct {
	outcome      chan outcome
	client       *client
	acknowledged func()
	answered     func(result mcp.Raw)
	// task is set for an entry that stands for a task, and is no request.
	task *task
}

type outcome struct {
	result mcp.Raw
	err    error
}

func newSession(config mcpconfig.Server, opts Options, p protocol) (_ *session, err error) {
	s := &session{
		opts: opts, protocol: p, changed: make(chan struct{}, 1), suspect: make(chan struct{}, 1),
		pending: map[int64]*pending{}, parked: map[string]*parked{}, subscriptions: map[string]*subscription{},
	}
	s.ctx, s.end = context.WithCancelCause(context.Background())
	if config.URL == "" {
		s.transport, err = startProcess(config, s)
		return s, err
	}
	if s.remote, err = newHTTPClient(config, s); err != nil {
		return nil, err
	}
	if p == oldSSE {
		s.transport = &sseTransport{httpClient: s.remote}
	} else {
		s.http = newStreamable(s.remote)
		s.transport = s.http
	}
	return s, nil
}

// close ends the session and returns why it ended.
func (s *session) close() error {
	s.end(context.Canceled)
	parked := s.parkedCalls() // it takes s.mu, after which no subscription begins and no call is parked
	// Over HTTP, such a call would stay open until its answer came.
	var abandoning sync.WaitGroup
	for state := range parked {
		abandoning.Go(func() { s.abandon(state) })
	}
	abandoning.Wait()
	s.transport.close()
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
	// credential is the one whose turn the request takes at a process's input. It is the client's, if there is one.
	credential string
	// capabilities are those that a modern request of our own declares.
	capabilities mcp.Raw
	// answered gets the result before the server's next message is read.
	answered func(result mcp.Raw)
	// acknowledged is called when the server has taken a subscriptions/listen.
	acknowledged func()
}

// request is exchange, and finds out whether a failure over HTTP has cost the session.
func (s *session) request(ctx context.Context, r request) (mcp.Raw, error) {
	result, err := s.exchange(ctx, r)
	if err != nil && s.remote != nil && ctx.Err() == nil {
		err = s.explain(ctx, err)
	}
	if r.method == mcp.CallTool {
		s.refusing.Store(err != nil && isRefusal(err))
	}
	return result, err
}

// register gives a request its id. A client's waits while calls are held, unless its task has been admitted.
func (s *session) register(ctx context.Context, p *pending) (id int64, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if p.client != nil && p.client.taskEntry == 0 {
		if err := s.awaitRelease(ctx); err != nil {
			return 0, err
		}
	}
	id = s.lastID.Add(1)
	s.pending[id] = p
	if p.client != nil {
		p.client.request = id
		s.served.add(p.client.Credential)
	}
	return id, nil
}

var errNotJSONRPC = errors.New("its answer is not valid JSON-RPC")

// exchange sends r and waits for the answer.
func (s *session) exchange(ctx context.Context, r request) (mcp.Raw, error) {
	result, err := s.sendAndWait(ctx, r)
	if r.client == nil && errors.Is(err, errMalformed) { // which speaks of a call
		err = errNotJSONRPC
	}
	return result, err
}

// sendAndWait gives r a fresh id, which is also its progress token.
func (s *session) sendAndWait(ctx context.Context, r request) (mcp.Raw, error) {
	p := &pending{outcome: make(chan outcome, 1), client: r.client, acknowledged: r.acknowledged, answered: r.answered}
	id, err := s.register(ctx, p)
	if err != nil {
		return nil, err
	}
	defer s.takePending(id)
	if r.client != nil {
		r.credential = r.client.Credential
	}
	message := mcp.Message{ID: strconv.AppendInt(nil, id, 10), Method: r.method}
	if params := s.withMeta(r, message.ID); len(params) > 0 {
		message.Params = params.JSON()
	}
	err = s.transport.send(ctx, r.credential, message, s.header(r))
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
	s.takePending(id)
	if s.transport.retract(r.credential, message.ID) {
		return nil, context.Cause(ctx)
	}
	// Over modern HTTP, closing the response was the cancel.
	if (r.client != nil || r.acknowledged != nil && s.ctx.Err() == nil) && (s.http == nil || r.version != mcp.Modern) {
		s.cancelRequest(message.ID)
	}
	return nil, context.Cause(ctx)
}

// ownRequest sends a request of agentlink's own, in the session's revision.
func (s *session) ownRequest(ctx context.Context, method string, params mcp.Object) (mcp.Raw, error) {
	return s.request(ctx, request{version: s.version, method: method, params: params})
}

func (s *session) withMeta(r request, id mcp.Raw) mcp.Object {
	c := cmp.Or(r.client, &client{Client: wire.Client{Capabilities: r.capabilities}})
	if r.version != mcp.Modern && !c.wantsProgress {
		return r.params
	}
	meta := r.params.Object("_meta")
	if c.taskEntry != 0 { // progress goes on after the request's answer
		id = strconv.AppendInt(nil, c.taskEntry, 10)
	}
	if c.wantsProgress {
		meta.Set("progressToken", id)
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
	return mcp.Object{
		{Name: "name", Value: mcp.Raw(`"agentlink"`)}, {Name: "version", Value: mcp.Quote(s.opts.Version)},
	}.JSON()
}

func (s *session) header(r request) http.Header {
	if s.http == nil {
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

func (s *session) sendNotice(credential string, message mcp.Message) {
	ctx, cancel := context.WithTimeout(context.Background(), noticeTimeout)
	defer cancel()
	if err := s.transport.send(ctx, credential, message, s.header(request{})); err != nil {
		s.opts.Log.Debug().Err(err).Str("method", message.Method).Msg("MCP server did not take a message")
	}
}

// takePending removes a request from the pending ones, and returns it.
func (s *session) takePending(id int64) *pending {
	s.mu.Lock()
	defer s.mu.Unlock()
	p := s.pending[id]
	delete(s.pending, id)
	return p
}

func (s *session) complete(id int64, got outcome) {
	if p := s.takePending(id); p != nil {
		if p.answered != nil {
			p.answered(got.result)
		}
		p.outcome <- got
	}
}

func isRefusal(err error) bool {
	_, refused := errors.AsType[*mcp.Error](err)
	return refused
}

// client is the caller on whose behalf a request is made.
type client struct {
	wire.Client
	wantsProgress bool
	// taskEntry is the key of the pending entry that stands for the client's task, or zero.
	taskEntry int64
	// mayAsk is set for the methods during which a server may ask its client something.
	mayAsk bool
	// notify is nil for a client that wants no notifications.
	notify wire.Notify
	// interaction is nil for a client that cannot be asked.
	interaction *interaction
	request     int64 // its id; guarded by session.mu
}
