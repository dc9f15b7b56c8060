package link

import (
	"math/bits"
	"sync"

	"github.com/nexusd/nexusd/internal/wire"
)

// buffers has those of chunks, whose sizes are powers of two, by the exponent.
var buffers [20]sync.Pool

// GetBuffer lends a buffer for a chunk, of at least size bytes.
func GetBuffer(size int64) *[]byte {
	exponent := bits.Len64(uint64(max(size, wire.MinChunk) - 1))
	if buffer, ok := buffers[exponent].Get().(*[]byte); ok {
		return buffer
	}
	return new(make([]byte, 1<<exponent))
}

// PutBuffer takes back a buffer of GetBuffer.
func PutBuffer(buffer *[]byte) { buffers[bits.Len(uint(len(*buffer)-1))].Put(buffer) }
