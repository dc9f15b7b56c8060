package console

import (
	"context"
	"net/http"
	"slices"
	"strings"
)

// mostTasks is all that a node lists at once. It has no further pages.
const mostTasks = 200

// TaskID has another name on older nodes.
func (a object) TaskID() string { return a.Text("id", "task_id") }

// TaskTitle is never empty, since it is a link.
func (a object) TaskTitle() string { return a.Text("title", "goal", "id", "task_id") }

// tasks lists the latest first.
func (n nodeRequest) tasks(ctx context.Context, status string) ([]object, error) {
	got, err := n.get(ctx, []string{"tasks"}, "status", status, "limit", mostTasks)
	tasks := got.List("tasks")
	slices.SortStableFunc(tasks, func(a, b object) int {
		return b.instant("updated_at").Compare(a.instant("updated_at"))
	})
	return tasks, err
}

// matching keeps the items that have the query's "q" in one of these members.
func (v *request) matching(items []object, members ...string) []object {
	words := strings.ToLower(strings.TrimSpace(v.Query("q")))
	return slices.DeleteFunc(items, func(item object) bool {
		return !slices.ContainsFunc(members, func(name string) bool {
			return strings.Contains(strings.ToLower(item.Text(name)), words)
		})
	})
}

func showTasks(n nodeRequest) error {
	return n.read("tasks.html", func(ctx context.Context) (map[string]any, error) {
		all, err := n.tasks(ctx, n.Query("status"))
		tasks, pager := n.paginate(n.matching(all, "title", "goal", "id", "task_id"), 50)
		return map[string]any{"Tasks": tasks, "Pager": pager, "Listed": len(all), "Cut": len(all) >= mostTasks}, err
	})
}

func showTask(n nodeRequest) error {
	return n.read("task.html", func(ctx context.Context) (map[string]any, error) {
		got, err := n.get(ctx, []string{"tasks", n.Query("id")})
		events := got.Object("task").List("events")
		slices.Reverse(events)
		events, pager := n.paginate(events, 50)
		return map[string]any{"Task": got.Object("task"), "Events": events, "Pager": pager}, err
	})
}

func deleteTask(n nodeRequest) error {
	_, err := n.alter(http.MethodDelete, nil, "tasks", n.Query("id"))
	return n.done(err, n.Link(tasksPath), "The task is deleted.")
}
