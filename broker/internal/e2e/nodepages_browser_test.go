//go:build browser

package e2e

import (
	"testing"

	"github.com/chromedp/chromedp"

	"github.com/nexusd/nexusd/broker/internal/transport/api"
)

// managesAnMCPServer needs an agentlink named "laptop" that runs with --allow-remote-manage, and no node chosen yet.
func (b tab) managesAnMCPServer() {
	b.menu("MCP servers")
	b.shows("Choose a node", "laptop")
	b.press("laptop")
	b.press("Add a server")
	b.fill("[name=name]", "counter")
	b.set("[name=command]", serverCommand())
	b.shows("Add an MCP server")
	b.press("Add the server")
	b.await("The server is added", "Ready", "5 tools")

	b.fill("#variable [name=key]", "WHO", "#variable [name=value][type=password]", "planted-value")
	b.press("Set variable")
	b.shows("The variable is set", "Ready", "Unset")
	lacks(b.t, inTab(b, chromedp.Evaluate[string](`document.body.outerHTML`)), "planted-value")

	b.confirm("Disable", "Disable counter on laptop?")
	b.await("The server is disabled", "0 tools")
	b.press("Enable")
	b.await("The server is enabled", "5 tools")
	b.confirm("Remove", "Remove counter from laptop?")
	b.await("The server is removed", "It has no MCP servers")
}

func TestInABrowserTheOwnerLooksIntoAnAgentDock(t *testing.T) {
	t.Parallel()
	h := newHub(t)
	newDock := func(name string) *dockRuntime {
		return h.newWorkingDock(decode[api.Pairing](h.sh("nexusd pair --json")).Code, name)
	}
	studio, slow, g := newDock("studio"), newDock("attic"), newGate()
	slow.operations["runtime.request"] = held(g, slow.serve)
	slow.connect()
	link := studio.connect()
	b := h.newOwnersTab()
	b.shows("Recent tasks", "Move the database", "triage")
	g.release()

	b.open(h.url + "/console/tasks?node=studio")
	b.shows("Rotate the backup keys")
	b.press("Move the database to the new disk")
	b.shows("Final review")
	b.confirm("Delete", "on studio?")
	b.await("The task is deleted")

	b.menu("Skills")
	b.shows("Sort new bug reports")
	b.press("deploy")
	b.shows("Deploying", "scripts/ship.sh")

	must(link.Close())
	eventually(t, "the dock's absence", func() bool {
		return !decode[[]struct{ Online bool }](h.sh("nexusd node list --json"))[1].Online
	})
	b.menu("MCP servers")
	b.await("studio is offline")
	studio.connect()
	b.shows("Reads and searches repositories")
	b.press("wiki")
	b.press("Authorize")
	b.shows("Sign in at login.example.com")
}
