package console

import (
	"cmp"
	"slices"
	"strings"

	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/routing/toolset"
	"github.com/nexusd/nexusd/internal/mcp"
)

const (
	maxNamedNodes = 3
	maxRejected   = 100
)

// tool is an entry of the catalogue, with what its definition says.
type tool struct {
	toolset.Entry
	Description, Summary  string
	ReadOnly, Destructive bool

	definition mcp.Object
}

func describeTool(entry toolset.Entry) tool {
	definition := entry.Definition()
	hints := definition.Object("annotations")
	description := definition.Text("description")
	summary, _, _ := strings.Cut(strings.Replace(description, ". ", ".\n", 1), "\n")
	readOnly := hints.Flag("readOnlyHint")
	return tool{
		Entry: entry, Description: description, Summary: catalog.Clip(summary, 160), definition: definition,
		ReadOnly: readOnly, Destructive: !readOnly && string(hints.Get("destructiveHint")) != "false",
	}
}

// Where names its first few nodes.
func (t tool) Where() string {
	var names []string
	for _, node := range t.Nodes[:min(len(t.Nodes), maxNamedNodes)] {
		names = append(names, node.Record().Name)
	}
	return cmp.Or(strings.Join(names, ", "), "The broker")
}

// Unnamed counts the nodes that Where leaves out.
func (t tool) Unnamed() int { return max(len(t.Nodes)-maxNamedNodes, 0) }

// rejectedTool is one reason, and the nodes that it holds for.
type rejectedTool struct {
	catalog.RejectedTool
	First  string
	Others int
}

func (r *request) tools() []toolset.Entry {
	return r.console.Calls.Tools.For(r.SignIn.Principal).Entries()
}

func showTools(r *request) error {
	words := r.search()
	entries := slices.DeleteFunc(r.tools(), func(e toolset.Entry) bool {
		return !strings.Contains(strings.ToLower(e.Name), words)
	})
	entries, pager := paginate(r, entries, 50)
	var shown []tool
	for _, entry := range entries {
		shown = append(shown, describeTool(entry))
	}
	reasons := r.rejectedTools(words)
	return r.show("tools.html", map[string]any{
		"Tools": shown, "Pager": pager, "Rejected": reasons[:min(len(reasons), maxRejected)],
		"MoreRejected": max(len(reasons)-maxRejected, 0), "HasNodes": len(r.admin.Nodes()) > 0,
	})
}

// rejectedTools lists the copies of central tools last, since they are no fault.
func (r *request) rejectedTools(words string) []*rejectedTool {
	seen := map[catalog.RejectedTool]*rejectedTool{}
	byCentral := map[bool][]*rejectedTool{}
	for _, node := range r.admin.Nodes() {
		for _, reason := range node.Offer().Rejected {
			if known := seen[reason]; known != nil {
				known.Others++
			} else if strings.Contains(strings.ToLower(reason.Tool), words) {
				seen[reason] = &rejectedTool{RejectedTool: reason, First: node.Record().Name}
				byCentral[reason.Central] = append(byCentral[reason.Central], seen[reason])
			}
		}
	}
	return append(byCentral[false], byCentral[true]...)
}
