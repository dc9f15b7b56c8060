package call_test

import (
	"fmt"
	"testing"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/routing/call"
	"github.com/nexusd/nexusd/broker/internal/routing/toolset"
	"github.com/nexusd/nexusd/broker/internal/testbed/inmemory"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/internal/mcp"
)

func BenchmarkQuickCall(b *testing.B) {
	s := newSetup(b)
	caller := s.Token(authz.ScopeSpec{})
	b.ReportAllocs()
	for b.Loop() {
		if _, err := s.Call(b.Context(), caller, s.requests["node"]); err != nil {
			b.Fatal(err)
		}
	}
}

// BenchmarkAmongMembers has members take turns. Each has 10 nodes with the same 20 tools.
func BenchmarkAmongMembers(b *testing.B) {
	var tools []string
	for i := range 20 {
		tools = append(tools, fmt.Sprint("tool", i))
	}
	onAll := call.Request{Tool: toolset.CallTool, Arguments: mcp.Raw(`{"tool":"tool1","nodes":"*"}`)}
	for _, members := range []int{2, 200} {
		broker := inmemory.New(b)
		var callers []*authn.Principal
		for i := range members {
			user := broker.AddMember(fmt.Sprint("member", i))
			for n := range 10 {
				broker.AddNodeFor(user, fmt.Sprint("node", n), tools...)
			}
			callers = append(callers, broker.TokenFor(user, authz.ScopeSpec{}))
		}
		inTurn := func(name string, ask func(*authn.Principal)) {
			b.Run(fmt.Sprint(name, "/", members), func(b *testing.B) {
				for _, caller := range callers {
					ask(caller)
				}
				for i := 0; b.Loop(); i++ {
					ask(callers[i%members])
				}
			})
		}
		inTurn("list", func(caller *authn.Principal) { broker.Tools.For(caller).List(toolset.Endpoint{}) })
		inTurn("fleet_call", func(caller *authn.Principal) { must.Get(broker.Call(b.Context(), caller, onAll)) })
	}
}
