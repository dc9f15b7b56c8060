package console

import (
	"net/url"
	"slices"
	"strings"

	"github.com/dustin/go-humanize/english"

	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/routing/toolset"
	"github.com/nexusd/nexusd/broker/internal/service/admin"
	"github.com/nexusd/nexusd/internal/mcp"
)

// toolEdits are the buttons of a tool's page, with their notices.
var toolEdits = map[string]struct {
	edit   catalog.Edit
	notice string
}{
	"hide":      {catalog.Edit{Hidden: new(true)}, "The tool is hidden. No client can list or call it."},
	"unhide":    {catalog.Edit{Hidden: new(false)}, "The tool is no longer hidden."},
	"feature":   {catalog.Edit{Featured: new(true)}, "The tool is featured."},
	"unfeature": {catalog.Edit{Featured: new(false)}, "The tool is no longer featured."},
}

func switchTool(r *request) error {
	button := toolEdits[r.PostFormValue("do")]
	_, err := r.admin.EditTool(r.PathValue("tool"), button.edit)
	return r.reload(err, button.notice)
}

// saveTool sends only what differs from the form as it was opened, so that it undoes no other edit.
func saveTool(r *request) error {
	var edit catalog.Edit
	if name := strings.TrimSpace(r.Submitted("name", r.PathValue("tool"))); name != r.PathValue("tool") {
		edit.Name = &name
	}
	if text := plainLines(r.PostFormValue("description")); text != r.Was("description", "") {
		edit.Description = &text
	}
	if edit == (catalog.Edit{}) {
		return r.reload(nil, "Nothing was changed.")
	}
	if err := r.admit(&edit); err != nil {
		return err
	}
	saved, err := r.admin.EditTool(r.PathValue("tool"), edit)
	return r.finish(err, toolsPath+"/"+url.PathEscape(saved.Name), "The tool is saved, and clients have been told.")
}

// toolWarnings is what a user should know of the tools without asking.
type toolWarnings struct {
	// LeftOut names the servers whose tools do not fit the full list, and NotCompact those whose featured tools do not
	// fit the compact one.
	LeftOut, NotCompact string
	// Changed counts the changes, and Blocked those that keep something from clients until they are accepted.
	Changed, Blocked int
	// Curates is set for a user who could make room.
	Curates bool
}

func (r *request) toolWarnings() toolWarnings {
	warnings := toolWarnings{
		LeftOut:    toolset.Summarize(r.admin.OmittedTools(false)),
		NotCompact: toolset.Summarize(r.admin.OmittedTools(true)),
		Curates:    r.Administers(),
	}
	for _, change := range r.admin.ToolChanges() {
		if !r.mayAccept(change) {
			continue
		}
		warnings.Changed++
		if change.Withheld || change.Loosens {
			warnings.Blocked++
		}
	}
	return warnings
}

func (r *request) mayAccept(change fleet.ToolChange) bool {
	actor := r.SignIn.Actor()
	return slices.ContainsFunc(
		change.Nodes,
		func(node *fleet.Node) bool { return actor.Accepts(node.Record().Authz()) },
	)
}

// toolChange is a change with its diff, line by line.
type toolChange struct {
	admin.ToolChange
	Lines      []diffLine
	Acceptable bool
}

// Where names its first few nodes.
func (c toolChange) Where() string { return nameSome(c.Nodes, c.NodeCount) }

// diffLine is a line of a unified diff. Marked is the part that differs from the line that it replaces.
type diffLine struct{ Sign, Start, Marked, End string }

func diffLines(unified string) (lines []diffLine) {
	const headerLines = 2
	for line := range strings.Lines(unified) {
		lines = append(lines, diffLine{Sign: line[:1], Start: strings.TrimSuffix(line[1:], "\n")})
	}
	lines = lines[min(headerLines, len(lines)):]
	for i := 1; i < len(lines); i++ {
		if lines[i-1].Sign == "-" && lines[i].Sign == "+" && (i == 1 || lines[i-2].Sign != "-") {
			markWords(&lines[i-1], &lines[i])
		}
	}
	return lines
}

// markWords marks what lies between the words that two lines begin and end with. A description is one long line, in
// which a new sentence is hard to find.
func markWords(old, next *diffLine) {
	a, b := strings.SplitAfter(old.Start, " "), strings.SplitAfter(next.Start, " ")
	shorter := min(len(a), len(b))
	var first, last int
	for first < shorter && a[first] == b[first] {
		first++
	}
	for first+last < shorter && a[len(a)-1-last] == b[len(b)-1-last] {
		last++
	}
	for line, words := range map[*diffLine][]string{old: a, next: b} {
		end := len(words) - last
		line.Start = strings.Join(words[:first], "")
		line.Marked = strings.Join(words[first:end], "")
		line.End = strings.Join(words[end:], "")
	}
}

func showToolChanges(r *request) error {
	all := r.admin.ToolChanges()
	if name := r.Query("tool"); name != "" {
		all = slices.DeleteFunc(all, func(change fleet.ToolChange) bool { return change.Name != name })
	}
	changes, pager := paginate(r, all, 20)
	var shown []toolChange
	for _, change := range changes {
		described := admin.DescribeChange(change)
		shown = append(shown, toolChange{described, diffLines(described.Diff), r.mayAccept(change)})
	}
	acceptable := slices.DeleteFunc(slices.Clone(shown), func(c toolChange) bool { return !c.Acceptable })
	return r.show("toolchanges.html", map[string]any{"Changes": shown, "Acceptable": acceptable, "Pager": pager})
}

// acceptToolChanges names each change that the page showed, since a tool may have changed again.
func acceptToolChanges(r *request) error {
	tools, ids := r.PostForm["tool"], r.PostForm["id"]
	if len(tools) == 0 || len(tools) != len(ids) {
		return errBadForm
	}
	accepted := map[[2]string]bool{} // nodes that write one change differently are listed apart, under one id
	for i, tool := range tools {
		if change := [2]string{tool, ids[i]}; !accepted[change] {
			if _, err := r.admin.AcceptTool(tool, &ids[i]); err != nil {
				return err
			}
			accepted[change] = true
		}
	}
	return r.reload(nil, "You have accepted "+english.Plural(len(accepted), "change", "")+".")
}

// previewedTool is a definition as a client gets it.
type previewedTool struct {
	Name, Description, JSON string
	Bytes                   int
}

func showToolPreview(r *request) error {
	data := map[string]any{"Tokens": r.admin.Tokens(), "Grants": r.admin.Grants()}
	if r.Query("credential") == "" {
		return r.show("toolpreview.html", data)
	}
	preview, err := r.admin.PreviewTools(r.Query("credential"))
	if err != nil {
		return r.withProblem(err).show("toolpreview.html", data)
	}
	all := mcp.Object{{Name: "tools", Value: preview.Tools}}.Array("tools")
	definitions, pager := paginate(r, all, 100)
	var tools []previewedTool
	for _, raw := range definitions {
		tool := mcp.AsObject(raw)
		tools = append(tools, previewedTool{tool.Text("name"), tool.Text("description"), indented(raw), len(raw)})
	}
	data["Preview"], data["Count"], data["Tools"], data["Pager"] = preview, len(all), tools, pager
	data["LeftOut"] = toolset.Summarize(preview.Omitted)
	return r.show("toolpreview.html", data)
}
