package chat

import (
	"testing"
	"testing/synctest"
	"time"
)

func TestWatchersHearOfEachChangeOfPresenceButNotOfARenewedPoll(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newPresenceTracker()
		step := func(what string, act func(), wantTold bool, want Presence) {
			t.Helper()
			before, _ := b.version()
			act()
			synctest.Wait()
			after, _ := b.version()
			if got, _ := b.presenceOf("ada"); got != want || (after != before) != wantTold {
				t.Fatalf("%s: %s, and watchers told: %v", what, got, after != before)
			}
		}
		var closePoll func()
		poll := func() {
			b.touch("ada")
			_, closePoll, _ = b.openPoll("ada")
		}
		step("at first", func() {}, false, Offline)
		step("a sign of life", func() { b.touch("ada") }, true, Connecting)
		step("another, in time", func() {
			time.Sleep(50 * time.Second)
			b.touch("ada")
			time.Sleep(50 * time.Second)
		}, false, Connecting)
		step("a poll", poll, true, Online)
		step("its renewal", func() {
			closePoll()
			time.Sleep(repollGrace / 2)
			poll()
			time.Sleep(time.Hour)
		}, false, Online)
		step("its end", func() { closePoll(); time.Sleep(repollGrace) }, true, Connecting)
		step("silence", func() { time.Sleep(connectingWindow) }, true, Offline)
	})
}

func TestOneAgentCannotHoldEveryOpenRequest(t *testing.T) {
	b := newPresenceTracker()
	opens := func(agent string) bool {
		_, _, err := b.openPoll(agent)
		return err == nil
	}
	_, closeFirst, _ := b.openPoll("ada")
	for range maxPolls - 1 {
		opens("ada")
	}
	if opens("ada") || !opens("bob") {
		t.Fatal("the limit is not one agent's")
	}
	closeFirst()
	if !opens("ada") {
		t.Fatal("a closed poll still counts")
	}
}
