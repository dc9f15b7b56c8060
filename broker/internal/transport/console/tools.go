package console

import (
	"cmp"
	"slices"
	"strings"

	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/routing/toolset"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/sdk/page"
)

const maxNamedNodes, maxRejected = 3, 100

// tool is an entry of the catalogue, with what its definition says.
type tool struct {
	toolset.Entry
	Description, Summary  string
	ReadOnly, Destructive bool

	definition mcp.Object
}

func describeTool(entry toolset.Entry) tool {
	definition := entry.Definition()
	hints, description := definition.Object("annotations"), definition.Text("description")
	summary, _, _ := strings.Cut(strings.Replace(description, ". ", ".\n", 1), "\n")
	readOnly := hints.Flag("readOnlyHint")
	return tool{
		entry, description, catalog.Clip(summary, 160), readOnly,
		!readOnly && string(hints.Get("destructiveHint")) != "false", definition,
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

func (c *Console) showTools(v *request) error {
	words := strings.ToLower(strings.TrimSpace(v.Query("q")))
	entries := slices.DeleteFunc(c.Calls.Tools.For(v.SignIn.Principal).Entries(), func(e toolset.Entry) bool {
		return !strings.Contains(strings.ToLower(e.Name), words)
	})
	pager := page.Paginate(v.Request, len(entries), 50)
	var shown []tool
	for _, entry := range entries[pager.Start:pager.End] {
		shown = append(shown, describeTool(entry))
	}
	reasons := c.rejectedTool(words)
	return v.show("tools.html", map[string]any{
		"Tools": shown, "Pager": pager, "Rejected": reasons[:min(len(reasons), maxRejected)],
		"MoreRejected": max(len(reasons)-maxRejected, 0), "HasNodes": c.Fleet.Len() > 0,
	})
}

// rejectedTool lists the copies of central tools last, since they are no fault.
func (c *Console) rejectedTool(words string) []*rejectedTool {
	seen, found := map[catalog.RejectedTool]*rejectedTool{}, map[bool][]*rejectedTool{}
	for _, node := range c.Fleet.Nodes() {
		for _, reason := range node.Offer().Rejected {
			if known := seen[reason]; known != nil {
				known.Others++
			} else if strings.Contains(strings.ToLower(reason.Tool), words) {
				seen[reason] = &rejectedTool{RejectedTool: reason, First: node.Record().Name}
				found[reason.Central] = append(found[reason.Central], seen[reason])
			}
		}
	}
	return append(found[false], found[true]...)
}
