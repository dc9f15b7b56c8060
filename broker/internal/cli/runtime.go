package cli

import (
	"cmp"
	"errors"
	"fmt"
	"net/url"
	"os"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/nexusd/nexusd/broker/internal/routing/approval"
	"github.com/nexusd/nexusd/broker/internal/service/admin"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
	"github.com/nexusd/nexusd/internal/cliutil"
	"github.com/nexusd/nexusd/internal/mcp"
)

// view shows an answer of a node's runtime, which the broker passes on undecoded.
type view struct {
	// list names the member that --json prints instead of the whole answer.
	list string
	text func(c *Context, answer mcp.Object)
}

// listView shows the array under member as a table.
func listView(member, ifEmpty string, header []string, row func(mcp.Object) []string) view {
	return view{member, func(c *Context, answer mcp.Object) {
		PrintList(c, objects(answer.Array(member)), ifEmpty, header, row)
	}}
}

// messageView ignores the answer, and formats the command's second argument.
func messageView(format string) view {
	return view{text: func(c *Context, _ mcp.Object) { c.Printf(format, c.Args[1]) }}
}

func (v view) print(c *Context, raw mcp.Raw, err error) error {
	if err != nil {
		return errors.New(cliutil.OneLine(err.Error())) // the text may be the node's
	}
	answer := mcp.AsObject(raw)
	if v.list != "" {
		raw = mcp.Array(answer.Array(v.list))
	}
	return c.Print(mcp.Raw(approval.Legible(raw)), func() { v.text(c, answer) })
}

// runtimeCommand takes a node, and then names that go into the route's path.
func runtimeCommand(use, short string, fetch Fetch[mcp.Raw], v view) *cobra.Command {
	return Action(use, short, func(c *Context) error {
		if err := checkNames(use, c.Args); err != nil {
			return err
		}
		raw, err := fetch(c)
		return v.print(c, raw, err)
	})
}

// checkNames repeats the broker's check, because its router would redirect some bad names first.
// Only a PATH or a SERVER may hold slashes.
func checkNames(use string, args []string) (err error) {
	for i, placeholder := range strings.Fields(use)[2:] {
		segments := args[i+1 : i+2]
		if placeholder == "PATH" || placeholder == "SERVER" {
			segments = strings.Split(segments[0], "/")
		}
		err = cmp.Or(err, admin.CheckSegments(segments))
	}
	return err
}

func objects(items []mcp.Raw) (parsed []mcp.Object) {
	for _, item := range items {
		parsed = append(parsed, mcp.AsObject(item))
	}
	return parsed
}

// field returns a member as text, whatever its type.
func field(object mcp.Object, name string) string {
	value := object.Get(name)
	if mcp.Absent(value) || mcp.Kind(value) == '"' {
		return mcp.Unquote(value)
	}
	return string(value)
}

// printFields prints those of the named members that have a value.
func printFields(c *Context, object mcp.Object, names ...string) {
	var rows [][]string
	for _, name := range names {
		if value := field(object, name); value != "" {
			rows = append(rows, []string{strings.ReplaceAll(name, "_", " ") + ":", value})
		}
	}
	c.Table(rows)
}

// printDocument drops carriage returns, with which a line could hide its own start.
func printDocument(c *Context, text string) {
	c.Println(strings.TrimSuffix(strings.ReplaceAll(cliutil.Printable(text), "\r", ""), "\n"))
}

func taskCommand() *cobra.Command {
	var status string
	var limit int
	header := []string{"ID", "STATUS", "PHASE", "STEPS", "UPDATED", "TITLE"}
	list := runtimeCommand("list NODE", "List a node's tasks", func(c *Context) (mcp.Raw, error) {
		query := url.Values{"status": {status}, "limit": {strconv.Itoa(limit)}}
		return api.ListTasks.WithQuery(query).Call(c, c.Client, c.Args...)
	}, listView("tasks", "The node has no such tasks.", header, taskRow))
	list.Flags().StringVar(&status, "status", "", "only tasks that are active, blocked or completed")
	list.Flags().IntVar(&limit, "limit", 50, "the most tasks to list, up to 200")
	return cliutil.Group("task", "List, inspect and delete the tasks of an AgentDock node", list,
		runtimeCommand("inspect NODE TASK", "Show a task with its conditions, steps and events", Call(api.GetTask),
			view{text: printTask}),
		runtimeCommand("delete NODE TASK", "Delete a task on its node", Call(api.DeleteTask),
			messageView("Deleted the task %q.\n")),
	)
}

