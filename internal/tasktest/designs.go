package tasktest

import (
	"maps"

	"github.com/nexusd/nexusd/internal/mcp"
)

var (
	tasksExtension = object{mcp.TasksExtension: object{}}
	errUndeclared  = &mcp.Error{
		Code: mcp.CodeMissingCapability, Message: "This needs the tasks extension.",
		Data: mcp.Encode(object{"requiredCapabilities": object{"extensions": tasksExtension}}),
	}
)

// modern answers in the design of the extension of 2026-07-28.
func (s *Server) modern(r request) (object, *mcp.Error) {
	declared := r.params.Object("_meta").Object(mcp.MetaCapabilities).Object("extensions").Get(mcp.TasksExtension)
	switch r.method {
	case "server/discover":
		return object{
			"supportedVersions": []string{mcp.Modern}, "ttlMs": 0, "cacheScope": "private",
			"capabilities": object{"tools": object{}, "extensions": tasksExtension},
			"_meta":        object{mcp.MetaServerInfo: serverInfo},
		}, nil
	case "tools/list":
		return object{"tools": s.listTools(), "ttlMs": 0, "cacheScope": "private"}, nil
	case mcp.CallTool:
		return s.callModern(r, declared != nil)
	case mcp.GetTask, mcp.UpdateTask, mcp.CancelTask:
	default:
		return nil, errUnknownMethod
	}
	t := s.find(r.params.Text("taskId"))
	switch {
	case declared == nil:
		return nil, errUndeclared
	case t == nil:
		return nil, errUnknownTask
	case r.method == mcp.GetTask:
		return t.snapshot().detailed(), nil
	case r.method == mcp.CancelTask:
		t.cancel()
	}
	for _, response := range r.params.Object("inputResponses") {
		t.answer(response.Name, response.Value)
	}
	return object{}, nil
}

func (s *Server) callModern(r request, declared bool) (object, *mcp.Error) {
	tool, found := findTool(r.params.Text("name"))
	switch {
	case !found:
		return nil, errUnknownTool
	case tool.support == required && !declared:
		return nil, errUndeclared
	case tool.asksFirst != "" && r.params.Object("inputResponses").Get(tool.asksFirst) == nil:
		return object{
			"resultType": mcp.InputRequired, "inputRequests": object{tool.asksFirst: question(tool.asksFirst)},
			"requestState": "asked",
		}, nil
	case tool.support == forbidden || !declared:
		return tool.run(r.ctx, newTask(r.params))
	}
	created := s.start(tool, r.params).snapshot().describe("Ms")
	created["resultType"] = mcp.TaskResultType
	return created, nil
}

func (s state) detailed() object {
	described := s.describe("Ms")
	switch {
	case s.failure != nil:
		described["error"] = s.failure.JSON()
	case s.result != nil:
		result := maps.Clone(s.result)
		result["resultType"] = "complete"
		described["result"] = result
	case s.status == mcp.InputRequired:
		described["inputRequests"] = s.questions
	}
	return described
}

// legacy answers in the design of 2025-11-25.
func (s *Server) legacy(r request) (object, *mcp.Error) {
	switch r.method {
	case "initialize":
		tasks := object{"cancel": object{}, "requests": object{"tools": object{"call": object{}}}}
		return object{
			"protocolVersion": mcp.LatestLegacy, "serverInfo": serverInfo,
			"capabilities": object{"tools": object{}, "tasks": tasks},
		}, nil
	case "ping":
		return object{}, nil
	case "tools/list":
		return object{"tools": s.listTools()}, nil
	case mcp.CallTool:
		return s.callLegacy(r)
	case mcp.GetTask, mcp.TaskResult, mcp.CancelTask:
	default:
		return nil, errUnknownMethod
	}
	t := s.find(r.params.Text("taskId"))
	switch {
	case t == nil:
		return nil, errUnknownTask
	case r.method == mcp.TaskResult:
		return t.awaitResult(r)
	case r.method == mcp.CancelTask:
		t.cancel()
	}
	return t.snapshot().legacy(), nil
}

func (s *Server) callLegacy(r request) (object, *mcp.Error) {
	tool, found := findTool(r.params.Text("name"))
	switch {
	case !found:
		return nil, errUnknownTool
	case (tool.support == required) != (r.params.Get("task") != nil):
		return nil, errUnknownMethod
	case tool.support != required:
		return tool.run(r.ctx, newTask(r.params))
	}
	return object{"task": s.start(tool, r.params).snapshot().legacy()}, nil
}

func (s state) legacy() object {
	if s.result["isError"] != nil {
		s.status = mcp.TaskFailed
	}
	return s.describe("")
}

// awaitResult asks the task's questions until it ends.
func (t *task) awaitResult(r request) (object, *mcp.Error) {
	meta := object{mcp.MetaRelatedTask: object{"taskId": t.id}}
	for asked := map[string]bool{}; ; {
		now := t.snapshot()
		switch {
		case now.result != nil:
			result := maps.Clone(now.result)
			result["_meta"] = meta
			return result, nil
		case now.failure != nil || now.status == mcp.TaskCancelled: // the TypeScript SDK keeps only the status
			return nil, mcp.Errorf(mcp.CodeInternal, "The task has no result.")
		}
		for key := range now.questions {
			if !asked[key] {
				asked[key] = true
				params := form(key)
				params["_meta"] = meta
				r.send(mcp.Message{ID: mcp.Quote(t.id + " " + key), Method: elicit, Params: mcp.Encode(params)})
			}
		}
		select {
		case <-now.changed:
		case <-r.ctx.Done():
			return nil, mcp.Errorf(mcp.CodeInternal, "The request has ended.")
		}
	}
}
