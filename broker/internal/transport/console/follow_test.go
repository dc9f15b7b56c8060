package console

import (
	"testing"
	"time"
)

func TestAPageThatIsLeftAloneAsksItsNodeEverLessOften(t *testing.T) {
	opened := time.Date(2027, 1, 1, 9, 41, 7, 0, time.UTC)
	var period time.Time
	var lastRead time.Duration
	reads := 0
	for idle := time.Duration(0); idle < 24*time.Hour; idle += 3 * time.Second {
		if now := opened.Add(idle).Truncate(nodeRefresh(idle)); !now.Equal(period) {
			period, lastRead = now, idle
			reads++
		}
		if behind := idle - lastRead; behind > min(max(idle/4, 30*time.Second), time.Hour) {
			t.Fatalf("after %v the page is %v behind", idle, behind)
		}
	}
	if reads > 70 {
		t.Errorf("a day took %d reads", reads)
	}
}
