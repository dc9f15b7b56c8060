package authn

import (
	"errors"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/internal/fault"
)

type testMeter struct{ *counter }

func newTestMeter() testMeter { return testMeter{&counter{byID: map[string]*meter{}}} }

func (m testMeter) charge(at time.Time, rates []authz.Rate, calls int) error {
	if refusal := m.chargeHere(at, charge{Limits: []limit{{"t", "credential", rates}}, Calls: calls}); refusal != nil {
		return refusal
	}
	return nil
}

// since counts the times that are less than period before now.
func since(times []time.Time, now time.Time, period time.Duration) (count int) {
	for _, at := range times {
		if now.Sub(at) < period {
			count++
		}
	}
	return count
}

func TestAMeterKeepsEveryLimitAndItsWordOnWhenToTryAgain(t *testing.T) {
	for seed := range uint64(30) {
		random := rand.New(rand.NewPCG(seed, 0))
		rates := []authz.Rate{
			{Calls: 3 + random.IntN(5), Unit: "s"}, {Calls: 3 + random.IntN(100), Unit: "m"},
			{Calls: 3 + random.IntN(300), Unit: []string{"h", "d"}[seed%2]},
		}
		m := newTestMeter()
		var admitted []time.Time
		now := time.UnixMilli(1_800_000_000_000)
		for range 1000 {
			now = now.Add(time.Duration(random.IntN(1<<random.IntN(18))) * time.Millisecond)
			calls := 1 + random.IntN(3)
			if refusal, refused := errors.AsType[*fault.Error](m.charge(now, rates, calls)); refused {
				justified := false
				for _, rate := range rates {
					period := authz.Periods[rate.Unit]
					justified = justified || since(admitted, now, period+period/slotsPerPeriod)+calls > rate.Calls
				}
				if !justified {
					t.Fatalf("seed %d: %v, though there is room", seed, refusal)
				}
				if random.IntN(10) > 0 {
					continue
				}
				now = now.Add(time.Duration(refusal.RetryAfter) * time.Second)
				if m.charge(now.Add(-time.Second), rates, calls) == nil || m.charge(now, rates, calls) != nil {
					t.Fatalf("seed %d: %v, which was not the first second with room", seed, refusal)
				}
			}
			for range calls {
				admitted = append(admitted, now)
			}
			for _, rate := range rates {
				used, slots := since(admitted, now, authz.Periods[rate.Unit]), len(m.byID["t"].usage[rate.Unit])
				if used > rate.Calls || slots > slotsPerPeriod+1 {
					t.Fatalf("seed %d: %d calls in %d slots under %v", seed, used, slots, rate)
				}
			}
		}
	}
}

func TestAClockThatIsSetBackLocksNobodyOutForMoreThanAPeriod(t *testing.T) {
	m := newTestMeter()
	rates, now := []authz.Rate{{Calls: 1, Unit: "m"}}, time.Now()
	first := m.charge(now.AddDate(1, 0, 0), rates, 1)
	second := m.charge(now, rates, 1)
	if third := m.charge(now.Add(time.Minute), rates, 1); first != nil || second == nil || third != nil {
		t.Errorf("got %v, %v and %v", first, second, third)
	}
}
