package api

import (
	"cmp"
	"slices"
	"strings"

	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/internal/fault"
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
	return a.editNode(r, func(node *fleet.Node) error {
		// What a removed plugin offered can still be taken back.
		if err := cmp.Or(checkPermissions(change.Allow, offered), checkPermissions(change.Disallow, offered, node.Record().Permissions...)); err != nil {
			return err
		}
		return node.Apply(r.owner, change)
	})
}

func checkPermissions(names, offered []string, held ...string) error {
	for _, name := range names {
		if !slices.Contains(offered, name) && !slices.Contains(held, name) {
			return fault.New(fault.InvalidArgument, "No plugin offers nodes the permission %.100q. They offer: %s.",
				name, cmp.Or(strings.Join(offered, ", "), "none"))
		}
	}
	return nil
}

func (a *API) removeNode(r request) (any, error) {
	return a.editNode(r, func(node *fleet.Node) error { return node.Remove(r.owner) })
}

func (a *API) editNode(r request, edit func(*fleet.Node) error) (any, error) {
	node, err := a.Fleet.Find(r.PathValue("node"))
	if err != nil {
		return nil, err
	}
	if err := edit(node); err != nil {
		return nil, err
	}
	return node.Info(), nil
}
