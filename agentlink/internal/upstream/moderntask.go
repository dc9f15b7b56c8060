package upstream

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"sync"

	"github.com/nexusd/nexusd/internal/clock"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
)

func hasTasks(capabilities mcp.Object) bool {
	return capabilities.Object("extensions").Get(mcp.TasksExtension) != nil
}

func withTasks(raw mcp.Raw) mcp.Raw {
	capabilities := mcp.AsObject(raw)
	extensions := capabilities.Object("extensions")
	extensions.Set(mcp.TasksExtension, mcp.Raw("{}"))
	capabilities.Set("extensions", extensions.JSON())
	return capabilities.JSON()
}

// requestAllowingTask lets the server make a task of a tool call if the client takes tasks, or if the server runs
// the tool in no other way. Other calls stay plain, and so keep their progress and need no polls.
func (s *session) requestAllowingTask(ctx context.Context, r request) (mcp.Raw, error) {
	if r.method != mcp.CallTool {
		return s.request(ctx, r)
	}
	declare := r.client.Tasks && hasTasks(s.capabilities) || s.isTaskOnly(r.params.Text("name"))
	if !declare {
		raw, err := s.request(ctx, r)
		refusal, refused := errors.AsType[*mcp.Error](err)
		if !refused || refusal.Code != mcp.CodeMissingCapability ||
			!hasTasks(mcp.AsObject(refusal.Data).Object("requiredCapabilities")) {
			return raw, err
		}
	}
	declaring := *r.client // other goroutines may still read the first request's
	declaring.Capabilities = withTasks(declaring.Capabilities)
	r.client = &declaring
	return s.request(ctx, r)
}

// modernTask is a task of the extension of 2026-07-28, whose polls also bring its questions and its outcome.
type modernTask struct {
	*task
	// asked has the keys that the server still lists, and that the client has been given. A poll may lag an answer.
	asked map[string]bool

	answersMu sync.Mutex
	answers   []mcp.Message
}

// followModernTask takes over a call that the server has answered with a task.
func (s *session) followModernTask(ctx context.Context, c client, state taskState) (mcp.Raw, error) {
	if state.id == "" {
		return nil, errNoTaskID
	}
	c.Capabilities = withTasks(c.Capabilities)
	waiting := c // it has no interaction, since a modern server sends no requests
	call := s.newInteraction(&c, true)
	s.mu.Lock()
	t := &modernTask{task: s.addTask(call, &waiting), asked: map[string]bool{}}
	t.id = state.id
	s.mu.Unlock()
	call.takeAnswers = t.takeAnswers
	t.started(state)
	started := call.start(ctx, func(ctx context.Context) (mcp.Raw, error) {
		defer t.close()
		return t.follow(ctx, state)
	})
	if !started {
		t.close()
		return nil, mayHaveRun(context.Cause(s.ctx))
	}
	return call.await(ctx)
}

func (t *modernTask) takeAnswers(answers []mcp.Message) {
	t.answersMu.Lock()
	defer t.answersMu.Unlock()
	t.answers = append(t.answers, answers...)
	clock.Wake(t.wake)
}

func (t *modernTask) follow(ctx context.Context, state taskState) (mcp.Raw, error) {
	if state.status != mcp.TaskWorking {
		clock.Wake(t.wake) // the first state never holds the outcome or the questions
	}
	for {
		err := t.pause(ctx, state.pollInterval)
		if err == nil {
			state, err = t.answerAndPoll(ctx)
		}
		if err != nil {
			return nil, err
		}
		if state.isFinal() {
			return outcomeOf(state)
		}
		t.ask(state.members.Object("inputRequests"))
	}
}

func (t *modernTask) answerAndPoll(ctx context.Context) (taskState, error) {
	t.answersMu.Lock()
	answers := t.answers
	t.answers = nil
	t.answersMu.Unlock()
	var responses mcp.Object
	for _, answer := range answers {
		if answer.Error != nil {
			return taskState{}, errRefusedQuestion(answer.Error)
		}
		responses.Set(mcp.Unquote(answer.ID), answer.Result)
	}
	if responses == nil {
		return t.poll(ctx)
	}
	_, unsent := t.send(ctx, mcp.UpdateTask, mcp.Member{Name: "inputResponses", Value: responses.JSON()})
	state, err := t.poll(ctx)
	if state.isFinal() { // a server may refuse the answers because it needs them no more
		return state, nil
	}
	return state, cmp.Or(unsent, err)
}

// ask hands new questions to the client, and takes back those that the server has dropped.
func (t *modernTask) ask(requests mcp.Object) {
	maps.DeleteFunc(t.asked, func(key string, _ bool) bool {
		dropped := requests.Get(key) == nil
		if dropped {
			t.call.withdraw(mcp.Quote(key))
		}
		return dropped
	})
	for _, request := range requests {
		asked := mcp.AsObject(request.Value)
		message := mcp.Message{ID: mcp.Quote(request.Name), Method: asked.Text("method"), Params: asked.Get("params")}
		// One that finds no room is asked after a later poll.
		if !t.asked[request.Name] && t.call.ask(question{Message: message, key: request.Name}) {
			t.asked[request.Name] = true
		}
	}
}

func outcomeOf(state taskState) (mcp.Raw, error) {
	switch result := state.members.Object("result"); {
	case state.status == mcp.TaskCancelled:
		return nil, state.errCancelled()
	case state.members.Object("error") != nil:
		return nil, mcp.ParseError(state.members.Get("error"))
	case result != nil:
		result.Take("resultType")
		return withoutMeta(withoutMeta(result, mcp.MetaServerInfo), mcp.MetaRelatedTask).JSON(), nil
	case state.status == mcp.TaskFailed:
		return nil, mcp.Errorf(mcp.CodeInternal, "%s", cmp.Or(state.message, "The task failed."))
	}
	return nil, fault.New(fault.InvalidResult, "The call ran as a task, but its MCP server gave no result.")
}
