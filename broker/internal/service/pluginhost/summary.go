package pluginhost

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/nexusd/nexusd/broker/internal/routing/toolset"
	"github.com/nexusd/nexusd/internal/hostcore"
	"github.com/nexusd/nexusd/sdk/protocol"
)

// Shadow is a tool of nodes that a plugin's tool of the same name hides on /mcp.
type Shadow struct {
	Tool string `json:"tool"`
	// Nodes has the names of the first nodes, and NodeCount counts all.
	Nodes     []string `json:"nodes"`
	NodeCount int      `json:"node_count"`
}

// shadowsOf reads every node's tools, so a list of plugins does without it.
func (h *Host) shadowsOf(d *hostcore.Declaration) (shadows []Shadow) {
	taken := map[string]bool{}
	for _, tool := range mcpTools(d.Manifest) {
		taken[strings.ToLower(tool.GetName())] = true
	}
	hidden := map[string]*toolset.Providers{}
	for _, node := range h.opts.Fleet.NodesFor("") {
		for _, tool := range node.Offer().Tools {
			if !taken[strings.ToLower(tool.Name)] {
				continue
			}
			if hidden[tool.Name] == nil {
				hidden[tool.Name] = &toolset.Providers{}
			}
			hidden[tool.Name].Add(node)
		}
	}
	for _, name := range slices.Sorted(maps.Keys(hidden)) {
		shadow := Shadow{Tool: name, NodeCount: hidden[name].Count}
		for _, node := range hidden[name].First {
			shadow.Nodes = append(shadow.Nodes, node.Record().Name)
		}
		shadows = append(shadows, shadow)
	}
	return shadows
}

// Fact is one line of a Summary.
type Fact struct{ Label, Text string }

// Summary says what a plugin adds and asks for, in the words that the command line and the console share.
func (info Info) Summary() (facts []Fact) {
	add := func(label string, items ...string) {
		if len(items) > 0 {
			facts = append(facts, Fact{label, strings.Join(items, ", ")})
		}
	}
	add("Tools", info.Tools...)
	if info.PerUser {
		add("Data", "private to each user, and open to every admin and member")
	}
	for _, shadow := range info.Shadows {
		nodes := strings.Join(shadow.Nodes, ", ")
		if more := shadow.NodeCount - len(shadow.Nodes); more > 0 {
			nodes += fmt.Sprintf(" and %d more", more)
		}
		add("Shadows", shadow.Tool+" of "+nodes+", which /mcp then no longer reaches")
	}
	for _, guard := range info.Guards {
		add("Guard", described(fmt.Sprintf("%s, %s %s", guard.Name, guard.Hooks(), guard.Watches()), guard.Description))
	}
	for _, command := range info.Commands {
		add("Command", "nexusd "+command)
	}
	for _, route := range info.Routes {
		add("Route", route.GetPattern()+" for "+audienceOf(route.GetCallers()))
	}
	for _, endpoint := range info.Endpoints {
		add("MCP at", endpoint.GetPath()+" for "+audienceOf(endpoint.GetCallers()))
	}
	for _, page := range info.Pages {
		add("Console page", page.GetTitle()+" at "+page.GetPath())
	}
	for _, permission := range info.Permissions {
		name := info.Name + "." + permission.GetName()
		if hostcore.CanHold(protocol.Node, permission) {
			name += " (nodes can hold it)"
		}
		if permission.GetStandard() {
			name += " (new tokens get it unasked)"
		}
		add("Permission", described(name, permission.GetDescription()))
	}
	add("Calls tools", info.Uses.GetTools()...)
	add("Calls plugins", info.Uses.GetPlugins()...)
	if info.Uses.GetNodeRequests() {
		add("Manages nodes", "through their runtime API, which can add and start servers")
	}
	add("Hears events", info.Uses.GetEvents()...)
	for _, event := range info.Events {
		add("Publishes", described(event.GetName(), event.GetDescription()))
	}
	return facts
}

func described(name, description string) string {
	if description == "" {
		return name
	}
	return name + ": " + description
}

func audienceOf(callers []string) string {
	if slices.Contains(callers, protocol.Public) {
		return "anyone, with no credential"
	}
	return strings.Join(callers, " and ")
}
