package mcpserver

import (
	"cmp"
	"context"
	"encoding/base64"
	"encoding/json"
	"net/http"
	"strconv"
	"sync"
	"time"

	"github.com/nexusd/nexusd/broker/internal/routing/job"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
)

// position is how far a client has read a call's stream. It is the id of an event, so resuming needs no memory of it.
type position struct {
	Job   string `json:"j"`
	Event int64  `json:"e,omitempty"`
	// Progress is the last that was sent, which the next must exceed.
	Progress *float64 `json:"p,omitempty"`
	// Request is the id that the answer must have, even if the job is gone.
	Request mcp.Raw `json:"r"`
	// OfTask is set for the stream of tasks/result, and Final for a stream's last event.
	OfTask bool `json:"t,omitempty"`
	Final  bool `json:"f,omitempty"`
}

func (p position) String() string { return base64.RawURLEncoding.EncodeToString(mcp.Encode(p)) }

// parsePosition fails for an id that is not ours.
func parsePosition(id string) (p position, ok bool) {
	data, err := base64.RawURLEncoding.DecodeString(id)
	if err != nil || json.Unmarshal(data, &p) != nil {
		return p, false
	}
	kind := mcp.Kind(p.Request)
	return p, p.Job != "" && len(p.Request) <= maxID && (kind == '"' || kind == '0')
}

// streamedJob is the request's own job, or one that it follows.
type streamedJob interface {
	ID() (string, error)
	Suspended() bool
	Leave(delivered bool)
}

// callStream writes a job's events to one response. It implements job.Listener.
type callStream struct {
	out               *reply
	job               streamedJob
	version, logLevel string
	token             mcp.Raw
	// retry is how long a client should wait before it resumes. It is zero if the stream cannot be resumed.
	retry time.Duration

	mu sync.Mutex
	at position
	// numbered is set once an event has had an id.
	numbered bool
}

// openCallStream prepares the stream of a request that waits for a job. id is the request's, and token the call's.
func (s *Server) openCallStream(x *exchange, out *reply, j streamedJob, id, token mcp.Raw) {
	c := &x.stream
	c.out, c.job, c.version, c.token, c.at.Request = out, j, x.version, token, id
	if !x.modern() && !x.inBatch && out.canStream {
		c.retry = s.opts.Retry
	}
}

// Send drops progress that is malformed or does not rise, as MCP demands, and log messages below the client's level.
func (c *callStream) Send(event job.Event) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.at.Event = max(c.at.Event, event.Number)
	message := mcp.Message{Method: event.Method}
	params := mcp.AsObject(event.Params)
	switch {
	case event.Question != "" && c.version == mcp.Modern: // it is a task's, and tasks/get shows it
		return
	case event.Question != "" && event.Method == mcp.Cancelled:
		params.Set("requestId", c.questionID(event))
	case event.Question != "":
		message.ID, params = c.questionID(event), mcp.AsObject(adaptQuestion(event.Params, c.version))
	case event.Method == mcp.Progress:
		progress, err := strconv.ParseFloat(string(params.Get("progress")), 64)
		if c.token == nil || err != nil || c.at.Progress != nil && progress <= *c.at.Progress {
			return
		}
		c.at.Progress = &progress
		params.Set("progressToken", c.token)
	case !isAtLevel(params, c.logLevel):
		return
	}
	if c.at.OfTask {
		relateToTask(&params, c.at.Job)
	}
	message.Params = params.JSON()
	c.out.notifyWith(c.nextID(), message.JSON())
}

// questionID leads the client's answer to the job, which has its id since it asked.
func (c *callStream) questionID(event job.Event) mcp.Raw {
	id, _ := c.job.ID()
	return mcp.Quote(id + "/" + event.Question)
}

// Recorded gives the client an id to resume from. Before 2025-11-25, clients may fail on an event without data.
func (c *callStream) Recorded() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.version == mcp.LatestLegacy {
		if fields := c.nextID(); fields != nil {
			c.out.notifyWith(fields, nil)
		}
	}
}

