package pluginhost

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/platform/memory"
	"github.com/nexusd/nexusd/broker/internal/platform/web"
	"github.com/nexusd/nexusd/broker/internal/routing/toolset"
	"github.com/nexusd/nexusd/internal/bounds"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/hostcore"
	"github.com/nexusd/nexusd/internal/lenient"
	"github.com/nexusd/nexusd/internal/mcp"
	pb "github.com/nexusd/nexusd/sdk/pluginv1"
	"github.com/nexusd/nexusd/sdk/protocol"
)

// publish makes plugins the installed ones, and hands their tools, routes and guards to
// the broker. A disabled plugin keeps its names, but offers nothing.
func (h *Host) publish(plugins map[string]*plugin) {
	h.plugins.Store(&plugins)
	h.publishGuards() // first, since a guard that a new version lacks refuses calls until then
	byPrefix := map[string]*plugin{}
	var all []*toolset.PluginTool
	var sources []toolset.ContextSource
	var perUser []string
	for _, p := range h.sorted() {
		v := p.version.Load()
		if v.GetPerUser() {
			perUser = append(perUser, p.name)
		}
		for _, prefix := range v.Prefixes {
			byPrefix[prefix] = p
		}
		for _, declared := range v.GetTools() {
			all = append(all, p.pluginTool(v, declared))
		}
		if v.enabled && v.GetSharesContext() {
			sources = append(sources, toolset.ContextSource{
				Name: p.name, PerUser: v.GetPerUser(), Access: v.contextAccess, Part: p.sharedContext,
			})
		}
	}
	h.opts.Fleet.SetPerUserPlugins(perUser)
	h.byPrefix.Store(&byPrefix)
	h.saveCommands()
	h.opts.Calls.Tools.SetPlugins(all, sources)
}

func definitionOf(tool *pb.Tool) (mcp.Object, error) {
	return catalog.Central(tool.GetDefinitionJson(), tool.GetName(), tool.GetAccess() == pb.Access_ACCESS_READS)
}

func (p *plugin) pluginTool(v *version, declared *pb.Tool) *toolset.PluginTool {
	definition, malformed := definitionOf(declared) // checkConflicts has refused those
	var schema *lenient.Schema
	if v.bundled != nil {
		schema = lenient.Compile(definition.Get("inputSchema"))
	}
	return &toolset.PluginTool{
		Name: declared.GetName(), Endpoint: declared.GetEndpoint(), Definition: definition, Lenient: schema,
		Plugin: p.name, Private: declared.GetPermission() != "", PerUser: v.GetPerUser(),
		Access: func(caller *authn.Principal) authz.Level {
			if !v.enabled || malformed != nil {
				return authz.NoAccess
			}
			return v.toolAccess(caller, declared)
		},
		Permit: func(by *authn.Principal, level authz.Level) func() bool { return v.permit(by, declared, level) },
		Destroys: func(ctx context.Context, caller *authn.Principal, arguments mcp.Raw) (bool, error) {
			destructive := catalog.IsDestructive(definition)
			if !destructive || declared.GetAccess() != pb.Access_ACCESS_PER_CALL {
				return destructive, nil
			}
			var onlyReads bool
			_, err := p.call(ctx, caller.Share(), func(in *hostcore.Instance) (_ []byte, err error) {
				onlyReads, err = in.OnlyReads(ctx, declared.GetName(), arguments)
				return nil, err
			})
			return !onlyReads, err
		},
		Call: func(
			ctx context.Context, caller *authn.Principal, level authz.Level, arguments mcp.Raw, progress func(mcp.Raw),
		) (mcp.Raw, error) {
			var report func([]byte)
			if progress != nil {
				report = func(params []byte) { progress(params) }
			}
			return p.call(ctx, caller.Share(), func(in *hostcore.Instance) ([]byte, error) {
				return in.CallTool(ctx, callerAt(caller, in.Declaration, level), declared.GetName(), arguments, report)
			})
		},
	}
}

