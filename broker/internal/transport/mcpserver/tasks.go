package mcpserver

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/platform/memory"
	"github.com/nexusd/nexusd/broker/internal/routing/call"
	"github.com/nexusd/nexusd/broker/internal/routing/job"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
)

const (
	tasksPerPage     = 100
	maxStatusMessage = 1_000
	// A client is asked to poll after a tenth of the task's age, within these bounds.
	minPoll, maxPoll = 100 * time.Millisecond, 5 * time.Second
)

var errUnknownTask = mcp.Errorf(mcp.CodeInvalidParams,
	"There is no such task. One is kept for %d hours after it has ended.", int(job.Retention.Hours()))

// servesTasks is false at a plugin's own endpoint, whose callers the broker does not know after a restart.
func (s *Server) servesTasks(x *exchange) bool {
	return s.endpoint.Path == "" && x.version >= mcp.LatestLegacy
}

func (x *exchange) declaresTasks() bool {
	return x.meta.Object(mcp.MetaCapabilities).Object("extensions").Get(mcp.TasksExtension) != nil
}

func (s *Server) taskPolicy(x *exchange) job.TaskPolicy {
	switch {
	case x.Method != mcp.CallTool || !s.servesTasks(x):
	case x.modern() && x.declaresTasks():
		return job.TaskIfLong
	case !x.modern() && mcp.Kind(x.params.Get("task")) == '{':
		return job.TaskAtOnce
	}
	return job.NeverTask
}

// addTaskCapability announces the design of the client's revision.
func (s *Server) addTaskCapability(x *exchange, capabilities *mcp.Object) {
	switch {
	case !s.servesTasks(x):
	case x.modern():
		capabilities.Set("extensions", mcp.Object{{Name: mcp.TasksExtension, Value: mcp.Raw("{}")}}.JSON())
	default:
		capabilities.Set("tasks", mcp.Raw(`{"list":{},"cancel":{},"requests":{"tools":{"call":{}}}}`))
	}
}

// callAsTask answers with a task once the call has become one, or else with its result.
func (s *Server) callAsTask(ctx context.Context, x *exchange, request call.Request) (mcp.Object, *mcp.Error) {
	var (
		result   mcp.Object
		err      error
		reserved memory.Reservation
	)
	j, caller := request.Job, x.caller
	request.Memory = &reserved
	ended, answered := make(chan struct{}), make(chan struct{})
	defer close(answered)
	cancel := s.opts.Calls.Jobs.Go(ctx, func(ctx context.Context) {
		defer reserved.Release()
		err = fault.Contain(ctx, func() (err error) {
			result, err = s.opts.Calls.Call(ctx, caller, request)
			return err
		})
		close(ended)
		<-answered
	})
	closed := ctx.Done()
	for hasEnded := false; ; {
		changed := j.Changed()
		switch {
		case j.IsTask():
			return x.createdTask(j), nil
		case hasEnded && !x.modern(): // it was refused, and this design's answer is a task or a JSON-RPC error
			return nil, refusalOf(ctx, err)
		case hasEnded:
			x.resultMemory.Replace(&reserved)
			return x.answerOf(ctx, mcp.CallTool, result, err)
		}
		select {
		case <-changed:
		case <-ended:
			hasEnded = true
		case <-closed:
			if closed = nil; x.modern() {
				cancel(context.Cause(ctx))
			}
		}
	}
}

func refusalOf(ctx context.Context, err error) *mcp.Error {
	if refused, ok := errors.AsType[*mcp.Error](err); ok {
		return refused
	}
	failure := fault.Public(ctx, err)
	if failure.Code == fault.Internal || failure.Code == fault.RateLimited {
		return rpcError(mcp.CodeInternal, failure)
	}
	return rpcError(mcp.CodeInvalidParams, failure)
}

// createdTask always says that the task works, since a client learns its outcome or its questions only by asking.
func (x *exchange) createdTask(j *job.Job) mcp.Object {
	task := x.describeTask(j.State(), mcp.TaskWorking)
	if !x.modern() {
		return mcp.Object{{Name: "task", Value: task.JSON()}}
	}
	x.resultType = mcp.TaskResultType
	return task
}

