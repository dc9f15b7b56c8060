package clock

import (
	"sync"
	"testing"
	"testing/synctest"
	"time"
)

// gate is a lock that synctest can wait on.
type gate chan struct{}

func (g gate) Lock()   { g <- struct{}{} }
func (g gate) Unlock() { <-g }

func TestATimerThatIsReplacedWhileItWaitsForItsLockDoesNotRun(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var lock sync.Locker = make(gate, 1)
		var timer Timer
		ran := make(chan string, 2)
		lock.Lock()
		timer.Start(time.Second, lock, func() { ran <- "first" })
		time.Sleep(2 * time.Second)
		timer.Start(time.Second, lock, func() { ran <- "second" })
		lock.Unlock()
		if got := <-ran; got != "second" {
			t.Fatalf("the %s function ran", got)
		}
	})
}
