package diag

import (
	"testing"
	"time"

	"pgregory.net/rapid"
)

func TestASlowAnswerIsNeverTakenForAWrongClock(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		draw := func(name string, least time.Duration) time.Duration {
			return time.Duration(rapid.Int64Range(int64(least), int64(time.Hour)).Draw(t, name))
		}
		there, back, off, asked := draw("there", 0), draw("back", 0), draw("off", -time.Hour), time.Unix(1e9, 0)
		skew := Skew(asked.Add(there+off), asked, asked.Add(there+back))
		if skew < min(off, 0) || skew > max(off, 0) || (off-skew).Abs() > there+back {
			t.Fatalf("got %v", skew)
		}
	})
}