func (p *plugin) sharedContext(ctx context.Context, caller *authn.Principal, level authz.Level) (mcp.Raw, error) {
	part, err := p.call(ctx, caller.Share(), func(in *hostcore.Instance) ([]byte, error) {
		return in.SharedContext(ctx, callerAt(caller, in.Declaration, level))
	})
	const enclosing = 2 // levels of the result that holds it, which would otherwise fail as a whole
	if err == nil && bounds.DeeperThan(part, p.host.opts.Requests.Depth-enclosing) {
		return nil, fault.New(fault.InvalidResult, "The plugin's shared context is nested too deeply.")
	}
	return part, err
}

// checkConflicts refuses a plugin that wants what is the broker's, or another plugin's.
func (h *Host) checkConflicts(d *hostcore.Declaration) error {
	const broker = "the broker"
	owners := map[string]string{}
	for _, name := range h.opts.ReservedTools {
		owners["the tool name "+strings.ToLower(name)] = broker
	}
	for _, prefix := range h.opts.ReservedPaths {
		owners["the route "+prefix] = broker
	}
	for _, other := range h.versions() {
		for _, claim := range claimsOf(other.Declaration) {
			if other.GetName() != d.GetName() {
				owners[claim] = "the plugin " + other.GetName()
			}
		}
	}
	for _, claim := range claimsOf(d) {
		if owner := owners[claim]; owner != "" {
			return fault.New(fault.Conflict, "The plugin %s wants %s, which %s already has.", d.GetName(), claim, owner)
		}
		owners[claim] = "the plugin itself"
	}
	for _, tool := range d.GetTools() {
		if _, err := definitionOf(tool); err != nil {
			return fault.New(fault.InvalidArgument, "The plugin's tool %s cannot be listed: %v.", tool.GetName(), err)
		}
	}
	return nil
}

// claimsOf lists the tool names and route prefixes that a plugin needs for itself alone.
func claimsOf(d *hostcore.Declaration) (claims []string) {
	for _, tool := range mcpTools(d.Manifest) {
		claims = append(claims, "the tool name "+strings.ToLower(tool.GetName()))
	}
	for _, prefix := range d.Prefixes {
		claims = append(claims, "the route "+prefix)
	}
	return claims
}

// IsEndpoint reports whether a request is for a plugin's MCP endpoint.
func (h *Host) IsEndpoint(r *http.Request) bool {
	p := (*h.byPrefix.Load())[hostcore.RoutePrefix(r.URL.Path)]
	if p == nil {
		return false
	}
	route, _ := p.version.Load().RouteOf(r)
	return route != nil && route.Endpoint != ""
}

// Authenticator returns the person whose request it is.
type Authenticator = func(*http.Request) (*authn.Principal, error)

// Routes serves the route prefixes that plugins own, and leaves all others to next.
// owner authenticates people. frame, unless it is nil, takes those for pages, and calls ServePage.
func (h *Host) Routes(
	owner Authenticator, frame func(http.ResponseWriter, *http.Request, Page), next http.Handler,
) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var p *plugin
		if byPrefix := *h.byPrefix.Load(); len(byPrefix) > 0 {
			p = byPrefix[hostcore.RoutePrefix(r.URL.Path)]
		}
		if p == nil {
			next.ServeHTTP(w, r)
			return
		}
		v := p.version.Load()
		if page := v.PageOf(r); page != nil && frame != nil {
			frame(w, r, Page{page, p.name, v.Declaration})
		} else if err := p.serveHTTP(w, r, owner); err != nil {
			web.Error(w, r, err)
		}
	})
}

