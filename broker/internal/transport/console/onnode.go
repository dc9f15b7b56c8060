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
	add(tasksPath, chosen(showTasks), nil)
	add(taskPath, chosen(showTask), actions{"delete": chosen(deleteTask)})
	add(skillsPath, chosen(showSkills), nil)
	add(skillPath, chosen(showSkill), nil)
	add(serversPath, chosen(showServers), nil)
	add(serversPath+"/add", chosen(showServerForm), actions{"add": chosen(addServer)})
	add(serverPath, chosen(showServer), actions{
		"enable": chosen(switchServer), "disable": chosen(switchServer), "refresh": chosen(refreshServer),
		"authorize": chosen(authorizeServer), "remove": chosen(removeServer), "set": chosen(setVariable),
		"unset": chosen(unsetVariable),
	})
	add(nodesPath+"/{node}/glance", c.showGlance, nil)
}

// onNode is a visit to a page about one node.
type onNode struct {
	*visit
	Node fleet.Info
	// Section is the path of the menu's entry.
	Section string
}

// chosen serves a page for the node whose id is in its address. A page is shown at no other
// address, so its forms reach the node that it showed, whatever has been chosen or renamed since.
func chosen(serve func(onNode) error) serve {
	return func(v *visit) error {
		area, _, _ := strings.Cut(strings.TrimPrefix(v.URL.Path, homePath+"/"), "/")
		n, named, isForm := onNode{visit: v, Section: homePath + "/" +
			area}, v.Asked("node"), v.Method == http.MethodPost
		if named == "" {
			if isForm {
				return errDamaged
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
		if !isForm && v.Asked("node") != node.ID {
			return v.redirect(v.with("node", node.ID))
		}
		if !isForm && !v.isPart() { // a tab that updates itself chooses nothing
			v.console.Owner.SetPreference(v.w, nodePreference, node.ID)
		}
		n.Node = node.Info()
		return serve(n)
	}
}

// with is this page's address, with one parameter set.
func (v *visit) with(name, value string) string {
	query := v.URL.Query()
	query.Set(name, value)
	return v.URL.Path + "?" + query.Encode()
}

// Link leads to another page about the same node.
func (n onNode) Link(path string, query ...any) string {
	return page.Link(path, append(query, "node", n.Node.ID)...)
}

// Unfit reports a page that the node's kind has nothing for.
func (n onNode) Unfit() bool { return n.Section != serversPath && !n.Node.CallsBack() }

// Reachable reports whether the node can be asked for this page.
func (n onNode) Reachable() bool { return n.Node.Enabled && n.Node.Online && !n.Unfit() }

func (c *Console) showChooser(v *visit) error {
	section := path.Dir(v.URL.Path)
	return v.show("chooser.html", map[string]any{
		"Nodes": c.listNodes(v, 50), "Section": section, "DocksOnly": section != serversPath,
		"Chosen": c.Owner.Preference(v.Request, nodePreference),
	})
}
