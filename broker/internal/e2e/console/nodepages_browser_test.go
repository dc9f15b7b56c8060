//go:build browser

package console

import (
	"testing"

	"github.com/chromedp/chromedp"

	"github.com/nexusd/nexusd/broker/internal/service/admin"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/browser"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

// managesAnMCPServer needs an agentlink named "laptop" that runs with --allow-remote-manage, and no node chosen yet.
func managesAnMCPServer(tab browser.Tab) {
	tab.Menu("MCP servers")
	tab.Shows("Choose a node", "laptop")
	tab.Press("laptop")
	tab.Press("Add a server")
	tab.Fill("[name=name]", "counter")
	tab.Set("[name=command]", mock.ServerCommand())
	tab.Shows("Add an MCP server")
	tab.Press("Add the server")
	tab.Await("The server is added", "Ready", "5 tools")

	tab.Fill("#variable [name=key]", "WHO", "#variable [name=value][type=password]", "planted-value")
	tab.Press("Set variable")
	tab.Shows("The variable is set", "Ready", "Unset")
	check.Lacks(tab.T, browser.Run(tab, chromedp.Evaluate[string](`document.body.outerHTML`)), "planted-value")

	tab.Confirm("Disable", "Disable counter on laptop?")
	tab.Await("The server is disabled", "0 tools")
	tab.Press("Enable")
	tab.Await("The server is enabled", "5 tools")
	tab.Confirm("Remove", "Remove counter from laptop?")
	tab.Await("The server is removed", "It has no MCP servers")
}

func TestInABrowserTheOwnerLooksIntoAnAgentDock(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	newDock := func(name string) *agentDockRuntime {
		return newAgentDockRuntime(d.Client, must.Decode[admin.Pairing](d.Sh("nexusd pair --json")).Code, name)
	}
	studio := newDock("studio")
	slow := newDock("attic")
	g := mock.NewGate()
	slow.Operations["runtime.request"] = testbed.Gated(g, slow.serve)
	slow.Connect()
	link := studio.Connect()
	tab := browser.NewOwnersTab(d)
	tab.Shows("Recent tasks", "Move the database", "triage")
	g.Release()

	tab.Open(d.URL + "/console/tasks?node=studio")
	tab.Shows("Rotate the backup keys")
	tab.Press("Move the database to the new disk")
	tab.Shows("Final review")
	tab.Confirm("Delete", "on studio?")
	tab.Await("The task is deleted")

	tab.Menu("Skills")
	tab.Shows("Sort new bug reports")
	tab.Press("deploy")
	tab.Shows("Deploying", "scripts/ship.sh")

	must.Do(link.Close())
	check.Eventually(t, "the AgentDock's absence", func() bool {
		return !must.Decode[[]struct{ Online bool }](d.Sh("nexusd node list --json"))[1].Online
	})
	tab.Menu("MCP servers")
	tab.Await("studio is offline")
	studio.Connect()
	tab.Shows("Reads and searches repositories")
	tab.Press("wiki")
	tab.Press("Authorize")
	tab.Shows("Sign in at login.example.com")
}
