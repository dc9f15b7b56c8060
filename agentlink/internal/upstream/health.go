package upstream

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"sync"
	"time"

	"github.com/nexusd/nexusd/internal/clock"
	"github.com/nexusd/nexusd/internal/mcp"
)

const (
	// defaultPingTimeout is how long a server may be silent under a call before it is pinged, and then under the ping.
	defaultPingTimeout = 10 * time.Second
	// pingSteps divides that time, to notice when the last caller has left.
	pingSteps = 10
)

var errUnresponsive = errors.New("it stopped answering")

// probe returns nil once the server answers, and otherwise waits for as long as ctx lasts.
// Some servers ignore or refuse ping, so one that does not take it is asked for its tools.
func (s *session) probe(ctx context.Context) error {
	ctx, cancel := context.WithCancel(ctx)
	var asking sync.WaitGroup
	defer asking.Wait()
	defer cancel()
	answers := make(chan error, 2)
	ask := func(method string) error {
		_, err := s.exchange(ctx, request{version: s.version, method: method})
		// A process that refuses is reading. Over HTTP, a refusal may be how a lost session shows.
		if refusal, ok := errors.AsType[*mcp.Error](err); ok && (s.remote == nil || isUnknownMethod(refusal)) {
			err = nil
		}
		answers <- err
		return err
	}
	pingFailed := make(chan struct{})
	asking.Go(func() {
		method := "ping"
		if s.version == mcp.Modern {
			method = "server/discover"
		}
		if ask(method) != nil {
			close(pingFailed)
		}
	})
	asking.Go(func() {
		if sleep(ctx, s.opts.pingTimeout/pingSteps, pingFailed) {
			_ = ask("tools/list") // it reports to answers
		} else {
			answers <- context.Cause(ctx)
		}
	})
	if <-answers == nil {
		return nil
	}
	return <-answers
}

func isUnknownMethod(refusal *mcp.Error) bool { return refusal.Code == mcp.CodeMethodNotFound }

// endIfLost follows a failed HTTP request, which may have been the fault of that request alone. A server that
// has forgotten the session says so at once, so one that is slow to answer the probe still has it.
func (s *session) endIfLost(ctx context.Context) (lost bool) {
	if s.ctx.Err() != nil {
		return true
	}
	ctx, cancel := context.WithTimeout(ctx, s.opts.pingTimeout)
	defer cancel()
	waited := s.hasCallers()
	switch err := s.probe(ctx); {
	case ctx.Err() != nil:
	case (waited || s.hasCallers()) && s.mayMeanBusy(err):
		clock.Wake(s.suspect)
	default:
		s.endAfterProbe(err)
	}
	return s.ctx.Err() != nil
}

// mayMeanBusy reports whether a probe may have failed only because a call ran, which the session's end would cut off.
func (s *session) mayMeanBusy(err error) bool {
	failure, isStatus := errors.AsType[*statusError](err)
	return err != nil && s.http == nil && (!isStatus || failure.mayHaveRun())
}

// endIfRefusing follows a refused call. A bridge such as mcp-remote that has lost the session behind it
// refuses every request, and may still answer pings.
func (s *session) endIfRefusing() {
	ctx, cancel := context.WithTimeout(s.ctx, s.opts.pingTimeout)
	defer cancel()
	_, err := s.exchange(ctx, request{version: s.version, method: "tools/list"})
	if isRefusal(err) && !s.hasCallers() {
		s.endAfterProbe(err)
	}
}

func (s *session) endAfterProbe(err error) {
	if err != nil && !isRateLimit(err) {
		s.end(fmt.Errorf("its session is lost: %w", err))
	}
}

// monitor checks the server after a cancel, which stops some from reading, when it is silent under a call,
// and when it has refused its last call.
func (s *session) monitor() {
	ticker := time.NewTicker(s.opts.pingTimeout)
	defer ticker.Stop()
	var received, sent int64 // at the last tick
	for {
		select {
		case <-s.ctx.Done():
			return
		case <-s.suspect:
			s.holdCalls()
			s.check()
		case <-ticker.C:
			if waits, asks := s.callers(sent); waits && !asks && s.received.Load() == received {
				s.check()
			} else if !waits && s.refusing.Swap(false) {
				s.endIfRefusing()
			}
			received, sent = s.received.Load(), s.lastID.Load()
			ticker.Reset(s.opts.pingTimeout)
		}
	}
}

// callers reports whether a caller waits for a request whose id is at most newest, and whether one is being asked.
func (s *session) callers(newest int64) (waits, asks bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for id, p := range s.pending {
		waits = waits || p.client != nil && id <= newest
		asks = asks || p.client != nil && p.client.interaction.hasOpenQuestion()
	}
	return waits, asks
}

func (s *session) hasCallers() bool {
	waits, _ := s.callers(math.MaxInt64)
	return waits
}

// check returns when the server has answered a probe, or the session has ended. A single-threaded server answers
// nothing during a long call, so only the time in which no caller waits counts towards a restart.
func (s *session) check() {
	var probing sync.WaitGroup
	defer probing.Wait()
	answered := make(chan error, 1)
	probing.Go(func() {
		for {
			waited := s.hasCallers()
			err := s.probe(s.ctx)
			if !waited || !s.mayMeanBusy(err) || !sleep(s.ctx, s.opts.pingTimeout/pingSteps, nil) {
				answered <- err
				return
			}
		}
	})
	ticker := time.NewTicker(s.opts.pingTimeout / pingSteps)
	defer ticker.Stop()
	for steps, idleSteps := 1, 1; ; steps, idleSteps = steps+1, idleSteps+1 {
		select {
		case err := <-answered:
			s.endAfterProbe(err)
			s.releaseCalls()
			return
		case <-ticker.C:
		}
		if steps == pingSteps {
			s.holdCalls()
			defer s.opts.history.markUnresponsive()()
		}
		if s.hasCallers() {
			idleSteps = 0
		} else if idleSteps == pingSteps {
			s.end(errUnresponsive)
		}
	}
}

// holdCalls keeps new calls from a server that is in doubt. They would only wait in its input, where they would
// prevent its restart and could not be moved to its next process.
func (s *session) holdCalls() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.hold == nil {
		s.hold = make(chan struct{})
	}
}

func (s *session) releaseCalls() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.hold != nil && len(s.suspect) == 0 {
		close(s.hold)
		s.hold = nil
	}
}

// awaitRelease is called with s.mu, and returns with it.
func (s *session) awaitRelease(ctx context.Context) error {
	for s.hold != nil {
		released := s.hold
		s.mu.Unlock()
		select {
		case <-released:
		case <-s.ctx.Done():
		case <-ctx.Done():
		}
		s.mu.Lock()
		if cause := cmp.Or(context.Cause(ctx), context.Cause(s.ctx)); cause != nil {
			return notRunError{cause}
		}
	}
	return nil
}

// cancelRequest tells the server that nobody waits for a request. The probe that follows takes the same queue.
func (s *session) cancelRequest(id mcp.Raw) {
	s.holdCalls()
	params := mcp.Object{{Name: "requestId", Value: id}, {Name: "reason", Value: mcp.Quote(cancelReason)}}
	s.sendNotice("", mcp.Message{Method: mcp.Cancelled, Params: params.JSON()})
	clock.Wake(s.suspect)
}
