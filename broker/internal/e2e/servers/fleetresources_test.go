package servers

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/nexusd/nexusd/agentlink/mcpconfig"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

const (
	fileURI = "file:///notes.txt"
	webURI  = "https://library.example/report"
	pageURI = "ui://library/page"

	promptsChanged   = "notifications/prompts/list_changed"
	resourcesChanged = "notifications/resources/list_changed"
)

var bothEras = []string{mock.ModernRevision, mock.LegacyRevision}

// library is an official server whose resources and prompts have the same names wherever it runs, and whose answers
// say who gave them.
type library struct {
	*sdk.Server
	who    string
	config mcpconfig.Server
}

func newLibrary(t *testing.T, program, who, era string) *library {
	l := &library{who: who}
	l.Server = sdk.NewServer(&sdk.Implementation{Name: program, Version: "1"}, &sdk.ServerOptions{
		PageSize:           2,
		SubscribeHandler:   func(context.Context, *sdk.SubscribeRequest) error { return nil },
		UnsubscribeHandler: func(context.Context, *sdk.UnsubscribeRequest) error { return nil },
		CompletionHandler: func(_ context.Context, r *sdk.CompleteRequest) (*sdk.CompleteResult, error) {
			value := fmt.Sprint(who, " ", r.Params.Ref.Name, r.Params.Ref.URI, " ", r.Params.Argument.Name)
			return &sdk.CompleteResult{Completion: sdk.CompletionResultDetails{Values: []string{value}}}, nil
		},
	})
	for _, uri := range []string{fileURI, webURI, pageURI} {
		l.AddResource(&sdk.Resource{Name: uri, URI: uri}, l.read)
	}
	l.AddResourceTemplate(&sdk.ResourceTemplate{Name: "any", URITemplate: "file:///{+path}"}, l.read)
	l.addPrompt("review", "topic")
	l.AddTool(&sdk.Tool{
		Name: "link", InputSchema: json.RawMessage(`{"type":"object"}`),
		Annotations: &sdk.ToolAnnotations{ReadOnlyHint: true},
		Meta:        sdk.Meta{"ui": map[string]any{"resourceUri": pageURI}},
	}, func(_ context.Context, r *sdk.CallToolRequest) (*sdk.CallToolResult, error) {
		uri := must.Decode[map[string]string](string(r.Params.Arguments))["to"]
		return &sdk.CallToolResult{Content: []sdk.Content{
			&sdk.ResourceLink{Name: "link", URI: uri},
			&sdk.EmbeddedResource{Resource: &sdk.ResourceContents{URI: "file:///embedded", Text: "inside"}},
		}}, nil
	})
	l.AddTool(&sdk.Tool{Name: "other", InputSchema: json.RawMessage(`{"type":"object"}`)},
		func(context.Context, *sdk.CallToolRequest) (*sdk.CallToolResult, error) {
			return mock.TextResult(who), nil
		})
	listener := httptest.NewServer(sdk.NewStreamableHTTPHandler(func(*http.Request) *sdk.Server { return l.Server },
		&sdk.StreamableHTTPOptions{Stateless: era == mock.ModernRevision}))
	t.Cleanup(func() {
		for session := range l.Sessions() {
			_ = session.Close()
		}
		listener.Close()
	})
	l.config = mcpconfig.Server{Name: "s", URL: listener.URL}
	return l
}

func (l *library) read(_ context.Context, r *sdk.ReadResourceRequest) (*sdk.ReadResourceResult, error) {
	contents := &sdk.ResourceContents{URI: r.Params.URI, Text: l.who + " " + r.Params.URI}
	return &sdk.ReadResourceResult{Contents: []*sdk.ResourceContents{contents}}, nil
}

func (l *library) addPrompt(name string, required ...string) {
	prompt := &sdk.Prompt{Name: name}
	for _, argument := range required {
		prompt.Arguments = append(prompt.Arguments, &sdk.PromptArgument{Name: argument, Required: true})
	}
	l.AddPrompt(prompt, func(_ context.Context, r *sdk.GetPromptRequest) (*sdk.GetPromptResult, error) {
		return &sdk.GetPromptResult{Messages: []*sdk.PromptMessage{
			{Role: "user", Content: &sdk.TextContent{Text: fmt.Sprint(l.who, " ", name, " ", r.Params.Arguments)}},
			{Role: "user", Content: &sdk.ResourceLink{Name: "link", URI: fileURI}},
		}}, nil
	})
}

