package mcpserver

import (
	"context"
	"crypto/rand"
	"slices"
	"sync"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

var errCancelled = fault.New(fault.Cancelled, "The client cancelled the call.")

// inFlight joins a legacy client's separate POSTs: a cancel to its call, and an answer to its question.
type inFlight struct {
	mu        sync.Mutex
	calls     map[messageKey][]*authn.Binding
	questions map[messageKey]chan mcp.Message
}

type messageKey struct{ caller, session, id string }

func (x *exchange) keyFor(id mcp.Raw) messageKey {
	return messageKey{x.caller.ID, x.session.ID, string(id)}
}

func (r *inFlight) endSession(id string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for key, calls := range r.calls {
		if key.session == id {
			for _, call := range calls {
				call.Cancel(errCancelled)
			}
		}
	}
}

// track returns a context that outlasts the request's, and that the client's cancel ends, until done is called.
func (r *inFlight) track(request context.Context, x *exchange) (_ context.Context, done func()) {
	key := x.keyFor(x.ID)
	call := x.caller.NewBinding(context.WithoutCancel(request))
	r.mu.Lock()
	defer r.mu.Unlock()
	r.calls[key] = append(r.calls[key], call)
	return call, func() {
		call.Release()
		r.mu.Lock()
		defer r.mu.Unlock()
		r.calls[key] = slices.DeleteFunc(r.calls[key], func(other *authn.Binding) bool { return other == call })
		if len(r.calls[key]) == 0 {
			delete(r.calls, key)
		}
	}
}

// ask sends a question on the response of the call that caused it.
func (r *inFlight) ask(
	ctx context.Context, x *exchange, out *reply, method string, params mcp.Raw,
) (mcp.Raw, *mcp.Error) {
	id := mcp.Quote("nexusd-" + rand.Text())
	answer := make(chan mcp.Message, 1)
	r.mu.Lock()
	r.questions[x.keyFor(id)] = answer
	r.mu.Unlock()
	defer r.takeQuestion(x.keyFor(id))
	out.notify(mcp.Message{ID: id, Method: method, Params: params})
	select {
	case got := <-answer:
		if got.Error == nil && mcp.Kind(got.Result) != '{' {
			got.Error = mcp.Errorf(mcp.CodeInternal, "The client's answer is not an object.")
		}
		return got.Result, got.Error
	case <-time.After(wire.QuestionTimeout):
	case <-out.r.Context().Done():
	case <-ctx.Done():
	}
	out.notifyOf(mcp.Cancelled, mcp.Object{{Name: "requestId", Value: id}})
	return nil, mcp.Errorf(mcp.CodeInternal, "The client has left, or did not answer in time.")
}

func (r *inFlight) takeQuestion(key messageKey) chan mcp.Message {
	r.mu.Lock()
	defer r.mu.Unlock()
	answer := r.questions[key]
	delete(r.questions, key)
	return answer
}

// receive takes a legacy client's notification or response.
func (r *inFlight) receive(x *exchange) {
	switch {
	case x.modern():
	case x.Method == mcp.Cancelled:
		r.mu.Lock()
		defer r.mu.Unlock()
		// Some clients have several calls under one id. Stopping the wrong one is worse than stopping none.
		if calls := r.calls[x.keyFor(x.params.Get("requestId"))]; len(calls) == 1 {
			calls[0].Cancel(errCancelled)
		}
	case x.Method == "":
		if answer := r.takeQuestion(x.keyFor(x.ID)); answer != nil {
			answer <- x.Message
		}
	}
}
