package trend

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
)

func TestItCountsTheLastDaysCallsAndEstimatesTheirDurations(t *testing.T) {
	random, trend, now := rand.New(rand.NewPCG(1, 2)), New(), time.Date(2030, 1, 2, 12, 29, 59, 0, time.UTC)
	trend.Count(&audit.Record{Time: now.Add(-24 * time.Hour), Action: "call", Outcome: "NODE_OFFLINE"})
	trend.Count(&audit.Record{Time: now, Action: "call", Outcome: audit.Running})
	trend.Count(&audit.Record{Time: now, Action: "token.create", Outcome: audit.OK})
	var durations []float64
	for i := range 1000 {
		durations = append(durations, math.Exp(random.Float64()*9-2))
		outcome := map[bool]string{true: audit.ToolError, false: audit.OK}[i%10 == 0]
		trend.Count(&audit.Record{
			Time: now.Add(-time.Duration(i+1) * time.Minute), Action: "call", Outcome: outcome,
			DurationMS: durations[i],
		})
	}
	periods, sum := trend.Last(now, 48, 30*time.Minute)
	if sum.Calls != 1000 || sum.Errors != 100 || periods[0].Calls != 0 || periods[46].Calls != 30 {
		t.Errorf("%d calls and %d errors, with %d in the first period and %d in the last but one", sum.Calls,
			sum.Errors, periods[0].Calls, periods[46].Calls)
	}
	slices.Sort(durations)
	for share, exact := range map[float64]float64{0.5: durations[499], 0.95: durations[949]} {
		if got := sum.Quantile(share); math.Abs(got/exact-1) > 0.2 {
			t.Errorf("the quantile %v is %v, and should be near %v", share, got, exact)
		}
	}
}
