//go:build cluster

package cluster

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nexusd/nexusd/agentlink"
	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/platform/store/storetest"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

var (
	catalogSeed   = flag.Uint64("catalog-seed", 1, "the seed of TestEveryBrokerShowsTheSameTools")
	catalogRounds = flag.Int("catalog-rounds", 20, "its number of rounds")
)

func TestACodePairsOnceAndNamesStayUniqueAcrossBrokers(t *testing.T) {
	t.Parallel()
	parts := newFleetSetup(t).startThree(t)
	const codes = 10
	var refused atomic.Int32
	var tries sync.WaitGroup
	for i := range codes {
		code := parts[i%3].code(parts[0].owner.User())
		for _, p := range parts {
			tries.Go(func() {
				if _, err := p.pair(code, "pi"); fault.Is(err, fault.PairingCodeInvalid) {
					refused.Add(1)
				} else if err != nil {
					t.Error(err)
				}
			})
		}
	}
	tries.Wait()
	check.Equal(t, "refusals", refused.Load(), 2*codes)
	check.Equal(t, "nodes with names of their own", len(parts[0].Nodes()), codes)
	refused.Store(0)
	for i, p := range parts {
		node := p.Node(parts[0].Nodes()[i].ID)
		defer func() { check.Equal(t, "the nodes", p.view(), parts[0].view()) }()
		tries.Go(func() {
			if fault.Is(node.Apply(p.owner, fleet.Change{Name: new("z")}), fault.Conflict) {
				refused.Add(1)
			}
		})
	}
	tries.Wait()
	check.Equal(t, "refused renames", refused.Load(), 2)
}

// Each round, every node announces tools that clash at a random broker, while admins change things at others.
func TestEveryBrokerShowsTheSameTools(t *testing.T) {
	t.Parallel()
	setup := newFleetSetup(t)
	parts := setup.startThree(t)
	random := rand.New(rand.NewPCG(*catalogSeed, 0))
	pick := func(from ...string) string { return from[random.IntN(len(from))] }
	var ids []string
	for i, user := range []authz.User{parts[0].owner.User(), fleetMember} {
		for j, p := range parts {
			ids = append(ids, must.Get(p.pair(p.code(user), fmt.Sprint("n", i, j))))
		}
	}
	for round := range *catalogRounds {
		var steps []func()
		tools := []string{fmt.Sprint("t", round), fmt.Sprint("a_t", round), "old", "a.old"}
		for _, id := range ids {
			var manifest wire.Manifest
			for _, name := range []string{"a", "b"}[random.IntN(2):] {
				server := serverWith(name, pick("p", "q", "r"), pick("one", "one", "two"), tools[:random.IntN(5)]...)
				manifest.Servers = append(manifest.Servers, server)
			}
			node := parts[random.IntN(3)].Node(id)
			steps = append(steps, func() { must.Do(node.Announce(manifest)) })
		}
		for _, p := range parts {
			node, name, next, flag := p.Node(pick(ids...)), pick("old", "a_old", "x"), pick(tools[0], "x"), round%2 == 0
			change := []func() error{
				func() error { return node.Apply(p.owner, fleet.Change{Shared: &flag}) },
				func() error { return p.Curate(p.owner, name, false, catalog.Edit{Name: &next, Featured: &flag}) },
				func() error { return fleet.AcceptTool(p.owner, p.Nodes(), name, "") },
			}[random.IntN(3)]
			steps = append(steps, func() {
				expected := []fault.Code{fault.Conflict, fault.UnknownTool, fault.NotFound}
				if err := change(); err != nil && !slices.Contains(expected, fault.CodeOf(err)) {
					t.Error(err)
				}
			})
		}
		var running sync.WaitGroup
		for _, step := range steps {
			running.Go(step)
		}
		running.Wait()
		if round%5 == 4 {
			restarted := random.IntN(3)
			parts[restarted].stop()
			parts[restarted] = setup.start(t)
		}
		check.Eventually(t, fmt.Sprint("one view and one tool for each name in round ", round), func() bool {
			return parts[0].view() == parts[1].view() && parts[0].view() == parts[2].view() && !hasClash(parts[0])
		})
	}
}

