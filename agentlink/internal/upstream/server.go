// Package upstream keeps attached MCP servers running and relays requests to them,
// whichever era and transport they speak.
package upstream

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"io"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cenkalti/backoff/v5"
	"github.com/rs/zerolog"

	"github.com/nexusd/nexusd/agentlink/internal/oauth"
	"github.com/nexusd/nexusd/agentlink/internal/publish"
	"github.com/nexusd/nexusd/agentlink/mcpconfig"
	"github.com/nexusd/nexusd/internal/clock"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

const (
	// startTimeout leaves a launcher such as npx time to download the server.
	startTimeout = 2 * time.Minute
	// callTimeout bounds a call's wait for a server that is starting, and our own pings and subscriptions.
	callTimeout     = 10 * time.Second
	minRestartDelay = 100 * time.Millisecond
	maxRestartDelay = 30 * time.Second
	// A server that ran for stableAfter restarts as if it had never failed.
	stableAfter = 10 * time.Second
	relistAfter = 5 * time.Second
	// relistPings is how many ping timeouts a running server has for its tool list.
	relistPings = 12
	// refreshTimeout is how long Refresh waits for a list.
	refreshTimeout = 5 * time.Second
)

// An editor's config often lists the broker too. Attached, it would lend its
// token to anyone who may use this node, and list its own tools again for ever.
var errOwnBroker = errors.New("it is this node's own broker, so it is left out")

// Options is what all servers of a node share.
type Options struct {
	Log     zerolog.Logger
	Version string
	// BrokerID is that of the node's own broker, which is never attached.
	BrokerID string
	// Changed is called when a server's State has.
	Changed func()
	// MaxResult returns the largest result that the broker takes.
	MaxResult func() int64
	// Stderr, if set, receives all that child processes write there.
	Stderr io.Writer
	// Files takes the files that an attached AgentDock publishes.
	Files *publish.Store
	// OAuth has the one server's tokens. It is nil if that cannot sign in.
	OAuth *oauth.Client

	history     *History
	pingTimeout time.Duration
	// listChanged, if set, also gets the list changes that a session tells its watchers of.
	listChanged func(method string, params mcp.Object)
}

// Server is one attached MCP server.
type Server struct {
	config mcpconfig.Server
	opts   Options
	retry  chan struct{} // a caller is waiting: skip the backoff
	// retired is set when the server is stopped for good while its node runs on.
	retired *atomic.Bool
	// instances is nil unless each credential has its own process.
	instances *instancePool

	mu      sync.Mutex
	state   wire.Server
	session *session      // nil unless ready
	attempt chan struct{} // closed when the current or next start has an outcome
}

// New returns a server that starts when Run is called.
func New(config mcpconfig.Server, opts Options) *Server {
	opts.Log = opts.Log.With().Str("server", config.Name).Logger()
	opts.history = &History{env: config.Env, changed: opts.Changed}
	opts.pingTimeout = cmp.Or(opts.pingTimeout, defaultPingTimeout)
	s := newServer(config, opts, new(atomic.Bool))
	if config.Isolation.PerCredential() {
		s.instances = &instancePool{main: s, byCredential: map[string]*instance{}}
	}
	return s
}

func newServer(config mcpconfig.Server, opts Options, retired *atomic.Bool) *Server {
	return &Server{
		config: config, opts: opts, retired: retired, retry: make(chan struct{}, 1), attempt: make(chan struct{}),
		state: wire.Server{Name: config.Name, Status: wire.ServerStarting},
	}
}

// State describes the server. A failed one keeps the tools that it last listed.
func (s *Server) State() wire.Server {
	s.mu.Lock()
	defer s.mu.Unlock()
	state := s.state
	if s.session == nil {
		return state
	}
	state.Status, state.Warning = s.opts.history.condition()
	if s.opts.OAuth.Needed() {
		state.Status, state.Warning = wire.ServerAuthRequired, signInWarning
	}
	if s.session.withheld.Load() {
		state.Warning = strings.TrimSpace(state.Warning + " " + sharedWarning)
	}
	return state
}

