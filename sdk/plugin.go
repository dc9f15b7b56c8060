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
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"net/url"
	"reflect"
	"strings"
	"sync/atomic"

	"github.com/nexusd/nexusd/internal/openapi"
	pb "github.com/nexusd/nexusd/sdk/pluginv1"
	"github.com/nexusd/nexusd/sdk/protocol"
)

// Plugin is a plugin's description and its handlers. Set it up before Serve.
// A mistake in doing so panics, as one in http.Handle does.
type Plugin struct {
	Version     string
	Description string

	// PerUser gives each user storage, credentials and events of their own, which go when the user is removed. Every
	// admin and member reaches theirs, and nobody else does. Work that has no user says whose it means with ForUser.
	// Migrations run once for each user.
	PerUser bool
	// Uses is all that the plugin may reach beyond its own storage.
	Uses Uses
	// Migrations[n] turns stored data of format n into format n+1; only append to it. They run with nothing else of the
	// plugin running, and if one fails, or Start does, all their writes are undone. Empty storage needs none.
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
	guards    map[string]Guard
	methods   map[string]func(context.Context, []byte) (any, error)
	routes    *http.ServeMux
	configure func([]byte) error

	eventHandlers []eventHandler
	commands      map[string]*command
	operations    []openapi.Operation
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

// New returns a plugin that offers nothing yet. Its name has up to 32 small letters, digits and hyphens.
func New(name string) *Plugin {
	return &Plugin{
		manifest: &pb.Manifest{Name: name}, routes: http.NewServeMux(), configure: func([]byte) error { return nil },
		tools: map[string]*tool{}, methods: map[string]func(context.Context, []byte) (any, error){},
		guards: map[string]Guard{},
	}
}

// AddPermission declares a permission. It is granted to a token or a member as PLUGIN.NAME.
func (p *Plugin) AddPermission(name, description string) {
	p.manifest.Permissions = append(p.manifest.Permissions, &pb.Permission{Name: name, Description: description})
}

// AddStandardPermission declares a permission that a new token gets unasked if it
// is not narrowed at all, or names in full a tool that needs it.
func (p *Plugin) AddStandardPermission(name, description string) {
	p.manifest.Permissions = append(p.manifest.Permissions,
		&pb.Permission{Name: name, Description: description, Standard: true})
}

// AddNodePermission declares a permission that is granted to an AgentDock node,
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
	// Owner is an admin in person: a sign-in, the API token, or the local socket.
	Owner Audience = protocol.Owner
	// Members is Owner, and the sign-in of a member who has PLUGIN.write, or for GET and HEAD PLUGIN.read. In a PerUser
	// plugin they need neither.
	Members Audience = protocol.Member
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

func (p *Plugin) handleForPeople(pattern string, handler http.Handler, members, readersPost bool) {
	audience := Owner
	if members {
		audience = Members
	}
	p.Handle(pattern, handler, audience)
	p.manifest.Routes[len(p.manifest.Routes)-1].ReadersPost = readersPost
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
	// Members opens the page to the audience of that name. It is otherwise for admins.
	Members bool
	// ReadersPost lets a member who may only read send its forms too. The handler must then heed Caller.ReadOnly.
	ReadersPost bool
}

// AddPage serves a page, and the paths below it, to a signed-in browser. The handler
// answers with an HTML fragment or a redirect; the package page helps with both.
func (p *Plugin) AddPage(page Page, handler http.Handler) {
	p.handleForPeople(page.Path, handler, page.Members, page.ReadersPost)
	p.handleForPeople(page.Path+"/", handler, page.Members, page.ReadersPost)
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

// Settings holds a plugin's current settings. An admin changes them with
// "nexusd plugin config", and they apply without a restart.
type Settings[T any] struct {
	// Apply, if set, sees the settings before they count, at the start too. Its error refuses them and is shown to the
	// admin. It must accept the defaults, since settings can be changed only once the plugin is installed.
	Apply func(T) error

	current atomic.Pointer[T]
	plugin  *Plugin
	decode  func(changed []byte) (T, error)
}

// Get returns the current settings.
func (s *Settings[T]) Get() T { return *s.current.Load() }

// WarnWith has warn look at each change before it is made. warn returns a sentence if the change would
// delete data or send it somewhere new, and the admin must then confirm it. Otherwise it returns "".
func (s *Settings[T]) WarnWith(warn func(ctx context.Context, current, next T) (string, error)) {
	AddMethod(s.plugin, protocol.SettingsWarningMethod, func(ctx context.Context, raw json.RawMessage) (string, error) {
		next, err := s.decode(raw)
		if err != nil {
			return "", err
		}
		return warn(ctx, s.Get(), next)
	})
}

// TestWith adds "Test the connection" to the console's form for the settings. test gets them as they are typed, saved
// or not, and returns a sentence about what worked, or else an error.
func (s *Settings[T]) TestWith(test func(ctx context.Context, typed T) (string, error)) {
	AddMethod(s.plugin, protocol.SettingsTestMethod, func(ctx context.Context, raw json.RawMessage) (string, error) {
		typed, err := s.decode(raw)
		if err != nil {
			return "", err
		}
		return test(ctx, typed)
	})
}

// AddSettings gives the plugin settings. T is a struct, described as a tool's input is. A field tagged secret:"true",
// and any setting that holds one, can be written but is never shown. One tagged first_user:"true" concerns the
// first user's private data, and no other admin can change it.
func AddSettings[T any](p *Plugin, defaults T) *Settings[T] {
	schema, err := schemaOf[T](forInput)
	panicIf(err, "the settings")
	encodedDefaults, err := marshal(&defaults)
	panicIf(err, "the settings")
	var byName map[string]json.RawMessage
	panicIf(json.Unmarshal(encodedDefaults, &byName), "the settings")

	schema.Required = nil // each has its default
	for _, field := range jsonFields(reflect.TypeFor[T]()) {
		name, _, _ := strings.Cut(field.Tag.Get("json"), ",")
		name = cmp.Or(name, field.Name)
		if property := schema.Properties[name]; property != nil {
			property.WriteOnly = holdsSecret(field)
			if field.Tag.Get("first_user") == "true" {
				property.Extra = map[string]any{protocol.FirstUserKeyword: true}
			}
			if !property.WriteOnly {
				property.Default = byName[name]
			}
		}
	}
	p.manifest.SettingsSchemaJson, err = marshal(schema)
	panicIf(err, "the settings")

	settings := &Settings[T]{plugin: p}
	settings.current.Store(&defaults)
	settings.decode = func(changed []byte) (T, error) {
		// Member by member, so that a map that is set replaces the default one.
		var merged map[string]json.RawMessage
		var next T
		err := cmp.Or(json.Unmarshal(encodedDefaults, &merged), json.Unmarshal(changed, &merged))
		encoded, encodeErr := marshal(merged)
		if err := cmp.Or(err, encodeErr, json.Unmarshal(encoded, &next)); err != nil {
			return next, Invalidf("The settings do not fit this plugin: %v.", err)
		}
		return next, nil
	}
	p.configure = func(changed []byte) error {
		next, err := settings.decode(changed)
		if err == nil && settings.Apply != nil {
			err = settings.Apply(next)
		}
		if err == nil {
			settings.current.Store(&next)
		}
		return err
	}
	return settings
}

// Endpoint is an outside service as settings name it, with the key that is sent to it.
type Endpoint struct{ URL, Key string }

// KeyWarning is a warning for Settings.WarnWith if moving to next would send e's key to another server, or else "".
func (e Endpoint) KeyWarning(next Endpoint) string {
	from := originOf(e.URL)
	to := originOf(next.URL)
	if e.Key == "" || e.Key != next.Key || to == "" || from == to {
		return ""
	}
	whose := "was set for " + from
	if from == "" { // a key outlasts the removal of its endpoint
		whose = "may be another server's"
	}
	return fmt.Sprintf("The stored API key, which %s, would be sent to %s. "+
		"To avoid that, replace or remove the key in the same change.", whose, to)
}

func originOf(address string) string {
	u, err := url.Parse(strings.TrimSpace(address))
	if err != nil || u.Host == "" {
		return ""
	}
	return u.Scheme + "://" + strings.ToLower(u.Host)
}
