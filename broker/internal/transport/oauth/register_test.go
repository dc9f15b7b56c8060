package oauth

import (
	"strconv"
	"testing"
	"time"
)

func TestAFloodOfRegistrationsReplacesOnlyItself(t *testing.T) {
	c, start := &clients{byKey: map[string]client{}}, time.Now().Add(-time.Hour)
	register := func(id, source string, created time.Time) {
		if err := c.trySave(client{ID: id, Source: source, Created: created}, unsaved); err != nil {
			t.Fatal(err)
		}
	}
	register("expired", "c", start.Add(-ungrantedTTL))
	register("waiting", "a", start)
	for i := range maxUngranted + 10 {
		register(strconv.Itoa(i), "b", start.Add(time.Duration(i+1)*time.Second))
	}
	for id, want := range map[string]bool{"expired": false, "waiting": true, "10": false, "11": true} {
		if _, kept := c.byKey[clientKeyPrefix+id]; kept != want {
			t.Errorf("%s is kept: %t", id, kept)
		}
	}
}