// attach starts a node with these servers, and waits until they are ready.
func attach(b *testbed.Broker, name string, servers ...mcpconfig.Server) *testbed.Node {
	n := b.NewNode(name, testbed.WithServers(servers...))
	check.Eventually(b.T, "the servers of "+name, func() bool {
		return strings.Count(must.Encode(b.NodeInfo(name).Servers), `"status":"ready"`) >= len(servers)
	})
	return n
}

// libraries is a broker with one program on two nodes: "a" speaks the modern era and "b" the legacy one.
type libraries struct {
	*testbed.Broker
	servers map[string]*library
	nodes   map[string]*testbed.Node
}

func newLibraries(t *testing.T) libraries {
	t.Parallel()
	f := libraries{servers: map[string]*library{}, nodes: map[string]*testbed.Node{}}
	f.Broker = testbed.NewBroker(t)
	for i, name := range []string{"a", "b"} {
		f.servers[name] = newLibrary(t, "library", name, bothEras[i])
		f.nodes[name] = attach(f.Broker, name, f.servers[name].config)
	}
	return f
}

func (f libraries) uri(node, original string) string {
	return "nexusd://" + f.NodeInfo(node).ID + "/s/" + original
}

func (f libraries) update(node string) {
	must.Do(f.servers[node].ResourceUpdated(f.T.Context(), &sdk.ResourceUpdatedNotificationParams{URI: fileURI}))
}

func request(c testbed.Client, method string, params map[string]any) string {
	return c.PostMCP(testbed.RPC("1", method, must.Encode(params))).Body
}

func readRaw(c testbed.Client, uri string) string {
	return request(c, "resources/read", map[string]any{"uri": uri})
}

// readText also checks that the contents have the URI that was asked for.
func readText(t *testing.T, session *sdk.ClientSession, uri string) string {
	t.Helper()
	contents := must.Get(session.ReadResource(t.Context(), &sdk.ReadResourceParams{URI: uri})).Contents[0]
	check.Equal(t, "the contents' URI", contents.URI, uri)
	return contents.Text
}

// callLink returns the link and the embedded resource's URI. node is empty at a server's endpoint.
func callLink(t *testing.T, session *sdk.ClientSession, node, to string) (link *sdk.ResourceLink, embedded string) {
	arguments := map[string]string{"to": to}
	if node != "" {
		arguments["node_id"] = node
	}
	content := must.Get(session.CallTool(t.Context(), &sdk.CallToolParams{Name: "link", Arguments: arguments})).Content
	return content[0].(*sdk.ResourceLink), content[1].(*sdk.EmbeddedResource).Resource.URI
}

