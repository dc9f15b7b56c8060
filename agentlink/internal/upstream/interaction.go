package upstream

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"maps"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/nexusd/nexusd/internal/clock"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

const (
	maxQuestions = 16
	maxParked    = 256
	// questionBatchDelay is how long a question waits for others that the server asks with it.
	questionBatchDelay = 100 * time.Millisecond
	// refusalGrace is how long a call has to end by itself after a question was refused.
	refusalGrace = time.Second
)

var (
	errNotParked = fault.New(fault.Expired,
		"The call no longer waits for this answer: it came too late or twice, or the server has restarted. "+
			"The call may have run in part.")
	errUnanswered = mcp.Errorf(mcp.CodeInternal, "The client did not answer.")
)

// interaction is a call to a legacy server that may ask its client something, or a task. The call
// then stays open here, parked, while the question travels as an input_required result.
type interaction struct {
	session *session
	client  *client
	cancel  context.CancelFunc
	wake    chan struct{}
	isTask  bool
	// takeAnswers is set if the questions are no JSON-RPC requests, and so get no responses.
	takeAnswers func([]mcp.Message)

	mu           sync.Mutex  // taken after session.mu
	notify       wire.Notify // that of the round that is running, or nil
	questions    []question
	asked        int
	delayedUntil time.Time // no question is handed out before
	markStale    func()    // marks the questions that were last handed out
	outcome      *outcome
	ended        bool
	parked       bool // its questions are with the client
}

type question struct {
	mcp.Message
	key string
	// lastCandidate is the id of the newest request that may have caused it, or zero if its cause is certain.
	lastCandidate int64
}

func (s *session) newInteraction(caller *client, isTask bool) *interaction {
	c := &interaction{
		session: s, client: caller, wake: make(chan struct{}, 1), isTask: isTask,
		notify: caller.notify, markStale: func() {},
	}
	caller.notify = c.forward
	caller.interaction = c
	return c
}

// start runs the call's work, which outlasts the round of ctx. It fails if the session has ended.
func (c *interaction) start(ctx context.Context, work func(context.Context) (mcp.Raw, error)) (started bool) {
	ctx, c.cancel = context.WithCancel(context.WithoutCancel(ctx))
	started = c.session.ctx.Err() == nil && c.session.calls.Go(func() {
		result, err := work(ctx)
		c.finish(outcome{result, err})
	})
	if !started {
		c.cancel()
	}
	return started
}

func (s *session) callInteractive(ctx context.Context, r request, asTask bool) (mcp.Raw, error) {
	c := s.newInteraction(r.client, asTask)
	started := c.start(ctx, func(ctx context.Context) (mcp.Raw, error) {
		if asTask {
			return s.runLegacyTask(ctx, c, r)
		}
		return s.request(ctx, r)
	})
	if !started {
		return nil, notRunError{context.Cause(s.ctx)}
	}
	return c.await(ctx)
}

func (c *interaction) update(change func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	change()
	clock.Wake(c.wake)
}

func (c *interaction) forward(method string, params mcp.Raw) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.notify != nil {
		c.notify(method, params)
	}
}

// hasOpenQuestion is false for a nil interaction.
func (c *interaction) hasOpenQuestion() bool {
	if c == nil {
		return false
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	return len(c.questions) > 0
}

func (c *interaction) ask(q question) (taken bool) {
	c.update(func() {
		taken = !c.ended && len(c.questions) < maxQuestions
		if taken {
			if len(c.questions) == 0 {
				c.delayQuestions(questionBatchDelay)
			}
			c.asked++
			q.key = cmp.Or(q.key, "question_"+strconv.Itoa(c.asked))
			c.questions = append(c.questions, q)
		}
	})
	return taken
}

// delayQuestions needs c.mu.
func (c *interaction) delayQuestions(period time.Duration) {
	if until := time.Now().Add(period); until.After(c.delayedUntil) {
		c.delayedUntil = until
	}
}

// delayAfterRefusal holds the call's other questions back: most servers now give up, so answers would be wasted.
func (c *interaction) delayAfterRefusal() {
	if c != nil {
		c.update(func() { c.delayQuestions(refusalGrace) })
	}
}

// withdraw drops the question that the server has cancelled.
func (s *session) withdraw(id mcp.Raw) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, p := range s.pending {
		if p.client != nil && p.client.interaction != nil {
			p.client.interaction.withdraw(id)
		}
	}
}

func (c *interaction) withdraw(id mcp.Raw) {
	c.update(func() {
		if at := slices.IndexFunc(c.questions, func(q question) bool { return bytes.Equal(q.ID, id) }); at >= 0 {
			c.questions = slices.Delete(c.questions, at, at+1)
			c.markStale()
		}
	})
}

// await returns the call's outcome, or parks it and returns its open questions.
func (c *interaction) await(ctx context.Context) (mcp.Raw, error) {
	for {
		c.mu.Lock()
		questions := slices.Clone(c.questions)
		got := c.outcome
		stale := make(chan struct{})
		var due <-chan time.Time
		if held := time.Until(c.delayedUntil); len(questions) > 0 && held > 0 {
			questions = nil
			due = time.After(held)
		} else if len(questions) > 0 {
			c.notify = nil
			c.parked = true
			c.markStale = sync.OnceFunc(func() { close(stale) })
		}
		c.mu.Unlock()
		if got != nil {
			c.end()
			return got.result, got.err
		}
		if len(questions) > 0 {
			return c.park(questions, stale)
		}
		select {
		case <-c.wake:
		case <-due:
		case <-ctx.Done():
			c.end()
			return nil, context.Cause(ctx)
		}
	}
}

