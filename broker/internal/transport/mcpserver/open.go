package mcpserver

import (
	"sync"

	"github.com/nexusd/nexusd/internal/fair"
	"github.com/nexusd/nexusd/internal/fault"
)

var errTooManyOpen = fault.New(fault.RateLimited,
	"This credential has too many requests open. Nothing was run; try again when some have been answered.")

// openMessages counts those that have not been answered. Small ones reserve no memory, so this is their only bound.
type openMessages struct {
	limit int64

	mu    sync.Mutex
	usage fair.Usage
}

func (o *openMessages) take(credential string, count int) bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.usage.Take(o.limit, credential, int64(count))
}

func (o *openMessages) release(credential string, count int) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.usage.Release(credential, int64(count))
}
