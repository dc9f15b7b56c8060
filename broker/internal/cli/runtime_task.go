package cli

import (
	"cmp"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strconv"

	"github.com/spf13/cobra"

	"github.com/nexusd/nexusd/broker/internal/transport/api"
	"github.com/nexusd/nexusd/internal/mcp"
)

func taskCommand(client *api.Client) *cobra.Command {
	var status string
	var limit int
	list := runtimeCommand(client, "list NODE", "List a node's tasks", func([]string) runtimeRequest {
		query := url.Values{"status": {status}, "limit": {strconv.Itoa(limit)}}
		return runtimeRequest{
			method: http.MethodGet, path: []string{"tasks"}, query: query, list: "tasks", print: printTasks,
		}
	})
	list.Flags().StringVar(&status, "status", "", "only tasks that are active, blocked or completed")
	list.Flags().IntVar(&limit, "limit", 50, "the most tasks to list, up to 200")
	return group("task", "List, inspect and delete the tasks of an AgentDock node", list,
		runtimeCommand(client, "inspect NODE TASK",
			"Show a task with its conditions, steps and events", func(args []string) runtimeRequest {
				return runtimeRequest{method: http.MethodGet, path: []string{"tasks", args[0]}, print: printTask}
			}),
		runtimeCommand(client, "delete NODE TASK", "Delete a task on its node", func(args []string) runtimeRequest {
			return runtimeRequest{
				method: http.MethodDelete, path: []string{"tasks", args[0]},
				print: saying("Deleted the task %q.", args[0]),
			}
		}),
	)
}

func printTasks(w io.Writer, answer mcp.Object) {
	printRows(w, answer.Array("tasks"), "The node has no such tasks.",
		[]string{"ID", "STATUS", "PHASE", "STEPS", "UPDATED", "TITLE"}, func(task mcp.Object) []string {
			steps := cmp.Or(field(task, "completed_step_count"), "0") + "/" + cmp.Or(field(task, "step_count"), "0")
			id := cmp.Or(task.Text("id"), task.Text("task_id")) // as older nodes call it
			return []string{
				id, task.Text("status"), task.Text("phase"), steps, task.Text("updated_at"), task.Text("title"),
			}
		})
}

func printTask(w io.Writer, answer mcp.Object) {
	task := answer.Object("task")
	printFields(w, task, "id", "task_id", "title", "goal", "project", "device", "status", "phase", "blocker", "summary",
		"created_at", "updated_at", "completed_at")
	for _, part := range []struct{ list, heading, label, text string }{
		{"conditions", "CONDITION", "id", "text"}, {"steps", "STEP", "status", "title"},
		{"events", "EVENT", "created_at", "summary"},
	} {
		if items := task.Array(part.list); len(items) > 0 {
			fmt.Fprintln(w)
			printRows(w, items, "", []string{part.heading, "TEXT"}, func(item mcp.Object) []string {
				return []string{field(item, part.label), item.Text(part.text)}
			})
		}
	}
	if review := task.Object("final_review"); len(review) > 0 {
		fmt.Fprintln(w, "\nFINAL REVIEW")
		printFields(w, review, "status", "summary", "verified_facts", "open_risks", "missing_checks", "reviewed_at")
	}
}
