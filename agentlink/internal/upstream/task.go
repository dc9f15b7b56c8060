package upstream

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"net/http"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nexusd/nexusd/internal/clock"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

const (
	defaultPollInterval = time.Second
	minPollInterval     = 50 * time.Millisecond
	maxPollInterval     = 30 * time.Second
	// maxTaskFailures is how many requests in a row about a task may fail.
	maxTaskFailures = 5
	// statusesPerUnit is how many status messages add up to one unit of progress, which must rise with each. The
	// steps are small so that the server's own progress stays ahead of them.
	statusesPerUnit = 1000
	// maxProgress is how far progress can rise in such steps.
	maxProgress = 1 << 40
)

// task is a call that its server runs as an MCP task, in either design. It is followed here until it ends, so that
// its id never leaves the node and its caller gets an ordinary result.
type task struct {
	session *session
	call    *interaction
	// entry is the key of the pending request that stands for the task between polls.
	entry int64
	id    string        // written under session.mu, before the first poll
	wake  chan struct{} // poll now
	ended atomic.Bool   // there is nothing to cancel

	mu       sync.Mutex
	message  string
	progress float64
	total    mcp.Raw
}

// taskState is the server's description of a task.
type taskState struct {
	id, status, message string
	pollInterval        time.Duration
	members             mcp.Object
}

func parseTask(members mcp.Object) taskState {
	interval := defaultPollInterval
	asked := cmp.Or(string(members.Get("pollIntervalMs")), string(members.Get("pollInterval")))
	if ms, err := strconv.ParseFloat(asked, 64); err == nil {
		ms = min(max(ms, float64(minPollInterval.Milliseconds())), float64(maxPollInterval.Milliseconds()))
		interval = time.Duration(ms) * time.Millisecond
	}
	return taskState{
		id: members.Text("taskId"), status: members.Text("status"), message: members.Text("statusMessage"),
		pollInterval: interval, members: members,
	}
}

func (s taskState) isFinal() bool {
	return s.status == mcp.TaskCompleted || s.status == mcp.TaskFailed || s.status == mcp.TaskCancelled
}

func (s taskState) errCancelled() error {
	return fault.New(fault.Cancelled, "The MCP server cancelled the call's task (%.300s). It may have run in part.",
		cmp.Or(s.message, "it gave no reason"))
}

var errNoTaskID = fault.New(fault.InvalidResult,
	"The MCP server made the call a task, but did not name it. The call may still run there.")

// addTask returns a task that has no id yet. Its caller counts as waiting on the server until close. It needs s.mu.
func (s *session) addTask(call *interaction, waiting *client) *task {
	t := &task{session: s, call: call, entry: s.lastID.Add(1), wake: make(chan struct{}, 1)}
	waiting.notify, waiting.request, waiting.taskEntry = t.notify, t.entry, t.entry
	s.served.add(waiting.Credential) // from now on, it could be given a message that names no request
	s.pending[t.entry] = &pending{outcome: make(chan outcome, 1), client: waiting, task: t}
	return t
}

func (t *task) setID(id string) {
	t.session.mu.Lock()
	defer t.session.mu.Unlock()
	t.id = id
}

// findTask returns nil unless exactly one task has the id.
func (s *session) findTask(id string) (found *task) {
	if id == "" {
		return nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, p := range s.pending {
		if p.task != nil && p.task.id == id {
			if found != nil {
				return nil
			}
			found = p.task
		}
	}
	return found
}

// started takes the state with which the server has answered the call.
func (t *task) started(state taskState) {
	if t.call.client.Tasks {
		t.call.forward(wire.TaskStarted, nil)
	}
	t.observe(state)
}

// close cancels the task, unless it has ended.
func (t *task) close() {
	s := t.session
	s.takePending(t.entry)
	s.mu.Lock()
	named := t.id != ""
	s.mu.Unlock()
	if !named || t.ended.Load() {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), noticeTimeout)
	defer cancel()
	if _, err := s.exchange(ctx, t.request(mcp.CancelTask)); err != nil {
		s.opts.Log.Debug().Err(err).Msg("MCP server did not cancel a task")
	}
}

