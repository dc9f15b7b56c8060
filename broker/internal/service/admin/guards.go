package admin

import (
	"context"
	"slices"

	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/service/pluginhost"
)

// Guards lists the plugins' guards, in the order in which they run.
func (s *Session) Guards() ([]pluginhost.GuardInfo, error) {
	parts, err := s.open(authz.Inspect, "")
	if err != nil {
		return nil, err
	}
	return parts.Plugins.Guards(), nil
}

// OrderGuards puts the named guards first.
func (s *Session) OrderGuards(ctx context.Context, names []string) error {
	parts, err := s.open(authz.Administer, "")
	if err != nil {
		return err
	}
	return parts.Plugins.OrderGuards(ctx, s.actor, names)
}

// EditGuard changes a guard's timeout, or what its failure means.
func (s *Session) EditGuard(
	ctx context.Context, name string, change pluginhost.GuardChange,
) (edited pluginhost.GuardInfo, err error) {
	parts, err := s.open(authz.Administer, "")
	if err != nil {
		return edited, err
	}
	err = parts.Plugins.EditGuard(ctx, s.actor, name, change)
	guards := parts.Plugins.Guards()
	if at := slices.IndexFunc(guards, func(g pluginhost.GuardInfo) bool { return g.Name == name }); at >= 0 {
		edited = guards[at]
	}
	return edited, err
}
