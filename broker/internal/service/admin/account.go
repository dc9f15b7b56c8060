package admin

import (
	"context"

	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/owner"
)

// Owner describes the owner's account and its sign-ins.
func (s *Session) Owner() owner.Summary {
	parts, err := s.openOwn(authz.View)
	if err != nil {
		return owner.Summary{}
	}
	return parts.Owner.Summary()
}

// ResetOwner sets up or recovers the owner's account.
func (s *Session) ResetOwner(ctx context.Context, reset owner.Reset) (owner.Link, error) {
	parts, err := s.open(authz.UseHost, "")
	if err != nil {
		return owner.Link{}, err
	}
	return parts.Owner.Reset(ctx, s.actor, reset)
}

// EndSignIn signs one browser out.
func (s *Session) EndSignIn(id string) error {
	parts, err := s.open(authz.Administer, "")
	if err != nil {
		return err
	}
	return parts.Owner.End(s.actor, id)
}
