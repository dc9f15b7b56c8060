package download

import (
	"math/bits"
	"sync"

	"github.com/nexusd/nexusd/agentlink/wire"
)

// guaranteed is the buffer that a download keeps whatever the others hold.
const guaranteed = 4 * wire.MinChunk

// MinBuffer is the smallest budget that serves a download.
const MinBuffer = 16 * guaranteed

// budget shares one amount of memory among all downloads.
type budget struct {
	total int64

	mu   sync.Mutex
	used int64
}

// enter sets aside a download's guaranteed buffer, if there is room.
func (b *budget) enter() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.used+guaranteed > b.total {
		return false
	}
	b.used += guaranteed
	return true
}

func (b *budget) exit() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.used -= guaranteed
}

// resize changes what a download holds, if it may. A quarter of the budget is
// kept for newcomers, and of the rest nobody holds more than is still free, so
// stalled downloads cannot take it all.
func (b *budget) resize(from, to int64) bool {
	extra := max(to, guaranteed) - max(from, guaranteed)
	b.mu.Lock()
	defer b.mu.Unlock()
	if extra > 0 && to-guaranteed > b.total*3/4-b.used-extra {
		return false
	}
	b.used += extra
	return true
}

// pools lends buffers whose sizes are powers of two, by the size's bit length.
var pools [20]sync.Pool

func borrow(size int64) *[]byte {
	if buffer, ok := pools[bits.Len64(uint64(size))].Get().(*[]byte); ok {
		return buffer
	}
	return new(make([]byte, size))
}

func giveBack(buffer *[]byte) { pools[bits.Len(uint(len(*buffer)))].Put(buffer) }
