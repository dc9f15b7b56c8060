package admin

import (
	"context"

	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/user"
)

// Owner describes the actor's own account and its sign-ins.
func (s *Session) Owner() user.Summary {
	parts, err := s.openOwn(authz.View)
	if err != nil {
		return user.Summary{}
	}
	return parts.Users.Summary(s.User().ID)
}

// ResetOwner sets up the first user's account, or recovers anyone's.
func (s *Session) ResetOwner(ctx context.Context, reset user.Reset) (user.Link, error) {
	parts, err := s.open(authz.UseHost, "")
	if err != nil {
		return user.Link{}, err
	}
	return parts.Users.Reset(ctx, s.actor, reset)
}

// EndSignIn ends one of the actor's sign-ins or, for an admin, anyone's.
func (s *Session) EndSignIn(id string) error {
	parts, err := s.openOwn(authz.View)
	if err != nil {
		return err
	}
	return parts.Users.End(s.actor, id)
}
