package upstream

import (
	"cmp"
	"context"
	"errors"

	"github.com/nexusd/nexusd/internal/clock"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

// Call runs a tool, or another request. A JSON-RPC error of the server comes as an *mcp.Error.
func (s *Server) Call(ctx context.Context, call wire.Call, notify wire.Notify) (mcp.Raw, error) {
	// The broker may still have the list from before the entry was changed.
	if call.Method == "" && !s.config.Offers(call.Tool) {
		return nil, fault.New(fault.UnknownTool, "The node no longer has the tool %q. List the tools again.", call.Tool)
	}
	if s.instances != nil {
		return s.instances.call(ctx, call, notify)
	}
	return s.call(ctx, call, notify)
}

func (s *Server) call(ctx context.Context, call wire.Call, notify wire.Notify) (mcp.Raw, error) {
	for retried := false; ; retried = true {
		session, err := s.ready(ctx)
		if err != nil {
			return nil, err
		}
		result, err := session.relay(ctx, call, notify)
		if err == nil && session.remote != nil {
			return session.remote.republish(ctx, call.Credential, result), nil
		}
		_, coded := errors.AsType[*fault.Error](err)
		_, notRun := errors.AsType[notRunError](err)
		switch {
		case err == nil || !notRun && isRefusal(err) || coded:
			return result, err
		case s.retired.Load():
			return nil, s.stopped(!notRun)
		case ctx.Err() != nil:
			return result, err
		case !notRun:
			return nil, fault.New(fault.OutcomeUnknown,
				"The MCP server %q failed during the call (%v). The call may have run: check before repeating it.",
				s.config.Name, err)
		case retried || session.ctx.Err() == nil: // only a new session could answer otherwise
			return nil, s.unavailable(err.Error())
		}
	}
}

// ready returns a live session, waiting for one start if there is none.
func (s *Server) ready(ctx context.Context) (*session, error) {
	if s.retired.Load() {
		return nil, s.stopped(false)
	}
	session, attempt := s.current()
	if session != nil {
		return session, nil
	}
	clock.Wake(s.retry)
	live := sleep(ctx, callTimeout, attempt)
	if s.retired.Load() {
		return nil, s.stopped(false)
	}
	if !live {
		return nil, ctx.Err()
	}
	if session, _ := s.current(); session != nil {
		return session, nil
	}
	return nil, s.unavailable(cmp.Or(s.State().Error, "it is still starting"))
}

func (s *Server) current() (*session, <-chan struct{}) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.session == nil || s.session.ctx.Err() != nil {
		return nil, s.attempt
	}
	return s.session, nil
}

func (s *Server) unavailable(cause string) error {
	return fault.New(fault.ServerUnavailable,
		"The MCP server %q is not available (%s). The call did not run.",
		s.config.Name, cause)
}

// Retire refuses new calls, and has those that fail from now on give the stop as their cause.
func (s *Server) Retire() { s.retired.Store(true) }

func (s *Server) stopped(mayHaveRun bool) error {
	if mayHaveRun {
		return fault.New(fault.OutcomeUnknown,
			"Someone stopped or restarted the MCP server %q during the call. "+
				"The call may have run: check before repeating it.", s.config.Name)
	}
	return fault.New(fault.ServerUnavailable,
		"Someone has stopped the MCP server %q, or is restarting it. The call did not run.", s.config.Name)
}
