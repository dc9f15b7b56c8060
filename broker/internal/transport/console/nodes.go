package console

import (
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/sdk/page"
	"github.com/nexusd/nexusd/sdk/protocol"
)

// nodeList is one page of the nodes that the query's "q" and "state" select.
type nodeList struct {
	page.Pager
	Nodes       []fleet.Info
	All, Online int
}

func (r *request) listNodes(perPage int) nodeList {
	words := r.search()
	state := r.Query("state")
	nodes := r.admin.Nodes()
	list := nodeList{All: len(nodes)}
	var selected []*fleet.Node
	for _, node := range nodes {
		record := node.Record()
		online := node.Link.Status().Online
		if online {
			list.Online++
		}
		named := strings.Contains(strings.ToLower(record.Name), words) || record.ID == words ||
			slices.Contains(record.Tags, strings.TrimPrefix(words, authz.TagPrefix))
		if named && (state == "" || online == (state == "online")) {
			selected = append(selected, node)
		}
	}
	selected, list.Pager = paginate(r, selected, perPage)
	list.Nodes = describe(selected)
	return list
}

func describe(nodes []*fleet.Node) (infos []fleet.Info) {
	for _, node := range nodes {
		infos = append(infos, node.Info())
	}
	return infos
}

func showNodes(r *request) error { return r.show("nodes.html", r.listNodes(50)) }

// nodePermission is a permission that a node has, or could have.
type nodePermission struct {
	Name, Description string
	Held              bool
}

func showNode(r *request) error {
	node, err := r.admin.Node(r.PathValue("node"))
	if err != nil {
		return err
	}
	// Its forms must reach this node, whoever has the name by then.
	if r.Method != http.MethodPost && r.PathValue("node") != node.ID {
		return r.redirect(nodesPath + "/" + node.ID)
	}
	var permissions []nodePermission
	for _, offered := range r.admin.Permissions(protocol.Node) {
		held := slices.Contains(node.Permissions, offered.Name)
		if r.PostFormValue("do") == "save" {
			held = r.Checked("permission", offered.Name)
		}
		permissions = append(permissions, nodePermission{offered.Name, offered.Description, held})
	}
	return r.show("node.html", map[string]any{"Node": node, "Grants": permissions})
}

func without(list, others []string) []string {
	return slices.DeleteFunc(slices.Clone(list), func(item string) bool { return slices.Contains(others, item) })
}

func common(list, others []string) []string { return without(list, without(list, others)) }

func saveNode(r *request) error {
	node, err := r.admin.FindNode(r.PathValue("node"))
	if err != nil {
		return err
	}
	record := node.Record()
	tags := splitList(strings.ToLower(r.PostFormValue("tags")), ", ")
	oldTags := strings.Fields(r.Was("tags", strings.Join(record.Tags, " ")))
	checked := r.PostForm["permission"]
	oldPermissions := strings.Fields(r.Was("permission", strings.Join(record.Permissions, " ")))
	change := fleet.Change{
		AddTags: without(tags, oldTags), RemoveTags: common(without(oldTags, tags), record.Tags),
		Allow: without(checked, oldPermissions), Disallow: common(without(oldPermissions, checked), record.Permissions),
	}
	if name := r.PostFormValue("name"); name != r.Was("name", record.Name) {
		change.Name = &name
	}
	if err := r.admit(&change); err != nil {
		return err
	}
	_, err = r.admin.ChangeNode(node.ID, change)
	return r.finish(err, nodesPath+"/"+node.ID, "The node is saved.")
}

func switchNode(r *request) error {
	action := r.PostFormValue("do")
	_, err := r.admin.ChangeNode(r.PathValue("node"), fleet.Change{Enabled: new(action == "enable")})
	return r.reload(err, "The node is "+action+"d.")
}

func removeNode(r *request) error {
	_, err := r.admin.RemoveNode(r.PathValue("node"))
	return r.finish(err, nodesPath, "The node is removed.")
}

const maxNewNodes = 20

func showPairing(r *request) error { return r.show("pair.html", nil) }

func createPairing(r *request) error {
	since := time.Now().Unix()
	pairing, err := r.admin.CreatePairing(r.Checked("trust", "yes"))
	if err != nil {
		return err
	}
	return r.show("pair.html", map[string]any{
		"Pairing": pairing, "CA": r.console.Edge.OwnCA, "SecondsLeft": int(time.Until(pairing.ExpiresAt).Seconds()),
		"NewNodes": map[string]any{"Since": since},
	})
}

// showNewNodes lists the nodes that were paired since a code was made.
func showNewNodes(r *request) error {
	since, _ := strconv.ParseInt(r.Query("since"), 10, 64) // without one, every node is new
	var found []fleet.Info
	for _, node := range r.admin.Nodes() {
		if node.Record().PairedAt.Unix() >= since && len(found) < maxNewNodes {
			found = append(found, node.Info())
		}
	}
	return r.show("newnodes.html", map[string]any{"Since": since, "Nodes": found})
}
