//go:build browser

package e2e

import (
	"net/http"
	"strings"
	"syscall"
	"testing"

	"github.com/chromedp/chromedp"

	"github.com/nexusd/nexusd/broker/internal/core/owner"
)

// newOwnersTab follows the set-up link of a new broker.
func (h *hub) newOwnersTab() tab {
	b := newTab(h.t)
	b.open(h.broker.find(h.t, `"setup_url":"([^"]+)"`))
	b.fill("[name=new_password]", ownerPassword, "[name=repeated]", ownerPassword)
	b.press("Save and sign in")
	return b
}

func TestInABrowserANewOwnersFirstHour(t *testing.T) {
	t.Parallel()
	h := &hub{machine: newMachine(t), t: t}
	h.startBroker()
	b := h.newOwnersTab()
	b.shows("From here to your first call", "0 of 0", "Self-signed")

	b.press("Pair a device")
	b.shows("Make a pairing code")
	b.press("Make a pairing code")
	b.shows("Run one of these", "agentdock nexus pair", "Expires in 9:", "Waiting for the device")
	b.click("The authority's certificate, ca.pem")
	b.await("BEGIN CERTIFICATE")
	h.sh(b.text("#pairing code") + " --name laptop; mkdir shared; printf '<b>from afar</b>' >shared/f")
	b.await("laptop is paired")
	h.start("agentlink run --share shared --allow-remote-manage")
	b.shows("Online", "linux/")

	b.menu("MCP Access")
	b.press("New token")
	b.fill("[name=name]", "editor")
	b.tick("Ask me first")
	b.shows("New token")
	b.doubleClick("Make the token")
	b.click("Cursor")
	editor := h.as(b.text("#token code"))
	b.shows("Copy it now", `"Authorization": "Bearer `+editor.token)
	contains(t, editor.call("read_file", `{"node_id":"laptop","path":"f"}`).text(t), "from afar")
	b.press("Done")
	b.shows("Tokens", "editor", "Asks first")

	b.menu("Tools")
	b.shows("Set aside", "recall_search", "laptop")
	b.press("read_file")
	b.fill(`[name="field.path"]`, "f")
	b.press("Call")
	b.shows("Result", "Succeeded", "<b>from afar</b>")
	inTab(b, chromedp.Reload())
	lacks(t, b.text("main"), "Succeeded") // the call is not made again

	b.createEditAndRestoreADocument()

	b.menu("Activity")
	held := editor.callAsync("recall_write",
		`{"target":"markdown","action":"delete","path":"recall/none.md","confirmed":true}`)
	b.shows("Waiting for your approval", "editor wants to call recall_write", "recall/none.md")
	b.confirm("Allow", "Let editor call recall_write", "recall/none.md")
	lacks(t, receive(t, held).body, "NOT_APPROVED")
	b.shows("approval.allow", "The call is allowed", "read_file")

	b.managesAnMCPServer()

	b.menu("Overview")
	b.shows("Latency", "1 of 1", "laptop", "TCP", "median")
	lacks(t, b.text("main"), "From here")

	b.menu("Sign out")
	b.open(h.url + "/console/tools")
	b.shows("Sign in")
}

func TestInABrowserTheOwnerManagesNodesAndPlugins(t *testing.T) {
	t.Parallel()
	h := newHub(t)
	h.pair("laptop")
	node := h.start("agentlink run --share .")
	b := h.newOwnersTab()
	b.menu("System & Nodes")
	b.shows("Pair device", "laptop", "Online")
	b.press("laptop")
	b.set("[name=name]", "desk", "[name=tags]", "Home, not a/tag")
	b.press("Save")
	b.await("a/tag")
	b.set("[name=tags]", "Home, linux")
	b.press("Save")
	b.shows("Name and tags", "The node is saved", "desk")
	contains(t, h.sh("nexusd node list"), "desk", "home")

	// A change that comes by itself leaves the focus, and what is being typed.
	b.menu("Activity")
	b.fill("[name=who]", "half a na")
	h.sh("nexusd node tag desk fresh")
	b.await("tag fresh")
	equal(t, "the field", inTab(b, chromedp.Evaluate[string](`document.activeElement.value`)), "half a na")

	b.menu("System & Nodes")
	node.end(syscall.SIGTERM)
	b.await("Offline")
	b.press("desk")
	b.click("Remove")
	b.click("Cancel")
	contains(t, h.sh("nexusd node list"), "desk")
	b.confirm("Remove", "Remove desk?")
	b.shows("The node is removed", "No machine is paired yet")

	b.press("Plugins")
	b.shows("bundled", "recall", "Running")
	b.press("vector")
	b.fill(`[name="field.api_key"]`, "planted-key", `[name="field.model"]`, "a-model")
	h.sh("nexusd admin sign-out " + decode[[]owner.SignInInfo](h.sh("nexusd admin sign-ins --json"))[0].ID)
	b.click("Save settings")
	b.await("You are signed out")
	equal(t, "signing in beside the page",
		inTab(b, chromedp.Evaluate[int](`{ const r = new XMLHttpRequest(); r.open("POST", "/console/sign-in", false);
		r.send(new URLSearchParams({user: "admin", password: "`+ownerPassword+`"})); r.status }`)), http.StatusOK)
	b.press("Save settings")
	b.shows("The settings are saved", "Remove the stored API key")
	equal(t, "the page holds the key",
		strings.Contains(inTab(b, chromedp.Evaluate[string](`document.body.outerHTML`)), "planted-key"), false)
	b.confirm("Disable", "Disable vector?")
	equal(t, "its state", h.plugin("vector").State, "disabled")
}
