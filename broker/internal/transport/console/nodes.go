package console

import (
	"net/http"
	"slices"
	"strings"

	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/sdk/page"
)

// nodeList is one page of the nodes that the query's "q" and "state" select.
type nodeList struct {
	page.Pager
	Nodes       []fleet.Info
	All, Online int
}

func (c *Console) listNodes(v *request, perPage int) nodeList {
	words, state := strings.ToLower(strings.TrimSpace(v.Query("q"))), v.Query("state")
	nodes := c.Fleet.Nodes()
	list := nodeList{All: len(nodes)}
	var selected []*fleet.Node
	for _, node := range nodes {
		record, online := node.Record(), node.Link.Status().Online
		if online {
			list.Online++
		}
		named := strings.Contains(strings.ToLower(record.Name), words) || record.ID == words ||
			slices.Contains(record.Tags, strings.TrimPrefix(words, authz.TagPrefix))
		if named && (state == "" || online == (state == "online")) {
			selected = append(selected, node)
		}
	}
	list.Pager = page.Paginate(v.Request, len(selected), perPage)
	list.Nodes = describe(selected[list.Start:list.End])
	return list
}

func describe(nodes []*fleet.Node) (infos []fleet.Info) {
	for _, node := range nodes {
		infos = append(infos, node.Info())
	}
	return infos
}

func (c *Console) showNodes(v *request) error { return v.show("nodes.html", c.listNodes(v, 50)) }

// grant is a permission that a node has, or could have.
type nodePermission struct {
	Name, Description string
	Held              bool
}

func (c *Console) showNode(v *request) error {
	node, err := c.Fleet.Find(v.PathValue("node"))
	if err != nil {
		return err
	}
	// its forms must reach this node, whoever has the name by then
	if v.Method != http.MethodPost && v.PathValue("node") != node.ID {
		return v.redirect(nodesPath + "/" + node.ID)
	}
	info := node.Info()
	var grants []nodePermission
	for _, offered := range c.Plugins.PermissionsOfNodes() {
		held := slices.Contains(info.Permissions, offered.Name)
		if v.PostFormValue("do") == "save" {
			held = v.Checked("permission", offered.Name)
		}
		grants = append(grants, nodePermission{offered.Name, offered.Description, held})
	}
	return v.show("node.html", map[string]any{"Node": info, "Grants": grants})
}

func without(list, others []string) []string {
	return slices.DeleteFunc(slices.Clone(list), func(item string) bool { return slices.Contains(others, item) })
}

func common(list, others []string) []string { return without(list, without(list, others)) }

func (c *Console) saveNode(v *request) error {
	node, err := c.Fleet.Find(v.PathValue("node"))
	if err != nil {
		return err
	}
	record, tags, ticked := node.Record(), splitList(strings.ToLower(v.PostFormValue("tags")),
		", "), v.PostForm["permission"]
	had := func(name string, stored []string) []string {
		return strings.Fields(v.Was(name, strings.Join(stored, " ")))
	}
	oldTags, oldPermissions := had("tags", record.Tags), had("permission", record.Permissions)
	change := fleet.Change{
		AddTags: without(tags, oldTags), RemoveTags: common(without(oldTags, tags), record.Tags),
		Allow: without(ticked, oldPermissions), Disallow: common(without(oldPermissions, ticked), record.Permissions),
	}
	if name := v.PostFormValue("name"); name != v.Was("name", record.Name) {
		change.Name = &name
	}
	return v.done(v.change(http.MethodPatch, route("nodes", node.ID), change), nodesPath+"/"+node.ID,
		"The node is saved.")
}

func (c *Console) switchNode(v *request) error {
	action := v.PostFormValue("do")
	return v.again(v.change(http.MethodPatch, route("nodes", v.PathValue("node")),
		fleet.Change{Enabled: new(action == "enable")}), "The node is "+action+"d.")
}

func (c *Console) removeNode(v *request) error {
	return v.done(v.change(http.MethodDelete, route("nodes", v.PathValue("node")), nil), nodesPath,
		"The node is removed.")
}
