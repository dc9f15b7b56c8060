package hostcore

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"
	"sync"

	"github.com/google/jsonschema-go/jsonschema"
	"google.golang.org/protobuf/proto"

	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/lazyregexp"
	"github.com/nexusd/nexusd/internal/openapi"
	"github.com/nexusd/nexusd/internal/wildcard"
	pb "github.com/nexusd/nexusd/sdk/pluginv1"
	"github.com/nexusd/nexusd/sdk/protocol"
)

const (
	maxManifest = 1 << 20
	maxDeclared = 256 // tools, or routes
)

var (
	namePattern = lazyregexp.New(`^[a-z][a-z0-9-]{0,31}$`)
	toolPattern = lazyregexp.New(`^[A-Za-z0-9_.-]{1,64}$`)
	pagePattern = lazyregexp.New(`^(/[A-Za-z0-9_-]+)+$`)
	// Below these, it is the second segment of a path that has an owner.
	sharedRoots = []string{"v1", "api", "internal", "plugins"}
)

// ValidName reports whether name can be a plugin's.
func ValidName(name string) bool { return namePattern.MatchString(name) }

// Declaration is a manifest that has been checked.
type Declaration struct {
	*pb.Manifest
	// Prefixes are the paths, such as /v1/recall, at and below which all its routes lie.
	Prefixes []string
	// Digest differs between manifests.
	Digest func() string

	tools    map[string]*pb.Tool
	routes   *http.ServeMux
	settings *jsonschema.Resolved
	secrets  map[string]bool
}

// Route is a route or an MCP endpoint of a plugin.
type Route struct {
	http.Handler // never called: a ServeMux only finds the Route

	Pattern     string
	Callers     []string
	ReadersPost bool
	// Endpoint is the path of an MCP endpoint, or empty.
	Endpoint string
}

// Declare checks a manifest by itself. Whether it fits beside other plugins is the host's to say.
func Declare(manifest *pb.Manifest) (*Declaration, error) {
	d := &Declaration{Manifest: manifest, tools: map[string]*pb.Tool{}, routes: http.NewServeMux()}
	d.Digest = sync.OnceValue(func() string {
		encoded, _ := proto.Marshal(manifest) // it was decoded, or has been encoded before
		return hashOf(string(encoded))
	})
	err := d.checkNames()
	if err == nil {
		err = errors.Join(d.checkPermissions(), d.checkRoutes(), d.checkTools(), d.checkSettings(), d.checkEvents(),
			CheckCommands(d.GetCommands()), d.checkOpenAPI(),
			d.checkGuards())
	}
	if err != nil {
		return nil, fault.New(fault.InvalidArgument,
			"The plugin describes itself wrongly: %s.", strings.ReplaceAll(err.Error(), "\n", "; "))
	}
	return d, nil
}

func (d *Declaration) checkNames() error {
	if proto.Size(d.Manifest) > maxManifest || len(d.Tools) > maxDeclared ||
		len(d.Routes)+len(d.Endpoints) > maxDeclared {
		return fmt.Errorf("it may have %d tools and %d routes, in a manifest of %d MiB", maxDeclared, maxDeclared,
			maxManifest>>20)
	}
	names := slices.Concat([]string{d.GetName()}, d.GetCredentialKinds(), d.GetUses().GetPlugins(), d.permissionNames())
	for _, name := range names {
		if !ValidName(name) {
			return fmt.Errorf("the name %.64q must be a small letter and up to 31 more, digits or hyphens", name)
		}
	}
	for _, pattern := range d.GetUses().GetTools() {
		if !wildcard.Valid(pattern) {
			return fmt.Errorf("%.64q is not a tool name or pattern", pattern)
		}
	}
	return nil
}

// FullPermissionNames returns the declared permissions as PLUGIN.NAME.
func (d *Declaration) FullPermissionNames() (names []string) {
	for _, name := range d.permissionNames() {
		names = append(names, d.GetName()+"."+name)
	}
	return names
}

func (d *Declaration) permissionNames() (names []string) {
	for _, permission := range d.GetPermissions() {
		names = append(names, permission.GetName())
	}
	return names
}

