package toolset_test

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/routing/call"
	"github.com/nexusd/nexusd/broker/internal/routing/toolset"
	"github.com/nexusd/nexusd/broker/internal/testbed/inmemory"
	"github.com/nexusd/nexusd/internal/mcp"
)

func some(random *rand.Rand, all ...string) []string {
	return slices.DeleteFunc(slices.Clone(all), func(string) bool { return random.IntN(2) == 0 })
}

func TestACallerSeesExactlyWhatItCanCall(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 5))
	names := []string{"read_log", "read_mail", "wipe", "restart"}
	b := inmemory.New(t)
	var ids []string
	for i := range 4 {
		node, _ := b.AddNode(fmt.Sprint("host", i), some(random, names...)...)
		ids = append(ids, node.ID)
	}
	for i := range 200 {
		spec := authz.ScopeSpec{
			Nodes: some(random, ids...), Tools: some(random, "read_*", "wipe", "!read_mail"),
			ReadOnly: random.IntN(4) == 0,
		}
		caller := authn.NewPrincipal(t.Context(), authn.MCPToken, fmt.Sprint(i), "token", spec.Scope())
		tools := b.Tools.For(caller)
		listed := map[string][]*fleet.Node{}
		found, _ := tools.Search(toolset.Query{Limit: 100})
		for _, variant := range found {
			listed[variant.Name] = variant.First
		}
		for _, name := range names {
			quoted := mcp.Quote(name)
			if inList := bytes.Contains(tools.List(toolset.Endpoint{}).Tools, quoted); inList != (listed[name] != nil) {
				t.Fatalf("%+v: %s is in the list: %t", spec, name, inList)
			}
			for _, node := range b.Fleet.Nodes() {
				want := slices.Contains(listed[name], node)
				server := toolset.Endpoint{Node: node, Server: "app"}
				_, atServer := b.Call(t.Context(), caller, call.Request{Tool: name, Endpoint: server})
				_, atFleet := b.Call(t.Context(), caller, call.Request{Tool: name, Node: node})
				if (atFleet == nil) != want || (atServer == nil) != want ||
					bytes.Contains(tools.List(server).Tools, quoted) != want {
					t.Fatalf("%+v: %s is listed: %t, but got %v and %v", spec, name, want, atFleet, atServer)
				}
				for _, other := range b.Fleet.Nodes() {
					if !want && !tools.Sees(other) && strings.Contains(atFleet.Error(), other.Record().Name) {
						t.Fatalf("%+v: the refusal names a hidden node: %v", spec, atFleet)
					}
				}
			}
		}
	}
}

func TestTheListIsCachedUntilSomethingChanges(t *testing.T) {
	b := inmemory.New(t)
	caller := b.Token(authz.ScopeSpec{})
	list := func() *toolset.List { return b.Tools.For(caller).List(toolset.Endpoint{}) }
	hidden := &toolset.PluginTool{Name: "WIPE", Access: func(*authn.Principal) authz.Level { return authz.NoAccess }}
	for _, step := range []struct {
		change func()
		listed bool
	}{
		{func() { b.AddNode("pi", "wipe") }, true},
		{func() { b.Tools.SetPlugins([]*toolset.PluginTool{hidden}, nil) }, false},
		{func() { b.Tools.SetPlugins(nil, nil) }, true},
	} {
		before := list()
		if list() != before {
			t.Error("the list was merged again")
		}
		step.change()
		after := list()
		if after.Digest == before.Digest || bytes.Contains(after.Tools, []byte(`"wipe"`)) != step.listed {
			t.Errorf("want wipe listed: %t, got %s", step.listed, after.Tools)
		}
	}
}

// Each change in a fleet has the lists merged again.
func TestMergingAllocatesNothingForAToolThatItHasSeen(t *testing.T) {
	const moreNodes = 10
	var names []string
	for i := range 50 {
		names = append(names, fmt.Sprint("tool", i))
	}
	b := inmemory.New(t)
	addAndMerge := func(prefix string, count int) (allocations float64) {
		for i := range count {
			b.AddNode(fmt.Sprint(prefix, i), names...)
		}
		return testing.AllocsPerRun(5, func() {
			b.Tools.SetPlugins(nil, nil) // or else the last run's list would be shared
			caller := authn.NewPrincipal(t.Context(), authn.MCPToken, "id", "token", authz.FullScope())
			b.Tools.For(caller).List(toolset.Endpoint{})
		})
	}
	before := addAndMerge("first", 20) // as many as a list of providers names
	if added := addAndMerge("more", moreNodes) - before; added > float64(moreNodes*len(names)/2) {
		t.Errorf("%d more nodes cost %v allocations", moreNodes, added)
	}
}

func TestAMembersListOutlastsOthersTokensAndNodes(t *testing.T) {
	b := inmemory.New(t)
	ada, bob := b.AddMember("ada"), b.AddMember("bob")
	b.AddNodeFor(ada, "pi", "read")
	listOf := func(caller *authn.Principal) *toolset.List { return b.Tools.For(caller).List(toolset.Endpoint{}) }
	adas, admins := b.TokenFor(ada, authz.ScopeSpec{}), b.Token(authz.ScopeSpec{})
	before := []*toolset.List{listOf(adas), listOf(admins)}
	b.AddNodeFor(bob, "pi", "read")
	for range 150 {
		listOf(b.TokenFor(bob, authz.ScopeSpec{}))
	}
	if !slices.Equal(before, []*toolset.List{listOf(adas), listOf(admins)}) {
		t.Error("a list was merged again")
	}
}

func TestCallersShareAListOnlyWhileTheirRightsComeToTheSame(t *testing.T) {
	b := inmemory.New(t)
	b.AddNode("pi", "read", "wipe")
	ada := b.AddMember("ada")
	ada.Reach.AllNodes = true
	b.Credentials.SetUser(ada)
	listOf := func(caller *authn.Principal) *toolset.List { return b.Tools.For(caller).List(toolset.Endpoint{}) }
	admins, adas := b.Token(authz.ScopeSpec{}), b.TokenFor(ada, authz.ScopeSpec{Tools: []string{"read", "w*"}})
	if listOf(admins) != listOf(adas) {
		t.Error("the same list was merged twice")
	}
	// Ada's is the first, and neither it nor the search is made until she has lost a tool.
	b.AddNode("nas", "read")
	b.Tools.For(adas).Providers("read")
	ada.Reach.Tools = []string{"read"}
	b.Credentials.SetUser(ada)
	for caller, want := range map[*authn.Principal]bool{admins: true, adas: false} {
		found, _ := b.Tools.For(caller).Search(toolset.Query{Text: "wipe", Limit: 1})
		if listed := bytes.Contains(listOf(caller).Tools, []byte(`"wipe"`)); listed != want || len(found) > 0 != want {
			t.Errorf("%s: wipe is listed: %t, and found: %v", caller.User().Name, listed, found)
		}
	}
}
