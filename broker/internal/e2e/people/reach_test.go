package people

import (
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/nexusd/nexusd/agentlink"
	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/service/admin"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

// caller is a member with a token that has no limits of its own.
type caller struct {
	testbed.Client
	user *testbed.User
	b    *testbed.Broker
}

func newCaller(b *testbed.Broker, name string) caller {
	user := b.NewUser(name, authz.Member)
	return caller{user.NewToken(admin.TokenRequest{Name: name + "-token"}), user, b}
}

func (c caller) newNode(name string, config agentlink.Config) *testbed.Node {
	return c.b.PairWith(c.user.NewPairingCode(), name, c.b.URL).Connect(config)
}

func echoAndWipe() agentlink.Config {
	return testbed.WithTools(mock.Echo, mock.Renamed(mock.Echo, "wipe", false))
}

func withFile(t *testing.T, size int, tools ...agentlink.Tool) (agentlink.Config, string) {
	dir := t.TempDir()
	must.Do(os.WriteFile(filepath.Join(dir, "file"), testbed.RandomBytes(size), 0o600))
	return agentlink.Config{Shares: []string{dir}, WriteShares: []string{dir}, Tools: tools}, dir
}

func ask(c testbed.Client, method, params string) string {
	return c.PostMCP(testbed.RPC("1", method, params)).Body
}

// everythingSeen asks for all that could show a node named laptop with a server named full, or its tools.
func everythingSeen(c testbed.Client, nodeID string) string {
	resource := `{"uri":"nexusd://` + nodeID + `/full/` + mock.NoteURI + `"}`
	return strings.Join([]string{
		c.ListTools(), ask(c, "prompts/list", "{}"), ask(c, "resources/list", "{}"),
		ask(c, "resources/templates/list", "{}"), ask(c, "resources/read", resource),
		c.Call("agentdock_context", "{}").Body, c.Call("fleet_tools", `{"query":"secret echo"}`).Body,
		c.Call("echo", `{"node_id":"laptop"}`).Body, c.Call("echo", `{"node_id":"`+nodeID+`"}`).Body,
		c.Call("echo", `{"node_id":""}`).Body, c.Call("secret_tool", `{}`).Body,
		c.Call("fleet_call", `{"tool":"secret_tool","nodes":"*"}`).Body,
		c.Call("fleet_call", `{"tool":"echo","nodes":["tag:lab","`+nodeID+`"]}`).Body,
		c.Call("fleet_copy", `{"from_node":"laptop","from_path":"a","to_node":"nas","to_path":"a"}`).Body,
		c.AtServer("laptop", "full").ListTools(), c.AtServer(nodeID, "full").ListTools(),
	}, "\n")
}

func TestAPersonalNodeChangesNothingForOthersUntilItIsShared(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	b.NewNode("nas", testbed.WithTools(mock.Echo))
	ada, bob := newCaller(b, "ada"), newCaller(b, "bob")
	b.SetReach("bob", admin.ScopeChange{AllNodes: true})
	laptop := b.PairWith(ada.user.NewPairingCode(), "laptop", b.URL)
	others := map[string]testbed.Client{"the admin": b.Client, "bob": bob.Client}
	before := map[string]string{}
	for name, client := range others {
		before[name] = everythingSeen(client, laptop.NodeID)
		check.Lacks(t, before[name], `"name":"laptop"`)
	}
	unchanged := func(when string) {
		for name, client := range others {
			check.Equal(t, "what "+name+" sees "+when, everythingSeen(client, laptop.NodeID), before[name])
		}
	}

	config := testbed.WithServers(mock.StdioServer("full", "full"))
	config.Tools = []agentlink.Tool{mock.Renamed(mock.Mirror, "echo", false)}
	laptop.Connect(config)
	b.ChangeNode("laptop", fleet.Change{AddTags: []string{"lab"}})
	check.Eventually(t, "ada's tools", func() bool { return strings.Contains(ada.ToolNames(), "secret_tool") })
	check.Contains(t, everythingSeen(ada.Client, laptop.NodeID), "On laptop.", "greet", mock.NoteURI)
	check.Lacks(t, ada.ListTools()+ada.Call("agentdock_context", "{}").Body, "nas")
	unchanged("beside ada's node")

	stream := bob.Listen(`{"toolsListChanged":true,"promptsListChanged":true}`)
	check.Eventually(t, "the stream's start", func() bool { return stream.Count("acknowledged") > 0 })
	b.ChangeNode("laptop", fleet.Change{Shared: new(true)})
	check.Eventually(t, "news of both lists", func() bool {
		return stream.Count(testbed.ToolsChanged) > 0 && stream.Count("prompts/list_changed") > 0
	})
	for _, client := range others {
		check.Contains(t, everythingSeen(client, laptop.NodeID), "On laptop, nas.", "greet", mock.NoteURI)
	}
	b.ChangeNode("laptop", fleet.Change{Shared: new(false)})
	unchanged("after unsharing")
	b.Restart()
	b.AwaitOnline("nas", true)
	unchanged("after a restart")
}

func TestAMembersToolsAndNodesTakeNoNameFromSharedOnes(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	ada := newCaller(b, "ada")
	b.SetReach("ada", admin.ScopeChange{AllNodes: true})
	adas := ada.newNode("pi", testbed.WithServers(mock.LegacyServer("mine", mock.Definition("wipe"))))
	ada.AwaitTools("agentdock_context wipe")
	shared := b.NewNode("pi", echoAndWipe())
	check.Equal(t, "the shared node's name", b.NodeInfo(shared.NodeID).Name, "pi")
	for range 2 {
		b.AwaitTools("agentdock_context echo wipe")
		ada.AwaitTools("agentdock_context echo mine_wipe wipe")
		check.Equal(t, "the admin's call", b.Call("wipe", `{"node_id":"pi","a":1}`).Text(t), `{"a":1}`)
		check.Equal(t, "ada's pi", ada.Fleet("fleet_call", `{"tool":"mine_wipe","nodes":"pi"}`).Results[0].NodeID,
			adas.NodeID)
		b.Restart()
		b.AwaitOnline(shared.NodeID, true)
		b.AwaitOnline(adas.NodeID, true)
	}
}

func TestAReachNarrowsSharedNodesAndNotTheMembersOwn(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	config := echoAndWipe()
	config.Servers = append(config.Servers, mock.StdioServer("full", "full"))
	b.NewNode("nas", config)
	hidden := b.NewNode("vault", echoAndWipe())
	ada := newCaller(b, "ada")
	ada.newNode("laptop", config)
	b.SetReach("ada", admin.ScopeChange{Nodes: []string{"nas"}, ReadOnly: new(true)})
	check.Eventually(t, "the prompts of her node", func() bool {
		return strings.Contains(ask(ada.Client, "prompts/list", "{}"), "greet")
	})

	tools := ada.ToolDefinitions()
	check.Contains(t, string(tools["echo"]), "On laptop, nas.")
	check.Contains(t, string(tools["wipe"]), "On laptop.")
	check.Lacks(t, string(tools["fleet_call"]), `"readOnlyHint":true`)
	check.Equal(t, "wipe on her own", ada.Call("wipe", `{"node_id":"laptop"}`).Text(t), "{}")
	ada.Call("wipe", `{"node_id":"nas"}`).Fails(t, "NOT_FOUND")
	ada.Call("echo", `{"node_id":"vault"}`).Fails(t, "UNKNOWN_NODE")
	check.Equal(t, "the rows of *", len(ada.Fleet("fleet_call", `{"tool":"wipe","nodes":"*"}`).Results), 1)
	check.Lacks(t, ask(ada.Client, "resources/list", "{}"), "nas/full")
	check.Contains(t, ask(ada.AtServer("laptop", "full"), "prompts/list", "{}"), "greet")
	check.Eventually(t, "the refusal of nas's prompts", func() bool {
		return strings.Contains(ask(ada.AtServer("nas", "full"), "prompts/list", "{}"), "narrowed")
	})
	check.Lacks(t, ada.user.API(http.MethodGet, "/v1/audit", nil).Body, hidden.NodeID)

	reader := ada.user.NewToken(admin.TokenRequest{Name: "reader", ScopeSpec: authz.ScopeSpec{ReadOnly: true}})
	check.Equal(t, "her read-only token has wipe", reader.HasTool("wipe"), false)

	app := b.NewOAuthClient("app")
	grant := app.Exchange(ada.user.Consent(app.AuthorizeURL("resource", b.URL+"/nodes/laptop/full/mcp")))
	check.Contains(t, b.WithToken(grant.Access).AtServer("laptop", "full").ListTools(), "secret_tool")
}

func TestLosingANodeEndsCallsLinksAndStoredResultsAtOnce(t *testing.T) {
	t.Parallel()
	for name, lose := range map[string]func(*testbed.Broker){
		"narrowed": func(b *testbed.Broker) { b.SetReach("bob", admin.ScopeChange{Nodes: []string{"tag:other"}}) },
		"untagged": func(b *testbed.Broker) { b.ChangeNode("n", fleet.Change{RemoveTags: []string{"lab"}}) },
		"unshared": func(b *testbed.Broker) { b.ChangeNode("n", fleet.Change{Shared: new(false)}) },
		"unshared and removed": func(b *testbed.Broker) {
			b.ChangeNode("n", fleet.Change{Shared: new(false)})
			b.Manage(http.MethodDelete, "/v1/nodes/n", nil, nil)
		},
		"demoted":  func(b *testbed.Broker) { b.EditUser("bob", admin.UserChange{Role: authz.Auditor}) },
		"disabled": func(b *testbed.Broker) { b.EditUser("bob", admin.UserChange{Disabled: new(true)}) },
		"removed":  func(b *testbed.Broker) { b.Manage(http.MethodDelete, "/v1/users/bob", nil, nil) },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			b, gate := testbed.NewBroker(t), mock.NewGate()
			ada, bob := newCaller(b, "ada"), newCaller(b, "bob")
			config, _ := withFile(t, testbed.StallSize, mock.Echo, gate.Tool())
			ada.newNode("n", config)
			b.ChangeNode("n", fleet.Change{Shared: new(true), AddTags: []string{"lab"}})
			b.SetReach("bob", admin.ScopeChange{Nodes: []string{"tag:lab"}})
			handle := bob.Fleet("fleet_call", `{"tool":"echo","arguments":{"a":"planted"},"wait_seconds":0}`).Handle
			fetch := func() string { return bob.Call("fleet_result", `{"handle":"`+handle+`"}`).Body }
			check.Contains(t, fetch(), "planted")
			link := bob.Publish("file").URL
			download := b.StallDownload(link)
			defer download.Body.Close()
			running := bob.CallAsync("wait", "{}")
			check.Receive(t, gate.Started)

			lose(b)
			check.Receive(t, gate.Cancelled)
			check.Equal(t, "the call succeeded", check.Receive(t, running).Succeeded(), false)
			_, err := io.Copy(io.Discard, download.Body)
			check.Equal(t, "the download was cut", err != nil, true)
			for range 2 {
				check.Equal(t, "the link", b.Get(link).Status, http.StatusGone)
				check.Lacks(t, fetch(), "planted")
				check.Equal(t, "a new call succeeded", bob.Call("echo", `{"node_id":"n"}`).Succeeded(), false)
				b.Restart()
			}
		})
	}
}