func (p *plugin) serveHTTP(w http.ResponseWriter, r *http.Request, owner Authenticator) error {
	// A request is authorized by the version that will serve it, so the process is acquired first.
	process, unavailable := p.acquire(r.Context(), requestWork)
	declaration := p.version.Load().Declaration
	release := func() {}
	if unavailable == nil {
		declaration = process.instance.Declaration
		release = sync.OnceFunc(process.release)
		defer release()
	}
	route, notFound := declaration.RouteOf(r)
	if route == nil {
		if p.host.nodePrincipal(web.Bearer(r)) != nil {
			return errNoCallback
		}
		notFound.ServeHTTP(w, r)
		return nil
	}
	caller, err := p.authenticate(r, declaration, route, owner)
	if err != nil {
		return err
	}
	told := routeCaller(caller, declaration)
	switch err := declaration.AdmitRoute(told, route, r.Method); {
	case err != nil:
		return err
	case route.Endpoint != "":
		release() // each of its calls finds a process for itself
		p.host.opts.ServeMCP(w, r, caller, route.Endpoint)
		return nil
	case unavailable != nil:
		return unavailable
	}
	share := caller.Share()
	if err := p.requests.begin(p.name, share); err != nil {
		return err
	}
	defer p.requests.end(share)

	ctx, unbind := bind(r.Context(), told, declaration)
	defer unbind()
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer context.AfterFunc(process.requests, func() { cancel(errRequestCancelled) })()
	r = r.WithContext(ctx)
	// The plugin, which shares the broker's memory, may keep the body whole.
	var reservation memory.Reservation
	defer reservation.Release()
	if err := p.host.opts.Requests.Admit(w, r, share, &reservation, cancel); err != nil {
		return err
	}
	if err := p.audit(r, route, told); err != nil {
		return err
	}
	r.Body = http.MaxBytesReader(w, r.Body, p.host.opts.Requests.Bytes)
	return process.instance.Relay(w, r, told, func(part []byte) error { return web.Flush(w, r, part) })
}

// audit records a node's request, and durably any change that a person asks for, so that no plugin can forget to.
func (p *plugin) audit(r *http.Request, route *hostcore.Route, caller hostcore.Caller) error {
	record := principalOf(caller).AuditRecord("route."+p.name, route.Pattern)
	record.Time, record.Outcome = time.Now(), audit.Received
	switch {
	case caller.Kind == protocol.Node:
		p.host.opts.Audit.Add(record)
	case caller.IsPerson() && r.Method != http.MethodGet && r.Method != http.MethodHead:
		return p.host.commitFor(caller)(record, nil)
	}
	return nil
}

// A node follows no redirect and reads only JSON, so a ServeMux's own answers would tell it nothing.
var errNoCallback = fault.New(fault.NotFound,
	`No route has this method and path. No part of a path may be empty, "." or "..".`)

var errRequestCancelled = fault.New(fault.PluginUnavailable,
	"The plugin was stopped or replaced during the request, which may have taken effect.")

// Page is a plugin's page of the console.
type Page struct {
	*pb.Page
	Plugin string

	declaration *hostcore.Declaration
}

// OpensFor reports whether a person may open the page.
func (page Page) OpensFor(person *authn.Principal) bool { return page.admit(person) == nil }

// PerUser reports whether the page shows each user data of their own.
func (page Page) PerUser() bool { return page.declaration.GetPerUser() }

func (page Page) admit(person *authn.Principal) error {
	return page.declaration.AdmitPage(routeCaller(person, page.declaration), page.Page)
}

// PageVersion changes with the plugin's state and settings, and with the data that a person can see on the page. It
// tells nothing of another user's data.
func (h *Host) PageVersion(page Page, person *authn.Principal) (string, error) {
	p, err := h.find(page.Plugin)
	if err := cmp.Or(err, page.admit(person)); err != nil {
		return "", err
	}
	run, err := status[runState](h, "state", order{Name: p.name})
	return fmt.Sprint(run.State, " ", run.StartedAt, " ", p.state.ChangesFor(person.User().ID)), err
}

// Pages lists those of all plugins, running or not.
func (h *Host) Pages() (pages []Page) {
	for _, p := range h.sorted() {
		v := p.version.Load()
		for _, page := range v.GetPages() {
			pages = append(pages, Page{page, p.name, v.Declaration})
		}
	}
	return pages
}

// ServePage passes the request for a page to its plugin. It does not wait for one that is not running.
func (h *Host) ServePage(w http.ResponseWriter, r *http.Request, page Page, owner *authn.Principal) error {
	p, err := h.find(page.Plugin)
	if err := cmp.Or(err, page.admit(owner)); err != nil {
		return err
	}
	if run, _ := status[runState](h, "state", order{Name: p.name}); !run.Ready {
		return p.unavailable()
	}
	return p.serveHTTP(w, r, func(*http.Request) (*authn.Principal, error) { return owner, nil })
}
