package api

import (
	"cmp"
	"slices"
	"strings"

	"github.com/nexusd/nexusd/agentlink/fault"
	"github.com/nexusd/nexusd/broker/internal/audit"
	"github.com/nexusd/nexusd/broker/internal/fleet"
)

// NodeList answers GET /v1/nodes.
type NodeList struct {
	Nodes []fleet.Info `json:"nodes"`
}

func (a *API) listNodes(request) (any, error) {
	nodes := a.Fleet.Nodes()
	list := NodeList{make([]fleet.Info, len(nodes))}
	for i, node := range nodes {
		list.Nodes[i] = node.Info()
	}
	return list, nil
}

func (a *API) showNode(r request) (any, error) {
	node, err := a.Fleet.Find(r.PathValue("node"))
	if err != nil {
		return nil, err
	}
	return node.Info(), nil
}

func (a *API) changeNode(r request) (any, error) {
	var change fleet.Change
	if err := r.decode(&change); err != nil {
		return nil, err
	}
	offered := a.Plugins.NodePermissions()
	if change.AllowAll {
		change.Allow = append(change.Allow, offered...)
	}
	return a.editNode(r, "node.change", summarize(change), func(node *fleet.Node) error {
		// What a removed plugin offered can still be taken back.
		if err := cmp.Or(checkPermissions(change.Allow, offered), checkPermissions(change.Disallow, offered, node.Record().Permissions...)); err != nil {
			return err
		}
		return node.Apply(change)
	})
}

func checkPermissions(names, offered []string, held ...string) error {
	for _, name := range names {
		if !slices.Contains(offered, name) && !slices.Contains(held, name) {
			return fault.New(fault.InvalidArgument, "No plugin offers nodes the permission %.100q. They offer: %s.", name, cmp.Or(strings.Join(offered, ", "), "none"))
		}
	}
	return nil
}

func (a *API) removeNode(r request) (any, error) {
	return a.editNode(r, "node.remove", "", (*fleet.Node).Remove)
}

func (a *API) editNode(r request, action, subject string, edit func(*fleet.Node) error) (any, error) {
	node, err := a.Fleet.Find(r.PathValue("node"))
	if err != nil {
		return nil, err
	}
	name := node.Record().Name
	if err := edit(node); err != nil {
		return nil, err
	}
	a.record(r, audit.Record{Action: action, Node: name, NodeID: node.ID, Subject: subject})
	return node.Info(), nil
}

func summarize(change fleet.Change) string {
	var parts []string
	if change.Name != nil {
		parts = append(parts, "rename to "+*change.Name)
	}
	if change.Enabled != nil {
		parts = append(parts, map[bool]string{true: "enable", false: "disable"}[*change.Enabled])
	}
	for _, tag := range change.AddTags {
		parts = append(parts, "tag "+tag)
	}
	for _, tag := range change.RemoveTags {
		parts = append(parts, "untag "+tag)
	}
	if change.DisallowAll {
		parts = append(parts, "disallow all")
	}
	for _, permission := range change.Allow {
		parts = append(parts, "allow "+permission)
	}
	for _, permission := range change.Disallow {
		parts = append(parts, "disallow "+permission)
	}
	return strings.Join(parts, ", ")
}
