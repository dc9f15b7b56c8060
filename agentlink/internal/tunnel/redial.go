package tunnel

import (
	"context"
	"errors"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/nexusd/nexusd/internal/clock"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/wire"
)

const (
	minRedial = 100 * time.Millisecond
	// maxRedial brings a lone node back within 3 s of its broker.
	maxRedial = 2 * time.Second
	// refusedRedial applies where only a person can mend the cause.
	refusedRedial = 10 * time.Second
)

// redial decides the pause before each attempt to link.
type redial struct {
	mu       sync.Mutex
	failures int
	hints    wire.FleetHints
}

func (r *redial) reset() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.failures = 0
}

func (r *redial) setHints(hints wire.FleetHints) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.hints = hints
}

func (r *redial) currentHints() wire.FleetHints {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.hints
}

func (r *redial) wait(ctx context.Context, cause error) { clock.Sleep(ctx, r.next(cause)) }

func (r *redial) next(cause error) time.Duration {
	r.mu.Lock()
	defer r.mu.Unlock()
	code := fault.CodeOf(cause)
	ceiling := min(minRedial<<min(r.failures, 16), maxRedial)
	switch {
	case code == fault.Unauthorized, code == fault.VersionMismatch, code == fault.DuplicateIdentity:
		ceiling = refusedRedial
	case errors.Is(cause, wire.ErrProtocol):
		ceiling = maxRedial
	}
	pause := ceiling/2 + jitter(ceiling/2)
	// One lost link is mended at once. If the broker said it is stopping, or does
	// not answer, the whole fleet is waiting too.
	if r.failures > 0 || code == fault.Unavailable {
		pause += jitter(r.hints.Spread)
	}
	r.failures++
	return pause
}

func jitter(limit time.Duration) time.Duration {
	return rand.N(max(limit, 1)) //nolint:gosec // not a secret
}