func TestResourcesOfTheSameURIAreListedAndReadApart(t *testing.T) {
	f := newLibraries(t)
	for _, era := range bothEras {
		session := f.SDKSession(era, nil)
		var listed, templates []string
		for resource, err := range session.Resources(t.Context(), nil) {
			must.Do(err)
			listed = append(listed, resource.URI+" "+resource.Description)
		}
		for template, err := range session.ResourceTemplates(t.Context(), nil) {
			must.Do(err)
			templates = append(templates, template.URITemplate)
		}
		check.Equal(t, "resources and templates", fmt.Sprint(len(listed), len(templates)), "6 2")
		for node := range f.nodes {
			for _, original := range []string{fileURI, webURI, pageURI} {
				check.Contains(t, strings.Join(listed, "\n"), f.uri(node, original)+" (on "+node+"/s)")
				check.Equal(t, "read", readText(t, session, f.uri(node, original)), node+" "+original)
			}
			template := f.uri(node, "file:///{+path}")
			check.Equal(t, "the template is listed", slices.Contains(templates, template), true)
			check.Equal(t, "expanded", readText(t, session, strings.Replace(template, "{+path}", "x/a%20b", 1)),
				node+" file:///x/a%20b")
			completed := must.Get(session.Complete(t.Context(), &sdk.CompleteParams{
				Ref:      &sdk.CompleteReference{Type: "ref/resource", URI: template},
				Argument: sdk.CompleteParamsArgument{Name: "path"},
			}))
			check.Equal(t, "completed", completed.Completion.Values[0], node+" file:///{+path} path")
		}
		check.Contains(t, readText(t, session, pageURI), pageURI) // a tool's page keeps its URI
	}
	missing := f.uri("b", "none://x")
	check.Contains(t, readRaw(f.Client, missing), `"error"`, `"uri":"`+missing)
	for _, uri := range []string{fileURI, "", "nexusd://", "nexusd://nobody/s/" + fileURI, f.uri("a", "")} {
		check.Contains(t, readRaw(f.Client, uri), `"code":-32002`)
	}
	check.Contains(t, request(f.Client, "resources/list", map[string]any{"cursor": "x"}), `"code":-32602`)
	check.Eventually(t, "the audit record", func() bool {
		return strings.Contains(must.Encode(f.AuditRecords("")), `"action":"resources/read","node":"b"`)
	})
	check.Lacks(t, must.Encode(f.AuditRecords("")), "notes.txt")
}

func TestALinkIsReadOnTheEndpointThatReturnedIt(t *testing.T) {
	f := newLibraries(t)
	for _, era := range bothEras {
		session := f.SDKSession(era, nil)
		for node := range f.nodes {
			for _, original := range []string{fileURI, "file:///x/../y"} {
				link, embedded := callLink(t, session, node, original)
				check.Equal(t, "link", readText(t, session, link.URI), node+" "+original)
				check.Equal(t, "embedded", embedded, f.uri(node, "file:///embedded"))
			}
		}
		link, embedded := callLink(t, f.AtServer("a", "s").SDKSession(era, nil), "", fileURI)
		check.Equal(t, "at the server's endpoint", link.URI+" "+embedded, fileURI+" file:///embedded")
	}
	arguments := `{"node_id":"a","to":"` + fileURI + `"}`
	oldest := f.PostMCP(testbed.ToolCall("1", "link", arguments)).Body
	check.Contains(t, oldest, `\"uri\":\"`+f.uri("a", fileURI))
	rows := f.Call("fleet_call", `{"tool":"link","nodes":["*"],"arguments":{"to":"`+fileURI+`"}}`).Text(t)
	check.Contains(t, rows, f.uri("a", fileURI), f.uri("b", fileURI))

	uri := f.uri("a", fileURI)
	f.ChangeNode("a", fleet.Change{Name: new("renamed")})
	f.Restart()
	f.AwaitOnline("renamed", true)
	check.Contains(t, readRaw(f.Client, uri), "a "+fileURI)
}

func TestAWebLinkKeepsItsURIAndIsReadableToo(t *testing.T) {
	f := newLibraries(t)
	for name, scope := range map[string]authz.ScopeSpec{"full": {}, "narrowed": {Tools: []string{"link"}}} {
		c := f.ScopedToken(name, scope)
		session := c.SDKSession(mock.LegacyRevision, nil)
		check.Contains(t, readRaw(c, webURI), `"code":-32002`)
		first, _ := callLink(t, session, "a", webURI)
		check.Equal(t, "the link", first.URI, webURI)
		check.Equal(t, "read", readText(t, session, webURI), "a "+webURI)
		check.Contains(t, readRaw(f.Client, webURI), `"code":-32002`)

		second, _ := callLink(t, session, "b", webURI)
		ofA, ofB := first.Meta["nexusd/uri"].(string), second.Meta["nexusd/uri"].(string)
		check.Contains(t, readRaw(c, webURI), "Several servers", ofA, ofB)
		check.Equal(t, "read by its own URI", readText(t, session, ofB), "b "+webURI)
		check.Contains(t, readRaw(c.AtServer("a", "s"), webURI), "a "+webURI)
	}
}

