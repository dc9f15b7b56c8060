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
	firstRedial = 100 * time.Millisecond
	// lastRedial brings a lone node back within 3 s of its broker.
	lastRedial = 2 * time.Second
	// refusedRedial applies where only a person can mend the cause.
	refusedRedial = 10 * time.Second
)

// redial decides the pause before each attempt to link.
type redial struct {
	mu       sync.Mutex
	failures int
	advice   wire.Advice
}

func (r *redial) reset() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.failures = 0
}

func (r *redial) advise(advice wire.Advice) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.advice = advice
}

func (r *redial) advised() wire.Advice {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.advice
}

func (r *redial) wait(ctx context.Context, cause error) { clock.Sleep(ctx, r.next(cause)) }

func (r *redial) next(cause error) time.Duration {
	r.mu.Lock()
	defer r.mu.Unlock()
	code := fault.CodeOf(cause)
	longest := min(firstRedial<<min(r.failures, 16), lastRedial)
	switch {
	case code == fault.Unauthorized, code == fault.VersionMismatch, code == fault.DuplicateIdentity:
		longest = refusedRedial
	case errors.Is(cause, wire.ErrProtocol):
		longest = lastRedial
	}
	pause := longest/2 + jitter(longest/2)
	// One lost link is mended at once. If the broker said it is stopping, or does
	// not answer, the whole fleet is waiting too.
	if r.failures > 0 || code == fault.Unavailable {
		pause += jitter(r.advice.Spread)
	}
	r.failures++
	return pause
}

func jitter(most time.Duration) time.Duration {
	return rand.N(max(most, 1)) //nolint:gosec // not a secret
}
