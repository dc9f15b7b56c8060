package admin

import (
	"slices"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/routing/approval"
	"github.com/nexusd/nexusd/internal/mcp"
)

// whose returns the id of the user to whom a caller's work belongs. A plugin's own is the broker's.
func whose(caller *authn.Principal) string { return caller.User().ID }

// nameOf returns a caller's name as the actor may know it.
func (s *Session) nameOf(caller *authn.Principal) string {
	if s.Allows(authz.UsePrivate, whose(caller)) {
		return caller.Name
	}
	return caller.PublicName()
}

// showCall takes out what only the call's own user sees. A guard's reason may quote the arguments.
func (s *Session) showCall(call approval.Call) approval.Call {
	call.Who = s.nameOf(call.Caller)
	if !s.Allows(authz.SeeContent, whose(call.Caller)) {
		call.Withheld, call.Arguments, call.Extra, call.State = true, mcp.Raw("{}"), nil, nil
		call.Demands = slices.Clone(call.Demands)
		for i := range call.Demands {
			call.Demands[i].Reason = ""
		}
	}
	return call
}

// Approvals lists the calls that need a decision.
func (s *Session) Approvals() []approval.Call {
	parts, err := s.openOwn(authz.View)
	if err != nil {
		return nil
	}
	mayRead := func(call approval.Call) bool { return s.Allows(authz.SeeContent, whose(call.Caller)) }
	calls := visible(s, parts.Approvals.ListAll(mayRead), func(call approval.Call) string { return whose(call.Caller) })
	for i := range calls {
		calls[i] = s.showCall(calls[i])
	}
	return calls
}

// openCall is open for a decision on a call.
func (s *Session) openCall(id string) (*Service, error) {
	for _, call := range s.Approvals() {
		if call.ID == id {
			return s.open(authz.Change, whose(call.Caller))
		}
	}
	return nil, s.missing(approval.ErrNoCall)
}

// missing is the error for an id that no list has.
func (s *Session) missing(notFound error) error {
	if parts, err := s.openOwn(authz.View); err == nil {
		return parts.Approvals.Missing(notFound)
	}
	return notFound
}

// Decide lets a waiting call run, or fails it.
func (s *Session) Decide(id string, allow bool) (approval.Call, error) {
	parts, err := s.openCall(id)
	if err != nil {
		return approval.Call{}, err
	}
	call, err := parts.Approvals.Decide(s.actor, id, allow)
	if err != nil {
		return approval.Call{}, err
	}
	return s.showCall(call), nil
}

// AllowTool lets a call run, and for an hour its credential's other calls of that tool on that node.
func (s *Session) AllowTool(id string) (approval.Allowance, error) {
	parts, err := s.openCall(id)
	if err != nil {
		return approval.Allowance{}, err
	}
	allowance, err := parts.Approvals.AllowTool(s.actor, id)
	if err == nil {
		allowance.Who = s.nameOf(allowance.Caller)
	}
	return allowance, err
}

// Allowances lists what credentials may call without asking.
func (s *Session) Allowances() []approval.Allowance {
	parts, err := s.openOwn(authz.View)
	if err != nil {
		return nil
	}
	list := visible(s, parts.Approvals.Allowances(), func(a approval.Allowance) string { return whose(a.Caller) })
	for i := range list {
		list[i].Who = s.nameOf(list[i].Caller)
	}
	return list
}

// RevokeAllowance ends an allowance.
func (s *Session) RevokeAllowance(id string) (approval.Allowance, error) {
	for _, allowance := range s.Allowances() {
		if allowance.ID == id {
			parts, err := s.open(authz.Change, whose(allowance.Caller))
			if err == nil {
				_, err = parts.Approvals.Revoke(s.actor, id)
			}
			return allowance, err
		}
	}
	return approval.Allowance{}, s.missing(approval.ErrNoAllowance)
}
