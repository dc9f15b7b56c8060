package tasktest

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/nexusd/nexusd/internal/clock"
	"github.com/nexusd/nexusd/internal/mcp"
)

// support says whether a tool runs as a task.
type support int

const (
	forbidden support = iota
	optional
	required
)

type tool struct {
	name    string
	support support
	// asksFirst is the key of a question that a modern call must answer before it becomes a task.
	asksFirst string
	run       func(context.Context, *task) (object, *mcp.Error)
}

// tools has those that the conformance suite expects, and then three more.
var tools = []tool{
	{name: "greet", run: func(_ context.Context, t *task) (object, *mcp.Error) {
		return text("Hello, " + t.argument("name") + "!"), nil
	}},
	{name: "slow_compute", support: optional, run: func(ctx context.Context, t *task) (object, *mcp.Error) {
		seconds, _ := time.ParseDuration(string(t.params.Object("arguments").Get("seconds")) + "s") // or none
		clock.Sleep(ctx, seconds)
		return text("Computed."), nil
	}},
	{name: "failing_job", support: required, run: func(context.Context, *task) (object, *mcp.Error) {
		result := text("The job failed.")
		result["isError"] = true
		return result, nil
	}},
	{name: "protocol_error_job", support: required, run: func(context.Context, *task) (object, *mcp.Error) {
		return nil, mcp.Errorf(mcp.CodeInternal, "The job crashed.")
	}},
	{name: "confirm_delete", support: required, run: func(ctx context.Context, t *task) (object, *mcp.Error) {
		file := t.argument("filename")
		answer := t.ask(ctx, file)[file]
		return text(file + ": " + cmp.Or(nameIn(answer), answer.Text("action"))), nil
	}},
	{name: "multi_input", support: required, run: func(ctx context.Context, t *task) (object, *mcp.Error) {
		answers := t.ask(ctx, "first", "second")
		return text(nameIn(answers["first"]) + " and " + nameIn(answers["second"])), nil
	}},
	{
		name: "test_tool_with_task", support: required, asksFirst: "user_name",
		run: func(_ context.Context, t *task) (object, *mcp.Error) {
			return text("Hello, " + nameIn(t.params.Object("inputResponses").Object("user_name")) + "!"), nil
		},
	},
	// This one has its argument "status" as its status message, until it is cancelled.
	{name: "endless_job", support: required, run: func(ctx context.Context, t *task) (object, *mcp.Error) {
		t.update(func(s *state) { s.message = t.argument("status") })
		<-ctx.Done()
		return text("Stopped."), nil
	}},
	{name: "cancelled_job", support: required, run: func(_ context.Context, t *task) (object, *mcp.Error) {
		t.update(func(s *state) { s.status, s.message = mcp.TaskCancelled, "The queue was emptied." })
		return text("Stopped."), nil
	}},
	{name: "echo_params", support: required, run: func(_ context.Context, t *task) (object, *mcp.Error) {
		return text(string(t.params.JSON())), nil
	}},
}

func findTool(name string) (tool, bool) {
	if at := slices.IndexFunc(tools, func(t tool) bool { return t.name == name }); at >= 0 {
		return tools[at], true
	}
	return tool{}, false
}

func (t *task) argument(name string) string { return t.params.Object("arguments").Text(name) }

func nameIn(answer mcp.Object) string { return answer.Object("content").Text("name") }

func text(content string) object { return object{"content": []mcp.Raw{mcp.TextBlock(content)}} }
