package mcpserver

import (
	"cmp"
	"container/list"
	"context"
	"strings"
	"sync"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/platform/cluster"
	"github.com/nexusd/nexusd/broker/internal/platform/signal"
	"github.com/nexusd/nexusd/broker/internal/routing/job"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
)

var errCancelled = fault.New(fault.Cancelled, "The client cancelled the call.")

// inFlight has the legacy requests that wait for a call, so that a separate POST can cancel one.
type inFlight struct {
	mu sync.Mutex
	// calls is a list of *openCall, since every call enters it and few are cancelled.
	calls list.List
	// following counts the responses that follow a job.
	following int
	ended     signal.Signal
}

type openCall struct {
	*authn.Binding
	key messageKey
}

type messageKey struct{ Caller, Session, ID string }

func (x *exchange) keyFor(id mcp.Raw) messageKey {
	return messageKey{x.caller.ID, x.session.ID, string(id)}
}

func (r *inFlight) find(matches func(*messageKey) bool) (found []*openCall) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for entry := r.calls.Front(); entry != nil; entry = entry.Next() {
		if call := entry.Value.(*openCall); matches(&call.key) {
			found = append(found, call)
		}
	}
	return found
}

func (r *inFlight) withKey(key messageKey) []*openCall {
	return r.find(func(other *messageKey) bool { return *other == key })
}

func (r *inFlight) endSession(id string) {
	for _, call := range r.find(func(key *messageKey) bool { return key.Session == id }) {
		call.Cancel(errCancelled)
	}
}

// track returns a context that outlasts the request's, and that the client's cancel ends, until done is called.
func (r *inFlight) track(request context.Context, x *exchange, c *cluster.Cluster) (_ context.Context, done func()) {
	call := x.caller.NewBinding(context.WithoutCancel(request))
	stop := c.WhileInTouch(call.Cancel)
	r.mu.Lock()
	defer r.mu.Unlock()
	entry := r.calls.PushBack(&openCall{call, x.keyFor(x.ID)})
	return call, func() {
		stop()
		call.Release()
		r.mu.Lock()
		defer r.mu.Unlock()
		if r.calls.Remove(entry); r.calls.Len() == 0 {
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
		open := r.calls.Len() + r.following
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

func (r *inFlight) count(key messageKey) int { return len(r.withKey(key)) }

// cancel does nothing unless the key is that of just one request.
func (r *inFlight) cancel(key messageKey) {
	if calls := r.withKey(key); len(calls) == 1 {
		calls[0].Cancel(errCancelled)
	}
}

// receive takes a legacy client's notification or response. It fails if the job that this is for cannot be reached.
func (s *Server) receive(ctx context.Context, x *exchange) error {
	jobs := s.opts.Calls.Jobs
	switch id := x.params.Get("requestId"); {
	case x.modern():
	case x.Method == mcp.Cancelled && id != nil:
		ctx := context.WithoutCancel(ctx) // a client may hang up as soon as it has cancelled
		if s.cancelInFlight(ctx, x.keyFor(id)) {
			return nil
		}
		if awaited := s.awaited(ctx, x.caller, x.session.Tag, id); len(awaited) == 1 { // of an earlier process
			return s.cancelJobs(ctx, awaited)
		}
	case x.Method == "":
		jobID, key, _ := strings.Cut(mcp.Unquote(x.ID), "/")
		j, err := jobs.Reach(ctx, x.caller.ID, jobID)
		if j == nil || !x.mayFollow(j.State()) {
			return err
		}
		return j.Answer(ctx, key, x.Message)
	}
	return nil
}

// awaited returns the running jobs for whose outcome a legacy session's stream waits: all, or those of one request.
func (s *Server) awaited(ctx context.Context, caller *authn.Principal, session string, requestID mcp.Raw) []job.State {
	query := job.Query{Owner: caller.ID, Awaited: true, Session: session, RequestID: string(requestID)}
	return s.opts.Calls.Jobs.List(ctx, query)
}

// cancelJobs is for a client that wants no answer any more.
func (s *Server) cancelJobs(ctx context.Context, jobs []job.State) (failure error) {
	for _, state := range jobs {
		j, err := s.opts.Calls.Jobs.Reach(ctx, state.WhoID, state.Handle)
		if j != nil {
			_, err = j.Cancel(ctx)
			j.Leave(true)
		}
		failure = cmp.Or(failure, err)
	}
	return failure
}

// mayFollow keeps a call's stream and questions to its session. Any of its credential's sessions may take up a task.
func (x *exchange) mayFollow(j job.State) bool {
	return j.Kind == job.Task || j.Client.RequestID != nil && j.Client.Session == x.session.Tag
}
