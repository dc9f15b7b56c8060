package access

import (
	"net/http"
	"strings"
	"testing"

	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

func TestAnExclusionHoldsOnEveryWayToTheTool(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	b.NewNode("n", testbed.WithTools(mock.Echo, mock.Renamed(mock.Echo, "wipe", false)))
	for _, tools := range []string{`"*","!wipe"`, `"!wipe","*"`, `"!wipe"`, `"wipe","echo"," ! WIPE"`, `"!w*"`} {
		caller := tokenWith(b, strings.NewReplacer(`"`, "", ",", ";", "*", "+").Replace(tools), `"tools":[`+tools+`]`)
		check.Equal(t, tools, caller.HasTool("wipe"), false)
		caller.Call("echo", `{"node_id":"n"}`).Text(t)
		check.Lacks(t, caller.Call("agentdock_context", "{}").Text(t), "wipe")
		check.Equal(t, tools+" at the server", caller.AtServer("n", "agentlink").AllToolNames(), "echo")
		check.Contains(t, caller.AtServer("n", "agentlink").Call("wipe", "{}").Body, "no tool named")
	}
	for _, bad := range []string{"!", "!!wipe", "![", " "} {
		err := b.TryManage(http.MethodPost, "/v1/tokens", map[string]any{"name": "bad", "tools": []string{bad}}, nil)
		check.Contains(t, must.Encode(err), "not a tool name")
	}

	direct := tokenWith(b, "direct", `"tools":["!fleet_call"]`)
	check.Equal(t, "the broker's own tools",
		direct.AllToolNames(), "agentdock_context fleet_result fleet_tools echo wipe")
	check.Contains(t, direct.Call("fleet_call", `{"tool":"echo","nodes":"n"}`).Body, "no tool named")
}

func TestAnExclusionHoldsUnderEveryNameOfATool(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	tools := mock.Definition("disk.wipe") + "," + mock.Definition("keep")
	b.NewNode("one", testbed.WithServers(mock.StdioServer("a", "legacy", "TOOLS", tools)))
	b.AwaitTools("agentdock_context disk_wipe keep")
	b.NewNode("two", testbed.WithServers(mock.StdioServer("a", "legacy", "TOOLS", tools, "PROGRAM", "another"),
		mock.StdioServer("b", "legacy", "TOOLS", tools, "PROGRAM", "third")))
	b.AwaitTools("agentdock_context a_disk_wipe a_keep b_disk_wipe b_keep disk_wipe keep")
	owner := b.SignInOwner()
	app := b.NewOAuthClient("editor")
	for excluded, left := range map[string]string{
		"disk.wipe": "", "disk_wipe": "",
		"a_disk_wipe": "b_disk_wipe ", "a_disk.wipe": "b_disk_wipe ", "a_d*": "b_disk_wipe ",
	} {
		caller := tokenWith(b, strings.TrimSuffix(excluded, "*"), `"tools":["!`+excluded+`"]`)
		check.Equal(t, excluded, caller.ToolNames(), "agentdock_context a_keep "+left+"b_keep keep")
		for _, node := range []string{"one", "two"} {
			for _, name := range []string{"disk.wipe", "disk_wipe", "a_disk.wipe", "a_disk_wipe"} {
				refusal := "no tool named"
				if !strings.HasPrefix(name, "a_") && left != "" { // the own name of b's tool too
					refusal = map[string]string{"one": "does not have", "two": "as b_disk_wipe"}[node]
				}
				check.Contains(t, caller.Call(name, `{"node_id":"`+node+`"}`).Body, refusal)
			}
			check.Equal(t, excluded+" at "+node, caller.AtServer(node, "a").AllToolNames(), "keep")

			request := app.AuthorizeURL("resource", b.URL+"/nodes/"+node+"/a/mcp")
			granted := b.WithToken(app.Exchange(owner.Consent(request, "tools", "!"+excluded)).Access).AtServer(node,
				"a")
			check.Equal(t, excluded+" in a grant at "+node, granted.AllToolNames(), "keep")
			check.Contains(t, granted.Call("disk.wipe", "{}").Body, "no tool named")
		}
	}
}
