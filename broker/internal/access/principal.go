// Package access says who is asking and what they may use.
package access

import (
	"context"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/nexusd/nexusd/agentlink/fault"
)

// TagPrefix marks a node selector that names a tag.
const TagPrefix = "tag:"

// Scope narrows a credential. The zero Scope allows every node and tool.
type Scope struct {
	// Nodes holds node ids and "tag:NAME", never node names: a rename widens nothing.
	Nodes []string `json:"nodes,omitempty"`
	// Tools holds patterns, in which * matches any characters.
	Tools    []string `json:"tools,omitempty"`
	ReadOnly bool     `json:"read_only"`
	// Approve holds each destructive call until the owner allows it.
	Approve bool `json:"approve"`
	// Permissions holds what plugins declare, as PLUGIN.NAME. Only the owner has them unasked.
	Permissions []string `json:"permissions,omitempty"`
}

// AllowsNode reports whether the node with this id and these tags is in scope.
func (s Scope) AllowsNode(id string, tags []string) bool {
	return len(s.Nodes) == 0 || slices.ContainsFunc(s.Nodes, func(selector string) bool {
		tag, isTag := strings.CutPrefix(selector, TagPrefix)
		return selector == id || isTag && slices.Contains(tags, tag)
	})
}

// AllowsTool reports whether a tool is in scope. readOnly is the word of the
// node that would run it.
func (s Scope) AllowsTool(name string, readOnly bool) bool {
	if s.ReadOnly && !readOnly {
		return false
	}
	return len(s.Tools) == 0 || slices.ContainsFunc(s.Tools, func(pattern string) bool {
		matched, _ := path.Match(pattern, name) // checked when the scope was made
		return matched
	})
}

// AllowsAnyTool reports whether the scope leaves tools alone.
func (s Scope) AllowsAnyTool() bool { return len(s.Tools) == 0 && !s.ReadOnly }

// Check refuses a pattern that is malformed.
func (s Scope) Check() error {
	for _, pattern := range s.Tools {
		if _, err := path.Match(pattern, ""); err != nil || pattern == "" {
			return fault.New(fault.InvalidArgument, "%q is not a tool name or a pattern such as read_*.", pattern)
		}
	}
	return nil
}

// Kind says by what a principal is known.
type Kind string

// The kinds that a Registry knows. Plugins add more.
const (
	Owner    Kind = "owner"
	MCPToken Kind = "token"
)

// Principal is someone who can call tools. It never changes.
type Principal struct {
	Kind  Kind
	ID    string
	Name  string
	Scope Scope
	// Issuer is the plugin that made its credential, if one did, and CredentialKind that credential's kind.
	Issuer, CredentialKind string
	// Resource is the only endpoint that an OAuth grant opens. It is empty for any other credential.
	Resource string

	expires time.Time
	valid   context.Context
}

// NewPrincipal returns a principal whose credential holds until valid ends.
func NewPrincipal(valid context.Context, kind Kind, id, name string, scope Scope) *Principal {
	return &Principal{Kind: kind, ID: id, Name: name, Scope: scope, valid: valid}
}

// ForOneServer reports whether it is a grant for a single server's endpoint.
func (p *Principal) ForOneServer() bool { return strings.HasPrefix(p.Resource, "/nodes/") }

var errRevoked = fault.New(fault.Unauthorized, "The credential was revoked, which cancelled this request. A call may have run in part.")

func (p *Principal) expired() bool { return !p.expires.IsZero() && !time.Now().Before(p.expires) }

// BindUntilExpiry is Bind for a stream, which has no end of its own.
func (p *Principal) BindUntilExpiry(ctx context.Context) (context.Context, context.CancelFunc) {
	ctx, release := p.Bind(ctx)
	if p.expires.IsZero() {
		return ctx, release
	}
	ctx, cancel := context.WithDeadline(ctx, p.expires)
	return ctx, func() {
		cancel()
		release()
	}
}

// Bind returns a context that also ends when the principal's credential is revoked.
func (p *Principal) Bind(ctx context.Context) (context.Context, context.CancelFunc) {
	if b, ok := ctx.(*Binding); ok && b.to == p { // a second one would show in the call rate
		return ctx, func() {}
	}
	b := p.NewBinding(ctx)
	return b, b.Release
}

// Binding is the context of Bind, for a caller that has reasons of its own to cancel.
type Binding struct {
	context.Context
	Cancel context.CancelCauseFunc

	to   *Principal
	stop func() bool
}

// NewBinding needs a Release.
func (p *Principal) NewBinding(ctx context.Context) *Binding {
	b := &Binding{to: p}
	if b.Context, b.Cancel = context.WithCancelCause(ctx); p.valid.Err() != nil {
		b.Cancel(errRevoked)
	}
	b.stop = context.AfterFunc(p.valid, func() { b.Cancel(errRevoked) })
	return b
}

// Release ends the context.
func (b *Binding) Release() {
	b.stop()
	b.Cancel(nil)
}