const signInWarning = `It refuses some calls until someone signs in with "nexusd mcp authorize NODE SERVER".`

// Transport names the one in use, which may not be the entry's. It is empty while the server is down.
func (s *Server) Transport() string {
	switch session, _ := s.current(); {
	case session == nil:
		return ""
	case session.protocol == oldSSE:
		return mcpconfig.TransportSSE
	}
	return mcpconfig.TransportOf(s.config.URL)
}

// History stays readable after Run has returned.
func (s *Server) History() *History { return s.opts.history }

// Run keeps the server running until ctx ends.
func (s *Server) Run(ctx context.Context) {
	var isolated sync.WaitGroup
	if s.instances != nil {
		isolated.Go(func() { s.instances.run(ctx) })
	}
	s.run(ctx, firstProtocol(s.config))
	isolated.Wait()
	s.opts.history.close()
}

// run begins with the protocol spoken, and later with the one that worked last.
func (s *Server) run(ctx context.Context, spoken protocol) {
	delays := backoff.ExponentialBackOff{InitialInterval: minRestartDelay, Multiplier: 2, MaxInterval: maxRestartDelay}
	delays.Reset()
	var lastCalls sync.WaitGroup
	defer lastCalls.Wait()
	for {
		started := time.Now()
		session, err := s.start(ctx, spoken)
		spoken = firstProtocol(s.config)
		if err == nil {
			spoken = session.protocol
			s.trackTools(ctx, session)
			err = session.close()
			lastCalls.Go(session.calls.Wait)
		}
		if ctx.Err() != nil {
			return
		}
		s.failed(err, session != nil)
		if time.Since(started) > stableAfter {
			delays.Reset()
		}
		// A waiting caller shortens the delay, but never below the minimum.
		if !sleep(ctx, minRestartDelay, nil) || !sleep(ctx, delays.NextBackOff()-minRestartDelay, s.retry) {
			return
		}
	}
}

