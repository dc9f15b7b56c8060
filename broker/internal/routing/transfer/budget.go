package transfer

import (
	"math/bits"
	"sync"

	"github.com/nexusd/nexusd/internal/fair"
	"github.com/nexusd/nexusd/internal/wire"
)

// minReserved is the buffer that a download is guaranteed, whatever the others hold.
const minReserved = 4 * wire.MinChunk

// MinBuffer is the smallest budget that serves a download.
const MinBuffer = 16 * minReserved

// budget shares one amount of memory among all downloads, of which one credential may have half.
type budget struct {
	total int64

	mu    sync.Mutex
	usage fair.Usage
}

// admit sets aside minReserved for a download, if the budget allows.
func (b *budget) admit(credential string) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.usage.Take(b.total/2, credential, minReserved)
}

func (b *budget) release(credential string) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.usage.Release(credential, minReserved)
}

// resize changes what a download holds, if it may. An eighth of a credential's share is kept for its
// new downloads, and a quarter of the budget for everyone's. Of the rest no download holds more than
// is still free, so stalled ones cannot take it all.
func (b *budget) resize(credential string, from, to int64) bool {
	extra := max(to, minReserved) - max(from, minReserved)
	b.mu.Lock()
	defer b.mu.Unlock()
	free := b.total*3/4 - b.usage.Total() - extra
	if extra > 0 && (to-minReserved > free || !b.usage.Allows(b.total/2*7/8, credential, extra)) {
		return false
	}
	b.usage.Add(credential, extra)
	return true
}

// pools lends buffers whose sizes are powers of two, by the size's bit length.
var pools [20]sync.Pool

func getBuffer(size int64) *[]byte {
	if buffer, ok := pools[bits.Len64(uint64(size))].Get().(*[]byte); ok {
		return buffer
	}
	return new(make([]byte, size))
}

func putBuffer(buffer *[]byte) { pools[bits.Len(uint(len(*buffer)))].Put(buffer) }