// describeTask returns the members that every form of a task has.
func (x *exchange) describeTask(j job.State, status string) mcp.Object {
	age := time.Since(j.StartedAt)
	ttl := job.Retention + age.Truncate(time.Hour) // it counts from the start, and the retention from the end
	if j.Status != job.Running {
		ttl = job.Retention + j.UpdatedAt.Sub(j.StartedAt).Truncate(time.Hour)
	}
	unit := ""
	if x.modern() {
		unit = "Ms"
	}
	task := mcp.Object{
		{Name: "taskId", Value: mcp.Quote(j.Handle)},
		{Name: "status", Value: mcp.Quote(status)},
		{Name: "createdAt", Value: mcp.Encode(j.StartedAt)},
		{Name: "lastUpdatedAt", Value: mcp.Encode(j.UpdatedAt)},
		{Name: "ttl" + unit, Value: mcp.Encode(ttl.Milliseconds())},
		{Name: "pollInterval" + unit, Value: mcp.Encode(min(max(age/10, minPoll), maxPoll).Milliseconds())},
	}
	if j.Progress != nil {
		task.Set("statusMessage", mcp.Quote(j.Progress.String()))
	}
	return task
}

// taskStatus is the status that a job's state shows. For an ended call, the extension also looks at the outcome.
func taskStatus(j job.State) string {
	switch {
	case j.Status == job.Running && j.Asking:
		return mcp.InputRequired
	case j.Status == job.Running:
		return mcp.TaskWorking
	case j.Status == job.Cancelled:
		return mcp.TaskCancelled
	case j.Status == job.Failed && !j.Fleet: // a fleet call's report is a result, whatever its rows say
		return mcp.TaskFailed
	}
	return mcp.TaskCompleted
}

func (s *Server) hasTaskMethod(x *exchange) bool {
	methods := []string{mcp.GetTask, mcp.CancelTask, mcp.TaskResult, mcp.ListTasks}
	if x.modern() {
		methods = []string{mcp.GetTask, mcp.CancelTask, mcp.UpdateTask}
	}
	return s.servesTasks(x) && slices.Contains(methods, x.Method)
}

// serveTask serves the methods of hasTaskMethod. A handle is a task's id too.
func (s *Server) serveTask(ctx context.Context, x *exchange, out *reply) (mcp.Object, *mcp.Error) {
	id := x.params.Text("taskId")
	switch {
	case x.modern() && mcp.DecodeHeader(out.r.Header.Get(mcp.HeaderName)) != id:
		return nil, headerMismatch(mcp.HeaderName)
	case x.modern() && !x.declaresTasks():
		missing := mcp.Errorf(mcp.CodeMissingCapability, "%s needs the extension %s.", x.Method, mcp.TasksExtension)
		missing.Data = fmt.Appendf(nil, `{"requiredCapabilities":{"extensions":{%q:{}}}}`, mcp.TasksExtension)
		return nil, missing
	case x.Method == mcp.ListTasks:
		return s.listTasks(ctx, x)
	}
	j, err := s.opts.Calls.Jobs.Reach(ctx, x.caller.ID, id)
	if err != nil {
		return nil, internalError(ctx, err)
	} else if j == nil || j.State().Tool == "" {
		return nil, errUnknownTask
	}
	switch x.Method {
	case mcp.TaskResult:
		return s.follow(ctx, x, out, j, position{Job: id, Request: x.ID, OfTask: true})
	case mcp.UpdateTask:
		for _, response := range x.params.Object("inputResponses") {
			if j.State().Kind != job.Task { // any other job's questions are its session's
				break
			}
			if err := j.Answer(ctx, response.Name, mcp.Message{Result: response.Value}); err != nil {
				return nil, internalError(ctx, err)
			}
		}
		return nil, nil
	case mcp.CancelTask:
		switch wasRunning, err := j.Cancel(ctx); {
		case err != nil:
			return nil, internalError(ctx, err)
		case x.modern():
			return nil, nil
		case !wasRunning:
			return nil, mcp.Errorf(mcp.CodeInvalidParams, "The task has ended, so it cannot be cancelled.")
		}
	}
	return s.getTask(ctx, x, j)
}

