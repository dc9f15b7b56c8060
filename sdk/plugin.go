// Package sdk is all that a Nexusd plugin needs. A plugin is a program that
// describes itself with New and the Add functions, and then calls Serve:
//
//	p := sdk.New("hello")
//	sdk.AddTool(p, sdk.Tool{Name: "hello", ReadOnly: true}, greet)
//	p.Serve()
//
// Every handler gets a context that says who is asking. The host's services, such
// as Get and CallTool, take that context, and allow what that caller may do.
// docs/guides/plugins.md is a tutorial, and docs/reference/plugin-sdk.md the reference.
package sdk

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"

	pb "github.com/nexusd/nexusd/sdk/pluginv1"
	"github.com/nexusd/nexusd/sdk/protocol"
)

// Plugin is a plugin's description and its handlers. Set it up before Serve.
// A mistake in doing so panics, as one in http.Handle does.
type Plugin struct {
	Version     string
	Description string

	// Uses is all that the plugin may reach beyond its own storage.
	Uses Uses
	// Migrations[n] turns stored data of format n into format n+1; only append to
	// it. They run with nothing else of the plugin running, and if one fails, or
	// Start does, all their writes are undone. Empty storage needs none.
	Migrations []func(context.Context) error
	// Start gets the plugin ready. Its context ends when it returns.
	Start func(context.Context) error
	// Run does background work, as the plugin's own principal, until its context
	// ends, and the host's services with it. An error restarts the plugin.
	Run func(context.Context) error
	// SharedContext returns an object whose members join agentdock_context's
	// "shared". A list of strings under "rules" is added to the rules there.
	SharedContext func(context.Context) (any, error)

	manifest  *pb.Manifest
	tools     map[string]*tool
	methods   map[string]func(context.Context, []byte) (any, error)
	routes    *http.ServeMux
	configure func([]byte) error
}

// Uses declares what a plugin calls.
type Uses struct {
	// Tools holds names and patterns, such as "read_*", of tools on /mcp.
	Tools []string
	// Plugins are those whose methods it invokes.
	Plugins []string
	// NodeRequests allows RequestNode.
	NodeRequests bool
}

// New returns a plugin that offers nothing yet. Its name has up to 32 small
// letters, digits and hyphens.
func New(name string) *Plugin {
	return &Plugin{
		manifest: &pb.Manifest{Name: name}, routes: http.NewServeMux(), configure: func([]byte) error { return nil },
		tools: map[string]*tool{}, methods: map[string]func(context.Context, []byte) (any, error){},
	}
}

// AddPermission declares a permission. The owner grants it to a token as PLUGIN.NAME.
func (p *Plugin) AddPermission(name, description string) {
	p.manifest.Permissions = append(p.manifest.Permissions, &pb.Permission{Name: name, Description: description})
}

// AddStandardPermission declares a permission that a new token gets unasked if it
// is not narrowed at all, or names in full a tool that needs it.
func (p *Plugin) AddStandardPermission(name, description string) {
	p.manifest.Permissions = append(p.manifest.Permissions,
		&pb.Permission{Name: name, Description: description, Standard: true})
}

// AddNodePermission declares a permission that the owner grants to an AgentDock node,
// with "nexusd node allow". Tokens cannot have it, unless it was declared for them first.
func (p *Plugin) AddNodePermission(name, description string) {
	for _, declared := range p.manifest.Permissions {
		if declared.Name == name && declared.Holders == nil {
			declared.Holders = []string{protocol.Token, protocol.Node}
			return
		}
	}
	p.manifest.Permissions = append(p.manifest.Permissions,
		&pb.Permission{Name: name, Description: description, Holders: []string{protocol.Node}})
}

// Audience is who may call a route or an endpoint.
type Audience string

// The audiences that the broker knows by itself.
const (
	// Owner is the API token, and the nexusd commands.
	Owner Audience = protocol.Owner
	// AgentDockNodes is the device token of an enabled AgentDock node.
	AgentDockNodes Audience = protocol.Node
	// Public is anyone at all.
	Public Audience = protocol.Public
)

// AddCredentialKind declares a kind of credential that the plugin issues, and
// returns the audience of those who hold one.
func (p *Plugin) AddCredentialKind(kind string) Audience {
	p.manifest.CredentialKinds = append(p.manifest.CredentialKinds, kind)
	return Audience(protocol.Credential + ":" + kind)
}

func audiences(first Audience, rest []Audience) []string {
	names := []string{string(first)}
	for _, audience := range rest {
		names = append(names, string(audience))
	}
	return names
}

// Handle serves an http.ServeMux pattern on the broker's address. The broker
// checks the credential, and the handler learns from CallerOf whose it was.
func (p *Plugin) Handle(pattern string, handler http.Handler, audience Audience, more ...Audience) {
	p.routes.Handle(pattern, handler)
	p.manifest.Routes = append(p.manifest.Routes, &pb.Route{Pattern: pattern, Callers: audiences(audience, more)})
}

// AddEndpoint has the broker serve MCP at path, for the tools that name it as their Endpoint.
func (p *Plugin) AddEndpoint(path string, audience Audience, more ...Audience) {
	p.manifest.Endpoints = append(p.manifest.Endpoints, &pb.Endpoint{Path: path, Callers: audiences(audience, more)})
}

// Page is a page of the console, or a section of one.
type Page struct {
	Path  string
	Title string
	// SectionOf is the title of the page that this is a tab of, if any; that page need not
	// exist. A title that starts with "Settings: " is listed under the console's settings.
	SectionOf string
}

// AddPage serves a page, and the paths below it, to the owner's browser. The handler
// answers with an HTML fragment or a redirect; the package page helps with both.
func (p *Plugin) AddPage(page Page, handler http.Handler) {
	p.Handle(page.Path, handler, Owner)
	p.Handle(page.Path+"/", handler, Owner)
	p.manifest.Pages = append(p.manifest.Pages, &pb.Page{Path: page.Path, Title: page.Title, SectionOf: page.SectionOf})
}

// AddMethod offers a method to the plugins that list this one in their Uses.
// Its caller is the one on whose behalf that plugin asks.
func AddMethod[In, Out any](p *Plugin, name string, handler func(context.Context, In) (Out, error)) {
	p.manifest.Methods = append(p.manifest.Methods, name)
	p.methods[name] = func(ctx context.Context, raw []byte) (any, error) {
		var in In
		if err := json.Unmarshal(raw, &in); err != nil {
			return nil, Invalidf("The input of %s is wrong: %v.", name, err)
		}
		return handler(ctx, in)
	}
}

func panicIf(err error, what string) {
	if err != nil {
		panic(fmt.Sprintf("sdk: %s: %v", what, err))
	}
}
