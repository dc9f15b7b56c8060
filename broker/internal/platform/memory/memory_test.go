package memory

import (
	"errors"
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
