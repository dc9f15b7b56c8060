package upstream

import (
	"context"
	"time"

	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/wire"
)

// refreshTimeout is how long Refresh waits for a list.
const refreshTimeout = 5 * time.Second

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
	if session != nil {
		signal(session.changed)
	} else {
		signal(s.retry)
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

// Retire refuses new calls, and has those that fail from now on give the stop as their cause.
func (s *Server) Retire() { s.retired.Store(true) }

func (s *Server) stopped(mayHaveRun bool) error {
	if mayHaveRun {
		return fault.New(fault.OutcomeUnknown,
			"The owner stopped or restarted the MCP server %q during the call. "+
				"The call may have run: check before repeating it.", s.config.Name)
	}
	return fault.New(fault.ServerUnavailable,
		"The owner has stopped the MCP server %q, or is restarting it. The call did not run.", s.config.Name)
}
