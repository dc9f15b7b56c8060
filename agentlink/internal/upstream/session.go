package upstream

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nexusd/nexusd/agentlink/mcpconfig"
	"github.com/nexusd/nexusd/internal/clock"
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

	// startupOutput is what the server wrote to stderr before it was first called.
	startupOutput() string
	close()
}

// notRunError wraps a failure after which the request has certainly not run.
type notRunError struct{ error }

func (e notRunError) Unwrap() error { return e.error }

// session is one connection to a server: a process, or an HTTP handshake and what follows it.
type session struct {
	opts      Options
	transport transport
	http      *httpTransport // the transport, or nil if that is a process
	ctx       context.Context
	end       context.CancelCauseFunc
	changed   chan struct{} // the tool list may be out of date
	workers   group.Group
	lastID    atomic.Int64
	headers   atomic.Pointer[map[string][]mcp.ParamHeader] // by tool
	// toolsNotified is set when the server says that its tools have changed.
	toolsNotified atomic.Bool
	// withheld is set once a question or log message has been dropped because the session is shared.
	withheld atomic.Bool

	logLevelMu sync.Mutex
	logLevel   string

	// Set by the handshake.
	version      string
	instructions string
	capabilities mcp.Object
	info         mcp.Raw

	mu                     sync.Mutex
	pending                map[string]*pending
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
}

type outcome struct {
	result mcp.Raw
	err    error
}

func newSession(config mcpconfig.Server, opts Options) (*session, error) {
	s := &session{
		opts: opts, changed: make(chan struct{}, 1),
		pending: map[string]*pending{}, parked: map[string]*parked{}, subscriptions: map[string]*subscription{},
	}
	s.ctx, s.end = context.WithCancelCause(context.Background())
	var err error
	if config.URL != "" {
		s.http, err = newHTTPTransport(config, s)
		s.transport = s.http
	} else {
		s.transport, err = startProcess(config, s)
	}
	return s, err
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
	// acknowledged is called when the server has taken a subscriptions/listen.
	acknowledged func()
}

// request sends r under a fresh id, which is also its progress token.
func (s *session) request(ctx context.Context, r request) (mcp.Raw, error) {
	number := s.lastID.Add(1)
	id := strconv.FormatInt(number, 10)
	p := &pending{make(chan outcome, 1), r.client, r.acknowledged}
	s.mu.Lock()
	s.pending[id] = p
	if r.client != nil {
		r.client.request = number
		r.credential = r.client.Credential
		s.served.add(r.credential)
	}
	s.mu.Unlock()
	defer s.takePending(id)

	message := mcp.Message{ID: mcp.Raw(id), Method: r.method, Params: s.withMeta(r, id).JSON()}
	err := s.transport.send(ctx, r.credential, message, s.header(r))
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
		params := mcp.Object{{Name: "requestId", Value: message.ID}, {Name: "reason", Value: mcp.Quote(cancelReason)}}
		s.sendNotice(r.credential, mcp.Message{Method: mcp.Cancelled, Params: params.JSON()})
	}
	return nil, context.Cause(ctx)
}

// ownRequest sends a request of agentlink's own, in the session's revision.
func (s *session) ownRequest(ctx context.Context, method string, params mcp.Object) (mcp.Raw, error) {
	return s.request(ctx, request{version: s.version, method: method, params: params})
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
func (s *session) takePending(id string) *pending {
	s.mu.Lock()
	defer s.mu.Unlock()
	p := s.pending[id]
	delete(s.pending, id)
	return p
}

func (s *session) complete(id string, got outcome) {
	if p := s.takePending(id); p != nil {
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
	// mayAsk is set for the methods during which a server may ask its client something.
	mayAsk bool
	// notify is nil for a client that wants no notifications.
	notify wire.Notify
	// interaction is nil for a client that cannot be asked.
	interaction *interaction
	request     int64 // its id; guarded by session.mu
}

// isOwnMethod reports whether a request is ours, printed by a server that logs its input.
func isOwnMethod(method string) bool {
	return mcp.IsRelayed(method) || slices.Contains([]string{
		"initialize", "server/discover", mcp.Listen, "tools/list", mcp.CallTool, "logging/setLevel",
		"resources/subscribe", "resources/unsubscribe",
	}, method)
}

// receive takes each message that the server sends. during is the id of the
// request on whose own response it came, if it did.
func (s *session) receive(message mcp.Message, during mcp.Raw) {
	switch {
	case message.Error != nil:
		s.complete(string(message.ID), outcome{err: message.Error})
	case message.Method == "":
		s.complete(string(message.ID), outcome{result: message.Result})
	case !message.IsRequest():
		s.receiveNotice(message.Method, mcp.AsObject(message.Params), during)
	case message.Method == "ping":
		s.sendNotice("", mcp.Message{ID: message.ID, Result: mcp.Raw("{}")})
	case !isOwnMethod(message.Method):
		if refusal := s.forwardQuestion(message, during); refusal != nil {
			s.sendNotice("", mcp.Message{ID: message.ID, Error: refusal})
		}
	}
}

func (s *session) find(id mcp.Raw) *pending {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.pending[string(id)]
}

func (s *session) receiveNotice(method string, params mcp.Object, during mcp.Raw) {
	subscription := params.Object("_meta").Get(mcp.MetaSubscription)
	params = withoutMeta(params, mcp.MetaSubscription)
	switch method {
	case mcp.Progress:
		if p := s.find(params.Take("progressToken")); p != nil && p.client != nil && p.client.wantsProgress {
			p.client.notify(method, params.JSON())
		}
	case mcp.LogMessage:
		s.forwardLog(params, during)
	case mcp.Cancelled:
		if params.Text("reason") != cancelReason {
			s.withdraw(params.Get("requestId"))
		}
	case mcp.Acknowledged:
		if p := s.find(subscription); p != nil && p.acknowledged != nil {
			p.acknowledged()
		} else {
			clock.Wake(s.changed) // the list may have changed before the subscription began
		}
	case mcp.ToolsChanged:
		s.toolsNotified.Store(true)
		clock.Wake(s.changed)
	case mcp.PromptsChanged, mcp.ResourcesChanged, mcp.ResourceUpdated:
		s.broadcast(method, params)
	}
}
