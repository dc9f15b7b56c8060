package memory

import (
	"context"
	"math/rand/v2"
	"strconv"
	"testing"
	"testing/synctest"
)

func TestAPoolKeepsItsBoundsAndGetsAllBack(t *testing.T) {
	const limit = 4 << 20
	random, pool, reservations, refusals := rand.New(rand.NewPCG(1, 2)), NewPool(limit), make([]Reservation, 16), 0
	for range 10_000 {
		i := random.IntN(len(reservations))
		switch r, holder := &reservations[i], strconv.Itoa(i%3); random.IntN(5) {
		case 0:
			r.Shrink(random.Int64N(limit))
		case 1:
			r.Release()
		case 2:
			pool.TryGrow(r, holder, random.Int64N(1<<random.IntN(25)))
		default:
			taken, free := pool.Try(holder, random.Int64N(1<<random.IntN(25)))
			r.Replace(&taken)
			if !free {
				refusals++
			}
		}
		lent, all := map[string]int64{}, int64(0)
		for _, r := range reservations {
			lent[r.holder] += r.size
			all += r.size
		}
		if most := max(lent["0"], lent["1"], lent["2"]); most > limit+limit/4 || all > 2*(limit+limit/4) {
			t.Fatalf("%v bytes are lent", lent)
		}
	}
	for i := range reservations {
		(*Reservation)(nil).Replace(&reservations[i])
	}
	for _, holder := range []string{"0", "1"} {
		for _, whole := range []int64{2 * limit, Medium} {
			if _, free := pool.Try(holder, whole); !free || refusals == 0 {
				t.Fatalf("no memory for %d bytes, after %d refusals", whole, refusals)
			}
		}
	}
	if _, free := pool.Try("2", Small); !free {
		t.Fatal("a full pool refuses a small message")
	}
}

func TestAHolderWaitsOnlyBehindItself(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const limit = 8 << 20
		pool, granted := NewPool(limit), make(chan string, 4)
		wait := func(ctx context.Context, name, holder string, size int64) {
			go func() {
				if _, err := pool.Wait(ctx, holder, size); err == nil {
					granted <- name
				}
			}()
			synctest.Wait()
		}
		expect := func(want ...string) {
			t.Helper()
			synctest.Wait()
			if len(granted) != len(want) || len(want) > 0 && <-granted != want[0] {
				t.Fatalf("%d were granted, want %v", len(granted), want)
			}
		}
		first, _ := pool.Try("a", limit/2)
		ctx, cancel := context.WithCancel(t.Context())
		wait(ctx, "whole", "a", limit)
		wait(t.Context(), "small", "a", limit/4)
		wait(t.Context(), "half", "a", limit/2)
		expect()
		wait(t.Context(), "other", "b", limit/4)
		expect("other")
		cancel()
		expect("small")
		first.Release()
		expect("half")
	})
}
