package console

import (
	"context"
	"html/template"
	"net/url"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/nexusd/nexusd/broker/internal/service/admin"
	"github.com/nexusd/nexusd/internal/fault"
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
	content["File"] = n.skillFile(ctx, skill, files)
	return content, nil
}

// skillFile is the text that a Skill's page shows. Rendered is set for Markdown.
type skillFile struct {
	Path, Text, FrontMatter string
	Rendered                template.HTML
	Truncated               bool
	Failure                 *fault.Error
}

var fenceLine = regexp.MustCompile(`^---[ \t]*(\r?\n)?$`)

func (n nodeRequest) skillFile(ctx context.Context, skill object, files []object) skillFile {
	file := skillFile{Path: n.Query("file")}
	if file.Path == "" {
		file.Path = "SKILL.md" // which the Skill's "document" holds
		file.Text = skill.Text("document")
	}
	if file.Text == "" {
		got, err := asObject(n.runtime().SkillFile(ctx, n.Query("name"), n.Query("ref"), file.Path))
		if err != nil {
			return skillFile{Failure: fault.Public(ctx, err)}
		}
		file.Text = got.Object("file").Text("content")
		file.Truncated = got.Object("file").Text("truncated") == "true"
	}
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
