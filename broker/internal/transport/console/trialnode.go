package console

import (
	"cmp"
	"encoding/json"
	"slices"

	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
)

// Past maxNodeChoices, a tool's node is typed and not chosen.
const maxNodeChoices = 200

// chosenNode is the name or id that a tool's form was sent with, or else the one that its link named.
func chosenNode(v *request) string {
	typed := field{Name: catalog.NodeID}.typed(v.PostForm)
	var picked string
	_ = json.Unmarshal([]byte(typed), &picked) // an option's value is JSON, and a typed name is not
	return cmp.Or(picked, typed, v.Query("node"))
}

// nodeField never puts another node in the place of the chosen one. If that is not among nodes, it says so.
func (c *Console) nodeField(nodes []*fleet.Node, chosen string) (f field, gone *fault.Error) {
	f = field{Name: catalog.NodeID, Label: "Node", Kind: "text", Required: true, Help: "Its name or id.", Value: chosen}
	wanted, _ := c.Fleet.Find(chosen) // nil for one that is removed
	if chosen != "" && !slices.Contains(nodes, wanted) {
		gone = c.errNodeGone(chosen)
	}
	if len(nodes) > maxNodeChoices {
		return f, gone
	}
	f.Kind, f.Help, f.Value = "choice", "", ""
	for _, node := range nodes {
		option, online := choice{string(mcp.Quote(node.ID)), node.Record().Name}, node.Link.Status().Online
		if node == wanted || chosen == "" && online && f.Value == "" {
			f.Value = option.Value
		}
		if !online {
			option.Label += " (offline)"
		}
		f.Choices = append(f.Choices, option)
	}
	return f, gone
}

func (c *Console) errNodeGone(chosen string) *fault.Error {
	const advice = "No call was made. Choose another node."
	node, err := c.Fleet.Find(chosen)
	switch {
	case err != nil:
		return fault.New(fault.UnknownNode, "The node that you chose is gone: it was removed or renamed. %s", advice)
	case !node.Info().Enabled:
		return fault.New(fault.NodeDisabled,
			"The node %s is gone from this list: it is disabled. %s", node.Record().Name, advice)
	}
	return fault.New(fault.UnknownTool,
		"The node %s is gone from this list: it does not have this tool. %s", node.Record().Name, advice)
}
