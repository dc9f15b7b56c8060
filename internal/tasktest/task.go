package tasktest

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/nexusd/nexusd/internal/mcp"
)

// task is one run of a tool.
type task struct {
	id     string
	params mcp.Object
	stop   context.CancelFunc

	mu      sync.Mutex
	state   state
	answers map[string]mcp.Object
}

// state is a task at one time.
type state struct {
	id, status, message string
	created, updated    time.Time
	questions           object
	result              object
	failure             *mcp.Error
	// changed is closed when there is a newer state.
	changed chan struct{}
}

func newTask(params mcp.Object) *task {
	now := time.Now()
	return &task{params: params, answers: map[string]mcp.Object{}, state: state{
		status: mcp.TaskWorking, created: now, updated: now, questions: object{}, changed: make(chan struct{}),
	}}
}

// start gives tasks ids that can be guessed, as some servers do.
func (s *Server) start(tool tool, params mcp.Object) *task {
	t := newTask(params)
	var ctx context.Context
	ctx, t.stop = context.WithCancel(context.Background())
	s.mu.Lock()
	defer s.mu.Unlock()
	s.tasks = append(s.tasks, t)
	t.id = fmt.Sprint("task-", len(s.tasks))
	t.state.id = t.id
	s.running.Go(func() {
		defer t.stop()
		result, failure := tool.run(ctx, t)
		t.update(func(s *state) {
			s.status, s.result, s.failure = mcp.TaskCompleted, result, failure
			if failure != nil {
				s.status, s.message = mcp.TaskFailed, failure.Message
			}
		})
	})
	return t
}

func (s *Server) find(id string) *task {
	s.mu.Lock()
	defer s.mu.Unlock()
	if at := slices.IndexFunc(s.tasks, func(t *task) bool { return t.id == id }); at >= 0 {
		return s.tasks[at]
	}
	return nil
}

func (t *task) snapshot() state {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.state
}

// update does nothing once the task has ended.
func (t *task) update(change func(*state)) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.state.status != mcp.TaskWorking && t.state.status != mcp.InputRequired {
		return
	}
	close(t.state.changed)
	t.state.changed, t.state.updated, t.state.questions = make(chan struct{}), time.Now(), maps.Clone(t.state.questions)
	change(&t.state)
}

func (t *task) cancel() {
	t.update(func(s *state) { s.status = mcp.TaskCancelled })
	t.stop()
}

// describe returns the members that both designs have. unit ends the names of the periods.
func (s state) describe(unit string) object {
	described := object{
		"taskId": s.id, "status": s.status, "createdAt": s.created, "lastUpdatedAt": s.updated,
		"ttl" + unit: nil, "pollInterval" + unit: 50,
	}
	if s.message != "" {
		described["statusMessage"] = s.message
	}
	return described
}

const elicit = "elicitation/create"

func form(message string) object {
	properties := object{"name": object{"type": "string"}, "confirm": object{"type": "boolean"}}
	return object{"message": message, "requestedSchema": object{"type": "object", "properties": properties}}
}

func question(message string) object { return object{"method": elicit, "params": form(message)} }

// ask puts one question for each key, which is also its message, and returns the answers by key.
func (t *task) ask(ctx context.Context, keys ...string) map[string]mcp.Object {
	t.update(func(s *state) {
		s.status = mcp.InputRequired
		for _, key := range keys {
			s.questions[key] = question(key)
		}
	})
	for now := t.snapshot(); now.status == mcp.InputRequired && ctx.Err() == nil; now = t.snapshot() {
		select {
		case <-now.changed:
		case <-ctx.Done():
		}
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	return maps.Clone(t.answers)
}

func (t *task) answer(key string, answer mcp.Raw) {
	t.update(func(s *state) {
		if s.questions[key] == nil {
			return
		}
		t.answers[key] = mcp.AsObject(answer)
		delete(s.questions, key)
		if len(s.questions) == 0 {
			s.status = mcp.TaskWorking
		}
	})
}