// nextID returns the fields that let a client resume after an event, or nil if it cannot. It needs c.mu.
func (c *callStream) nextID() (fields []byte) {
	if c.retry == 0 {
		return nil
	}
	if c.at.Job == "" {
		id, err := c.job.ID()
		if err != nil {
			return nil
		}
		c.at.Job = id
	}
	if !c.numbered {
		c.numbered = true
		fields = append(strconv.AppendInt([]byte("retry: "), c.retry.Milliseconds(), 10), '\n')
	}
	return append(fields, "id: "+c.at.String()+"\n"...)
}

// finalID returns the fields of the stream's last event, or nil if no other had an id. Some clients resume after any
// answer but a result, and are then told that there is no more.
func (c *callStream) finalID() []byte {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.numbered {
		return nil
	}
	c.at.Final = true
	return c.nextID()
}

var errStreamLost = fault.New(fault.OutcomeUnknown,
	"The broker has no record of this call: it restarted before the call was recorded, or the result is too old. "+
		"The call may have run: check before repeating it.")

// resume answers a GET with Last-Event-ID with the rest of a call's stream.
func (s *Server) resume(w http.ResponseWriter, r *http.Request, x *exchange, at position) {
	if at.Final {
		w.WriteHeader(http.StatusNoContent)
		return
	}
	share := x.caller.Share()
	if !s.unanswered.take(share, 1) {
		refuseWith(w, r, errTooManyOpen)
		return
	}
	defer s.unanswered.release(share, 1)
	out := newReply(w, r, s.opts.KeepAlive)
	defer out.stop()
	defer x.release()
	out.keepAlive() // a GET's answer is always a stream
	x.ID = at.Request
	var result mcp.Object
	var failure *mcp.Error
	switch j, err := s.opts.Calls.Jobs.Reach(r.Context(), x.caller.ID, at.Job); {
	case err != nil: // a stream that ends without an answer is resumed again
		return
	case j != nil && (at.OfTask || x.mayFollow(j.State())):
		result, failure = s.follow(r.Context(), x, out, j, at)
	default:
		s.openCallStream(x, out, nil, x.ID, nil)
		x.stream.at, x.stream.numbered = at, true
		result, failure = x.answerOf(r.Context(), mcp.CallTool, nil, errStreamLost)
	}
	x.respond(out, x.encode(result, failure), http.StatusOK)
}

var errStopping = fault.New(fault.Unavailable, "The broker is stopping. Try again shortly.")

// follow sends a job's events after a position, and returns its answer.
func (s *Server) follow(
	ctx context.Context, x *exchange, out *reply, j *job.Ref, at position,
) (mcp.Object, *mcp.Error) {
	s.inFlight.addFollowing(1)
	defer s.inFlight.addFollowing(-1)
	ctx, release := x.caller.Bind(ctx)
	defer release()
	state := j.State()
	s.openCallStream(x, out, j, at.Request, state.Client.ProgressToken)
	x.stream.at, x.stream.logLevel = at, s.logLevel(x)
	send := func(job.Event) {}
	if out.canStream && x.mayFollow(state) {
		send = x.stream.Send
	}
	if state.Status == job.Running {
		x.stream.Recorded()
	}
	if !j.Follow(ctx, at.Event, at.OfTask, send) {
		return nil, internalError(ctx, cmp.Or[error](context.Cause(ctx), errStopping))
	}
	method := mcp.CallTool
	if state.Tool == "" { // the job of a prompt or a resource, whose failures are JSON-RPC errors
		method = mcp.GetPrompt
	}
	result, err := j.Outcome(ctx, s.reserver(ctx, x))
	if j.Unreached() {
		return nil, internalError(ctx, err)
	}
	result, refusal := x.answerOf(ctx, method, result, err)
	if at.OfTask && refusal == nil {
		relateToTask(&result, at.Job)
	}
	return result, refusal
}

func (s *Server) reserver(ctx context.Context, x *exchange) job.Reserve {
	return func(size int64) error { return s.opts.Calls.ReserveResult(ctx, x.caller, &x.resultMemory, size) }
}
