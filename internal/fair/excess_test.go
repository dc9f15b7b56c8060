package fair

import (
	"math/rand/v2"
	"strconv"
	"testing"
)

func TestDroppingTheExcessRestoresTheRuleAndNoMore(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 2000 {
		var u Usage
		limit, holders := 1+random.Int64N(1000), 1+random.IntN(8)
		for i := range holders {
			u.Add(strconv.Itoa(i), 1+random.Int64N(1<<random.IntN(12)))
		}
		excess := u.Excess(limit)
		for holder, n := range excess {
			u.Release(holder, n)
		}
		for i := range holders {
			holder := strconv.Itoa(i)
			if !u.Allows(limit, holder, 0) {
				t.Fatalf("%s still has too much of %d: %v", holder, limit, u.held)
			}
			for trimmed := range excess {
				if u.Held(trimmed) < u.Held(holder) {
					t.Fatalf("%s dropped some although %s has more: %v", trimmed, holder, u.held)
				}
			}
		}
		for holder := range excess {
			u.Add(holder, 1)
		}
		for holder := range excess {
			if u.Allows(limit, holder, 0) {
				t.Fatalf("%s dropped more than needed of %d: %v", holder, limit, u.held)
			}
		}
	}
}
