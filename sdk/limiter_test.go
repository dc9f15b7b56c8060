package sdk_test

import (
	"context"
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/sdktest"
)

func TestOneCallersStuckCallsLeaveASlotForAnother(t *testing.T) {
	checkASlotIsLeft(t, func(int) sdktest.Caller { return sdktest.Caller{Token: "greedy"} })
}

func TestAMembersManyTokensLeaveASlotForAnother(t *testing.T) {
	checkASlotIsLeft(t, func(n int) sdktest.Caller {
		return sdktest.Caller{UserID: "user_ben", Token: fmt.Sprint("greedy", n)}
	})
}

func checkASlotIsLeft(t *testing.T, greedy func(n int) sdktest.Caller) {
	const (
		atOnce = 4
		flood  = 40
	)
	p := sdk.New("narrow")
	running := make(chan struct{}, flood)
	unstuck := make(chan struct{})
	sdk.AddTool(p, sdk.Tool{Name: "read", AtOnce: atOnce}, func(ctx context.Context, _ struct{}) (string, error) {
		if sdk.CallerOf(ctx).Name != "other" {
			running <- struct{}{}
			<-unstuck
		}
		return "done", nil
	})
	host := sdktest.New(t, p)
	host.AddUser("ben", sdk.Member, "narrow.write")
	var calls sync.WaitGroup
	defer calls.Wait()
	defer close(unstuck)
	for n := range flood {
		calls.Go(func() {
			if _, err := host.Call(greedy(n), "read", nil); err != nil {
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