// sleep waits for a time or a signal, and reports whether ctx is still live.
func sleep(ctx context.Context, d time.Duration, signal <-chan struct{}) bool {
	select {
	case <-time.After(d):
	case <-signal:
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}

// start tries each protocol that a handshake suggests, once.
func (s *Server) start(ctx context.Context, spoken protocol) (*session, error) {
	if problem := cmp.Or(s.config.Problem, s.config.Isolation.Check()); problem != nil {
		return nil, problem
	}
	var first error
	for tried := map[protocol]bool{}; !tried[spoken]; {
		tried[spoken] = true
		session, err := s.open(ctx, spoken)
		reopen, again := errors.AsType[reopenError](err)
		if !again || ctx.Err() != nil {
			return session, err
		}
		first = cmp.Or(first, err)
		spoken = reopen.with
	}
	return nil, first
}

func (s *Server) open(ctx context.Context, spoken protocol) (*session, error) {
	session, err := newSession(s.config, s.opts, spoken)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeoutCause(ctx, startTimeout, errors.New("it did not answer the MCP handshake"))
	defer cancel()
	err = session.handshake(ctx)
	brokerID := mcp.AsObject(session.info).Text(wire.BrokerIDField)
	if err == nil && brokerID != "" && brokerID == s.opts.BrokerID {
		err = errOwnBroker
	} else if err == nil {
		session.startListening(ctx)
		// What editors use is tested far better, so a server may offer the modern era and work only in the other.
		if err = s.list(ctx, session); err != nil && spoken == modernEra {
			err = reopenError{err, legacyEra}
		}
	}
	if err != nil {
		_ = session.close() // err says more
		return nil, err
	}
	s.opts.Log.Info().Int("tools", len(s.State().Tools)).Str("protocol", session.version).Msg("MCP server is ready")
	return session, nil
}

// trackTools keeps the tool list current until the session or ctx ends.
func (s *Server) trackTools(ctx context.Context, session *session) {
	stop := context.AfterFunc(ctx, func() { session.end(ctx.Err()) })
	defer stop()
	session.workers.Go(session.monitor)
	for {
		select {
		case <-session.ctx.Done():
			return
		case <-session.changed:
		}
		listing, cancel := context.WithTimeout(session.ctx, relistPings*s.opts.pingTimeout)
		err := s.list(listing, session)
		cancel()
		if errors.Is(err, context.DeadlineExceeded) {
			clock.Wake(session.suspect)
		}
		// A busy server may be slow to list; that is no reason to kill its calls.
		if err != nil && sleep(session.ctx, relistAfter, nil) {
			s.opts.Log.Warn().Err(err).Msg("MCP server did not list its tools; keeping the last list")
			clock.Wake(session.changed)
		}
		sleep(session.ctx, minRestartDelay, nil) // a burst of changes costs one more listing
	}
}

func (s *Server) list(ctx context.Context, session *session) error {
	notified := session.toolsNotified.Swap(false)
	tools, err := session.listTools(ctx)
	if err != nil {
		return err
	}
	tools = slices.DeleteFunc(tools, func(tool mcp.Raw) bool {
		return !s.config.Offers(mcp.AsObject(tool).Text("name"))
	})
	// If the list has changed, the broker notifies its clients when it receives the new one.
	if notified && bytes.Equal(mcp.Array(tools), mcp.Array(s.State().Tools)) {
		session.broadcast(mcp.ToolsChanged, nil)
	}
	s.update(session, true, func(state *wire.Server) {
		*state = wire.Server{
			Name: state.Name, Description: session.instructions, Status: wire.ServerReady, Tools: tools,
			Capabilities: session.capabilities.JSON(), Info: session.info,
		}
	})
	return nil
}

func (s *Server) failed(err error, wasReady bool) {
	if wasReady || err.Error() != s.State().Error {
		s.opts.Log.Warn().Err(err).Msg(`MCP server is down, and will be tried again; see "nexusd mcp logs"`)
	}
	s.opts.history.addFailure(err, wasReady)
	status := wire.ServerFailed
	if NeedsSignIn(err) {
		status = wire.ServerAuthRequired
	}
	s.update(nil, !wasReady, func(state *wire.Server) { state.Status, state.Error = status, err.Error() })
	s.opts.history.changed() // an instance's own state is shown nowhere
}

func (s *Server) update(session *session, attempted bool, change func(*wire.Server)) {
	s.mu.Lock()
	s.session = session
	change(&s.state)
	if attempted {
		close(s.attempt)
		s.attempt = make(chan struct{})
	}
	s.mu.Unlock()
	s.opts.Changed()
}

// AwaitStart returns when the server's first start has an outcome, or ctx ends.
func (s *Server) AwaitStart(ctx context.Context) {
	s.mu.Lock()
	status, attempt := s.state.Status, s.attempt
	s.mu.Unlock()
	if status == wire.ServerStarting {
		sleep(ctx, startTimeout, attempt)
	}
}

// Refresh has the server list its tools again, or starts it now if it is down. Its calls go on.
func (s *Server) Refresh(ctx context.Context) error {
	s.mu.Lock()
	session, attempt := s.session, s.attempt
	s.mu.Unlock()
	s.opts.OAuth.SetNeeded(false)
	if session != nil {
		clock.Wake(session.changed)
	} else {
		clock.Wake(s.retry)
	}
	if !sleep(ctx, refreshTimeout, attempt) {
		return ctx.Err()
	}
	if cause := s.State().Error; cause != "" {
		return fault.New(fault.ServerUnavailable, "The MCP server %q is down: %s.", s.config.Name, cause)
	}
	select {
	case <-attempt:
		return nil
	default:
		return fault.New(fault.ServerUnavailable,
			"The MCP server %q has not listed its tools yet. They will appear when it does.", s.config.Name)
	}
}