// CanHold reports whether a permission can be granted to protocol.Token, or to protocol.Node.
func CanHold(holder string, permission *pb.Permission) bool {
	return slices.Contains(permission.GetHolders(), holder) ||
		len(permission.GetHolders()) == 0 && holder == protocol.Token
}

func (d *Declaration) checkPermissions() error {
	unknownHolder := func(holder string) bool { return holder != protocol.Token && holder != protocol.Node }
	for _, permission := range d.GetPermissions() {
		if slices.ContainsFunc(permission.GetHolders(), unknownHolder) {
			return fmt.Errorf("the holders of the permission %s must be token, node or both", permission.GetName())
		}
	}
	return nil
}

func (d *Declaration) checkTools() error {
	for _, tool := range d.GetTools() {
		name := tool.GetName()
		isItsEndpoint := func(e *pb.Endpoint) bool { return e.GetPath() == tool.GetEndpoint() }
		var definition struct{ InputSchema struct{ Type string } }
		switch {
		case !toolPattern.MatchString(name) || d.tools[name] != nil:
			return fmt.Errorf("the tool %.64q needs a name of its own, of up to 64 letters, digits, '_', '.' or '-'",
				name)
		case json.Unmarshal(tool.GetDefinitionJson(), &definition) != nil || definition.InputSchema.Type != "object":
			return fmt.Errorf("the input of the tool %s must be an object (in Go, a struct)", name)
		case tool.GetPermission() != "" && !slices.Contains(d.permissionNames(), tool.GetPermission()):
			return fmt.Errorf("the tool %s needs a permission that is not declared", name)
		case tool.GetEndpoint() != "" && !slices.ContainsFunc(d.GetEndpoints(), isItsEndpoint):
			return fmt.Errorf("the tool %s is on an endpoint that is not declared", name)
		}
		d.tools[name] = tool
	}
	return nil
}

func (d *Declaration) checkSettings() error {
	var schema jsonschema.Schema
	err := json.Unmarshal([]byte(cmp.Or(string(d.GetSettingsSchemaJson()), "{}")), &schema)
	schema.Required = nil // settings are changed one by one
	if err == nil && slices.Contains(slices.Collect(maps.Values(schema.Properties)), nil) {
		err = errors.New("a property is null")
	}
	if err == nil {
		d.settings, err = schema.Resolve(nil)
	}
	if err == nil {
		d.secrets, err = secretsOf(&schema)
	}
	if err != nil {
		return fmt.Errorf("the schema of its settings: %w", err)
	}
	return nil
}

func (d *Declaration) checkRoutes() (err error) {
	for _, declared := range d.GetRoutes() {
		err = errors.Join(err, d.addRoute(&Route{
			Pattern: declared.GetPattern(), Callers: declared.GetCallers(), ReadersPost: declared.GetReadersPost(),
		}))
	}
	for _, endpoint := range d.GetEndpoints() {
		err = errors.Join(err, d.addRoute(&Route{Callers: endpoint.GetCallers(), Endpoint: endpoint.GetPath()}))
	}
	for _, page := range d.GetPages() {
		servesPage := func(route *pb.Route) bool { return route.GetPattern() == page.GetPath() }
		if page.GetTitle() == "" || !pagePattern.MatchString(page.GetPath()) ||
			!slices.ContainsFunc(d.GetRoutes(), servesPage) {
			err = errors.Join(err,
				fmt.Errorf("the page %.100q needs a title, and a plain path that is one of its routes", page.GetPath()))
		}
	}
	return err
}

func (d *Declaration) addRoute(route *Route) (err error) {
	pattern := cmp.Or(route.Endpoint, route.Pattern)
	var prefix string
	if fields := strings.Fields(pattern); len(fields) > 0 {
		prefix = RoutePrefix(fields[len(fields)-1])
	}
	if prefix == "" || strings.ContainsAny(prefix, "{%") {
		return fmt.Errorf("the route %.100q must start with a fixed place of its own, such as /%s or /v1/%[2]s",
			pattern, d.GetName())
	}
	if len(route.Callers) == 0 || slices.ContainsFunc(route.Callers, d.unknownAudience) {
		return fmt.Errorf(
			"the route %.100q must name who may call it: owner, member, node, public, or a declared credential",
			pattern)
	}
	defer func() { // it is how ServeMux reports a bad or conflicting pattern
		if recover() != nil {
			err = fmt.Errorf("the route %.100q is malformed, or conflicts with another", pattern)
		}
	}()
	d.routes.Handle(pattern, route)
	if !slices.Contains(d.Prefixes, prefix) {
		d.Prefixes = append(d.Prefixes, prefix)
	}
	return nil
}

