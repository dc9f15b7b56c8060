// Package authn says who is asking. It keeps MCP tokens and OAuth grants.
package authn

import (
	"container/list"
	"context"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/platform/signal"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/sdk/protocol"
)

// Kind is the sort of credential that a principal has.
type Kind string

// The kinds that a Registry knows. Plugins add more.
const (
	Owner    Kind = "owner"
	MCPToken Kind = "token"
)

// Principal is someone who can call tools. Only its limits change, when its credential or its user is edited.
type Principal struct {
	Kind Kind
	ID   string
	Name string
	// Issuer is the plugin that made its credential, if one did, and CredentialKind that credential's kind.
	Issuer, CredentialKind string
	// PrivateName is set if its Name is its user's private data.
	PrivateName bool
	// Resource is the only endpoint that an OAuth grant opens. It is empty for any other credential.
	Resource string

	madeBy string // of its Holder
	valid  context.Context
	limits atomic.Pointer[limits]
	edited signal.Signal

	mu     sync.Mutex
	checks list.List // of func()
	// unwatch is set while there are checks.
	unwatch func() bool
}

// limits are replaced whole by an edit.
type limits struct {
	// granted is the credential's scope, and scope what is left of it within its user's rights.
	granted, scope authz.Scope
	// user is nil for a principal that acts for nobody, such as a plugin's own.
	user      *authz.User
	delegated bool
	rates     []authz.Rate
	expires   time.Time
	// userRates count for all of the user's credentials.
	userRates []authz.Rate
	counter   *counter
	// share is empty unless the user's credentials have one together.
	share string
}

// NewPrincipal returns a principal whose credential lasts until valid ends. Registry.Attach gives it a user.
func NewPrincipal(valid context.Context, kind Kind, id, name string, scope authz.Scope) *Principal {
	p := &Principal{Kind: kind, ID: id, Name: name, valid: valid}
	p.limits.Store(&limits{granted: scope, scope: scope})
	return p
}

// AnyAdmin returns a principal that is shown what any admin is. It is for listing tools, and can call nothing.
func AnyAdmin() *Principal {
	ended, end := context.WithCancel(context.Background())
	end()
	p := NewPrincipal(ended, Owner, "", "", authz.FullScope())
	p.actFor(authz.User{ID: "any admin", Role: authz.Admin}, false, nil)
	return p
}

// apply gives the principal a token's limits.
func (p *Principal) apply(token Token) {
	p.change(func(next *limits) {
		next.rates, _ = authz.ParseRates(token.Rates) // checked when they were set
		next.granted, next.expires = token.Scope(), token.ExpiresAt
		next.granted.NamesAsOf = token.ToolsSetAt
		next.granted.OneServer = isOneServer(p.Resource)
	})
}

func (p *Principal) actFor(user authz.User, delegated bool, counter *counter) {
	p.change(func(next *limits) {
		next.user, next.delegated, next.userRates, next.counter = &user, delegated, ratesOf(user), counter
		next.share = user.Share()
	})
}

// change edits the limits. When it returns, all work that they do not allow is cancelled.
func (p *Principal) change(edit func(*limits)) {
	p.mu.Lock()
	defer p.mu.Unlock()
	next := *p.limits.Load()
	edit(&next)
	if next.scope = next.granted; next.user != nil {
		next.scope = next.granted.Within(*next.user, next.delegated)
	}
	p.limits.Store(&next)
	p.runChecks()
	p.edited.Broadcast()
}

// runChecks needs p.mu.
func (p *Principal) runChecks() {
	for check := p.checks.Front(); check != nil; check = check.Next() {
		check.Value.(func())()
	}
}

func (p *Principal) recheck() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.runChecks()
}

func isOneServer(resource string) bool { return strings.HasPrefix(resource, "/nodes/") }

// Scope returns the present scope, which must not be changed. After an edit it returns another pointer.
func (p *Principal) Scope() *authz.Scope {
	if current := p.limits.Load(); current != nil {
		return &current.scope
	}
	return &authz.Scope{}
}

// Share is the name in which p holds its part of a limit: its ID, or its user's, if they could otherwise multiply that
// part by making credentials. It follows their role, so release a part under the name in which it was taken.
func (p *Principal) Share() string {
	if current := p.limits.Load(); current != nil && current.share != "" {
		return current.share
	}
	return p.ID
}

// User returns the user for whom p acts, who is the zero User if there is none.
func (p *Principal) User() authz.User { return p.Actor().User }

