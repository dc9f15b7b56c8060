package longwork

import (
	"context"
	"net/http"
	"strings"
	"testing"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/service/admin"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/internal/mcp"
)

// newLabMember returns a token of ada, who reaches the node n by its tag.
func newLabMember(b *testbed.Broker) (*testbed.User, testbed.Client) {
	ada := b.NewUser("ada", authz.Member)
	b.ChangeNode("n", fleet.Change{AddTags: []string{"lab"}})
	b.SetReach("ada", admin.ScopeChange{Nodes: []string{"tag:lab"}})
	return ada, ada.NewToken(admin.TokenRequest{Name: "token"})
}

// afterEachLoss runs a test for each way in which ada keeps a valid token, and loses n's tools that write.
func afterEachLoss(t *testing.T, test func(t *testing.T, b *testbed.Broker, lose func())) {
	t.Parallel()
	for name, lose := range map[string]func(*testbed.Broker){
		"narrowed":  func(b *testbed.Broker) { b.SetReach("ada", admin.ScopeChange{Nodes: []string{"tag:other"}}) },
		"read-only": func(b *testbed.Broker) { b.SetReach("ada", admin.ScopeChange{ReadOnly: new(true)}) },
		"untagged":  func(b *testbed.Broker) { b.ChangeNode("n", fleet.Change{RemoveTags: []string{"lab"}}) },
		"unshared":  func(b *testbed.Broker) { b.ChangeNode("n", fleet.Change{Shared: new(false)}) },
		"demoted":   func(b *testbed.Broker) { b.EditUser("ada", admin.UserChange{Role: authz.Auditor}) },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			b := testbed.NewBroker(t, recordSoon)
			test(t, b, func() { lose(b) })
		})
	}
}

func TestAMembersTasksAndResumedStreamsEndWithTheirReach(t *testing.T) {
	afterEachLoss(t, func(t *testing.T, b *testbed.Broker, lose func()) {
		gate := mock.NewGate()
		b.NewNode("n", testbed.WithTools(gate.Tool(), mock.Renamed(mock.Echo, "wipe", false)))
		ada, token := newLabMember(b)
		s, e := newSession(token), extension{token}
		ended := s.startTask("wipe", `{"mark":1}`)
		check.Contains(t, s.task("tasks/result", ended), marked)
		fetched := s.startTask("fleet_result", `{"handle":"`+ended+`"}`)
		check.Contains(t, s.task("tasks/result", fetched), "mark")
		running := []string{s.startTask("wait", `{"mark":1}`), handleIn(t, e.call("wait", `{"mark":1}`))}
		broken := s.startCall(waitCall)
		broken.cut()
		for range 3 {
			check.Receive(t, gate.Started)
		}
		for _, other := range []testbed.Client{b.Client, ada.NewToken(admin.TokenRequest{Name: "other"})} {
			check.Contains(t, newSession(other).task("tasks/result", ended), "-32602")
		}

		lose()
		for range 3 {
			check.Receive(t, gate.Cancelled)
		}
		for range 2 {
			for _, id := range append(running, ended, fetched) {
				got := s.task("tasks/result", id) + e.task("tasks/get", id) + fetch(token, id, 0).Body
				check.Lacks(t, got, "mark")
			}
			resumed := s.resume(broken)
			check.Receive(t, resumed.Ended)
			check.Contains(t, resumed.String(), `"id":1`)
			check.Lacks(t, resumed.String(), "mark")
			b.Restart()
		}
		check.Equal(t, "further starts", len(gate.Started), 0)
	})
}

func TestAMembersWorkOnTheirOwnNodeOutlastsANarrowingAndTheBroker(t *testing.T) {
	t.Parallel()
	b, w := testbed.NewBroker(t, recordSoon), newWork()
	b.NewNode("n", testbed.WithTools(mock.Echo))
	ada, token := newLabMember(b)
	b.PairWith(ada.NewPairingCode(), "laptop", b.URL).Connect(w.config())
	s := newSession(token)
	task, broken := s.startTask("wait", `{"mark":1}`), s.startCall(waitCall)
	broken.cut()
	check.Receive(t, w.Started)
	check.Receive(t, w.Started)
	b.SetReach("ada", admin.ScopeChange{Nodes: []string{"tag:other"}, ReadOnly: new(true)})
	b.Restart()
	resumed := s.resume(broken)
	w.Release()
	resumed.Await(t, marked)
	check.Contains(t, s.task("tasks/result", task), marked)
	w.ranOnce(t)
}

func TestASessionsEndCancelsACallThatBeganUnderAnotherRole(t *testing.T) {
	t.Parallel()
	b, w := testbed.NewBroker(t, recordSoon), newWork()
	b.NewNode("n", w.config())
	_, token := newLabMember(b)
	s := newSession(token)
	s.startCall(waitCall)
	check.Receive(t, w.Started)
	b.Restart()
	b.EditUser("ada", admin.UserChange{Role: authz.Admin})
	s.Do(http.MethodDelete, "/mcp", "", s.headers...)
	check.Receive(t, w.Cancelled)
}

func TestAMembersNotificationsEndWithTheirReach(t *testing.T) {
	afterEachLoss(t, func(t *testing.T, b *testbed.Broker, lose func()) {
		node := b.NewFullNode(mock.StdioServer("s", "full"))
		_, token := newLabMember(b)
		uri := "nexusd://" + node.NodeID + "/s/" + mock.NoteURI
		subscribe := func(c testbed.Client, version string) (*sdk.ClientSession, *check.Transcript) {
			heard := &check.Transcript{}
			note := func(text string) { must.Get(heard.Write([]byte(text))) }
			client := c.SDKSession(version, &sdk.ClientOptions{
				ToolListChangedHandler: func(context.Context, *sdk.ToolListChangedRequest) { note("tools ") },
				ResourceUpdatedHandler: func(context.Context, *sdk.ResourceUpdatedNotificationRequest) {
					note("update ")
				},
			})
			must.Do(client.Subscribe(t.Context(), &sdk.SubscribeParams{URI: uri}))
			return client, heard
		}
		updates := func(heard *check.Transcript) int { return strings.Count(heard.String(), "update") }
		touchUntil := func(heard *check.Transcript, count int) {
			check.Eventually(t, "an update", func() bool {
				b.Call("secret_tool", "{}").Text(t)
				return updates(heard) >= count
			})
		}
		_, admins := subscribe(b.Client, mcp.LatestLegacy)
		clients := map[*sdk.ClientSession]*check.Transcript{}
		for _, version := range []string{mcp.LatestLegacy, mcp.Modern} {
			client, heard := subscribe(token, version)
			clients[client] = heard
			touchUntil(heard, 1)
		}

		lose()
		before := map[*check.Transcript]int{}
		for client, heard := range clients {
			heard.Await(t, "tools")
			check.Lacks(t, must.Encode(must.Get(client.ListTools(t.Context(), nil))), `"secret_tool"`)
			_, err := client.ReadResource(t.Context(), &sdk.ReadResourceParams{URI: uri})
			check.Equal(t, "the resource is refused", err != nil, true)
			before[heard] = updates(heard)
		}
		touchUntil(admins, updates(admins)+5)
		for heard, count := range before {
			check.Equal(t, "her updates", updates(heard), count)
		}
	})
}
