package admin

import (
	"context"

	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/user"
)

// Owner describes the owner's account and its sign-ins.
func (s *Session) Owner() user.Summary {
	parts, err := s.openOwn(authz.View)
	if err != nil {
		return user.Summary{}
	}
	return parts.Users.Summary()
}

// ResetOwner sets up or recovers the owner's account.
func (s *Session) ResetOwner(ctx context.Context, reset user.Reset) (user.Link, error) {
	parts, err := s.open(authz.UseHost, "")
	if err != nil {
		return user.Link{}, err
	}
	return parts.Users.Reset(ctx, s.actor, reset)
}

// EndSignIn signs one browser out.
func (s *Session) EndSignIn(id string) error {
	parts, err := s.open(authz.Administer, "")
	if err != nil {
		return err
	}
	return parts.Users.End(s.actor, id)
}
