package upstream

import (
	"context"
	"crypto/rand"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/nexusd/nexusd/agentlink/fault"
	"github.com/nexusd/nexusd/agentlink/mcp"
	"github.com/nexusd/nexusd/agentlink/wire"
)

const (
	parkedPrefix            = "agentlink-parked-"
	maxParked, maxQuestions = 256, 16
)

var (
	errNotParked = fault.New(fault.Expired,
		"The call no longer waits for this answer: it came too late or twice, or the server has restarted. The call may have run in part.")
	errUnanswered = mcp.Errorf(mcp.CodeInternal, "The client did not answer.")
)

// conversation is a call to a legacy server that may ask its client something. The call
// then stays open here, parked, while the question travels as an input_required result.
type conversation struct {
	session *session
	cancel  context.CancelFunc
	wake    chan struct{}
	expiry  *time.Timer // guarded by session.mu

	mu        sync.Mutex
	notify    wire.Notify // that of the round that is running, or nil
	questions []question
	asked     int
	outcome   *outcome
	ended     bool
}

type question struct {
	key string
	mcp.Message
}

func (s *session) converse(ctx context.Context, r request) (mcp.Raw, error) {
	running, cancel := context.WithCancel(context.WithoutCancel(ctx))
	c := &conversation{session: s, cancel: cancel, wake: make(chan struct{}, 1), notify: r.client.notify}
	r.client.notify, r.client.ask = c.forward, c.ask
	if !s.spawn(func() {
		result, err := s.request(running, r)
		c.change(func() { c.outcome = &outcome{result, err} })
	}) {
		cancel()
		return nil, notRunError{context.Cause(s.ctx)}
	}
	return c.await(ctx)
}

func (c *conversation) change(change func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	change()
	signal(c.wake)
}

func (c *conversation) forward(method string, params mcp.Raw) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.notify != nil {
		c.notify(method, params)
	}
}

func (c *conversation) ask(request mcp.Message) (taken bool) {
	c.change(func() {
		if taken = !c.ended && len(c.questions) < maxQuestions; taken {
			c.asked++
			c.questions = append(c.questions, question{"question_" + strconv.Itoa(c.asked), request})
		}
	})
	return taken
}

// await returns the call's outcome, or parks it and returns its open questions.
func (c *conversation) await(ctx context.Context) (mcp.Raw, error) {
	for {
		c.mu.Lock()
		questions, got := slices.Clone(c.questions), c.outcome
		if len(questions) > 0 {
			c.notify = nil
		}
		c.mu.Unlock()
		// A question comes first even so: it may be that of another call of the same client.
		if len(questions) > 0 {
			return c.park(questions)
		}
		if got != nil {
			c.end()
			return got.result, got.err
		}
		select {
		case <-c.wake:
		case <-ctx.Done():
			c.end()
			return nil, context.Cause(ctx)
		}
	}
}

func (c *conversation) park(questions []question) (mcp.Raw, error) {
	s, state := c.session, parkedPrefix+rand.Text()
	s.mu.Lock()
	full := len(s.parked) >= maxParked
	if !full {
		s.parked[state] = c
		c.expiry = time.AfterFunc(wire.QuestionPatience, func() {
			if s.unpark(state) != nil {
				c.end()
			}
		})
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
	c := s.parked[state]
	if delete(s.parked, state); c != nil {
		c.expiry.Stop()
	}
	return c
}

// resume gives the server the answers. Questions that have none are asked again.
func (s *session) resume(ctx context.Context, state string, responses mcp.Object, notify wire.Notify) (mcp.Raw, error) {
	c := s.unpark(state)
	if c == nil {
		return nil, errNotParked
	}
	var answers []mcp.Message
	c.change(func() {
		c.notify = notify
		c.questions = slices.DeleteFunc(c.questions, func(q question) bool {
			response := responses.Object(q.key)
			if refusal := response.Get(wire.Refusal); refusal != nil {
				answers = append(answers, mcp.Message{ID: q.ID, Error: mcp.ParseError(refusal)})
			} else if response != nil {
				answers = append(answers, mcp.Message{ID: q.ID, Result: responses.Get(q.key)})
			}
			return response != nil
		})
	})
	for _, answer := range answers {
		if err := s.transport.send(ctx, answer, s.header(request{})); err != nil {
			c.end()
			return nil, fault.New(fault.OutcomeUnknown, "The MCP server did not take the answer (%v). The call may have run in part.", err)
		}
	}
	return c.await(ctx)
}

// end cancels the call, if it still runs, and refuses its open questions.
func (c *conversation) end() {
	var unanswered []question
	c.change(func() { unanswered, c.questions, c.notify, c.ended = c.questions, nil, nil, true })
	c.cancel()
	for _, q := range unanswered {
		c.session.sendNotice(mcp.Message{ID: q.ID, Error: errUnanswered})
	}
}
