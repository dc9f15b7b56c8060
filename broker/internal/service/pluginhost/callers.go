package pluginhost

import (
	"context"
	"fmt"
	"net/http"
	"sync"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/platform/web"
	"github.com/nexusd/nexusd/internal/hostcore"
	pb "github.com/nexusd/nexusd/sdk/pluginv1"
	"github.com/nexusd/nexusd/sdk/protocol"
)

// callerOf returns p as a plugin gets it.
func callerOf(p *authn.Principal, d *hostcore.Declaration) hostcore.Caller {
	actor, scope := p.Actor(), p.Scope().ForPlugin(d.GetPerUser())
	caller := hostcore.Caller{
		Kind: string(p.Kind), ID: p.ID, Name: p.Name, User: describeUser(actor.User), Delegated: actor.Delegated,
		ReadOnly: scope.ReadOnly, Permissions: scope.Permissions, Issuer: p.Issuer, CredentialKind: p.CredentialKind,
		Principal: p,
	}
	if p.Kind == authn.Owner && !actor.User.IsAdmin() {
		caller.Kind = protocol.Member
		caller.Permissions = actor.PluginPermissions(d.FullPermissionNames(), d.GetPerUser())
	}
	return caller
}

// callerAt is callerOf for someone who reaches the plugin at this level.
func callerAt(p *authn.Principal, d *hostcore.Declaration, level authz.Level) hostcore.Caller {
	caller := callerOf(p, d)
	caller.ReadOnly, caller.Barred = level < authz.WriteAccess, level == authz.NoAccess
	return caller
}

// routeAccess returns how far p reaches a plugin's routes, endpoints, pages and commands.
func routeAccess(p *authn.Principal, d *hostcore.Declaration) authz.Level {
	actor := p.Actor()
	if actor.User.ID == "" && p.Kind != authn.Owner && p.Kind != protocol.Node { // the plugin itself has let it in
		return authz.WriteAccess
	}
	return actor.PluginAccess(d.GetName(), d.GetPerUser())
}

func routeCaller(p *authn.Principal, d *hostcore.Declaration) hostcore.Caller {
	return callerAt(p, d, routeAccess(p, d))
}

// bind returns a context that ends when the caller no longer has all that the plugin is told.
func bind(ctx context.Context, told hostcore.Caller, d *hostcore.Declaration) (context.Context, context.CancelFunc) {
	p := principalOf(told)
	return p.BindWhile(ctx, func() bool { return d.Covers(routeCaller(p, d), told) })
}

func principalOf(c hostcore.Caller) *authn.Principal { return c.Principal.(*authn.Principal) }

func describeUser(user authz.User) *pb.User {
	if user.ID == "" {
		return nil
	}
	return &pb.User{Id: user.ID, Name: user.Name, Role: string(user.Role), Disabled: user.Disabled}
}

// authenticate returns who makes a request. person finds a sign-in, the API token or the local socket.
func (p *plugin) authenticate(
	r *http.Request, d *hostcore.Declaration, route *hostcore.Route, person Authenticator,
) (*authn.Principal, error) {
	secret := web.Bearer(r)
	caller, valid, err := p.state.AuthenticateRoute(route, secret, func(audience string) (hostcore.Caller, bool) {
		switch audience {
		case protocol.Owner, protocol.Member:
			if principal, err := person(r); err == nil {
				return routeCaller(principal, d), true
			}
		case protocol.Node:
			if principal := p.host.nodePrincipal(secret); principal != nil {
				return routeCaller(principal, d), true
			}
		}
		return hostcore.Caller{}, false
	})
	if err != nil {
		return nil, err
	}
	if caller.Principal != nil {
		return principalOf(caller), nil
	}
	create := func() *authn.Principal {
		principal := authn.NewPrincipal(valid, authn.Kind(caller.Kind), caller.ID, caller.Name, authz.Scope{})
		principal.Issuer, principal.CredentialKind = caller.Issuer, caller.CredentialKind
		principal.PrivateName = caller.User != nil && d.GetPerUser()
		return principal
	}
	if caller.User == nil {
		return create(), nil
	}
	holder := authn.Holder{UserID: caller.User.GetId()}
	if caller.Delegated {
		holder.MadeBy = p.self.ID
	}
	return p.host.attached.get(valid, fmt.Sprint(d.GetPerUser()), func() *authn.Principal {
		return p.host.opts.Credentials.Attach(create(), holder)
	}), nil
}

// nodePrincipal returns the node that may call back with this device token, or nil.
func (h *Host) nodePrincipal(secret string) *authn.Principal {
	node, err := h.opts.Fleet.Authenticate(secret)
	if err != nil {
		return nil
	}
	record, valid := node.Grant()
	if !record.Enabled || !record.CallsBack() {
		return nil
	}
	return h.attached.get(valid, fmt.Sprint(record.Name, record.Holder, record.Permissions), func() *authn.Principal {
		scope := authz.Scope{Permissions: record.Permissions}
		principal := authn.NewPrincipal(valid, protocol.Node, record.ID, record.Name, scope)
		return h.opts.Credentials.Attach(principal, record.Holder)
	})
}

// attached has the principals of nodes and of plugins' credentials. One that is attached to its user stays in memory
// as long as its credential lasts, so a request must not make another.
type attached struct {
	mu sync.Mutex
	// byCredential is keyed by the context that ends with the credential.
	byCredential map[context.Context]attachment
}

type attachment struct {
	principal *authn.Principal
	madeFrom  string
}

// get calls create if the credential has no principal, if what that was made from has changed, or if its user has
// been disabled.
func (a *attached) get(valid context.Context, madeFrom string, create func() *authn.Principal) *authn.Principal {
	a.mu.Lock()
	defer a.mu.Unlock()
	old, known := a.byCredential[valid]
	if known && old.madeFrom == madeFrom && old.principal.Valid() {
		return old.principal
	}
	if a.byCredential == nil {
		a.byCredential = map[context.Context]attachment{}
	}
	if !known {
		context.AfterFunc(valid, func() {
			a.mu.Lock()
			defer a.mu.Unlock()
			delete(a.byCredential, valid)
		})
	}
	principal := create()
	a.byCredential[valid] = attachment{principal, madeFrom}
	return principal
}
