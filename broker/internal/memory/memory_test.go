package memory

import (
	"errors"
	"math/rand/v2"
	"testing"

	"github.com/KimMachineGun/automemlimit/memlimit"
)

func TestTheLowestKnownLimitCounts(t *testing.T) {
	none := func() (uint64, error) { return 0, errors.New("no limit") }
	for want, sources := range map[int64][]memlimit.Provider{
		512:     {memlimit.Limit(512), memlimit.Limit(4096)},
		4096:    {memlimit.Limit(1 << 63), memlimit.Limit(4096)},
		2048:    {none, memlimit.Limit(2048)},
		1 << 40: {none, none},
	} {
		if got := least(sources...); got != want {
			t.Errorf("%d, want %d", got, want)
		}
	}
	if size := Available(); size < 1<<26 || size == 1<<40 {
		t.Errorf("this machine is said to have %d bytes", size)
	}
}

func TestAPoolNeverLendsMoreThanItHasAndGetsAllBack(t *testing.T) {
	const size = 4 << 20
	random, pool, rooms, refusals := rand.New(rand.NewPCG(1, 2)), NewPool(size), make([]Room, 16), 0
	for range 10_000 {
		switch room := &rooms[random.IntN(len(rooms))]; random.IntN(4) {
		case 0:
			room.Shrink(random.Int64N(size))
		case 1:
			room.Release()
		default:
			taken, free := pool.Try(random.Int64N(1 << random.IntN(25)))
			if room.Adopt(&taken); !free {
				refusals++
			}
		}
		var lent int64
		for _, room := range rooms {
			lent += room.size
		}
		if lent > size+size/2 {
			t.Fatalf("%d bytes are lent", lent)
		}
	}
	for i := range rooms {
		(*Room)(nil).Adopt(&rooms[i])
	}
	for _, whole := range []int64{2 * size, Medium, Medium} {
		if _, free := pool.Try(whole); !free || refusals == 0 {
			t.Fatalf("no room for %d bytes, after %d refusals", whole, refusals)
		}
	}
	if _, free := pool.Try(Small); !free {
		t.Fatal("a full pool refuses a small message")
	}
}
