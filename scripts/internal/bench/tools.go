//go:build linux

package main

import (
	"context"
	"errors"
	"fmt"
	"math"
	"strconv"
	"strings"

	"github.com/nexusd/nexusd/agentlink"
	"github.com/nexusd/nexusd/scripts/internal/bench/corpus"
	"github.com/nexusd/nexusd/scripts/internal/load"
	"github.com/nexusd/nexusd/scripts/internal/origin"
	"github.com/nexusd/nexusd/scripts/internal/stack"
)

const (
	searchSlowdown = "fleet_tools p50, large ÷ small fleet"

	toolNodesRole = "tool-nodes"
	manyTools     = 2000
	// fewTools is just enough to fill a list and a page of results.
	fewTools = 125
	// nodesPerTool is the same in both fleets, since a reply names a tool's nodes.
	nodesPerTool = smallFleet - 1
	// sizeTolerance is how far the sizes of two replies may differ for their times to be compared.
	sizeTolerance = 0.05
)

// runToolNodes runs a group of nodes, and deals the made-up tools out among them.
func runToolNodes(args []string) error {
	var tools, nodes int
	if _, err := fmt.Sscan(args[1], &tools, &nodes); err != nil {
		return err
	}
	return stack.RunNodeGroup(args[0], func(node string) (offered []agentlink.Tool) {
		number, _ := strconv.Atoi(node[strings.LastIndex(node, "-")+1:]) // NodeGroup.Node wrote it
		for place := number; place < tools*nodesPerTool; place += nodes {
			tool := corpus.Tool(place / nodesPerTool)
			tool.Handler = stack.EchoTools(origin.Echo)[0].Handler
			offered = append(offered, tool)
		}
		return offered
	})
}

// largeToolList compares a few nodes that have few tools with many nodes that have many.
func largeToolList(ctx context.Context, t *trial) error {
	small, err := t.startToolFleet(ctx, smallFleet, fewTools)
	if err != nil {
		return err
	}
	t.record("nodes in the large fleet", float64(t.Nodes))
	large, err := t.startToolFleet(ctx, t.Nodes, manyTools)
	if err != nil {
		return err
	}
	requests := corpus.ToolRequests()
	// One measurement is a round of all requests, since their costs differ.
	search := func(c *load.Caller) (err error) {
		for _, request := range requests {
			err = errors.Join(err, c.FindTools(request))
		}
		return err
	}
	return errors.Join(t.compareReplies(small, large, "tools/list", listSlowdown, 1, (*load.Caller).ListAnyTools),
		t.compareReplies(small, large, "fleet_tools", searchSlowdown, len(requests), search))
}

func (t *trial) startToolFleet(ctx context.Context, nodes, tools int) (load.Callers, error) {
	broker, err := t.startNexusd(ctx)
	if err != nil {
		return nil, err
	}
	if err := broker.GrowWith(ctx, nodes, toolNodesRole, fmt.Sprint(tools, nodes-1)); err != nil {
		return nil, err
	}
	callers, err := broker.Target().Connect(ctx, 1)
	if err != nil {
		return nil, err
	}
	return callers, callers[0].FindTools(corpus.Tool(tools - 1).Name)
}

// compareReplies times work, which makes count requests, once it has seen that both fleets' replies are of one size.
func (t *trial) compareReplies(
	small, large load.Callers, name, ratioLabel string, count int, work func(*load.Caller) error,
) error {
	var sizes [2]float64
	for i, c := range []*load.Caller{small[0], large[0]} {
		before := c.Received()
		if err := work(c); err != nil {
			return err
		}
		sizes[i] = float64(c.Received()-before) / float64(count)
	}
	if math.Abs(sizes[1]/sizes[0]-1) > sizeTolerance {
		return fmt.Errorf("the replies of %s have %.0f and %.0f bytes", name, sizes[0], sizes[1])
	}
	few, many, err := t.interleave(side{small, work}, side{large, work})
	if err != nil {
		return err
	}
	t.record(name+" reply, small fleet, kB", sizes[0]/1000)
	t.record(name+" reply, large fleet, kB", sizes[1]/1000)
	t.record(name+" p50, small fleet, µs", few/float64(count))
	t.record(name+" p50, large fleet, µs", many/float64(count))
	t.record(ratioLabel, many/few)
	return nil
}