// Actor returns p as package authz judges it.
func (p *Principal) Actor() authz.Actor {
	current := p.limits.Load()
	if current == nil || current.user == nil {
		return authz.Actor{}
	}
	return authz.Actor{
		User: *current.user, Delegated: current.delegated, Manages: p.Kind == Owner && !p.revoked(),
		OnHost: p.Kind == Owner && p.ID == LocalID,
	}
}

// HiddenName stands for a Name that is private.
const HiddenName = "(private)"

// PublicName is the Name for others than its user.
func (p *Principal) PublicName() string {
	if p.PrivateName {
		return HiddenName
	}
	return p.Name
}

// AuditRecord returns the record of an action of p's.
func (p *Principal) AuditRecord(action, subject string) audit.Record {
	record := audit.Record{Who: p.Name, WhoID: p.ID, PrivateWho: p.PrivateName, Action: action, Subject: subject}
	if current := p.limits.Load(); current != nil && current.user != nil {
		record.User, record.UserID, record.Share = current.user.Name, current.user.ID, current.share
		if p.Kind != protocol.Node { // a node's may be a user who has only called it
			record.MadeBy = p.madeBy
		}
	}
	return record
}

// Edited returns a channel that the next edit closes.
func (p *Principal) Edited() <-chan struct{} { return p.edited.Next() }

var (
	errRevoked = fault.New(fault.Unauthorized,
		"The credential was revoked, which cancelled this request. A call may have run in part.")
	errEdited = fault.New(fault.Forbidden,
		"The credential was edited, or its user or the node was, and no longer allows this request, "+
			"which was cancelled. A call may have run in part.")
)

// Valid reports whether the credential has neither been revoked nor expired.
func (p *Principal) Valid() bool { return !p.revoked() && !p.expired() }

func (p *Principal) revoked() bool { return p.valid.Err() != nil }

func (p *Principal) expired() bool {
	expires := p.limits.Load().expires
	return !expires.IsZero() && !time.Now().Before(expires)
}

// addCheck calls run now, after each edit and after a revocation, never twice at once, until remove is called.
func (p *Principal) addCheck(run func()) (remove func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.checks.Len() == 0 {
		p.unwatch = context.AfterFunc(p.valid, p.recheck)
	}
	check := p.checks.PushBack(run)
	run()
	return func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		if p.checks.Remove(check); p.checks.Len() == 0 {
			p.unwatch()
		}
	}
}

// BindWhile is Bind for work that the scope has allowed. The context also ends if allowed is false, now or after
// an edit. allowed must not block.
func (p *Principal) BindWhile(ctx context.Context, allowed func() bool) (context.Context, context.CancelFunc) {
	bound, unbind := p.Bind(ctx)
	b := bound.(*Binding)
	remove := p.addCheck(func() {
		if p.revoked() {
			b.Cancel(errRevoked)
		} else if !allowed() {
			b.Cancel(errEdited)
		}
	})
	return bound, func() {
		remove()
		unbind()
	}
}

// BindUntilExpiry is Bind for a stream, which has no end of its own.
func (p *Principal) BindUntilExpiry(ctx context.Context) (context.Context, context.CancelFunc) {
	b := p.NewBinding(ctx)
	stopTimer := func() bool { return false }
	remove := p.addCheck(func() {
		stopTimer()
		if expires := p.limits.Load().expires; !expires.IsZero() {
			stopTimer = time.AfterFunc(time.Until(expires), func() { b.Cancel(context.DeadlineExceeded) }).Stop
		}
	})
	return b, func() {
		remove()
		stopTimer()
		b.Release()
	}
}

// Bind returns a context that also ends when the principal's credential is revoked.
func (p *Principal) Bind(ctx context.Context) (context.Context, context.CancelFunc) {
	if b, ok := ctx.(*Binding); ok && b.principal == p { // a second binding would slow every call
		return b, func() {}
	}
	b := p.NewBinding(ctx)
	return b, b.Release
}

// Binding is the context of Bind, for a caller that has reasons of its own to cancel.
type Binding struct {
	context.Context
	Cancel context.CancelCauseFunc

	principal *Principal
	stop      func()
}

// NewBinding returns a Binding, which the caller must Release.
func (p *Principal) NewBinding(ctx context.Context) *Binding {
	b := &Binding{principal: p}
	b.Context, b.Cancel = context.WithCancelCause(ctx)
	b.stop = p.addCheck(func() {
		if p.revoked() {
			b.Cancel(errRevoked)
		}
	})
	return b
}

// Release ends the context.
func (b *Binding) Release() {
	b.stop()
	b.Cancel(nil)
}
