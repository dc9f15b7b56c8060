package console

import (
	"context"
	"slices"
	"strconv"
	"strings"

	"github.com/nexusd/nexusd/broker/internal/service/admin"
)

// TaskID has another name on older nodes.
func (o object) TaskID() string { return o.Text("id", "task_id") }

// TaskTitle is never empty, since it is a link.
func (o object) TaskTitle() string { return o.Text("title", "goal", "id", "task_id") }

// tasks lists the latest first.
func (n nodeRequest) tasks(ctx context.Context, status string) ([]object, error) {
	got, err := asObject(n.runtime().Tasks(ctx, status, strconv.Itoa(admin.MaxTasks)))
	tasks := got.List("tasks")
	slices.SortStableFunc(tasks, func(a, b object) int {
		return b.parseTime("updated_at").Compare(a.parseTime("updated_at"))
	})
	return tasks, err
}

// matching keeps the items that have the query's "q" in one of these members.
func (r *request) matching(items []object, members ...string) []object {
	words := r.search()
	return slices.DeleteFunc(items, func(item object) bool {
		return !slices.ContainsFunc(members, func(name string) bool {
			return strings.Contains(strings.ToLower(item.Text(name)), words)
		})
	})
}

func loadTasks(ctx context.Context, n nodeRequest) (map[string]any, error) {
	all, err := n.tasks(ctx, n.Query("status"))
	tasks, pager := paginate(n.request, n.matching(all, "title", "goal", "id", "task_id"), 50)
	cut := len(all) >= admin.MaxTasks
	return map[string]any{"Tasks": tasks, "Pager": pager, "Listed": len(all), "Cut": cut}, err
}

func loadTask(ctx context.Context, n nodeRequest) (map[string]any, error) {
	got, err := asObject(n.runtime().Task(ctx, n.Query("id")))
	events := got.Object("task").List("events")
	slices.Reverse(events)
	events, pager := paginate(n.request, events, 50)
	return map[string]any{"Task": got.Object("task"), "Events": events, "Pager": pager}, err
}

func deleteTask(ctx context.Context, n nodeRequest) error {
	_, err := n.runtime().DeleteTask(ctx, n.Query("id"))
	return n.finish(err, n.Link(tasksPath), "The task is deleted.")
}