func TestACopyNeedsBothOfItsNodesWithinTheReach(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	ada := newCaller(b, "ada")
	shared, _ := withFile(t, 10)
	own, dir := withFile(t, 20)
	b.NewNode("nas", shared)
	ada.newNode("laptop", own)
	copyFile := func(from, to string) testbed.CallResult {
		return ada.Call("fleet_copy",
			fmt.Sprintf(`{"from_node":%q,"from_path":"file","to_node":%q,"to_path":"copy"}`, from, to))
	}
	copyFile("nas", "laptop").Fails(t, "UNKNOWN_NODE")
	b.SetReach("ada", admin.ScopeChange{AllNodes: true, Tools: []string{"!file_upload"}})
	copyFile("laptop", "nas").Fails(t, "offers you no file_upload")
	copyFile("nas", "laptop").Text(t)
	check.Equal(t, "the copy's size", len(must.Get(os.ReadFile(filepath.Join(dir, "copy")))), 10)
}

func TestADisabledMembersNodesAndSessionsComeBack(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	ada := newCaller(b, "ada")
	ada.newNode("laptop", echoAndWipe())
	session, stream := ada.NewSession(), ada.Listen(`{"toolsListChanged":true}`)
	b.EditUser("ada", admin.UserChange{Disabled: new(true)})
	check.Receive(t, stream.Ended)
	b.AwaitOnline("laptop", false)
	refused := ada.PostMCP(testbed.RPC("1", "ping", "{}"), session...)
	check.Equal(t, "her session", refused.Status, http.StatusUnauthorized)
	check.Equal(t, "the reason", b.NodeInfo("laptop").UserDisabled, true)
	b.EditUser("ada", admin.UserChange{Disabled: new(false)})
	b.AwaitOnline("laptop", true)
	check.Contains(t, ada.PostMCP(testbed.ToolCall("2", "echo", `{"a":"back"}`), session...).Body, "back")
}

