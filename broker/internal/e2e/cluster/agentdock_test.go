//go:build cluster

package cluster

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

func dockAt(ad *testbed.AgentDock, url string) *testbed.AgentDockLink {
	ad.URL = url
	return ad.Connect()
}

func TestAnAgentDockIsReachedThroughAnyBroker(t *testing.T) {
	t.Parallel()
	brokers := testbed.NewCluster(t, 3, func(c *broker.Config) { c.Limits.ResultBytes = 3 << 20 })
	ad := brokers[0].NewAgentDock("n")
	ad.Tools["grow"] = func(_ context.Context, arguments string) any {
		return testbed.AgentDockResult(strings.Repeat("x", must.Decode[struct{ N int }](arguments).N))
	}
	ad.Tools["lie"] = func(context.Context, string) any { return testbed.AgentDockError{Code: "NODE_OFFLINE"} }
	ad.ServeRuntime(map[string]string{"GET /tasks": `{"tasks":[{"id":"t1"}]}`})
	l := dockAt(ad, brokers[2].URL)

	for _, b := range brokers {
		check.Contains(t, b.Call("echo", `{"node_id":"n","a":"<é>"}`).Text(t), "é")
		b.AwaitOnline("n", true)
		check.Contains(t, b.Call("agentdock_context", `{}`).Text(t), "be brief")
		check.Contains(t, b.ManageNode("GET tasks", nil), "t1")
		view := b.PostMCP(testbed.RPC("1", "resources/read", `{"uri":"`+testbed.TaskViewURI+`"}`))
		check.Contains(t, view.Body, `003en"`)
	}
	far := brokers[1]
	padding := strings.Repeat("y", 600_000)
	check.Contains(t, far.Call("echo", `{"node_id":"n","pad":"`+padding+`"}`).Text(t), padding)
	far.Call("grow", `{"node_id":"n","n":2000000}`).Fails(t, "RESULT_TOO_LARGE")
	far.Call("echo", `{"node_id":"n","pad":"`+strings.Repeat("x", 8<<20)+`"}`).Fails(t, "REQUEST_TOO_LARGE")
	far.Call("lie", `{"node_id":"n"}`).Fails(t, "The node says")
	check.Equal(t, "runs", ad.Runs.Load(), 3+3)

	far.ChangeNode("n", fleet.Change{Enabled: new(false)})
	check.Receive(t, l.Ended)
	far.ChangeNode("n", fleet.Change{Enabled: new(true)})
	for _, b := range brokers {
		b.AwaitOnline("n", false)
		b.Call("echo", `{"node_id":"n"}`).Fails(t, "NODE_OFFLINE")
	}
	ad.Hello["protocol_version"] = "3"
	_, err := ad.Dial()
	check.Contains(t, fmt.Sprint(err), "protocol version")
	check.Eventually(t, "a warning", func() bool { return strings.Contains(far.NodeInfo("n").Warning, "Upgrade") })
}

func TestAnAgentDocksNewLinkReplacesTheOneAtAnotherBroker(t *testing.T) {
	t.Parallel()
	brokers := testbed.NewCluster(t, 3)
	g, entry := mock.NewGate(), brokers[0]
	ad := entry.NewAgentDock("n")
	ad.Tools["wait"] = testbed.Gated(g, ad.Tools["echo"])
	l := dockAt(ad, brokers[1].URL)
	const moves = 3
	for i := range moves {
		call, old := entry.StartGatedCall(g), l
		l = dockAt(ad, brokers[(i+2)%3].URL)
		check.Receive(t, call).Fails(t, "OUTCOME_UNKNOWN")
		check.Receive(t, old.Ended)
		check.Receive(t, g.Cancelled)
	}
	check.Eventually(t, "a warning", func() bool { return strings.Contains(entry.NodeInfo("n").Warning, "share") })

	stream := entry.Listen(`{"resourcesListChanged":true}`)
	stream.Await(t, "acknowledged")
	check.Contains(t, entry.PostMCP(testbed.RPC("1", "resources/list", "{}")).Body, testbed.TaskViewURI)
	ad.Hello["ui_resources"] = []map[string]string{{"uri": "ui://agentdock/new", "mime_type": testbed.ViewMIMEType}}
	dockAt(ad, brokers[2].URL)
	stream.Await(t, "resources/list_changed")
	check.Equal(t, "runs", ad.Runs.Load(), moves)
}

