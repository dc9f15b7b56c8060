package pluginhost

import (
	"sync"

	"github.com/nexusd/nexusd/internal/fair"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/hostcore"
)

// openRequests counts one kind of work that callers have open at a plugin. Strangers count as one caller.
type openRequests struct {
	mu    sync.Mutex
	usage fair.Usage
}

// begin needs an end, unless it fails.
func (o *openRequests) begin(plugin, callerID string) error {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.usage.Take(hostcore.MaxOpen, callerID, 1) {
		return nil
	}
	return fault.New(fault.RateLimited,
		"This caller has %d requests open at the plugin %s, which is its share. Nothing was run; try again shortly.",
		o.usage.Held(callerID), plugin)
}

func (o *openRequests) end(callerID string) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.usage.Release(callerID, 1)
}
