package e2e

import (
	"net/http"
	"strings"
	"testing"
)

func TestAnExclusionHoldsOnEveryWayToTheTool(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.newNode("n", serving(echo, renamed(echo, "wipe", false)))
	for _, tools := range []string{`"*","!wipe"`, `"!wipe","*"`, `"!wipe"`, `"wipe","echo"," ! WIPE"`, `"!w*"`} {
		caller := w.tokenWith(strings.NewReplacer(`"`, "", ",", ";", "*", "+").Replace(tools), `"tools":[`+tools+`]`)
		equal(t, tools, caller.has("wipe"), false)
		caller.call("echo", `{"node_id":"n"}`).text(t)
		lacks(t, caller.call("agentdock_context", "{}").text(t), "wipe")
		equal(t, tools+" at the server", caller.at("n", "agentlink").allNames(), "echo")
		contains(t, caller.at("n", "agentlink").call("wipe", "{}").body, "no tool named")
	}
	for _, bad := range []string{"!", "!!wipe", "![", " "} {
		err := w.tryManage(http.MethodPost, "/v1/tokens", map[string]any{"name": "bad", "tools": []string{bad}}, nil)
		contains(t, encode(err), "not a tool name")
	}

	direct := w.tokenWith("direct", `"tools":["!fleet_call"]`)
	equal(t, "the broker's own tools", direct.allNames(), "agentdock_context fleet_result fleet_tools echo wipe")
	contains(t, direct.call("fleet_call", `{"tool":"echo","nodes":"n"}`).body, "no tool named")
}

func TestAnExclusionHoldsUnderEveryNameOfATool(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	tools := definition("disk.wipe") + "," + definition("keep")
	w.newNode("two", attaching(child("a", "legacy", "TOOLS", tools), child("b", "legacy", "TOOLS", tools)))
	w.newNode("one", attaching(child("a", "legacy", "TOOLS", tools)))
	w.awaitNames("agentdock_context a_disk_wipe a_keep b_disk_wipe b_keep disk_wipe keep")
	owner, app := w.newOwner(), w.newApp("editor")
	for excluded, left := range map[string]string{
		"disk.wipe": "", "disk_wipe": "",
		"a_disk_wipe": "b_disk_wipe ", "a_disk.wipe": "b_disk_wipe ", "a_d*": "b_disk_wipe ",
	} {
		caller := w.tokenWith(strings.TrimSuffix(excluded, "*"), `"tools":["!`+excluded+`"]`)
		equal(t, excluded, caller.names(), "agentdock_context a_keep "+left+"b_keep keep")
		for _, node := range []string{"one", "two"} {
			for _, name := range []string{"disk.wipe", "disk_wipe", "a_disk.wipe", "a_disk_wipe"} {
				contains(t, caller.call(name, `{"node_id":"`+node+`"}`).body, "no tool named")
			}
			equal(t, excluded+" at "+node, caller.at(node, "a").allNames(), "keep")

			request := app.request("resource", w.url+"/nodes/"+node+"/a/mcp")
			granted := w.as(app.exchange(owner.allow(request, "tools", "!"+excluded)).Access).at(node, "a")
			equal(t, excluded+" in a grant at "+node, granted.allNames(), "keep")
			contains(t, granted.call("disk.wipe", "{}").body, "no tool named")
		}
	}
}
