package call_test

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/routing/call"
	"github.com/nexusd/nexusd/broker/internal/routing/directory"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/inmemory"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

const declaresAll = `{"prompts":{},"resources":{}}`

type answerFunc = func(context.Context, wire.Call) (mcp.Raw, error)

func addServer(b *inmemory.Broker, name, capabilities string, answer answerFunc) *inmemory.Link {
	node, link := b.AddNode(name)
	link.Answer = answer
	must.Do(node.Announce(wire.Manifest{Servers: []wire.Server{
		{Name: "app", Status: wire.ServerReady, Capabilities: mcp.Raw(capabilities), Tools: []mcp.Raw{}},
	}}))
	return link
}

func always(result string) answerFunc {
	return func(context.Context, wire.Call) (mcp.Raw, error) { return mcp.Raw(result), nil }
}

// listAll follows a list to its end, and returns its entries and each page's _meta.
func listAll(t *testing.T, b *inmemory.Broker, method string) (entries, metas []string) {
	caller := b.Token(authz.ScopeSpec{})
	for request := (call.Request{Method: method}); ; {
		result := must.Get(b.Call(t.Context(), caller, request))
		for _, entry := range result.Array(directory.Member(method)) {
			entries = append(entries, string(entry))
		}
		metas = append(metas, string(result.Get("_meta")))
		if result.Get("nextCursor") == nil {
			return entries, metas
		}
		request.Extra = mcp.Object{{Name: "cursor", Value: result.Get("nextCursor")}}.JSON()
		if _, err := b.Call(t.Context(), b.Credentials.Local(), request); err == nil {
			t.Fatal("another credential could use the cursor")
		}
	}
}

func TestABadServerOrEntrySpoilsOnlyItself(t *testing.T) {
	b := inmemory.New(t)
	addServer(b, "sloppy", declaresAll, always(`{"nextCursor":"again","resources":[7,{"name":"no URI"},
		{"uri":"a://1","name":null,"size":-1,"annotations":{"priority":2},"icons":[{}],"own":1e400},{"uri":"a://1"}],
		"prompts":[{"name":"ok","arguments":[{"name":"x","required":null}]},{"name":"bad","arguments":[1]}]}`))
	addServer(b, "garbled", declaresAll, always(`[]`))
	addServer(b, "huge", declaresAll, always(`{"resources":[],"prompts":[],"x":"`+strings.Repeat("x", 8<<20)+`"}`))
	addServer(b, "panics", declaresAll, func(context.Context, wire.Call) (mcp.Raw, error) { panic("test") })
	for name, code := range map[string]int{"refuses": mcp.CodeInternal, "has no method": mcp.CodeMethodNotFound} {
		addServer(b, name, declaresAll, func(context.Context, wire.Call) (mcp.Raw, error) {
			return nil, mcp.Errorf(code, "no")
		})
	}
	undeclared := addServer(b, "undeclared", `{"tools":{}}`, nil)

	resources, metas := listAll(t, b, mcp.ListResources)
	check.Equal(t, "resources", len(resources), 1)
	check.Contains(t, resources[0], `/app/a://1","own":1e400,"name":"a://1","description":"(on sloppy/app)"}`)
	check.Contains(t, metas[0], `"count":5`, "sloppy", "garbled", "huge", "panics", "refuses")
	prompts, _ := listAll(t, b, mcp.ListPrompts)
	check.Equal(t, "prompts", len(prompts), 1)
	check.Contains(t, prompts[0], `"name":"app.ok"`, `{"name":"x"}`)
	check.Equal(t, "requests to a server that declared nothing", undeclared.Calls.Load(), 0)
}

// paged answers with so many pages of one large entry each.
func paged(pages, size int) answerFunc {
	return func(_ context.Context, sent wire.Call) (mcp.Raw, error) {
		at, _ := strconv.Atoi(mcp.AsObject(sent.Extra).Text("cursor"))
		entry := map[string]string{
			"uri": fmt.Sprint("a://", at), "name": fmt.Sprint(at), "x": strings.Repeat("x", size),
		}
		page := map[string]any{directory.Member(sent.Method): []any{entry}}
		if at+1 != pages {
			page["nextCursor"] = fmt.Sprint(at + 1)
		}
		return mcp.Encode(page), nil
	}
}