func TestMoreTokensGiveAMemberNoMoreCalls(t *testing.T) {
	t.Parallel()
	b, gate := testbed.NewBroker(t, func(c *broker.Config) { c.Limits.NodeCalls = 1 }), mock.NewGate()
	b.NewNode("n", testbed.WithTools(mock.Echo, gate.Tool()))
	ada := newCaller(b, "ada")
	second := ada.user.NewToken(admin.TokenRequest{Name: "second"})
	b.SetReach("ada", admin.ScopeChange{AllNodes: true, Rates: []string{"3/h"}})
	running := ada.CallAsync("wait", "{}")
	check.Receive(t, gate.Started)
	second.Call("echo", "{}").Fails(t, "NODE_BUSY")
	b.Call("echo", "{}").Text(t)
	gate.Release()
	check.Receive(t, running).Text(t)

	second.Call("echo", "{}").Text(t)
	for range 2 {
		for _, client := range []testbed.Client{ada.Client, second} {
			check.Contains(t, client.Call("echo", "{}").Body, "RATE_LIMITED", "This user", "3/h")
		}
		b.Restart()
	}
}

func TestOnlyWhatAMemberReachesChangesTheirNames(t *testing.T) {
	t.Parallel()
	for name, widen := range map[string]func(*testbed.Broker, string){
		"by the reach": func(b *testbed.Broker, _ string) { b.SetReach("ada", admin.ScopeChange{AllNodes: true}) },
		"by a tag":     func(b *testbed.Broker, id string) { b.ChangeNode(id, fleet.Change{AddTags: []string{"lab"}}) },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			b := testbed.NewBroker(t)
			ada := newCaller(b, "ada")
			b.SetReach("ada", admin.ScopeChange{Nodes: []string{"tag:lab"}})
			shared := b.NewNode("pi", echoAndWipe())
			own := ada.newNode("pi", testbed.WithServers(mock.LegacyServer("mine", mock.Definition("wipe"))))
			ada.AwaitTools("agentdock_context wipe")
			check.Equal(t, "her node's name", b.NodeInfo(own.NodeID).Name, "pi")
			b.NewNode("later", echoAndWipe())
			ada.AwaitTools("agentdock_context wipe")
			b.Manage(http.MethodDelete, "/v1/nodes/later", nil, nil)
			answer := ada.Call("wipe", "{}").Body

			widen(b, shared.NodeID)
			for range 2 {
				ada.AwaitTools("agentdock_context echo mine_wipe wipe")
				ada.Call("wipe", "{}").Fails(t, "needs a node_id", "on pi is now mine_wipe")
				ada.Call("fleet_call", `{"tool":"wipe"}`).Fails(t, "selects no node")
				check.Equal(t, "her tool by its old name", ada.Call("wipe", `{"node_id":"pi"}`).Body, answer)
				check.Contains(t, string(ada.ToolDefinitions()["wipe"]), `"required":["node_id"]`, "On "+shared.NodeID)
				check.Equal(t, "the shared tool", ada.Call("wipe", `{"node_id":"`+shared.NodeID+`"}`).Text(t), "{}")
				ada.Call("echo", `{"node_id":"pi"}`).Fails(t, "does not have echo", shared.NodeID)
				check.Equal(t, "the admin's call", b.Call("wipe", "{}").Text(t), "{}")
				b.Restart()
				b.AwaitOnline(shared.NodeID, true)
				b.AwaitOnline(own.NodeID, true)
			}
		})
	}
}
