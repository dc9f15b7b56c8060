package agentlink

import (
	"maps"
	"slices"
	"testing"

	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/internal/wire"
)

func TestOnlyOneOfTwoClaimsForACallIsMadeOrHeld(t *testing.T) {
	x, y, z := wire.Origin{Epoch: "e", ID: 1}, wire.Origin{Epoch: "e", ID: 2}, wire.Origin{Epoch: "e", ID: 3}
	own := []*call{
		{frame: wire.Frame{ID: 5}}, {frame: wire.Frame{ID: 20}, claim: fleet.Claim{Origin: y}, reclaimed: true},
	}
	all := claims{10: x, 11: x, 21: y, 30: z}
	held := all.merge(own, []uint64{5, 10, 21, 30, 40})
	if !maps.Equal(all, claims{11: x, 20: y, 30: z}) || !slices.Equal(held, []uint64{5, 30, 40}) {
		t.Fatalf("the claims are %v, and the held calls %v", all, held)
	}
}
