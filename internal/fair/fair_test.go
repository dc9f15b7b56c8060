package fair

import (
	"math/rand/v2"
	"strconv"
	"testing"
)

func fill(u *Usage, limit int64, holder string) int64 {
	for taken := int64(0); ; taken++ {
		if !u.Take(limit, holder, 1) {
			return taken
		}
	}
}

func TestEachGreedyHolderLeavesHalf(t *testing.T) {
	var u Usage
	for i, want := range []int64{256, 128, 64, 32, 16, 8, 4, 2, 1, 1, 0} {
		if got := fill(&u, 256, strconv.Itoa(i)); got != want {
			t.Errorf("holder %d got %d, want %d", i, got, want)
		}
	}
}

func TestTheRuleHoldsForAnyOrder(t *testing.T) {
	for seed := range uint64(200) {
		random := rand.New(rand.NewPCG(seed, 0))
		limit, holders := 1+random.Int64N(1000), 1+random.IntN(5)
		var u Usage
		for range 500 {
			holder, n := strconv.Itoa(random.IntN(holders)), 1+random.Int64N(limit+1)
			if random.IntN(3) == 0 {
				u.Release(holder, min(n, u.Held(holder)))
			} else if within := u.Total()+n <= limit; !u.Take(limit, holder, n) && within {
				t.Fatalf("seed %d: refused %d, with %d of %d in use", seed, n, u.Total(), limit)
			}
			if u.Held(holder) > limit || u.Total() > 2*limit {
				t.Fatalf("seed %d: one has %d and all %d, with a limit of %d", seed, u.Held(holder), u.Total(), limit)
			}
			if holders == 1 && !u.Allows(limit, "newcomer", limit) {
				t.Fatalf("seed %d: one holder with %d keeps a newcomer from %d", seed, u.Total(), limit)
			}
		}
		for i := range holders {
			u.Release(strconv.Itoa(i), u.Held(strconv.Itoa(i)))
		}
		if u.Total() != 0 || len(u.held) != 0 {
			t.Fatalf("seed %d: %v is left", seed, u)
		}
	}
}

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
