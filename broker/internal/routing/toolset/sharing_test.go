package toolset_test

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/routing/toolset"
	"github.com/nexusd/nexusd/broker/internal/service/fleettools"
	"github.com/nexusd/nexusd/broker/internal/testbed/inmemory"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/internal/mcp"
)

func one[T any](random *rand.Rand, all ...T) T { return all[random.IntN(len(all))] }

// team is a broker with few choices of each right, so that many callers differ in only one.
type team struct {
	*inmemory.Broker
	random  *rand.Rand
	users   []authz.User
	shared  []*fleet.Node
	plugins []*toolset.PluginTool
}

func newTeam(t *testing.T) *team {
	b := &team{Broker: inmemory.New(t), random: rand.New(rand.NewPCG(2, 5))}
	b.users = []authz.User{b.Credentials.Local().User(), b.AddMember("ada"), b.AddMember("bob")}
	b.AddNodeFor(b.users[1], "pi", "read_log", "read_own") // so Ada must call the shared pi by its id
	for _, tools := range [][]string{{"pi", "read_log", "wipe"}, {"nas", "read_log", "read_mail"}} {
		node, _ := b.AddNode(tools[0], tools[1:]...)
		must.Do(node.Apply(b.Credentials.Local(), fleet.Change{AddTags: []string{"lab"}}))
		b.shared = append(b.shared, node)
	}
	for i := 1; i < len(b.users); i++ {
		b.users[i].Reach = authz.Reach{AllNodes: true}
		b.Credentials.SetUser(b.users[i])
	}
	b.setPlugin("note", false)
	return b
}

func (b *team) setPlugin(name string, perUser bool) {
	b.plugins = []*toolset.PluginTool{{
		Name: name, Definition: mcp.Object{{Name: "name", Value: mcp.Quote(name)}},
		Access: func(caller *authn.Principal) authz.Level {
			return caller.Scope().ForPlugin(perUser).PluginAccess("notes", name)
		},
	}}
	b.Tools.SetPlugins(b.plugins, nil)
}

func (b *team) spec() authz.ScopeSpec {
	return authz.ScopeSpec{
		Nodes:       one(b.random, nil, []string{"tag:lab"}, []string{"tag:lab"}, []string{b.shared[0].ID}),
		Tools:       one(b.random, nil, nil, []string{"read_*"}, []string{"!wipe"}, []string{"!fleet_call"}),
		Permissions: one(b.random, nil, []string{"notes.read"}),
		ReadOnly:    b.random.IntN(4) == 0,
	}
}

// changes has one of each kind that can reach a list.
func (b *team) changes() []func() {
	owner, flip := b.Credentials.Local(), func() *bool { return new(b.random.IntN(2) == 0) }
	text := func() *string { return new(fmt.Sprint("text", b.random.IntN(1e6))) }
	edit := func(change fleet.Change) { must.Do(b.shared[1].Apply(owner, change)) }
	curate := func(name string, edit catalog.Edit) { must.Do(b.Tools.Curate(owner, name, edit)) }
	ofNode := func() string { return one(b.random, b.shared[0].Offer().Tools...).Name }
	return []func(){
		func() { edit(fleet.Change{Name: text()}) },
		func() { edit(fleet.Change{RemoveTags: []string{"lab"}}) },
		func() { curate(ofNode(), catalog.Edit{Name: text()}) },
		func() { edit(fleet.Change{Enabled: new(false)}) },
		func() { curate(toolset.SearchTool, catalog.Edit{Description: text()}) },
		func() { edit(fleet.Change{Enabled: new(true), Shared: new(false)}) },
		func() { b.setPlugin("read_mail", *flip()) },
		func() { edit(fleet.Change{Shared: new(true), AddTags: []string{"lab"}}) },
		func() { curate(ofNode(), catalog.Edit{Description: text(), Featured: flip(), Hidden: flip()}) },
		func() { b.setPlugin("note", *flip()) },
		func() { curate("note", catalog.Edit{Featured: new(true), Hidden: flip()}) },
		func() {
			b.users[2].Role = one(b.random, authz.Admin, authz.Member)
			b.users[2].Reach = authz.Reach{ScopeSpec: b.spec(), AllNodes: *flip(), ToolsSetAt: time.Now()}
			b.Credentials.SetUser(b.users[2])
		},
	}
}

// shown is all that a caller learns from a registry.
func (b *team) shown(registry *toolset.Registry, caller *authn.Principal) string {
	var text strings.Builder
	tools := registry.For(caller)
	for _, endpoint := range []toolset.Endpoint{{}, {Compact: true}, {Node: b.shared[0], Server: "app"}} {
		fmt.Fprintf(&text, "%s\n%s\n", tools.List(endpoint).Tools, tools.Describe(endpoint).Instructions)
	}
	for _, nodes := range [][]*fleet.Node{b.shared[1:], nil} {
		found, _ := tools.Search(toolset.Query{Text: "read a note or wipe", Nodes: nodes, Limit: 10})
		for _, variant := range found {
			fmt.Fprintf(&text, "%s %s %s\n", variant.Name, variant.Definition.JSON(), &variant.Providers)
		}
	}
	for _, entry := range registry.Entries(caller) {
		fmt.Fprintln(&text, entry.Name, entry.Curation, len(entry.Nodes), tools.Explain(entry.Name, "", nil))
	}
	return text.String()
}

// Each caller is compared with a registry that nobody else has used.
func TestOtherCallersChangeNothingThatACallerIsShown(t *testing.T) {
	b := newTeam(t)
	var tokens []*authn.Principal
	for _, user := range b.users {
		tokens = append(tokens, b.TokenFor(user, authz.ScopeSpec{}))
	}
	start, shares := time.Now(), 0
	for step, change := range append(b.changes(), b.changes()...) {
		change()
		callers := append([]*authn.Principal{}, tokens...)
		for range 2 {
			spec := b.spec()
			for _, user := range b.users {
				for _, scope := range []authz.Scope{spec.Scope(), b.spec().Scope()} {
					scope.NamesAsOf = one(b.random, start, time.Now())
					callers = append(callers, authn.NewPrincipal(t.Context(), authn.MCPToken, authn.NewID("t"), "token",
						scope.Within(user, b.random.IntN(4) == 0)))
				}
			}
		}
		lists := map[*toolset.List]bool{}
		for _, caller := range callers {
			alone := toolset.New(toolset.Options{Fleet: b.Fleet, MaxListed: 100, Builtins: fleettools.Definitions})
			alone.SetPlugins(b.plugins, nil)
			if got, want := b.shown(b.Tools, caller), b.shown(alone, caller); got != want {
				t.Fatalf("step %d, %+v: got\n%s\nbut alone\n%s", step, caller.Scope(), got, want)
			}
			lists[b.Tools.For(caller).List(toolset.Endpoint{})] = true
		}
		shares += len(callers) - len(lists)
	}
	if shares < 50 {
		t.Errorf("only %d callers shared a list", shares)
	}
}
