// Package throttle limits how often something may be tried, by who tries it. It stores nothing.
package throttle

import (
	"context"
	"net/http"
	"sync"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"
	"golang.org/x/time/rate"

	"github.com/nexusd/nexusd/broker/internal/platform/cluster"
	"github.com/nexusd/nexusd/broker/internal/platform/web"
)

const countMethod cluster.Method[request, bool] = "throttle/count"

type action string

const (
	allow  action = "allow"
	reset  action = "reset"
	refund action = "refund"
)

// rule describes a Throttle, and tells it from the others of a Set.
type rule struct {
	Name   string
	Burst  int
	Period time.Duration
}

type request struct {
	Rule   rule
	Action action
	Key    string
}

// Set has a broker's throttles. In a cluster, the oldest broker counts for all. With a nil Set each Throttle stands
// alone.
type Set struct {
	cluster *cluster.Cluster

	mu     sync.Mutex
	byRule map[rule]*Throttle
}

// NewSet takes nil for a single broker.
func NewSet(c *cluster.Cluster) *Set {
	s := &Set{cluster: c, byRule: map[rule]*Throttle{}}
	countMethod.Handle(c, func(_ context.Context, r request) (bool, error) {
		return s.Get(r.Rule.Name, r.Rule.Burst, r.Rule.Period).countHere(r.Action, r.Key), nil
	})
	return s
}

// Get returns the Throttle with this name, which allows each key a burst of tries, and then one in each period.
func (s *Set) Get(name string, burst int, period time.Duration) *Throttle {
	if s == nil {
		s = NewSet(nil)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	r := rule{name, burst, period}
	if s.byRule[r] == nil {
		byKey, _ := lru.New[string, *rate.Limiter](8192) // fails only for a size below 1
		s.byRule[r] = &Throttle{rule: r, cluster: s.cluster, byKey: byKey}
	}
	return s.byRule[r]
}

// Throttle remembers the last few thousand keys. Its methods may ask another broker, so their caller must hold no lock.
type Throttle struct {
	rule    rule
	cluster *cluster.Cluster

	mu    sync.Mutex
	byKey *lru.Cache[string, *rate.Limiter]
}

// Allow counts one try.
func (t *Throttle) Allow(key string) bool { return t.count(allow, key) }

// Reset gives a key its whole burst again.
func (t *Throttle) Reset(key string) { t.count(reset, key) }

// Refund takes back one try that Allow has counted.
func (t *Throttle) Refund(key string) { t.count(refund, key) }

func (t *Throttle) count(what action, key string) bool {
	if allowed, asked := countMethod.AskOldest(t.cluster, request{t.rule, what, key}); asked {
		return allowed
	}
	return t.countHere(what, key)
}

func (t *Throttle) countHere(what action, key string) (allowed bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	limiter, known := t.byKey.Get(key)
	switch {
	case what == allow:
		if !known {
			limiter = rate.NewLimiter(rate.Every(t.rule.Period), t.rule.Burst)
			t.byKey.Add(key, limiter)
		}
		return limiter.Allow()
	case what == reset:
		t.byKey.Remove(key)
	case what == refund && known:
		limiter.AllowN(time.Now(), -1)
	}
	return false
}

// Source is the key of a request's address. An IPv6 /64 counts as one, since one host has all of it.
func Source(r *http.Request) string {
	address := web.Source(r)
	network, _ := address.Prefix(min(address.BitLen(), 64))
	return network.Addr().String()
}
