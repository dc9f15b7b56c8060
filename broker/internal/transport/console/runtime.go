package console

import (
	"cmp"
	"context"
	"html/template"
	"net/url"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/nexusd/nexusd/agentlink/mcpconfig"
	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/service/admin"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/lazyregexp"
	"github.com/nexusd/nexusd/internal/wire"
	"github.com/nexusd/nexusd/sdk/page"
	"github.com/nexusd/nexusd/sdk/textutil"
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

// SkillLink leads to a Skill of the list. Its reference tells it from others of the same name.
func (n nodeRequest) SkillLink(skill object) string {
	return n.Link(skillPath, "name", skill.Text("skill", "name"), "ref", skill.Text("skill_ref"))
}

// FileLink leads to a file of this page's Skill.
func (n nodeRequest) FileLink(file string) string {
	return n.Link(skillPath, "name", n.Query("name"), "ref", n.Query("ref"), "file", file, "page", n.Query("page"))
}

func loadSkills(ctx context.Context, n nodeRequest) (map[string]any, error) {
	got, err := asObject(n.runtime().Skills(ctx))
	skills := n.matching(got.List("skills"), "skill", "name", "description", "plugin_name")
	skills, pager := paginate(n.request, skills, 50)
	return map[string]any{"Skills": skills, "Pager": pager}, err
}

func loadSkill(ctx context.Context, n nodeRequest) (map[string]any, error) {
	skill, err := asObject(n.runtime().Skill(ctx, n.Query("name"), n.Query("ref")))
	if err != nil {
		return nil, err
	}
	content := map[string]any{"Skill": skill}
	files := skill.List("files")
	if files == nil {
		listing, err := asObject(n.runtime().SkillFiles(ctx, n.Query("name"), n.Query("ref")))
		files = listing.List("files")
		if err != nil {
			content["NoFiles"] = fault.Public(ctx, err)
		}
	}
	content["Files"], content["Pager"] = paginate(n.request, files, 100)
	content["File"] = n.skillFile(ctx, files)
	return content, nil
}

// skillFile is the text that a Skill's page shows. Rendered is set for Markdown.
type skillFile struct {
	Path, Text, FrontMatter string
	Rendered                template.HTML
	Truncated               bool
	Failure                 *fault.Error
}

var fenceLine = lazyregexp.New(`^---[ \t]*(\r?\n)?$`)

func (n nodeRequest) skillFile(ctx context.Context, files []object) skillFile {
	file := skillFile{Path: cmp.Or(n.Query("file"), admin.SkillDocument)}
	got, err := asObject(n.runtime().SkillFile(ctx, n.Query("name"), n.Query("ref"), file.Path))
	if err != nil {
		return skillFile{Failure: fault.Public(ctx, err)}
	}
	file.Text = got.Object("file").Text("content")
	file.Truncated = got.Object("file").Text("truncated") == "true"
	if kind := strings.ToLower(path.Ext(file.Path)); kind != ".md" && kind != ".markdown" {
		return file
	}
	header, body, _ := textutil.CutFrontMatter(strings.TrimPrefix(file.Text, "\ufeff"), fenceLine.MatchString)
	file.FrontMatter = strings.TrimSuffix(strings.TrimSuffix(header, "\n"), "\r")
	links := map[string]string{}
	for _, other := range files {
		links[other.Text("path")] = n.FileLink(other.Text("path"))
	}
	file.Rendered = page.Markdown{Resolve: func(target string) string {
		address, err := url.Parse(target)
		if err != nil {
			return ""
		}
		return links[path.Join(path.Dir(file.Path), address.Path)]
	}}.Render(body)
	return file
}

// locked reports an agentlink that runs without --allow-remote-manage.
func (o object) locked() bool { return o.Text("allow_remote_manage") == "false" }

func starting(server object) bool { return server.Status() == wire.ServerStarting }

func loadServers(ctx context.Context, n nodeRequest) (map[string]any, error) {
	got, err := asObject(n.runtime().Servers(ctx))
	servers, pager := paginate(n.request, got.List("servers"), 50)
	anyStarting := slices.ContainsFunc(servers, starting)
	return map[string]any{
		"Servers": servers, "Pager": pager, "Locked": got.locked(), "Starting": anyStarting,
		"ConfigError": got.Text("config_error"),
	}, err
}

func loadServer(ctx context.Context, n nodeRequest) (map[string]any, error) {
	got, err := asObject(n.runtime().Server(ctx, n.Query("name")))
	if err != nil {
		return nil, err
	}
	server := got.Object("server")
	content := map[string]any{
		"Server": server, "Config": got.Object("config"), "Locked": got.locked(), "Starting": starting(server),
		"Tools":    n.toolsOf(n.Query("name")),
		"Editable": got.Text("can_edit") == "true" && !got.locked() && server.Text("source_type") != "local",
	}
	// Only an agentlink that keeps its servers' stderr counts their restarts.
	if server.Text("restarts") != "" && got.Object("config").Text("command") != "" {
		content["Log"], err = asObject(n.runtime().ServerLog(ctx, n.Query("name")))
		if err != nil {
			content["NoLog"] = fault.Public(ctx, err)
		}
	}
	environment, err := asObject(n.runtime().Variables(ctx, n.Query("name")))
	if err != nil {
		content["NoVariables"] = fault.Public(ctx, err)
	}
	content["Variables"] = environment.List("items")
	if n.Node.CallsBack() && server.Text("plugin_name") == "" {
		hasValues := slices.ContainsFunc(environment.List("items"),
			func(variable object) bool { return variable.Text("configured") != "false" })
		content["Editable"], content["WouldLoseValues"] = !hasValues, hasValues
	}
	content["Key"] = suggestedKey(n.Query("key"), environment.List("items"))
	return content, nil
}

// toolsOf names the tools that a server brings to the catalogue. An AgentDock's servers bring none.
func (n nodeRequest) toolsOf(server string) (names []string) {
	node, err := n.admin.FindNode(n.Node.ID)
	if err != nil || n.Node.CallsBack() {
		return nil
	}
	for _, tool := range node.Offer().Tools {
		if tool.Server == server {
			names = append(names, tool.Name)
		}
	}
	return names
}

// From is where the content is loaded from, or empty for the page's own address. A refused form keeps the
// variable's name that way, unless the name may be a value in the wrong field.
func (n nodeRequest) From() string {
	key := strings.TrimSpace(n.PostFormValue("key"))
	if n.PostFormValue("do") == "set" && mcpconfig.CheckVariable(key) == nil {
		return n.with("key", key)
	}
	return ""
}

// suggestedKey is the name that was typed, or else the first that lacks a value.
func suggestedKey(typed string, variables []object) string {
	if mcpconfig.CheckVariable(typed) == nil {
		return typed
	}
	for _, variable := range variables {
		if variable.Text("configured") == "false" {
			return variable.Text("key")
		}
	}
	return ""
}

func controlServer(ctx context.Context, n nodeRequest) error {
	action := n.PostFormValue("do")
	got, err := asObject(n.runtime().ControlServer(ctx, n.Query("name"), action))
	switch action {
	case "refresh":
		var names []string
		for _, tool := range got.List("tools") {
			names = append(names, tool.Text("name"))
		}
		return n.reload(err,
			"The server has listed its tools again: "+catalog.Clip(cmp.Or(strings.Join(names, ", "), "none"), 2000)+".")
	case "auth_clear":
		return n.reload(err, "The node has forgotten the sign-in.")
	case "remove":
		return n.finish(err, n.Link(serversPath), "The server is removed.")
	}
	return n.reload(err, "The server is "+action+"d.")
}

func authorizeServer(ctx context.Context, n nodeRequest) error {
	got, err := asObject(n.runtime().AuthorizeServer(ctx, n.Query("name"), n.PostFormValue("callback")))
	if err != nil {
		return err
	}
	n.Content = map[string]any{"Options": got.List("callback_options"), "Expires": got.Time("expires_at")}
	address, err := url.Parse(got.Text("authorization_url"))
	if err == nil && address.Host != "" && (address.Scheme == "https" || address.Scheme == "http") {
		n.Content["Address"] = got.Text("authorization_url")
		n.Content["Host"] = address.Host
	} else if len(got.List("callback_options")) == 0 {
		return fault.New(fault.InvalidResult, "The node gave no http or https address to sign in at.")
	}
	return n.show("authorize.html", n)
}

func setVariable(ctx context.Context, n nodeRequest) error {
	key := strings.TrimSpace(n.PostFormValue("key"))
	// A password field drops line breaks, so a value with several lines has a field of its own.
	line := page.Secret(n.Request, "value")
	lines := page.Secret(n.Request, "lines")
	value := line + lines
	unclear := strings.TrimSpace(value) == "" || line != "" && lines != ""
	if unclear && mcpconfig.CheckVariable(key) == nil { // a bad name, which SetVariable refuses, is reported first
		return page.At("value",
			fault.New(fault.InvalidArgument, "Nothing was sent: type the value into one of the two fields."))
	}
	if err := n.admit(&value); err != nil {
		return err
	}
	_, err := n.runtime().SetVariable(ctx, n.Query("name"), key, value)
	return n.reload(atNamed(err, "a value", "value"), "The variable is set.")
}

func unsetVariable(ctx context.Context, n nodeRequest) error {
	_, err := n.runtime().UnsetVariable(ctx, n.Query("name"), n.PostFormValue("key"))
	return n.reload(err, "The variable is unset.")
}
