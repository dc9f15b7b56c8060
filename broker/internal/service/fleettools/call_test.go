package fleettools_test

import (
	"cmp"
	"context"
	"testing"

	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/routing/call"
	"github.com/nexusd/nexusd/broker/internal/routing/toolset"
	"github.com/nexusd/nexusd/broker/internal/testbed/inmemory"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

func TestSelectorsDecideTheRows(t *testing.T) {
	b := inmemory.New(t)
	a, _ := b.AddNode("a", "read")
	bare, _ := b.AddNode("bare")
	b.AddNode("hidden", "read")
	caller := b.Token(authz.ScopeSpec{Nodes: []string{a.ID, bare.ID}})
	for nodes, want := range map[string]string{
		`"*"`:                   "a ok;",
		`["A"," a ","*"]`:       "a ok;",
		`["bare","*"]`:          "a ok;bare NOT_FOUND;",
		`["hidden","missing"]`:  "hidden UNKNOWN_NODE;missing UNKNOWN_NODE;",
		`["a","tag:x","TAG:X"]`: "a ok;tag:x NOT_FOUND;",
	} {
		arguments := mcp.Raw(`{"tool":"read","nodes":` + nodes + `}`)
		result, err := b.Call(t.Context(), caller, call.Request{Tool: toolset.CallTool, Arguments: arguments})
		got := ""
		for _, raw := range result.Object("structuredContent").Array("results") {
			row := mcp.AsObject(raw)
			outcome := cmp.Or(row.Object("error").Text("code"), row.Text("status"))
			got += cmp.Or(row.Text("name"), row.Text("node_id")) + " " + outcome + ";"
		}
		if got != want {
			t.Errorf("%s: got %q and %v, want %q", nodes, got, err, want)
		}
	}
}

func TestAHandleServesOnlyItsCredential(t *testing.T) {
	b := inmemory.New(t)
	_, link := b.AddNode("a", "read")
	release := make(chan struct{})
	link.Answer = func(context.Context, wire.Call) (mcp.Raw, error) {
		<-release
		return mcp.Raw("{}"), nil
	}
	owner := b.Token(authz.ScopeSpec{})
	arguments := mcp.Raw(`{"tool":"read","nodes":"a","wait_seconds":0}`)
	started, _ := b.Call(t.Context(), owner, call.Request{Tool: toolset.CallTool, Arguments: arguments})
	close(release)
	handle := started.Object("structuredContent").Text("handle")
	await := call.Request{Tool: toolset.ResultTool, Arguments: mcp.Encode(map[string]string{"handle": handle})}
	if _, err := b.Call(t.Context(), b.Token(authz.ScopeSpec{}), await); !fault.Is(err, fault.NotFound) {
		t.Errorf("another credential got %v", err)
	}
	if result, err := b.Call(t.Context(), owner, await); !result.Object("structuredContent").Flag("done") {
		t.Errorf("its own got %s and %v", result.JSON(), err)
	}
}
