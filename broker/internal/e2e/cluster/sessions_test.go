//go:build cluster

package cluster

import (
	"net/http"
	"testing"

	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
)

func TestAnyBrokerCancelsALegacyCallAndEndsItsSession(t *testing.T) {
	t.Parallel()
	all := testbed.NewCluster(t, 3)
	a, b, c := all[0], all[1], all[2]
	g := mock.NewGate()
	a.NewNode("n", testbed.WithTools(g.Tool()))
	session := b.NewSession()
	start := func(at *testbed.Broker) <-chan testbed.Response {
		answer := testbed.Async(func() testbed.Response {
			return at.PostMCP(testbed.ToolCall("1", "wait", "{}"), session...)
		})
		check.Receive(t, g.Started)
		return answer
	}

	answer := start(a)
	b.PostMCP(testbed.CancelFirst, c.NewSession()...)
	b.WithToken(c.NamedToken("stranger").Token).PostMCP(testbed.CancelFirst)
	check.Equal(t, "answers after the cancels of others", len(answer), 0)
	c.PostMCP(testbed.CancelFirst, session...)
	check.Contains(t, check.Receive(t, answer).Body, "CANCELLED")
	check.Receive(t, g.Cancelled)

	first, second := start(a), start(b)
	b.PostMCP(testbed.CancelFirst, session...) // it cannot say which of the two it means
	stream := a.OpenStream(http.MethodGet, "", append(session, "Accept", "text/event-stream")...)
	check.Equal(t, "answers before the deletion", len(first)+len(second), 0)
	check.Equal(t, "the deletion", c.Do(http.MethodDelete, "/mcp", "", session...).Status, http.StatusNoContent)
	for _, at := range all {
		check.Equal(t, "the session works", at.SessionWorks(session), false)
	}
	check.Contains(t, check.Receive(t, first).Body, "CANCELLED")
	check.Contains(t, check.Receive(t, second).Body, "CANCELLED")
	check.Receive(t, stream.Ended)
}

func TestASessionHasOneStreamWhichFollowsItsPreferences(t *testing.T) {
	t.Parallel()
	all := testbed.NewCluster(t, 3)
	all[0].NewFullNode(mock.StdioServer("s", "full"))
	a, b, c := all[0].AtServer("n", "s"), all[1].AtServer("n", "s"), all[2].AtServer("n", "s")
	session := a.Initialize("{}")
	set := func(at testbed.Client, method, params string) {
		t.Helper()
		check.Contains(t, at.PostMCP(testbed.RPC("1", method, params), session...).Body, `"result"`)
	}

	set(b, "logging/setLevel", `{"level":"error"}`)
	said := c.PostMCP(testbed.ToolCall("1", "chatter", "{}"), session...).Body
	check.Contains(t, said, "said at error")
	check.Lacks(t, said, "said at debug")

	replaced := c.OpenStream(http.MethodGet, "", session...)
	stream := b.OpenStream(http.MethodGet, "", session...)
	check.Receive(t, replaced.Ended)
	const note = `{"uri":"` + mock.NoteURI + `"}`
	set(c, "resources/subscribe", note)
	check.Contains(t, a.Call("counts", "{}").Text(t), "subscribed 1")
	check.Equal(t, "changes reported of a list that the client knows", replaced.Count(testbed.ToolsChanged), 0)
	a.Call("secret_tool", "{}").Text(t)
	stream.Await(t, "notifications/resources/updated")
	stream.Await(t, testbed.ToolsChanged)
	set(a, "resources/unsubscribe", note)
	a.AwaitCounts("subscribed 0, held 0, released 0")
}
