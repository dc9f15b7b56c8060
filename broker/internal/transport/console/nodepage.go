package console

import (
	"net/http"
	"path"
	"strings"

	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/sdk/page"
)

// The pages about one node. A name goes in the query, where a browser leaves ".." alone.
const (
	tasksPath, taskPath     = homePath + "/tasks", tasksPath + "/task"
	skillsPath, skillPath   = homePath + "/skills", skillsPath + "/skill"
	serversPath, serverPath = homePath + "/mcp", serversPath + "/server"

	chooser        = "/choose"
	nodePreference = "node"
)

func (c *Console) registerNodePages(add func(string, serve, actions)) {
	for _, section := range []string{tasksPath, skillsPath, serversPath} {
		add(section+chooser, c.showChooser, nil)
	}
	add(tasksPath, withNode(showTasks), nil)
	add(taskPath, withNode(showTask), actions{"delete": withNode(deleteTask)})
	add(skillsPath, withNode(showSkills), nil)
	add(skillPath, withNode(showSkill), nil)
	add(serversPath, withNode(showServers), nil)
	add(serversPath+"/add", withNode(showServerForm), actions{"add": withNode(addServer)})
	add(serverPath, withNode(showServer), actions{
		"enable": withNode(switchServer), "disable": withNode(switchServer), "refresh": withNode(refreshServer),
		"authorize": withNode(authorizeServer), "remove": withNode(removeServer), "set": withNode(setVariable),
		"unset": withNode(unsetVariable),
	})
	add(nodesPath+"/{node}/glance", c.showSummary, nil)
}

// nodeRequest is a visit to a page about one node.
type nodeRequest struct {
	*request
	Node fleet.Info
	// Section is the path of the menu's entry.
	Section string
}

// chosen serves a page for the node whose id is in its address. A page is shown at no other
// address, so its forms reach the node that it showed, whatever has been chosen or renamed since.
func withNode(serve func(nodeRequest) error) serve {
	return func(v *request) error {
		area, _, _ := strings.Cut(strings.TrimPrefix(v.URL.Path, homePath+"/"), "/")
		n, named, isForm := nodeRequest{request: v, Section: homePath + "/" +
			area}, v.Query("node"), v.Method == http.MethodPost
		if named == "" {
			if isForm {
				return errBadForm
			}
			named = v.console.Owner.Preference(v.Request, nodePreference)
			if named == "" {
				return v.redirect(n.Section + chooser)
			}
		}
		node, err := v.console.Fleet.Find(named)
		if err != nil {
			return v.showAs(http.StatusNotFound, "nodegone.html", n)
		}
		if !isForm && v.Query("node") != node.ID {
			return v.redirect(v.with("node", node.ID))
		}
		if !isForm && !v.isFragment() { // a tab that updates itself chooses nothing
			v.console.Owner.SetPreference(v.w, nodePreference, node.ID)
		}
		n.Node = node.Info()
		return serve(n)
	}
}

// with is this page's address, with one parameter set.
func (v *request) with(name, value string) string {
	query := v.URL.Query()
	query.Set(name, value)
	return v.URL.Path + "?" + query.Encode()
}

// Link leads to another page about the same node.
func (n nodeRequest) Link(path string, query ...any) string {
	return page.Link(path, append(query, "node", n.Node.ID)...)
}

// Unsupported reports a page that the node's kind has nothing for.
func (n nodeRequest) Unsupported() bool { return n.Section != serversPath && !n.Node.CallsBack() }

// Reachable reports whether the node can be asked for this page.
func (n nodeRequest) Reachable() bool { return n.Node.Enabled && n.Node.Online && !n.Unsupported() }

func (c *Console) showChooser(v *request) error {
	section := path.Dir(v.URL.Path)
	return v.show("chooser.html", map[string]any{
		"Nodes": c.listNodes(v, 50), "Section": section, "DocksOnly": section != serversPath,
		"Chosen": c.Owner.Preference(v.Request, nodePreference),
	})
}