func taskRow(task mcp.Object) []string {
	steps := cmp.Or(field(task, "completed_step_count"), "0") + "/" + cmp.Or(field(task, "step_count"), "0")
	id := cmp.Or(task.Text("id"), task.Text("task_id")) // as older nodes call it
	return []string{id, task.Text("status"), task.Text("phase"), steps, task.Text("updated_at"), task.Text("title")}
}

func printTask(c *Context, answer mcp.Object) {
	task := answer.Object("task")
	printFields(c, task, "id", "task_id", "title", "goal", "project", "device", "status", "phase", "blocker", "summary",
		"created_at", "updated_at", "completed_at")
	for _, section := range []struct{ list, heading, label, text string }{
		{"conditions", "CONDITION", "id", "text"}, {"steps", "STEP", "status", "title"},
		{"events", "EVENT", "created_at", "summary"},
	} {
		if items := task.Array(section.list); len(items) > 0 {
			c.Println()
			c.Table(Rows(objects(items), []string{section.heading, "TEXT"}, func(item mcp.Object) []string {
				return []string{field(item, section.label), item.Text(section.text)}
			}))
		}
	}
	if review := task.Object("final_review"); len(review) > 0 {
		c.Println("\nFINAL REVIEW")
		printFields(c, review, "status", "summary", "verified_facts", "open_risks", "missing_checks", "reviewed_at")
	}
}

func skillCommand() *cobra.Command {
	var ref string
	read := func(use, short string, route api.Route[api.None, mcp.Raw], v view) *cobra.Command {
		cmd := runtimeCommand(use, short, func(c *Context) (mcp.Raw, error) {
			return route.WithQuery(url.Values{"skill_ref": {ref}}).Call(c, c.Client, c.Args...)
		}, v)
		cmd.Flags().StringVar(&ref, "skill-ref", "", "the `REF` that the list shows, where Skills share a name")
		return cmd
	}
	inspect := view{text: func(c *Context, skill mcp.Object) { printSkill(c, skill, ref) }}
	skills := listView("skills", "The node has no Skills.", []string{"SKILL", "REF", "FILES", "DESCRIPTION"}, skillRow)
	files := listView("files", "The Skill has no files.", []string{"PATH", "KIND", "BYTES", "UPDATED"}, skillFileRow)
	return cliutil.Group("skill", "List and read the Skills of an AgentDock node",
		runtimeCommand("list NODE", "List a node's Skills", Call(api.ListSkills), skills),
		read("inspect NODE SKILL", "Show a Skill and its SKILL.md", api.GetSkill, inspect),
		read("files NODE SKILL", "List a Skill's files", api.ListSkillFiles, files),
		read("file NODE SKILL PATH", "Show one of a Skill's files", api.GetSkillFile, view{text: printSkillFile}),
	)
}

func skillRow(skill mcp.Object) []string {
	name := cmp.Or(skill.Text("skill"), skill.Text("name"))
	return []string{name, skill.Text("skill_ref"), field(skill, "file_count"), skill.Text("description")}
}

func skillFileRow(file mcp.Object) []string {
	return []string{file.Text("path"), file.Text("kind"), field(file, "size_bytes"), file.Text("updated_at")}
}

func printSkill(c *Context, skill mcp.Object, ref string) {
	printFields(c, skill, "skill", "name", "description", "skill_ref", "source_type", "plugin_name", "content_digest",
		"file_count")
	route := api.GetSkillFile.WithQuery(url.Values{"skill_ref": {ref}})
	file, err := route.Call(c, c.Client, c.Args[0], c.Args[1], admin.SkillDocument)
	if err != nil {
		fmt.Fprintf(os.Stderr, "Its %s cannot be read: %s\n", admin.SkillDocument, cliutil.OneLine(err.Error()))
		return
	}
	c.Println()
	printSkillFile(c, mcp.AsObject(file))
}

func printSkillFile(c *Context, answer mcp.Object) {
	file := answer.Object("file")
	printDocument(c, file.Text("content"))
	if file.Flag("truncated") {
		fmt.Fprintln(os.Stderr, "The node sent only the start of this file.")
	}
}