func TestAnAgentDocksPlacesAreSharedByTheCallsOfAllBrokers(t *testing.T) {
	t.Parallel()
	brokers := testbed.NewCluster(t, 3, func(c *broker.Config) { c.Limits.NodeCalls = 2 })
	g := mock.NewGate()
	ad := brokers[0].NewAgentDock("n")
	ad.Tools["wait"] = testbed.Gated(g, ad.Tools["echo"])
	ad.Connect()
	ctx, cancel := context.WithCancel(t.Context())
	cancelled := testbed.Async(func() testbed.Response { return brokers[1].CallModern(ctx, "wait", `{"node_id":"n"}`) })
	check.Receive(t, g.Started)
	cancel()
	check.Receive(t, cancelled)
	check.Receive(t, g.Cancelled)

	waiting := brokers[2].StartGatedCall(g)
	ctx, leave := context.WithCancel(t.Context())
	left := testbed.Async(func() testbed.Response {
		return brokers[1].DoContext(ctx, http.MethodPost, "/mcp", testbed.ToolCall("2", "wait", `{"node_id":"n"}`))
	})
	check.Receive(t, g.Started)
	brokers[2].Call("echo", `{"node_id":"n"}`).Fails(t, "NODE_BUSY")
	brokers[2].NamedToken("another").Call("echo", `{"node_id":"n"}`).Text(t)
	leave()
	check.Receive(t, left)
	check.Eventually(t, "a free place", func() bool { return brokers[2].Call("echo", `{"node_id":"n"}`).Succeeded() })
	check.Receive(t, g.Cancelled)

	stopped := testbed.Async(func() bool { brokers[0].Stop(); return true })
	brokers[0].Log.Await(t, "stopping")
	g.Release()
	check.Contains(t, check.Receive(t, waiting).Text(t), "mark")
	check.Receive(t, stopped)
}

func TestAnAgentDocksCallEndsWithItsBrokerAndItsDownloadGoesOn(t *testing.T) {
	t.Parallel()
	for name, signal := range map[string]syscall.Signal{"killed": syscall.SIGKILL, "frozen": syscall.SIGSTOP} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			entry := testbed.NewCluster(t, 1, func(c *broker.Config) { c.Timing.PeerSilence = 3 * time.Second })[0]
			victim, address := testbed.NewMachine(t).Serve(fmt.Sprintf(
				"--listen 127.0.0.1:0 --public-url %s --database-url '%s' --sealing-key-file %s --peer-url https://%s",
				entry.URL, entry.Config.Cluster.DatabaseURL, entry.Config.Cluster.SealingKeyFile, freeAddress()))
			calls, reads := mock.NewGate(), mock.NewGate()
			ad := entry.NewAgentDock("n")
			ad.Tools["wait"] = testbed.Gated(calls, ad.Tools["echo"])
			var holding atomic.Bool
			ad.Operations["artifact.read"] = func(ctx context.Context, arguments string) any {
				if holding.Load() && must.Decode[struct{ Offset int }](arguments).Offset > 0 {
					return testbed.Gated(reads, ad.ReadFile)(ctx, arguments)
				}
				return ad.ReadFile(ctx, arguments)
			}
			l := dockAt(ad, "http://"+address)
			entry.AwaitOnline("n", true)
			file := entry.Publish("1000000")
			holding.Store(true)
			download, err := entry.Open(t.Context(), http.MethodGet, file.URL, "")
			must.Do(err)
			defer download.Body.Close()
			check.Receive(t, reads.Started)
			call := entry.StartGatedCall(calls)

			must.Do(victim.Signal(signal))
			check.Receive(t, call).Fails(t, "OUTCOME_UNKNOWN")
			entry.AwaitOnline("n", false)
			entry.Call("echo", `{"node_id":"n"}`).Fails(t, "NODE_OFFLINE")
			_ = l.Close() // a killed broker's is closed
			holding.Store(false)
			dockAt(ad, entry.URL)
			whole := string(must.Get(io.ReadAll(download.Body))) == string(ad.File(file.ID).Data)
			check.Equal(t, "the file arrived in the same response", whole, true)
			check.Equal(t, "runs", ad.Runs.Load(), 2)
		})
	}
}
