package plugincmd

import (
	"testing"
	"time"
	_ "time/tzdata"
)

func TestTheOffsetsGiveTheUsersTimeOnAnyDay(t *testing.T) {
	for _, name := range []string{"UTC", "America/New_York", "Australia/Lord_Howe", "Asia/Kathmandu"} {
		zone, err := time.LoadLocation(name)
		if err != nil {
			t.Fatal(err)
		}
		now := time.Date(2036, 6, 1, 0, 0, 0, 0, zone)
		periods := zoneAround(now)
		for at := now.AddDate(-29, 0, 0); at.Year() < 2045; at = at.Add(17 * time.Hour) {
			for len(periods) > 1 && periods[1].GetSinceUnix() <= at.Unix() {
				periods = periods[1:]
			}
			if _, want := at.Zone(); int(periods[0].GetSeconds()) != want {
				t.Fatalf("%v: got %d, want %d", at, periods[0].GetSeconds(), want)
			}
		}
	}
}
