package tools

import (
	"context"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/platform/memory"
	"github.com/nexusd/nexusd/internal/mcp"
)

// Reserve comes before an answer of size bytes is put together, and fills into.
func (s *Service) Reserve(ctx context.Context, caller *authn.Principal, into *memory.Reservation, size int64) error {
	room, err := s.opts.Results.Wait(ctx, caller.ID, size)
	into.Merge(&room)
	return err
}

// keepInRoom is for a plugin's result. That is in memory already, so it cannot wait.
func (s *Service) keepInRoom(caller *authn.Principal, into *memory.Reservation, result mcp.Raw) error {
	room, free := s.opts.Results.Try(caller.ID, int64(len(result)))
	into.Merge(&room)
	if !free {
		return memory.ErrResultLost
	}
	return nil
}