func (s *Server) getTask(ctx context.Context, x *exchange, j *job.Ref) (mcp.Object, *mcp.Error) {
	questions := j.Questions()
	state := j.State()
	state.Asking = len(questions) > 0 && state.Kind == job.Task
	status := taskStatus(state)
	task := x.describeTask(state, status)
	if status == mcp.InputRequired && x.modern() {
		var requests mcp.Object
		for _, q := range questions {
			request := mcp.Object{{Name: "method", Value: mcp.Quote(q.Method)}, {Name: "params", Value: q.Params}}
			requests.Set(q.Question, request.JSON())
		}
		task.Set("inputRequests", requests.JSON())
	}
	if status != mcp.TaskFailed && (status != mcp.TaskCompleted || !x.modern()) {
		return task, nil
	}
	outcome, err := j.Outcome(ctx, s.reserver(ctx, x))
	if ctx.Err() != nil {
		return nil, internalError(ctx, context.Cause(ctx))
	} else if j.Unreached() {
		return nil, internalError(ctx, err)
	}
	result, refusal := x.answerOf(ctx, mcp.CallTool, outcome, err)
	switch {
	case !x.modern(): // the official client shows only this of a failed task
		task.Set("statusMessage", mcp.Quote(catalog.Clip(failureText(result, refusal), maxStatusMessage)))
	case refusal != nil:
		task.Set("error", refusal.JSON())
	default:
		task.Set("status", mcp.Quote(mcp.TaskCompleted))
		result.Set("resultType", mcp.Raw(`"complete"`))
		task.Set("result", result.JSON())
	}
	return task, nil
}

func failureText(result mcp.Object, refusal *mcp.Error) string {
	if refusal != nil {
		return refusal.Message
	}
	var text string
	for _, block := range result.Array("content") {
		text = cmp.Or(text, mcp.AsObject(block).Text("text"))
	}
	return cmp.Or(text, "The tool reported an error.")
}

// listTasks lists the tasks and handles that were made at this endpoint, the newest first. A cursor is the start of
// the last one shown, so it outlasts that task.
func (s *Server) listTasks(ctx context.Context, x *exchange) (mcp.Object, *mcp.Error) {
	cursor := x.params.Text("cursor")
	if _, err := time.Parse(cursorTime, strings.Split(cursor, " ")[0]); err != nil && cursor != "" {
		return nil, mcp.Errorf(mcp.CodeInvalidParams, "The cursor is not one that tasks/list gave.")
	}
	var all []job.State
	for _, state := range s.opts.Calls.Jobs.List(ctx, job.Query{Owner: x.caller.ID}) {
		if state.Kind != "" && state.Endpoint == s.endpoint.ID() && (cursor == "" || cursorOf(state) < cursor) {
			all = append(all, state)
		}
	}
	slices.SortFunc(all, func(a, b job.State) int { return cmp.Compare(cursorOf(b), cursorOf(a)) })
	var tasks []mcp.Raw
	for _, state := range all[:min(len(all), tasksPerPage)] {
		tasks = append(tasks, x.describeTask(state, taskStatus(state)).JSON())
	}
	page := mcp.Object{{Name: "tasks", Value: mcp.Array(tasks)}}
	if len(all) > tasksPerPage {
		page.Set("nextCursor", mcp.Quote(cursorOf(all[tasksPerPage-1])))
	}
	return page, nil
}

// cursorTime sorts as text.
const cursorTime = "20060102T150405.000"

func cursorOf(j job.State) string { return j.StartedAt.Format(cursorTime) + " " + j.Handle }

// relateToTask marks a result, or the params of a message, as a task's.
func relateToTask(object *mcp.Object, id string) {
	meta := object.Object("_meta")
	meta.Set(mcp.MetaRelatedTask, mcp.Object{{Name: "taskId", Value: mcp.Quote(id)}}.JSON())
	object.Set("_meta", meta.JSON())
}