func (d *Declaration) unknownAudience(audience string) bool {
	if kind, isCredential := strings.CutPrefix(audience, protocol.Credential+":"); isCredential {
		return !slices.Contains(d.GetCredentialKinds(), kind)
	}
	return !slices.Contains([]string{protocol.Owner, protocol.Member, protocol.Node, protocol.Public}, audience)
}

// RoutePrefix returns the prefix that decides which plugin owns a path, or "" if it names none.
func RoutePrefix(urlPath string) string {
	segments := append(strings.SplitN(urlPath, "/", 4), "", "")
	switch {
	case segments[0] != "" || segments[1] == "":
		return ""
	case !slices.Contains(sharedRoots, segments[1]):
		return "/" + segments[1]
	case segments[2] == "":
		return ""
	}
	return "/" + segments[1] + "/" + segments[2]
}

// RouteOf returns the route that serves r. If there is none, it returns the handler that says so.
func (d *Declaration) RouteOf(r *http.Request) (*Route, http.Handler) {
	handler, _ := d.routes.Handler(r)
	route, _ := handler.(*Route)
	return route, handler
}

// PageOf returns the page that r asks for, or nil.
func (d *Declaration) PageOf(r *http.Request) *pb.Page {
	route, _ := d.RouteOf(r)
	for _, page := range d.GetPages() {
		if route != nil && strings.TrimSuffix(route.Pattern, "/") == page.GetPath() {
			return page
		}
	}
	return nil
}

// Allows reports whether caller sees a tool, as far as the declaration decides.
func (d *Declaration) Allows(caller Caller, tool *pb.Tool) bool {
	mayRead := tool.GetAccess() == pb.Access_ACCESS_READS || tool.GetAccess() == pb.Access_ACCESS_PER_CALL
	return !caller.Barred && (mayRead || !caller.ReadOnly) &&
		(tool.GetPermission() == "" || d.granted(caller, tool.GetPermission()))
}

func (d *Declaration) isSelf(caller Caller) bool {
	return caller.Kind == protocol.Plugin && caller.Name == d.GetName()
}

func (d *Declaration) granted(caller Caller, permission string) bool {
	if caller.Kind == protocol.Owner || d.isSelf(caller) {
		return true
	}
	holder := protocol.Token
	if caller.Kind == protocol.Node {
		holder = protocol.Node
	}
	held := slices.Contains(caller.Permissions, d.GetName()+"."+permission)
	if holder == protocol.Token && permission == "read" { // for a token, write includes read
		held = held || slices.Contains(caller.Permissions, d.GetName()+".write")
	}
	if caller.Kind == protocol.Member { // like an admin, whoever it is declared for
		return held
	}
	// A grant can outlive the version that offered it to such a caller.
	return held && d.CanGrant(holder, permission)
}

// CanGrant reports whether the plugin declares a permission of this name that holder can have.
func (d *Declaration) CanGrant(holder, name string) bool {
	return slices.ContainsFunc(d.GetPermissions(), func(p *pb.Permission) bool {
		return p.GetName() == name && CanHold(holder, p)
	})
}

func (d *Declaration) usesTool(name string) bool {
	matches := func(pattern string) bool { return wildcard.Match(pattern, name) }
	return slices.ContainsFunc(d.GetUses().GetTools(), matches)
}

// checkOpenAPI keeps a plugin from describing another's routes. It comes after checkRoutes.
func (d *Declaration) checkOpenAPI() error {
	if len(d.GetOpenapiJson()) == 0 {
		return nil
	}
	paths, err := openapi.PathsOf(d.GetOpenapiJson())
	if err != nil {
		return fmt.Errorf("its OpenAPI description: %w", err)
	}
	for _, path := range paths {
		if !slices.Contains(d.Prefixes, RoutePrefix(path)) {
			return fmt.Errorf("its OpenAPI description has the path %.100q, which is not among its routes", path)
		}
	}
	return nil
}
