package sdk_test

import (
	"context"
	"sync"
	"testing"
	"time"

	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/sdktest"
)

func TestOneCallersStuckCallsLeaveASlotForAnother(t *testing.T) {
	const (
		atOnce = 4
		flood  = 40
	)
	p := sdk.New("narrow")
	running := make(chan struct{}, flood)
	unstuck := make(chan struct{})
	sdk.AddTool(p, sdk.Tool{Name: "read", AtOnce: atOnce}, func(ctx context.Context, _ struct{}) (string, error) {
		if sdk.CallerOf(ctx).Name == "greedy" {
			running <- struct{}{}
			<-unstuck
		}
		return "done", nil
	})
	host := sdktest.New(t, p)
	var calls sync.WaitGroup
	defer calls.Wait()
	defer close(unstuck)
	for range flood {
		calls.Go(func() {
			if _, err := host.Call(sdktest.Caller{Token: "greedy"}, "read", nil); err != nil {
				t.Error(err)
			}
		})
	}
	for range atOnce - 1 {
		<-running
	}
	ctx, cancel := context.WithTimeout(t.Context(), 30*time.Second)
	defer cancel()
	for range flood {
		if _, err := host.CallContext(ctx, sdktest.Caller{Token: "other"}, "read", nil); err != nil {
			t.Fatal(err)
		}
	}
}
