package tunnel

import (
	"context"
	"errors"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cenkalti/backoff/v5"

	"github.com/nexusd/nexusd/internal/clock"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/wire"
)

const (
	minRedial = 100 * time.Millisecond
	// maxRedial brings a lone node back within 3 s of its broker.
	maxRedial = 2 * time.Second
	// refusedRedial applies where only a person can fix the cause.
	refusedRedial = 10 * time.Second
)

// redial decides the pause before each attempt to link.
type redial struct {
	hints atomic.Pointer[wire.FleetHints]

	mu       sync.Mutex
	backoff  backoff.ExponentialBackOff
	retrying bool // an attempt has failed since the last link
}

func newRedial() *redial {
	// Each pause lies between half of its ceiling and all of it, which is three quarters of it ± a third.
	r := &redial{backoff: backoff.ExponentialBackOff{
		InitialInterval: minRedial * 3 / 4, MaxInterval: maxRedial * 3 / 4, Multiplier: 2, RandomizationFactor: 1.0 / 3,
	}}
	r.hints.Store(new(wire.FleetHints))
	return r
}

func (r *redial) reset() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.backoff.Reset()
	r.retrying = false
}

func (r *redial) wait(ctx context.Context, cause error) { clock.Sleep(ctx, r.next(cause)) }

func (r *redial) next(cause error) time.Duration {
	r.mu.Lock()
	defer r.mu.Unlock()
	code := fault.CodeOf(cause)
	pause := r.backoff.NextBackOff()
	switch {
	case code == fault.Unauthorized, code == fault.VersionMismatch, code == fault.DuplicateIdentity:
		pause = refusedRedial/2 + jitter(refusedRedial/2)
	case errors.Is(cause, wire.ErrProtocol):
		pause = maxRedial/2 + jitter(maxRedial/2)
	}
	// One lost link is redialled at once. If the broker said it is stopping, or does
	// not answer, the whole fleet is waiting too.
	if r.retrying || code == fault.Unavailable {
		pause += jitter(r.hints.Load().Spread)
	}
	r.retrying = true
	return pause
}

func jitter(limit time.Duration) time.Duration {
	return rand.N(max(limit, 1)) //nolint:gosec // not a secret
}
