package lifecycle

import (
	"context"

	"github.com/nexusd/nexusd/sdk"
)

const (
	nodeQuota = 16 << 20
	// leastCharge for a new record bounds how many a node can make.
	leastCharge = 4 << 10
)

// charge books a record's growth to the node that causes it, whoever made the
// record. It relies on a node's requests being served one at a time.
func (s *slot) charge(ctx context.Context, size int) error {
	caller, growth := sdk.CallerOf(ctx), max(size, leastCharge)
	if s.exists() {
		growth -= max(s.size, leastCharge)
	}
	if caller.Kind != sdk.NodeCaller || growth <= 0 {
		return nil
	}
	used := growth
	for e, err := range entries(ctx) {
		if err != nil {
			return err
		}
		used += e.Charged[caller.ID]
	}
	if used > nodeQuota {
		return sdk.Errorf(sdk.QuotaExceeded,
			`This node has used its %d MiB for Evolution records. The owner can free some with "nexusd evolution remove".`, nodeQuota>>20)
	}
	if s.Charged == nil {
		s.Charged = map[string]int{}
	}
	s.Charged[caller.ID] += growth
	return nil
}
