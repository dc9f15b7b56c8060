package mcp

// MCP has two designs of tasks: one in LatestLegacy, and an extension of Modern.
const (
	// TasksExtension names the extension in capabilities.
	TasksExtension = "io.modelcontextprotocol/tasks"
	// TaskResultType is the resultType with which the extension makes a call a task.
	TaskResultType = "task"
	// MetaRelatedTask is the key of _meta that ties a legacy message to its task.
	MetaRelatedTask = "io.modelcontextprotocol/related-task"
)

// The methods of tasks. Only the extension has UpdateTask, and only the legacy design the last three.
const (
	GetTask    = "tasks/get"
	CancelTask = "tasks/cancel"
	UpdateTask = "tasks/update"
	TaskResult = "tasks/result"
	ListTasks  = "tasks/list"
	TaskStatus = "notifications/tasks/status"
)

// The statuses of a task, besides InputRequired.
const (
	TaskWorking   = "working"
	TaskCompleted = "completed"
	TaskFailed    = "failed"
	TaskCancelled = "cancelled"
)

// WithOptionalTask returns a tool's definition, changed to say that the tool runs as a task or as a plain call.
func WithOptionalTask(definition Raw) Raw {
	tool := AsObject(definition)
	execution := tool.Object("execution")
	execution.Set("taskSupport", Raw(`"optional"`))
	tool.Set("execution", execution.JSON())
	return tool.JSON()
}
