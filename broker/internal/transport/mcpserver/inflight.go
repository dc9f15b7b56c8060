package mcpserver

import (
	"context"
	"slices"
	"strings"
	"sync"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/platform/signal"
	"github.com/nexusd/nexusd/broker/internal/routing/job"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
)

var errCancelled = fault.New(fault.Cancelled, "The client cancelled the call.")

// inFlight has the legacy requests that wait for a call, so that a separate POST can cancel one.
type inFlight struct {
	mu    sync.Mutex
	calls map[messageKey][]*authn.Binding
	// following counts the responses that follow a job.
	following int
	ended     signal.Signal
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
			r.ended.Broadcast()
		}
	}
}

func (r *inFlight) addFollowing(count int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.following += count
	r.ended.Broadcast()
}

// awaitNone returns when no request waits for a call, or ctx has ended.
func (r *inFlight) awaitNone(ctx context.Context) {
	for ctx.Err() == nil {
		ended := r.ended.Next()
		r.mu.Lock()
		open := len(r.calls) + r.following
		r.mu.Unlock()
		if open == 0 {
			return
		}
		select {
		case <-ended:
		case <-ctx.Done():
		}
	}
}

// cancel reports whether it knows the request.
func (r *inFlight) cancel(key messageKey) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	calls := r.calls[key]
	if len(calls) == 1 { // some clients have several under one id, and stopping the wrong one is worse than none
		calls[0].Cancel(errCancelled)
	}
	return len(calls) > 0
}

// receive takes a legacy client's notification or response.
func (s *Server) receive(ctx context.Context, x *exchange) {
	jobs := s.opts.Calls.Jobs
	switch id := x.params.Get("requestId"); {
	case x.modern():
	case x.Method == mcp.Cancelled && id != nil && !s.inFlight.cancel(x.keyFor(id)):
		if awaited := jobs.Awaited(x.caller, x.session.Tag, id); len(awaited) == 1 { // of an earlier process
			cancelJob(ctx, awaited[0])
		}
	case x.Method == "":
		jobID, key, _ := strings.Cut(mcp.Unquote(x.ID), "/")
		if j := jobs.Find(x.caller.ID, jobID); j != nil && x.mayFollow(j.State()) {
			j.Answer(key, x.Message)
		}
	}
}

// cancelJob is for a client that wants no answer any more.
func cancelJob(ctx context.Context, j *job.Job) {
	j.Cancel(ctx)
	j.Leave(true)
}

// mayFollow keeps a call's stream and questions to its session. Any of its credential's sessions may take up a task.
func (x *exchange) mayFollow(j job.State) bool {
	return j.Kind == job.Task || j.Client.RequestID != nil && j.Client.Session == x.session.Tag
}
