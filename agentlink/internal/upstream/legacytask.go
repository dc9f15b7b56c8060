package upstream

import (
	"cmp"
	"context"
	"errors"
	"strings"
	"sync"

	"github.com/nexusd/nexusd/internal/mcp"
)

// taskRequest asks the server to keep a task for a day, which is counted from its start.
const taskRequest = `{"ttl":86400000}`

// runLegacyTask calls a tool in the design of 2025-11-25, where the client asks for the task.
func (s *session) runLegacyTask(ctx context.Context, call *interaction, r request) (mcp.Raw, error) {
	t, err := s.admitTask(ctx, call)
	if err != nil {
		return nil, err
	}
	defer t.close()
	r.params.Set("task", mcp.Raw(taskRequest))
	// The server's very next message may name the task.
	r.answered = func(result mcp.Raw) { t.setID(mcp.AsObject(result).Object("task").Text("taskId")) }
	raw, err := s.requestOutlastingCancel(ctx, r)
	state := parseTask(mcp.AsObject(raw).Object("task"))
	switch {
	case err != nil || state.members == nil:
		return raw, err
	case state.id == "":
		return nil, errNoTaskID
	}
	t.started(state)
	return t.followLegacy(ctx, state)
}

// admitTask waits while calls are held. Until then the call can be cancelled unsent, and does not keep a hung server
// from being restarted.
func (s *session) admitTask(ctx context.Context, call *interaction) (*task, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := cmp.Or(s.awaitRelease(ctx), context.Cause(ctx)); err != nil {
		return nil, err
	}
	return s.addTask(call, call.client), nil
}

// requestOutlastingCancel waits a while for the answer after ctx has ended: only a task's id can cancel it.
func (s *session) requestOutlastingCancel(ctx context.Context, r request) (mcp.Raw, error) {
	var timer sync.WaitGroup
	defer timer.Wait()
	waiting, cancel := context.WithCancel(context.WithoutCancel(ctx))
	defer cancel()
	timer.Go(func() {
		select {
		case <-ctx.Done():
			sleep(waiting, callTimeout, s.ctx.Done())
			cancel()
		case <-waiting.Done():
		}
	})
	return s.request(waiting, r)
}

// followLegacy asks for the result only once the task has ended or has a question. That request blocks, which would
// keep a single-threaded server from taking a cancel.
func (t *task) followLegacy(ctx context.Context, state taskState) (mcp.Raw, error) {
	for failures := 0; ; {
		var err error
		switch {
		case state.status == mcp.TaskCancelled:
			return nil, state.errCancelled()
		case state.isFinal() || state.status == mcp.InputRequired:
			var raw mcp.Raw
			raw, err = t.awaitResult(ctx, state)
			_, overHTTP := errors.AsType[*statusError](err)
			if err == nil || isRefusal(err) && !overHTTP {
				if err == nil { // an error may be that of the request, and leave the task running
					t.ended.Store(true)
				}
				return withoutRelatedTask(raw), withStatusMessage(err, state)
			}
			if state.isFinal() { // until then, a proxy may cut the wait any number of times
				failures++
			}
			if err := t.afterFailure(ctx, mcp.TaskResult, err, max(failures, 1)); err != nil {
				return nil, err
			}
		}
		if state, err = t.next(ctx, state); err != nil {
			return nil, err
		}
	}
}

// awaitResult is the request during which the server asks the task's questions.
func (t *task) awaitResult(ctx context.Context, state taskState) (mcp.Raw, error) {
	var polling sync.WaitGroup
	defer polling.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	if t.call.client.wantsProgress {
		polling.Go(func() {
			for err := error(nil); err == nil && !state.isFinal(); {
				state, err = t.next(ctx, state)
			}
		})
	}
	r := t.request(mcp.TaskResult)
	r.client = t.call.client
	return t.session.exchange(ctx, r)
}

// withStatusMessage adds why a task failed to its error. Some servers' errors say only that there is no result.
func withStatusMessage(err error, state taskState) error {
	refusal, refused := errors.AsType[*mcp.Error](err)
	why := state.message
	if !refused || state.status != mcp.TaskFailed || strings.Contains(refusal.Message, why) {
		return err
	}
	return &mcp.Error{Code: refusal.Code, Message: why + " (" + refusal.Message + ")", Data: refusal.Data}
}

func withoutRelatedTask(raw mcp.Raw) mcp.Raw {
	if object := mcp.AsObject(raw); object.Get("_meta") != nil {
		return withoutMeta(object, mcp.MetaRelatedTask).JSON()
	}
	return raw
}

// causeOf returns the pending request that caused a server's message: that of the task which the message names, or
// else during.
func (s *session) causeOf(params mcp.Object, during int64) int64 {
	if t := s.findTask(params.Object("_meta").Object(mcp.MetaRelatedTask).Text("taskId")); t != nil {
		return t.entry
	}
	return during
}

// withTaskOf makes an answer name the task that its question named, and no other.
func withTaskOf(q question, answer mcp.Object) mcp.Object {
	related := mcp.AsObject(q.Params).Object("_meta").Get(mcp.MetaRelatedTask)
	if related == nil {
		return withoutMeta(answer, mcp.MetaRelatedTask)
	}
	meta := answer.Object("_meta")
	meta.Set(mcp.MetaRelatedTask, related)
	answer.Set("_meta", meta.JSON())
	return answer
}