// resume gives the server the answers. Questions that have none are asked again.
func (s *session) resume(ctx context.Context, state string, responses mcp.Object, notify wire.Notify) (mcp.Raw, error) {
	c := s.unpark(state)
	if c == nil {
		return nil, errNotParked
	}
	var answers []mcp.Message
	c.update(func() {
		c.notify = notify
		c.parked = false
		c.questions = slices.DeleteFunc(c.questions, func(q question) bool {
			response := responses.Object(q.key)
			if refusal := response.Get(wire.Refusal); refusal != nil {
				answers = append(answers, mcp.Message{ID: q.ID, Error: mcp.ParseError(refusal)})
			} else if response != nil {
				answers = append(answers, mcp.Message{ID: q.ID, Result: withTaskOf(q, response).JSON()})
			}
			return response != nil
		})
	})
	if c.takeAnswers != nil {
		c.takeAnswers(answers)
		return c.await(ctx)
	}
	for _, answer := range answers {
		if err := s.transport.send(ctx, c.client.Credential, answer, s.header(request{})); err != nil {
			c.end()
			return nil, fault.New(fault.OutcomeUnknown,
				"The MCP server did not take the answer (%v). The call may have run in part.", err)
		}
	}
	return c.await(ctx)
}

// finish keeps the call's outcome. A client without a session cannot be told that a question has moved to another
// of its calls, and would be asked twice. So a question that it already has stays here for its answer.
func (c *interaction) finish(got outcome) {
	kept := false
	c.update(func() {
		kept = c.parked && c.client.Session == ""
		if kept {
			c.outcome = &got
			c.ended = true
		}
	})
	if !kept {
		c.release(func() { c.outcome = &got })
	}
}

// end cancels the call, if it still runs.
func (c *interaction) end() {
	defer c.cancel()
	// A task whose question were refused first could go on without the answer. Its finish releases it instead.
	runningTask := false
	c.update(func() {
		runningTask = c.isTask && c.outcome == nil
		if runningTask {
			c.notify, c.parked, c.ended = nil, false, true
		}
	})
	if !runningTask {
		c.release(func() { c.notify = nil })
	}
}

// release takes no more questions. An open one goes to another call of the same client
// that may have caused it, or else is refused.
func (c *interaction) release(also func()) {
	var open []question
	c.update(func() {
		open, c.questions = c.questions, nil
		c.ended = true
		also()
		c.markStale()
	})
	for _, q := range open {
		if c.takeAnswers == nil && !c.session.reassign(q, c.client) {
			c.session.sendNotice(c.client.Credential, mcp.Message{ID: q.ID, Error: errUnanswered})
		}
	}
}

func (s *session) reassign(q question, from *client) (taken bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.ContainsFunc(s.running(), func(to *client) bool {
		return to.interaction != nil && to.request <= q.lastCandidate && sameClient(to.Client, from.Client) &&
			to.interaction.ask(q)
	})
}

var errTooManyParked = fault.New(fault.OutcomeUnknown,
	"This credential has its share of the server's calls that wait for answers, so this one was cancelled. "+
		"It may have run in part.")

// parked is an interaction whose questions are with its client.
type parked struct {
	*interaction
	expiry *time.Timer
	// stale is closed when one of those questions no longer wants an answer.
	stale <-chan struct{}
}

func (c *interaction) park(questions []question, stale <-chan struct{}) (mcp.Raw, error) {
	s := c.session
	state := wire.ParkedPrefix + rand.Text()
	s.mu.Lock()
	ended := context.Cause(s.ctx)
	taken := ended == nil && s.parkedBy.Take(maxParked, c.client.Credential, 1)
	if taken {
		s.parked[state] = &parked{c, time.AfterFunc(wire.QuestionTimeout, func() { s.abandon(state) }), stale}
	}
	s.mu.Unlock()
	if !taken {
		c.end()
		return nil, cmp.Or[error](mayHaveRun(ended), errTooManyParked)
	}
	var requests mcp.Object
	for _, q := range questions {
		params := withoutMeta(mcp.AsObject(q.Params), mcp.MetaRelatedTask)
		requests.Set(q.key, mcp.Object{
			{Name: "method", Value: mcp.Quote(q.Method)}, {Name: "params", Value: params.JSON()},
		}.JSON())
	}
	return mcp.Object{
		{Name: "resultType", Value: mcp.Quote(mcp.InputRequired)}, {Name: "inputRequests", Value: requests.JSON()},
		{Name: "requestState", Value: mcp.Quote(state)},
	}.JSON(), nil
}

// parkedCalls returns a copy of s.parked.
func (s *session) parkedCalls() map[string]*parked {
	s.mu.Lock()
	defer s.mu.Unlock()
	return maps.Clone(s.parked)
}

// unpark returns a parked interaction, at most once.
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
	for state, p := range s.parkedCalls() {
		if p.client.Credential == credential {
			s.abandon(state)
		}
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
