package upstream

import (
	"cmp"
	"context"
	"crypto/rand"
	"time"

	"github.com/nexusd/nexusd/agentlink/fault"
	"github.com/nexusd/nexusd/agentlink/mcp"
	"github.com/nexusd/nexusd/agentlink/wire"
)

const (
	maxParked = 256
	// standardTurn is Options.QuestionTurn's default.
	standardTurn = time.Minute
)

// parked is a conversation whose questions are with its client.
type parked struct {
	*conversation
	since  time.Time
	expiry *time.Timer
	// outdated is closed when one of those questions no longer wants an answer.
	outdated <-chan struct{}
}

func (c *conversation) park(questions []question, outdated <-chan struct{}) (mcp.Raw, error) {
	s, state := c.session, wire.ParkedPrefix+rand.Text()
	s.mu.Lock()
	full := len(s.parked) >= maxParked
	if !full {
		s.parked[state] = &parked{c, time.Now(), time.AfterFunc(wire.QuestionPatience, func() { s.abandon(state) }), outdated}
	}
	s.mu.Unlock()
	if full {
		c.end()
		return nil, fault.New(fault.OutcomeUnknown, "%d calls of this server already wait for answers, so this one was cancelled. It may have run in part.", maxParked)
	}
	var requests mcp.Object
	for _, q := range questions {
		requests.Set(q.key, mcp.Object{{Name: "method", Value: mcp.Quote(q.Method)}, {Name: "params", Value: mcp.AsObject(q.Params).JSON()}}.JSON())
	}
	return mcp.Object{
		{Name: "resultType", Value: mcp.Quote(mcp.InputRequired)}, {Name: "inputRequests", Value: requests.JSON()}, {Name: "requestState", Value: mcp.Quote(state)},
	}.JSON(), nil
}

// unpark hands a conversation out once.
func (s *session) unpark(state string) *conversation {
	s.mu.Lock()
	defer s.mu.Unlock()
	p := s.parked[state]
	if p == nil {
		return nil
	}
	delete(s.parked, state)
	p.expiry.Stop()
	return p.conversation
}

func (s *session) abandon(state string) {
	if c := s.unpark(state); c != nil {
		c.end()
	}
}

// abandonAll ends the parked calls that match, and returns them.
func (s *session) abandonAll(matches func(*parked) bool) (ended []*conversation) {
	s.mu.Lock()
	for state, p := range s.parked {
		if matches(p) {
			delete(s.parked, state)
			p.expiry.Stop()
			ended = append(ended, p.conversation)
		}
	}
	s.mu.Unlock()
	for _, c := range ended {
		c.end()
	}
	return ended
}

// awaitOutdated returns when a state's questions should be taken back from the client.
func (s *session) awaitOutdated(ctx context.Context, state string) error {
	s.mu.Lock()
	p := s.parked[state]
	s.mu.Unlock()
	if p != nil {
		select {
		case <-p.outdated:
		case <-s.ctx.Done():
		case <-ctx.Done():
		}
	}
	return ctx.Err()
}

// makeWay lets a stdio server be heard by a new call: it ends other clients' parked calls that have had
// their turn, and waits out a short shadow, in which the call's own question would be refused.
func (s *session) makeWay(ctx context.Context, c *client, canAnswer bool) {
	if s.overHTTP || !canAnswer && c.LogLevel == "" {
		return
	}
	ended := s.abandonAll(func(p *parked) bool {
		others := p.client.Credential != c.Credential || p.client.Session != "" && !sameClient(p.client.Client, c.Client)
		return others && !p.finished() && time.Since(p.since) >= cmp.Or(s.opts.QuestionTurn, standardTurn)
	})
	for _, old := range ended {
		sleep(ctx, refusalGrace+noticeTimeout, old.done)
	}
	s.mu.Lock()
	left := s.shadows.over(c.Client)
	s.mu.Unlock()
	if (canAnswer || len(ended) > 0) && left > 0 && left <= cancelShadow {
		sleep(ctx, left, nil)
	}
}
