//go:build linux

package chaos

import (
	"context"
	"debug/dwarf"
	"debug/elf"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	"github.com/nexusd/nexusd/scripts/internal/proc"
)

// layout says where a Go program's runtime keeps its figures. Only the broker has /metrics,
// so they are read as a debugger would, which needs a 64-bit build with symbols.
type layout struct {
	// goroutines is the address of their list, and status the offset of one's state.
	goroutines, status int64
	// liveHeap is the address of what the last collection found in use.
	liveHeap int64
	// collections is the address of their count, and period that of the longest time between two.
	collections, period int64
}

const (
	// runtimePeriod is the runtime's own, which collectEvery replaces for a moment.
	runtimePeriod = 2 * time.Minute
	collectEvery  = 50 * time.Millisecond
)

// dead is the runtime's state for a goroutine that has ended, and waits to be used again.
const dead = 6

func layoutOf(program string) (layout, error) {
	file, err := elf.Open(program)
	if err != nil {
		return layout{}, err
	}
	defer file.Close()
	symbols, _ := file.Symbols() // they are found missing below
	types, err := file.DWARF()
	if err != nil || file.Type != elf.ET_EXEC || file.Class != elf.ELFCLASS64 {
		return layout{}, errors.New(
			"the samples need 64-bit programs that are neither stripped nor position-independent")
	}
	offsets := map[string]int64{}
	for _, symbol := range symbols {
		offsets[symbol.Name] = int64(symbol.Value)
	}
	var within any
	entries := types.Reader()
	for entry, _ := entries.Next(); entry != nil; entry, _ = entries.Next() { // likewise
		if entry.Tag == dwarf.TagStructType {
			within = entry.Val(dwarf.AttrName)
		}
		offset, isMember := entry.Val(dwarf.AttrDataMemberLoc).(int64)
		if isMember && (within == "runtime.g" || within == "runtime.gcControllerState" || within == "runtime.mstats") {
			offsets[fmt.Sprint(within, ".", entry.Val(dwarf.AttrName))] = offset
		}
	}
	offsetOf := func(name string) int64 {
		at, found := offsets["runtime."+name]
		if !found {
			err = fmt.Errorf("this Go runtime has no %s", name)
		}
		return at
	}
	found := layout{
		offsetOf("allgs"), offsetOf("g.atomicstatus"),
		offsetOf("gcController") + offsetOf("gcControllerState.heapMarked"),
		offsetOf("memstats") + offsetOf("mstats.numgc"), offsetOf("forcegcperiod"),
	}
	return found, err
}

// read sets the live heap, and the goroutines with the dozen that the runtime has for itself.
func (l layout) read(pid int, u *usage) error {
	process, err := os.Open(fmt.Sprintf("/proc/%d/mem", pid))
	if err != nil {
		return err
	}
	defer process.Close()
	read := func(address int64, into any) {
		if err == nil {
			memory := io.NewSectionReader(process, address, int64(binary.Size(into)))
			err = binary.Read(memory, binary.NativeEndian, into)
		}
	}
	var live int64
	read(l.liveHeap, &live)
	u[liveHeap] = float64(live) / (1 << 20)
	var slice struct{ Start, Length int64 }
	read(l.goroutines, &slice)
	all := make([]int64, slice.Length)
	read(slice.Start, all)
	for _, address := range all {
		var status uint32
		read(address+l.status, &status)
		if status != dead {
			u[goroutines]++
		}
	}
	return err
}

// collect has a process collect its garbage twice, which also empties its sync.Pools. Otherwise the live heap would be
// that of whichever collection came last: mostly one under load, and by chance a much smaller one at rest.
func (l layout) collect(ctx context.Context, pid int) (err error) {
	process, err := os.OpenFile(fmt.Sprintf("/proc/%d/mem", pid), os.O_RDWR, 0)
	if err != nil {
		return err
	}
	defer process.Close()
	count := func() (collections uint32) {
		err = errors.Join(err, binary.Read(io.NewSectionReader(process, l.collections, 4), binary.NativeEndian,
			&collections))
		return collections
	}
	setPeriod := func(period time.Duration) {
		err = errors.Join(err, binary.Write(io.NewOffsetWriter(process, l.period), binary.NativeEndian, period))
	}
	wanted := count() + 3 // one may be under way
	setPeriod(collectEvery)
	for err == nil && count() < wanted {
		err = errors.Join(err, proc.Sleep(ctx, collectEvery))
	}
	setPeriod(runtimePeriod)
	return err
}