func TestLongListsArePagedInAStableOrder(t *testing.T) {
	b := inmemory.New(t)
	addServer(b, "long", `{"resources":{}}`, paged(450, 0))
	for i := range 3 {
		addServer(b, fmt.Sprint("large", i), declaresAll, paged(4+i, 150<<10))
	}
	first, metas := listAll(t, b, mcp.ListResources)
	again, _ := listAll(t, b, mcp.ListResources)
	check.Equal(t, "the same order", slices.Equal(first, again), true)
	check.Equal(t, "resources", len(slices.Compact(slices.Sorted(slices.Values(first)))), 450+4+5+6)
	check.Equal(t, "each once, in several pages", len(first) == 465 && len(metas) > 2, true)
	check.Equal(t, "problems", strings.Join(metas, ""), "")

	node, link := b.AddNode("another program")
	link.Answer = paged(6, 150<<10)
	must.Do(node.Announce(wire.Manifest{Servers: []wire.Server{{Name: "z", Capabilities: mcp.Raw(declaresAll)}}}))
	prompts, metas := listAll(t, b, mcp.ListPrompts)
	check.Equal(t, "prompts and pages", fmt.Sprint(len(prompts), len(metas)), "12 2")
}

func TestAnEndlessListIsCutAndReported(t *testing.T) {
	b := inmemory.New(t)
	addServer(b, "endless", declaresAll, paged(-1, 0))
	addServer(b, "short", declaresAll, paged(1, 0))
	for _, method := range []string{mcp.ListResources, mcp.ListPrompts} {
		entries, metas := listAll(t, b, method)
		check.Contains(t, strings.Join(entries, ""), "short")
		check.Contains(t, strings.Join(metas, ""), `"node":"endless"`, "too long")
	}
}

func TestALargeFleetIsAskedOnceForAllClients(t *testing.T) {
	const nodes = 600
	b := inmemory.New(t)
	var lists, streams atomic.Int64
	for i := range nodes {
		addServer(b, fmt.Sprint("n", i), declaresAll, func(ctx context.Context, sent wire.Call) (mcp.Raw, error) {
			if sent.Method == mcp.Listen {
				streams.Add(1)
				<-ctx.Done()
				return nil, ctx.Err()
			}
			lists.Add(1)
			return paged(1, 0)(ctx, sent)
		})
	}
	for range 3 {
		prompts, _ := listAll(t, b, mcp.ListPrompts)
		resources, pages := listAll(t, b, mcp.ListResources)
		check.Equal(t, "prompts, resources and pages", fmt.Sprint(len(prompts), len(resources), len(pages)), "1 600 2")
		defer b.Directory.Follow(func(directory.Server, string) {})()
	}
	check.Eventually(t, "the streams", func() bool { return streams.Load() >= nodes })
	check.Equal(t, "lists and streams", fmt.Sprint(lists.Load(), streams.Load()), fmt.Sprint(2*nodes, nodes))
}

func TestSlowServersDelayNoOtherAndAreAnnouncedLater(t *testing.T) {
	const slow = 300 // more than are asked at a time
	b := inmemory.New(t)
	var release chan struct{}
	for i := range slow + 20 {
		addServer(b, fmt.Sprint("n", i), declaresAll, func(ctx context.Context, sent wire.Call) (mcp.Raw, error) {
			if i < slow {
				<-release
			}
			return paged(1, 0)(ctx, sent)
		})
	}
	synctest.Test(t, func(t *testing.T) {
		release = make(chan struct{})
		all := directory.New(b.Fleet, b.Log)
		defer all.Close()
		known := func() (count int) {
			for _, listing := range all.Lists(t.Context(), mcp.ListPrompts, all.Servers()) {
				check.Equal(t, "a problem is reported", listing.Problem != nil, !listing.Known)
				count += len(listing.Entries)
			}
			return count
		}
		var announced atomic.Int64
		defer all.Follow(func(directory.Server, string) { announced.Add(1) })()
		check.Equal(t, "in time", known(), 20)
		close(release)
		synctest.Wait()
		check.Equal(t, "announced", announced.Load(), slow)
		check.Equal(t, "later", known(), slow+20)
	})
}
