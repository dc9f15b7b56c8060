// Package throttle limits how often something may be tried, by who tries it.
package throttle

import (
	"net/http"
	"sync"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"
	"golang.org/x/time/rate"

	"github.com/nexusd/nexusd/broker/internal/platform/web"
)

// Throttle allows each key a burst of tries, and then one in each period.
type Throttle struct {
	burst  int
	period time.Duration

	mu    sync.Mutex
	byKey *lru.Cache[string, *rate.Limiter]
}

// New returns a Throttle that remembers the last few thousand keys.
func New(burst int, period time.Duration) *Throttle {
	byKey, _ := lru.New[string, *rate.Limiter](8192) // fails only for a size below 1
	return &Throttle{burst: burst, period: period, byKey: byKey}
}

// Allow counts one try.
func (t *Throttle) Allow(key string) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	limiter, _ := t.byKey.Get(key)
	if limiter == nil {
		limiter = rate.NewLimiter(rate.Every(t.period), t.burst)
		t.byKey.Add(key, limiter)
	}
	return limiter.Allow()
}

// Reset gives a key its whole burst again.
func (t *Throttle) Reset(key string) { t.byKey.Remove(key) }

// Refund takes back one try that Allow has counted.
func (t *Throttle) Refund(key string) {
	if limiter, ok := t.byKey.Peek(key); ok {
		limiter.AllowN(time.Now(), -1)
	}
}

// Source is the key of a request's address. An IPv6 /64 counts as one, since one host has all of it.
func Source(r *http.Request) string {
	address := web.Source(r)
	network, _ := address.Prefix(min(address.BitLen(), 64))
	return network.Addr().String()
}
