package tunnel

import (
	"io"
	"slices"
	"testing"
	"time"

	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/wire"
)

func TestALoneNodeRedialsSoonAndNeverWaitsLong(t *testing.T) {
	for range 100 {
		r := newRedial()
		if first := r.next(io.EOF); first > minRedial {
			t.Fatalf("the first pause is %v", first)
		}
		for range 100 {
			if pause := r.next(io.EOF); pause < minRedial/2 || pause+quicGracePeriod > 3*time.Second {
				t.Fatalf("a pause of %v", pause)
			}
		}
	}
}

func TestAFleetSpreadsItsReturnButOneLostLinkDoesNot(t *testing.T) {
	const nodes, spread = 5000, 10 * time.Second
	for name, pause := range map[string]func(*redial) time.Duration{
		"after a goodbye": func(r *redial) time.Duration { return r.next(fault.New(fault.Unavailable, "stopping")) },
		"after a crash": func(r *redial) time.Duration {
			if first := r.next(io.EOF); first > minRedial {
				t.Fatalf("the first pause is %v", first)
			}
			return r.next(io.EOF)
		},
	} {
		perSecond := make([]int, 12)
		for range nodes {
			r := newRedial()
			r.hints.Store(&wire.FleetHints{Spread: spread})
			perSecond[pause(r)/time.Second]++
		}
		if slices.Max(perSecond) > nodes/7 {
			t.Errorf("%s, the nodes return by the second as %v", name, perSecond)
		}
	}
}

func TestThePauseDoublesUpToItsLimitAndALinkResetsIt(t *testing.T) {
	r := newRedial()
	expect := func(cause error, ceiling time.Duration) {
		t.Helper()
		if pause := r.next(cause); pause < ceiling/2 || pause > ceiling {
			t.Fatalf("after %v the pause is %v, under a ceiling of %v", cause, pause, ceiling)
		}
	}
	for range 100 {
		for _, milliseconds := range []int{100, 200, 400, 800, 1600, 2000, 2000} {
			expect(io.EOF, time.Duration(milliseconds)*time.Millisecond)
		}
		r.reset()
		expect(wire.ErrProtocol, 2*time.Second)
		expect(fault.New(fault.Unauthorized, "removed"), 10*time.Second)
		r.reset()
	}
}
