package api

import (
	"reflect"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/internal/fault"
)

// ScopeChange is the body of PATCH /v1/tokens/{token} and /v1/grants/{grant}. What it leaves out stays.
type ScopeChange struct {
	// Nodes and Tools replace their lists. Nodes may be names.
	Nodes    []string `json:"nodes,omitzero"`
	AllNodes bool     `json:"all_nodes,omitempty"`
	Tools    []string `json:"tools,omitzero"`
	AllTools bool     `json:"all_tools,omitempty"`
	ReadOnly *bool    `json:"read_only,omitempty"`
	Approve  *bool    `json:"approve,omitempty"`
	// Permissions adds to those that it has. Without takes some away, and wins.
	Permissions  []string  `json:"permissions,omitempty"`
	Without      []string  `json:"without,omitempty"`
	ExpiresAt    time.Time `json:"expires_at,omitzero"`
	NeverExpires bool      `json:"never_expires,omitempty"`
}

// IsZero reports whether it changes nothing.
func (c ScopeChange) IsZero() bool { return reflect.ValueOf(c).IsZero() }

func (c ScopeChange) check() error {
	switch {
	case c.IsZero():
		return fault.New(fault.InvalidArgument, "The request names nothing to change.")
	case isEmptyList(c.Nodes) || isEmptyList(c.Tools):
		return fault.New(fault.InvalidArgument,
			`"nodes" or "tools" is an empty list. Name some, or set "all_nodes" or "all_tools" to allow all.`)
	case c.AllNodes && c.Nodes != nil, c.AllTools && c.Tools != nil, c.NeverExpires && !c.ExpiresAt.IsZero():
		return fault.New(fault.InvalidArgument, "The request both sets and lifts the limit on nodes, tools or time.")
	}
	return authz.ScopeSpec{Tools: c.Tools}.Check()
}

// isEmptyList finds a script's list that came out empty, which does not mean "everything".
func isEmptyList(list []string) bool { return list != nil && len(list) == 0 }

func (a *API) readEdit(r request) (authn.Edit, error) {
	var change ScopeChange
	if err := r.decode(&change); err != nil {
		return nil, err
	}
	if err := change.check(); err != nil {
		return nil, err
	}
	nodes, err := a.Fleet.Selectors(change.Nodes)
	if err != nil {
		return nil, err
	}
	return func(scope *authz.ScopeSpec, expires *time.Time) (err error) {
		if change.AllNodes || len(nodes) > 0 {
			scope.Nodes = nodes
		}
		if change.AllTools || len(change.Tools) > 0 {
			scope.Tools = change.Tools
		}
		if change.ReadOnly != nil {
			scope.ReadOnly = *change.ReadOnly
		}
		if change.Approve != nil {
			scope.Approve = *change.Approve
		}
		if change.NeverExpires || !change.ExpiresAt.IsZero() {
			*expires = change.ExpiresAt
		}
		scope.Permissions, err = a.Plugins.ChangePermissions(*scope, change.Permissions, change.Without)
		return err
	}, nil
}

func (a *API) editToken(r request) (any, error) {
	edit, err := a.readEdit(r)
	if err != nil {
		return nil, err
	}
	return a.Access.EditToken(r.owner, r.PathValue("token"), edit)
}

func (a *API) editGrant(r request) (any, error) {
	edit, err := a.readEdit(r)
	if err != nil {
		return nil, err
	}
	return a.Access.EditGrant(r.owner, r.PathValue("grant"), edit)
}
