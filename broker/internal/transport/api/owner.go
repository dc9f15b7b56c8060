package api

import (
	"github.com/nexusd/nexusd/broker/internal/core/owner"
	"github.com/nexusd/nexusd/internal/fault"
)

func (a *API) showOwner(request) (any, error) { return a.Owner.Summary(), nil }

// resetOwner passes by the password and the second factor, which only the host earns.
func (a *API) resetOwner(r request) (any, error) {
	if r.owner != a.Access.Local() {
		return nil, fault.New(fault.Forbidden,
			`The owner's account is set up and recovered on the broker's host only, with "nexusd admin".`)
	}
	var reset owner.Reset
	if err := r.decode(&reset); err != nil {
		return nil, err
	}
	return a.Owner.Reset(r.Context(), r.owner, reset)
}

func (a *API) endSignIn(r request) (any, error) {
	err := a.Owner.End(r.owner, r.PathValue("id"))
	return a.Owner.Summary(), err
}
