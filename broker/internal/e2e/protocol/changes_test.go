package protocol

import (
	"net/http"
	"syscall"
	"testing"
	"time"

	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/broker/internal/service/admin"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
)

func TestListChangesReachBothErasAndOnlyWhomTheyConcern(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	narrowed := d.WithToken(d.NewToken("narrowed --tool recall_read"))
	streams := []testbed.Stream{
		d.Listen(`{"toolsListChanged":true,"resourceSubscriptions":["a://b"]}`),
		d.OpenStream(http.MethodGet, "", d.Initialize("{}")...),
	}
	unconcerned := narrowed.Listen(`{"toolsListChanged":true}`)
	unasked := d.Listen(`{}`)
	streams[0].Await(t,
		`{"notifications":{"toolsListChanged":true},"_meta":{"io.modelcontextprotocol/subscriptionId":"L"}}`)
	for _, change := range []func(){
		func() {
			d.Pair("n")
			d.Start("agentlink run -- " + mock.ServerCommand())
			d.AwaitOnline()
			d.AwaitTools(testbed.WithBundledTools(mock.SDKTools))
		},
		func() { d.Call("grow", `{"node_id":"n"}`).Text(t) },
		func() { d.Sh("nexusd plugin disable workflow") },
		func() { d.Sh("nexusd plugin enable workflow") },
		func() { d.Sh("nexusd node remove n") },
	} {
		before := []int{streams[0].Count(testbed.ToolsChanged), streams[1].Count(testbed.ToolsChanged)}
		change()
		check.Eventually(t, "a notification in each era", func() bool {
			return streams[0].Count(testbed.ToolsChanged) > before[0] &&
				streams[1].Count(testbed.ToolsChanged) > before[1]
		})
	}
	check.Lacks(t, unconcerned.String()+unasked.String(), testbed.ToolsChanged)

	d.Sh("nexusd token revoke narrowed")
	check.Receive(t, unconcerned.Ended)
	check.Equal(t, "a stop with streams open", d.Process.Stop(syscall.SIGTERM), 0)
	check.Receive(t, streams[0].Ended)
	check.Contains(t, streams[0].String(), `"id":"L","result":{`)
}

func TestALegacySubscriptionOutlivesTheBrokerAndTheNode(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	n := b.NewFullNode(mock.StdioServer("s", "full-legacy"))
	session := b.AtServer("n", "s").Initialize("{}")
	check.Contains(t, b.AtServer("n", "s").
		PostMCP(testbed.RPC("1", "resources/subscribe", `{"uri":"`+mock.NoteURI+`"}`), session...).Body, `"result":{}`)
	b.Restart()
	b.AwaitOnline("n", true)
	told := b.AtServer("n", "s").OpenStream(http.MethodGet, "", session...)
	told.Await(t, testbed.ToolsChanged) // what it last listed is not known
	b.AwaitCounts("subscribed 1, held 0, released 0")

	n.Stop()
	n.Connect(n.Config)
	told.Await(t, mock.NoteURI) // it may have changed meanwhile
	b.Call("secret_tool", `{"node_id":"n"}`).Text(t)
	check.Eventually(t, "the update itself", func() bool { return told.Count(mock.NoteURI) == 2 })
	check.Equal(t, "DELETE",
		b.AtServer("n", "s").Do(http.MethodDelete, "/mcp", "", session...).Status, http.StatusNoContent)
	check.Receive(t, told.Ended)
	b.AwaitCounts("subscribed 0, held 0, released 0")
}

func TestStreamsTakeNoCallSlotAndEndWithTheirToken(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t, func(c *broker.Config) { c.Limits.NodeCalls = 1 })
	b.NewFullNode(mock.StdioServer("s", "full"))
	brief := b.NewToken(admin.TokenRequest{Name: "brief", ExpiresAt: time.Now().Add(3 * time.Second)})
	expiring := brief.Listen(`{}`)
	b.AtServer("n", "s").Listen(`{"resourceSubscriptions":["`+mock.NoteURI+`"]}`).Await(t,
		`"resourceSubscriptions":["`+mock.NoteURI+`"]`)
	b.AwaitCounts("subscribed 1, held 0, released 0")
	check.Receive(t, expiring.Ended)
}