func TestANarrowedCredentialReadsOnlyItsOwnLinks(t *testing.T) {
	f := newLibraries(t)
	sibling := f.ScopedToken("sibling", authz.ScopeSpec{Tools: []string{"link"}})
	for name, scope := range map[string]authz.ScopeSpec{
		"tool": {Tools: []string{"link"}}, "reader": {ReadOnly: true}, "exclusion": {Tools: []string{"!other"}},
	} {
		token := f.ScopedToken(name, scope)
		for _, method := range []string{"prompts/list", "resources/list", "resources/templates/list"} {
			check.Contains(t, request(token, method, nil), `":[]}`)
		}
		check.Contains(t, request(token, "prompts/get",
			map[string]any{"name": "library.review", "arguments": map[string]string{"node_id": "a"}}), "no prompt")
		check.Contains(t, request(token, "completion/complete",
			map[string]any{"ref": map[string]string{"type": "ref/resource", "uri": f.uri("a", "file:///{+path}")}}),
			"no template")
		var links []string
		for node, c := range map[string]testbed.Client{"a": token, "": token.AtServer("a", "s")} {
			session := c.SDKSession(mock.ModernRevision, nil)
			link, embedded := callLink(t, session, node, fileURI)
			links = append(links, link.URI)
			check.Equal(t, "its link", readText(t, session, link.URI), "a "+fileURI)
			for _, uri := range []string{
				embedded, fileURI, pageURI, f.uri("a", fileURI), link.URI + ".old",
				strings.Replace(link.URI, f.NodeInfo("a").ID, f.NodeInfo("b").ID, 1),
			} {
				check.Contains(t, readRaw(c, uri), `"code":-32002`)
			}
			check.Lacks(t, request(c, "resources/read", map[string]any{"uri": link.URI, "uRI": "file:///x"}), "///x")
			check.Contains(t, readRaw(sibling, link.URI), `"code":-32002`)
			check.Contains(t, readRaw(token.AtServer("b", "s"), link.URI), `"code":-32002`)
		}
		f.Restart()
		f.AwaitOnline("a", true)
		check.Contains(t, readRaw(token, links[0]), "a "+fileURI)
		editScope(f.Broker, name, map[string]any{"tools": []string{"other"}, "read_only": false})
		check.Contains(t, readRaw(token, links[0])+readRaw(token.AtServer("a", "s"), links[1]), `"code":-32002`)
		check.Lacks(t, readRaw(token, links[0])+readRaw(token.AtServer("a", "s"), links[1]), `"contents"`)
	}
}

func editScope(b *testbed.Broker, token string, change map[string]any) {
	b.Manage(http.MethodPatch, "/v1/tokens/"+token, change, nil)
}

func TestANodeScopeAppliesToPromptsAndResources(t *testing.T) {
	f := newLibraries(t)
	c := f.ScopedToken("only a", authz.ScopeSpec{Nodes: []string{"a"}})
	for _, method := range []string{"resources/list", "resources/templates/list"} {
		request(f.Client, method, nil) // the broker now knows both
		check.Contains(t, request(c, method, nil), f.NodeInfo("a").ID)
		check.Lacks(t, request(c, method, nil), f.NodeInfo("b").ID)
	}
	check.Contains(t, readRaw(c, f.uri("b", fileURI)), `"code":-32002`)
	check.Lacks(t, request(c, "prompts/list", nil), "node_id")
	check.Contains(t, getPrompt(c, "library.review", "topic", "x"), "a review")
	check.Equal(t, "a node outside the scope", getPrompt(c, "library.review", "node_id", "b"),
		strings.Replace(getPrompt(c, "library.review", "node_id", "zz"), "zz", "b", 1))
	check.Contains(t, c.PostMCP(testbed.RPC("1", "resources/subscribe", `{"uri":"`+f.uri("b", fileURI)+`"}`),
		c.Initialize("{}")...).Body, `"code":-32002`)
}

