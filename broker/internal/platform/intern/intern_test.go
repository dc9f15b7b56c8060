package intern

import (
	"runtime"
	"testing"
	"weak"

	"github.com/nexusd/nexusd/broker/internal/testbed/check"
)

func TestAValueIsSharedWhileItIsHeld(t *testing.T) {
	var table Table[int, [64]byte]
	held := table.Share(1, new([64]byte))
	table.Share(2, new([64]byte))
	check.Eventually(t, "the end of the value that nobody holds", func() bool {
		runtime.GC()
		_, known := table.values.Load(2)
		return !known
	})
	if table.Find(1) != held || table.Share(1, new([64]byte)) != held || table.Find(2) != nil {
		t.Error("the table does not have exactly the value that is held")
	}
}

func TestAnOwnerThatHoldsAValueOfItsTableIsFreed(t *testing.T) {
	owner := new(struct {
		table Table[int, [64]byte]
		held  *[64]byte
	})
	owner.held = owner.table.Share(1, new([64]byte))
	pointer := weak.Make(owner)
	check.Eventually(t, "the end of the owner", func() bool {
		runtime.GC()
		return pointer.Value() == nil
	})
}
