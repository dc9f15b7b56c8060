package stage3

import (
	"cmp"
	"context"
	"net/http"
	"slices"
	"strings"

	"github.com/nexusd/nexusd/sdk"
)

const evolveTool = "evolve"

// Tools are those that the plugin must declare. A node's list shows only declared ones.
var Tools = []string{evolveTool, templateTool}

// Delivery is what became of one candidate.
type Delivery struct {
	// Outcome is proposed, unchanged (the node knew it), rejected (it was not sent) or failed.
	Outcome     string `json:"outcome"`
	Node        string `json:"node,omitempty"`
	EvolutionID string `json:"evolution_id,omitempty"`
	Reason      string `json:"reason,omitempty"`
}

// onlineNodes returns those that are online, and those of them that take proposals.
func onlineNodes(ctx context.Context) (online, takers []sdk.Node, err error) {
	nodes, err := sdk.Nodes(ctx)
	online = slices.DeleteFunc(nodes, func(n sdk.Node) bool { return !n.Online })
	return online, slices.DeleteFunc(slices.Clone(online), func(n sdk.Node) bool {
		return !slices.Contains(n.Tools, evolveTool)
	}), err
}

// deliver tries the node that the lesson is about, then one that has its evidence, then the rest.
func deliver(ctx context.Context, p proposal, takers []sdk.Node, citable map[string]string) (d Delivery) {
	rank := func(n sdk.Node) int {
		switch {
		case p.Candidate.Device == n.ID || strings.EqualFold(p.Candidate.Device, n.Name):
			return 0
		case slices.ContainsFunc(p.Refs, func(ref string) bool { return citable[ref] == n.ID }):
			return 1
		}
		return 2
	}
	for _, node := range slices.SortedStableFunc(slices.Values(takers), func(a, b sdk.Node) int {
		return cmp.Compare(rank(a), rank(b))
	}) {
		var err error
		if d, err = propose(ctx, node, p); err == nil {
			break
		}
		d = Delivery{Outcome: "failed", Node: node.Name, Reason: brief(sdk.Code(err) + ": " + sdk.Message(err))}
		// Only these say that the node did nothing with it.
		if code := sdk.Code(err); code != sdk.NotFound && code != "NODE_OFFLINE" {
			break
		}
	}
	return d
}

func propose(ctx context.Context, node sdk.Node, p proposal) (Delivery, error) {
	ctx, cancel := context.WithTimeout(ctx, nodeTimeout)
	defer cancel()
	var answer struct {
		Changed bool
		ID      string `json:"evolution_id"`
	}
	err := sdk.RequestNode(ctx, node.ID, http.MethodPost, "/internal/runtime/evolve", p, &answer)
	d := Delivery{Outcome: "unchanged", Node: node.Name, EvolutionID: brief(answer.ID)}
	if answer.Changed {
		d.Outcome = "proposed"
	}
	return d, err
}