func TestAnOfflineNodeKeepsItsEntriesAndIsReported(t *testing.T) {
	f := newLibraries(t)
	var before string
	for range testbed.BrokerCount() { // each keeps what it has listed
		before = request(f.Client, "resources/list", nil)
		check.Lacks(t, before, "nexusd/problems")
	}
	f.nodes["b"].Stop()
	f.AwaitOnline("b", false)
	check.Contains(t, request(f.Client, "resources/list", nil), strings.TrimSuffix(strings.TrimSpace(before), "}}"),
		`"nexusd/problems":{"count":1,"servers":[{"node":"b","server":"s","error":{"code":"NODE_OFFLINE"`)
	check.Contains(t, readRaw(f.Client, f.uri("b", fileURI)), "NODE_OFFLINE")
	// Its prompts were never listed, so it may have this one too.
	check.Contains(t, request(f.Client, "prompts/list", nil), `"node_id"`, "NODE_OFFLINE")
	check.Contains(t, getPrompt(f.Client, "library.review", "topic", "x"), "one of: a, b.")
}

func TestUpdatesReachTheSubscribersOfThatNodesResource(t *testing.T) {
	f := newLibraries(t)
	ofA, ofB := f.uri("a", fileURI), f.uri("b", fileURI)
	updated := func(uri string) string { return `"uri":"` + uri + `"` }
	edited, revoked := f.NamedToken("edited"), f.NamedToken("revoked")
	modern := edited.Listen(must.Encode(map[string]any{"resourceSubscriptions": []string{ofA, ofB, fileURI}}))
	modern.Await(t, must.Encode([]string{ofA, ofB}))
	session := revoked.Initialize("{}")
	legacy := revoked.OpenStream(http.MethodGet, "", session...)
	check.Contains(t, revoked.PostMCP(testbed.RPC("1", "resources/subscribe", `{"uri":"`+ofB+`"}`), session...).Body,
		`"result":{}`)
	f.update("a")
	modern.Await(t, updated(ofA))
	f.update("b")
	modern.Await(t, updated(ofB))
	legacy.Await(t, updated(ofB))
	check.Lacks(t, legacy.String(), ofA)

	editScope(f.Broker, "edited", map[string]any{"nodes": []string{"a"}})
	f.update("b")
	check.Eventually(t, "the second update", func() bool { return legacy.Count(updated(ofB)) == 2 })
	f.update("a")
	check.Eventually(t, "the update in scope", func() bool { return modern.Count(updated(ofA)) == 2 })
	check.Equal(t, "updates of the node that left the scope", modern.Count(updated(ofB)), 1)

	f.nodes["b"].Stop()
	f.nodes["b"].Connect(testbed.WithServers(f.servers["b"].config))
	check.Eventually(t, "an update for the gap", func() bool { return legacy.Count(updated(ofB)) == 3 })
	f.Manage(http.MethodDelete, "/v1/tokens/revoked", nil, nil)
	check.Receive(t, legacy.Ended)
}

func TestListChangesAreAnnouncedWithinEachScope(t *testing.T) {
	f := newLibraries(t)
	const filter = `{"promptsListChanged":true,"resourcesListChanged":true}`
	onlyB := f.ScopedToken("b", authz.ScopeSpec{Nodes: []string{"b"}}).Listen(filter)
	streams := []testbed.Stream{f.Listen(filter), f.OpenStream(http.MethodGet, "", f.Initialize("{}")...)}
	streams[0].Await(t, "acknowledged")
	onlyB.Await(t, "acknowledged")
	f.servers["a"].addPrompt("new")
	for _, stream := range streams {
		stream.Await(t, promptsChanged)
	}
	check.Contains(t, request(f.Client, "prompts/list", nil), "library.new")
	f.servers["b"].AddResource(&sdk.Resource{Name: "new", URI: "file:///new"}, f.servers["b"].read)
	for _, stream := range append(streams, onlyB) {
		stream.Await(t, resourcesChanged)
	}
	check.Lacks(t, onlyB.String(), promptsChanged)

	editScope(f.Broker, "b", map[string]any{"nodes": []string{"a", "b"}})
	onlyB.Await(t, promptsChanged)
	before := streams[0].Count(promptsChanged)
	attach(f.Broker, "c", newLibrary(t, "third", "c", mock.LegacyRevision).config)
	check.Eventually(t, "a new server", func() bool { return streams[0].Count(promptsChanged) > before })
}
