package upstream

import (
	"cmp"
	"context"
	"crypto/rand"
	"time"

	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

const maxParked = 256

var errTooManyParked = fault.New(fault.OutcomeUnknown,
	"This credential has its share of the server's calls that wait for answers, so this one was cancelled. "+
		"It may have run in part.")

// parked is a conversation whose questions are with its client.
type parked struct {
	*interaction
	expiry *time.Timer
	// outdated is closed when one of those questions no longer wants an answer.
	stale <-chan struct{}
}

func (c *interaction) park(questions []question, stale <-chan struct{}) (mcp.Raw, error) {
	s, state := c.session, wire.ParkedPrefix+rand.Text()
	s.mu.Lock()
	ended := context.Cause(s.ctx)
	taken := ended == nil && s.parkedBy.Take(maxParked, c.client.Credential, 1)
	if taken {
		s.parked[state] = &parked{c, time.AfterFunc(wire.QuestionTimeout, func() { s.abandon(state) }), stale}
	}
	s.mu.Unlock()
	if !taken {
		c.end()
		return nil, cmp.Or[error](ended, errTooManyParked)
	}
	var requests mcp.Object
	for _, q := range questions {
		requests.Set(q.key, mcp.Object{
			{Name: "method", Value: mcp.Quote(q.Method)}, {Name: "params", Value: mcp.AsObject(q.Params).JSON()},
		}.JSON())
	}
	return mcp.Object{
		{Name: "resultType", Value: mcp.Quote(mcp.InputRequired)}, {Name: "inputRequests", Value: requests.JSON()},
		{Name: "requestState", Value: mcp.Quote(state)},
	}.JSON(), nil
}

// unpark hands a conversation out once.
func (s *session) unpark(state string) *interaction {
	s.mu.Lock()
	defer s.mu.Unlock()
	p := s.parked[state]
	if p == nil {
		return nil
	}
	delete(s.parked, state)
	s.parkedBy.Release(p.client.Credential, 1)
	p.expiry.Stop()
	return p.interaction
}

func (s *session) abandon(state string) {
	if c := s.unpark(state); c != nil {
		c.end()
	}
}

// abandonAll ends a credential's parked calls.
func (s *session) abandonAll(credential string) {
	var states []string
	s.mu.Lock()
	for state, p := range s.parked {
		if p.client.Credential == credential {
			states = append(states, state)
		}
	}
	s.mu.Unlock()
	for _, state := range states {
		s.abandon(state)
	}
}

// awaitStale returns when a state's questions should be taken back from the client.
func (s *session) awaitStale(ctx context.Context, state string) error {
	s.mu.Lock()
	p := s.parked[state]
	s.mu.Unlock()
	if p != nil {
		select {
		case <-p.stale:
		case <-s.ctx.Done():
		case <-ctx.Done():
		}
	}
	return ctx.Err()
}
