package toolset

import (
	"slices"

	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/wire"
)

// CopyEnd is a node of a copy, with the tool that the copy calls there.
type CopyEnd struct {
	Node *fleet.Node
	Tool *catalog.Tool
}

// CopyEnds finds the nodes of a copy by id or name, if the caller may publish on the one and upload to the other.
func (s Set) CopyEnds(fromNode, toNode string) (from, to CopyEnd, err error) {
	if from, err = s.copyEnd(fromNode, wire.PublishTool, "a shared folder"); err == nil {
		to, err = s.copyEnd(toNode, wire.UploadTool, "agentlink with --share-write")
	}
	return from, to, err
}

func (s Set) copyEnd(name, original, needs string) (CopyEnd, error) {
	node := s.Find(name)
	if !s.Sees(node) {
		return CopyEnd{}, ErrUnknownNode(name)
	}
	for tool := range s.Tools(node) {
		// An attached server's tool of that name is something else. Only an AgentDock's own can publish too.
		own := tool.Server == wire.BuiltinServer || node.Record().Kind != wire.NodeKind && original == wire.PublishTool
		if own && tool.Original == original {
			return CopyEnd{node, tool}, nil
		}
	}
	return CopyEnd{}, fault.New(fault.NotFound,
		"The node %q offers you no %s, which needs %s there. Nothing was copied.", node.Record().Name, original, needs)
}

// canCopy reports whether CopyTool is of any use to the caller.
func (all *inventory) canCopy() bool {
	has := func(match func(*catalog.Tool) bool) bool {
		return slices.ContainsFunc(all.tools, func(t *mergedTool) bool {
			return slices.ContainsFunc(t.variants, match)
		})
	}
	return has(func(t *catalog.Tool) bool { return t.Original == wire.UploadTool && t.Server == wire.BuiltinServer }) &&
		has(func(t *catalog.Tool) bool { return t.Original == wire.PublishTool })
}
