package doctor

import (
	"strings"
	"testing"
	"time"
)

func TestOneWildClockDoesNotSetTheOffsetThatIsReported(t *testing.T) {
	found := checkClock(time.Time{}, []clockOffset{{"a", 10 * time.Minute}, {"b", 900 * time.Hour}, {"c", 10 * time.Minute}})
	if len(found) != 1 || !strings.Contains(found[0].Summary, "about 10 minutes behind those of 3 of 3 nodes") {
		t.Fatalf("got %+v", found)
	}
}
