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
		var r redial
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
			perSecond[pause(&redial{hints: wire.FleetHints{Spread: spread}})/time.Second]++
		}
		if slices.Max(perSecond) > nodes/7 {
			t.Errorf("%s, the nodes return by the second as %v", name, perSecond)
		}
	}
}