func (t *task) request(method string) request {
	r := request{
		version: t.session.version, method: method, params: mcp.Object{{Name: "taskId", Value: mcp.Quote(t.id)}},
		credential: t.call.client.Credential, capabilities: t.call.client.Capabilities,
	}
	if r.version == mcp.Modern {
		r.header = http.Header{mcp.HeaderName: {mcp.EncodeHeader(t.id)}}
	}
	return r
}

// pause waits until the next poll is due.
func (t *task) pause(ctx context.Context, interval time.Duration) error {
	if clock.Sleep(ctx, minPollInterval) {
		select {
		case <-time.After(interval - minPollInterval):
		case <-t.wake:
		case <-ctx.Done():
		case <-t.session.ctx.Done():
		}
	}
	return mayHaveRun(cmp.Or(context.Cause(ctx), context.Cause(t.session.ctx)))
}

// send makes a request about the task, and repeats it after a failure that may pass.
func (t *task) send(ctx context.Context, method string, params ...mcp.Member) (mcp.Object, error) {
	for failures := 1; ; failures++ {
		r := t.request(method)
		r.params = append(r.params, params...)
		raw, err := t.session.exchange(ctx, r)
		if err == nil {
			return mcp.AsObject(raw), nil
		}
		if err := t.afterFailure(ctx, method, err, failures); err != nil {
			return nil, err
		}
	}
}

// afterFailure returns nil when it is time to try again, and otherwise the call's error.
func (t *task) afterFailure(ctx context.Context, method string, err error, failures int) error {
	refusal, refused := errors.AsType[*mcp.Error](err)
	switch {
	case fault.Is(err, fault.ResultTooLarge):
		return err
	case failures == maxTaskFailures || refused && refusal.Code != mcp.CodeInternal && !isRateLimit(err):
		return mayHaveRun(fmt.Errorf("%s: %w", method, err))
	}
	return t.pause(ctx, minPollInterval<<(2*failures-2))
}

// mayHaveRun hides what an error says about one request, such as that it did not run, which would have the whole
// call sent again. It returns nil for nil.
func mayHaveRun(err error) error {
	if err == nil {
		return nil
	}
	return errors.New(err.Error())
}

func (t *task) poll(ctx context.Context) (taskState, error) {
	answer, err := t.send(ctx, mcp.GetTask)
	state := parseTask(answer)
	if err == nil && state.status == "" {
		err = errors.New("it described its task without a status")
	}
	t.observe(state)
	return state, err
}

// next polls when the last state says to.
func (t *task) next(ctx context.Context, last taskState) (taskState, error) {
	if err := t.pause(ctx, last.pollInterval); err != nil {
		return last, err
	}
	return t.poll(ctx)
}

// observe reports a new status message as progress.
func (t *task) observe(state taskState) {
	if state.isFinal() {
		t.ended.Store(true)
		return
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if !t.call.client.wantsProgress || state.message == "" || state.message == t.message {
		return
	}
	t.message = state.message
	t.progress = (math.Round(t.progress*statusesPerUnit) + 1) / statusesPerUnit
	params := mcp.Object{{Name: "progress", Value: strconv.AppendFloat(nil, t.progress, 'f', -1, 64)}}
	if t.total != nil {
		params.Set("total", t.total)
	}
	params.Set("message", mcp.Quote(state.message))
	t.call.forward(mcp.Progress, params.JSON())
}

// notify passes on the server's own notifications, and notes how far its progress has come.
func (t *task) notify(method string, raw mcp.Raw) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if method == mcp.Progress {
		params := mcp.AsObject(raw)
		progress, err := strconv.ParseFloat(string(params.Get("progress")), 64)
		if err == nil && progress < maxProgress {
			t.progress, t.total = max(t.progress, progress), params.Get("total")
		}
	}
	t.call.forward(method, raw)
}
