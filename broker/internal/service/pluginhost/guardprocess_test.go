package pluginhost

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/nexusd/nexusd/broker/internal/platform/store/postgres"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
)

func TestAVerdictsTimerWaitsForEveryUseOfTheStorageButNotForEver(t *testing.T) {
	for outage, want := range map[time.Duration]time.Duration{
		10 * time.Second: 11 * time.Second, time.Hour: postgres.OutageTimeout + time.Second,
	} {
		synctest.Test(t, func(t *testing.T) {
			start, timer := time.Now(), time.NewTimer(time.Second)
			begin := exceptLongestStorageWait(t.Context(), timer, start.Add(time.Second))
			defer time.AfterFunc(outage, begin()).Stop()
			begin()()
			check.Equal(t, "the timeout", (<-timer.C).Sub(start), want)
		})
	}
}
