package wakeup

import (
	"context"
	"testing"
	"testing/synctest"
	"time"
)

func TestNotificationsCoalesceAndACancelEndsTheWait(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithCancel(t.Context())
		signal, start := New(), time.Now()
		signal.Notify()
		signal.Notify()
		if !signal.Wait(ctx) || !signal.WaitFor(ctx, time.Minute) || time.Since(start) != time.Minute {
			t.Errorf("two notifications and two waits took %v", time.Since(start))
		}
		time.AfterFunc(time.Second, cancel)
		if Sleep(ctx, time.Hour) || time.Since(start) != time.Minute+time.Second {
			t.Errorf("the cancelled sleep ended after %v", time.Since(start))
		}
	})
}