// hasClash reports whether the member's list would have two tools under one name, or one listing means two.
func hasClash(p *fleetPart) bool {
	byName, byID := map[string]string{}, map[uint64]string{}
	for _, node := range p.NodesFor(fleetMember.ID) {
		for _, tool := range node.Offer().Tools {
			if other, known := byName[tool.Name]; known && other != tool.Identity && tool.Available() {
				return true
			}
			if other, known := byID[tool.ID]; known && other != tool.Name {
				return true
			}
			if byID[tool.ID] = tool.Name; tool.Available() {
				byName[tool.Name] = tool.Identity
			}
		}
	}
	return false
}

func TestALinkNeedsNoDatabase(t *testing.T) {
	t.Parallel()
	setup := newFleetSetup(t)
	relayed, relay := setup.throughRelay(t)
	first, cutOff := setup.start(t), relayed.start(t)
	known := manifestWith(serverWith("s", "p", "", "read"), serverWith("down", "q", "", "kept"))
	var ids []string
	for _, name := range []string{"same", "changed", "moved"} {
		id := must.Get(first.pair(first.code(first.owner.User()), name))
		must.Do(first.Node(id).Announce(known))
		ids = append(ids, id)
	}
	known.Servers[1] = wire.Server{Name: "down", Status: wire.ServerStarting}
	must.Do(first.Node(ids[0]).Announce(known))
	conn := storetest.Connect(t, setup.db.URL)
	writes := func() (count int) {
		const sql = "select count(*) from nexusd_changes, unnest(keys) k where position($1 in k) > 0"
		must.Do(conn.QueryRow(t.Context(), sql, []byte(ids[0])).Scan(&count))
		return count
	}
	before := writes()

	relay.Outage()
	must.Do(cutOff.Node(ids[0]).Announce(known))
	check.Eventually(t, "the outage shows", func() bool { return cutOff.cluster.Lag() > time.Second })
	must.Do(cutOff.Node(ids[0]).Announce(known))
	for _, id := range []string{ids[2], ids[1]} {
		must.Do(cutOff.Node(id).Announce(manifestWith(serverWith("s", "p", "", "write"))))
		must.Do(cutOff.Node(id).SetExpected(true))
	}
	cutOff.moved.Store(ids[2], true)
	must.Do(first.Node(ids[2]).Announce(manifestWith(serverWith("other", "r", "", "write"))))
	relay.Restore()

	tools := func(p *fleetPart) string {
		return fmt.Sprint(p.Node(ids[0]).Info().Tools, p.Node(ids[1]).Info().Tools, p.Node(ids[2]).Info().Tools)
	}
	check.Eventually(t, "the change is saved", func() bool {
		return first.Node(ids[1]).Expected() && tools(first) == tools(cutOff)
	})
	check.Equal(t, "the tools", tools(first), "[kept read] [s_write] [write]")
	check.Equal(t, "writes for the unchanged node", writes(), before)
}

func TestResultsDoNotWaitForAManifestToBeSaved(t *testing.T) {
	t.Parallel()
	var database string
	b := testbed.NewCluster(t, 1, func(c *broker.Config) { database = c.Cluster.DatabaseURL })[0]
	link := must.Get(b.OpenLink(b.Pair("n", b.URL).Token, 1, "t"))
	b.AwaitOnline("n", true)
	// With this lock the database answers reads, but finishes no commit.
	conn := storetest.Connect(t, database)
	must.Get(conn.Exec(t.Context(), "begin; select from nexusd_head for update"))

	called := b.CallAsync("t", `{"node_id":"n"}`)
	id := testbed.NextCall(link)
	// A link that waited 5 s for each of these would outlast Receive.
	for i := range 20 {
		manifest := manifestWith(serverWith("fake", "p", "", fmt.Sprint("t", i)))
		link.Send(wire.Frame{Kind: wire.KindManifest, Payload: mcp.Encode(manifest)})
	}
	link.Send(wire.Frame{Kind: wire.KindResult, ID: id, Payload: agentlink.Text("done")})
	check.Equal(t, "the result", check.Receive(t, called).Text(t), "done")
	check.Equal(t, "the tools so far", fmt.Sprint(b.NodeInfo("n").Tools), "[t]")
	must.Get(conn.Exec(t.Context(), "rollback"))
	check.Eventually(
		t,
		"the last manifest",
		func() bool { return slices.Equal(b.NodeInfo("n").Tools, []string{"t19"}) },
	)
}

