//go:build browser

package console

import (
	"net/http"
	"strings"
	"syscall"
	"testing"

	"github.com/chromedp/chromedp"

	"github.com/nexusd/nexusd/broker/internal/core/user"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/browser"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

func TestInABrowserANewOwnersFirstHour(t *testing.T) {
	t.Parallel()
	d := &testbed.Daemon{Machine: testbed.NewMachine(t), T: t}
	d.StartBroker()
	tab := browser.NewOwnersTab(d)
	tab.Shows("From here to your first call", "0 of 0", "Self-signed")

	tab.Press("Pair a device")
	tab.Shows("Make a pairing code")
	tab.Press("Make a pairing code")
	tab.Shows("Run one of these", "agentdock nexus pair", "Expires in 9:", "Waiting for the device")
	tab.Click("The authority's certificate, ca.pem")
	tab.Await("BEGIN CERTIFICATE")
	d.Sh(tab.Text("#pairing code") + " --name laptop; mkdir shared; printf '<b>from afar</b>' >shared/f")
	tab.Await("laptop is paired")
	d.Start("agentlink run --share shared --allow-remote-manage")
	tab.Shows("Online", "linux/")

	tab.Menu("MCP Access")
	tab.Press("New token")
	tab.Fill("[name=name]", "editor")
	tab.Tick("Ask me first")
	tab.Shows("New token")
	doubleClick(tab, "Make the token")
	tab.Click("Cursor")
	editor := d.WithToken(tab.Text("#token code"))
	tab.Shows("Copy it now", `"Authorization": "Bearer `+editor.Token)
	check.Contains(t, editor.Call("read_file", `{"node_id":"laptop","path":"f"}`).Text(t), "from afar")
	tab.Press("Done")
	tab.Shows("Tokens", "editor", "Asks first")

	tab.Menu("Tools")
	tab.Shows("Set aside", "recall_search", "laptop")
	tab.Press("read_file")
	tab.Fill(`[name="field.path"]`, "f")
	tab.Press("Call")
	tab.Shows("Result", "Succeeded", "<b>from afar</b>")
	browser.Run(tab, chromedp.Reload())
	check.Lacks(t, tab.Text("main"), "Succeeded") // the call is not made again

	createEditAndRestoreADocument(tab)

	tab.Menu("Activity")
	held := editor.CallAsync("recall_write",
		`{"target":"markdown","action":"delete","path":"recall/none.md","confirmed":true}`)
	tab.Shows("Waiting for your approval", "editor wants to call recall_write", "recall/none.md")
	tab.Confirm("Allow", "Let editor call recall_write", "recall/none.md")
	check.Lacks(t, check.Receive(t, held).Body, "NOT_APPROVED")
	tab.Shows("approval.allow", "The call is allowed", "read_file")

	managesAnMCPServer(tab)

	tab.Menu("Overview")
	tab.Shows("Latency", "1 of 1", "laptop", "TCP", "median")
	check.Lacks(t, tab.Text("main"), "From here")

	tab.Menu("Sign out")
	tab.Open(d.URL + "/console/tools")
	tab.Shows("Sign in")
}

func TestInABrowserTheOwnerManagesNodesAndPlugins(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	d.Pair("laptop")
	node := d.Start("agentlink run --share .")
	tab := browser.NewOwnersTab(d)
	tab.Menu("System & Nodes")
	tab.Shows("Pair device", "laptop", "Online")
	tab.Press("laptop")
	tab.Set("[name=name]", "desk", "[name=tags]", "Home, not a/tag")
	tab.Press("Save")
	tab.Await("a/tag")
	tab.Set("[name=tags]", "Home, linux")
	tab.Press("Save")
	tab.Shows("About it", "The node is saved", "desk")
	check.Contains(t, d.Sh("nexusd node list"), "desk", "home")

	// A change that comes by itself leaves the focus, and what is being typed.
	tab.Menu("Activity")
	tab.Fill("[name=who]", "half a na")
	d.Sh("nexusd node tag desk fresh")
	tab.Await("tag fresh")
	check.Equal(t, "the field",
		browser.Run(tab, chromedp.Evaluate[string](`document.activeElement.value`)), "half a na")

	tab.Menu("System & Nodes")
	node.Stop(syscall.SIGTERM)
	tab.Await("Offline")
	tab.Press("desk")
	tab.Click("Remove")
	tab.Click("Cancel")
	check.Contains(t, d.Sh("nexusd node list"), "desk")
	tab.Confirm("Remove", "Remove desk?")
	tab.Shows("The node is removed", "No machine is paired yet")

	tab.Press("Plugins")
	tab.Shows("bundled", "recall", "Running")
	tab.Press("vector")
	tab.Fill(`[name="field.api_key"]`, "planted-key", `[name="field.model"]`, "a-model")
	d.Sh("nexusd admin sign-out " + must.Decode[[]user.SignInInfo](d.Sh("nexusd admin sign-ins --json"))[0].ID)
	tab.Click("Save settings")
	tab.Await("You are signed out")
	check.Equal(t, "signing in beside the page", browser.Run(tab,
		chromedp.Evaluate[int](`{ const r = new XMLHttpRequest(); r.open("POST", "/console/sign-in", false);
		r.send(new URLSearchParams({user: "admin", password: "`+testbed.OwnerPassword+`"})); r.status }`)),
		http.StatusOK)
	tab.Press("Save settings")
	tab.Shows("The settings are saved", "Remove the stored API key")
	check.Equal(t, "the page holds the key",
		strings.Contains(browser.Run(tab, chromedp.Evaluate[string](`document.body.outerHTML`)), "planted-key"), false)
	tab.Confirm("Disable", "Disable vector?")
	check.Equal(t, "its state", d.Plugin("vector").State, "disabled")
}

// doubleClick is Press, with a second click in the moment after the form has left, which must send nothing.
func doubleClick(tab browser.Tab, label string) {
	tab.T.Helper()
	browser.Run(tab, chromedp.Evaluate[bool](`addEventListener("submit", ({ submitter, target }) => {
		const again = new SubmitEvent("submit", { submitter, bubbles: true, cancelable: true });
		sessionStorage.sentTwice = target.dispatchEvent(again);
	}, { once: true }); true`))
	tab.Press(label)
	check.Equal(tab.T, "sent twice", browser.Run(tab, chromedp.Evaluate[string](`sessionStorage.sentTwice`)), "false")
}