func TestAChangeOfServersShowsWhereverTheNodeIsLinked(t *testing.T) {
	t.Parallel()
	parts := newFleetSetup(t).startThree(t)
	id := must.Get(parts[0].pair(parts[0].code(parts[0].owner.User()), "n"))
	for i := range 5 {
		tool := fmt.Sprint("t", i)
		must.Do(parts[0].Node(id).Reannounce(manifestWith(serverWith("s", "p", "", tool))))
		parts[1].Node(id).Reconfigured()
		check.Equal(t, "the tools on a third broker", fmt.Sprint(parts[2].Node(id).Info().Tools), "["+tool+"]")
	}
}

func TestAChangeOfANodeHoldsOnEveryBroker(t *testing.T) {
	t.Parallel()
	brokers := testbed.NewCluster(t, 2)
	linked, other := brokers[0], brokers[1]
	stream := other.Listen(`{"toolsListChanged":true}`)
	gate := mock.NewGate()
	linked.NewNode("n", testbed.WithTools(gate.Tool()))
	stream.Await(t, testbed.ToolsChanged)
	check.Equal(t, "the lists", other.ListTools(), linked.ListTools())

	other.ChangeNode("n", fleet.Change{AddTags: []string{"lab"}})
	tagged := linked.ScopedToken("lab", authz.ScopeSpec{Nodes: []string{"tag:lab"}})
	called := tagged.CallAsync("wait", `{"node_id":"n","mark":1}`)
	check.Receive(t, gate.Started)
	other.ChangeNode("n", fleet.Change{RemoveTags: []string{"lab"}})
	check.Equal(t, "the call that lost its node", check.Receive(t, called).Succeeded(), false)

	called = linked.StartGatedCall(gate)
	other.ChangeNode("n", fleet.Change{Enabled: new(false)})
	check.Receive(t, called).Fails(t, "the broker disconnected it")
	other.Manage(http.MethodDelete, "/v1/nodes/n", nil, nil)
	check.Contains(t, fmt.Sprint(linked.TryManage(http.MethodGet, "/v1/nodes/n", nil, nil)), "No node has")
}

func TestPromptsAreListedOnEveryBroker(t *testing.T) {
	t.Parallel()
	brokers := testbed.NewCluster(t, 2)
	brokers[0].NewFullNode(mock.StdioServer("s", "full"))
	for _, method := range []string{"prompts/list", "resources/list"} {
		list := func(b *testbed.Broker) string { return b.PostMCP(testbed.RPC("1", method, "{}")).Body }
		check.Contains(t, list(brokers[0]), `"name"`)
		check.Eventually(t, method+" on the other broker", func() bool { return list(brokers[1]) == list(brokers[0]) })
	}
}

// BenchmarkFirstLinks has 1,000 nodes get a code, pair and announce their tools, all at once, through three brokers.
func BenchmarkFirstLinks(b *testing.B) {
	const nodes = 1_000
	for range b.N {
		parts := newFleetSetup(b).startThree(b)
		var longest atomic.Int64
		var linking sync.WaitGroup
		timed := func(step func()) {
			began := time.Now()
			step()
			longest.Store(max(longest.Load(), int64(time.Since(began))))
		}
		for i := range nodes {
			linking.Go(func() {
				var code, id string
				timed(func() { code = parts[i%3].code(parts[0].owner.User()) })
				timed(func() { id = must.Get(parts[(i+1)%3].pair(code, "node")) })
				node := parts[(i+2)%3].Node(id)
				tools := strings.Fields("a b c d e f g h i j")
				must.Do(node.SetExpected(true))
				must.Do(node.Announce(manifestWith(serverWith("s", fmt.Sprint("p", i%50), "", tools...))))
			})
		}
		linking.Wait()
		for _, p := range parts {
			for slices.ContainsFunc(p.Nodes(), func(n *fleet.Node) bool { return !n.HasLinked() }) {
				time.Sleep(10 * time.Millisecond)
			}
		}
		b.ReportMetric(time.Duration(longest.Load()).Seconds(), "longest-s")
	}
}
