package sdk_test

import (
	"context"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/sdktest"
)

func TestCallsPastAtOnceWaitTheirTurn(t *testing.T) {
	var running atomic.Int32
	p := sdk.New("narrow")
	large := strings.Repeat("x", 100<<10)
	sdk.AddTool(p, sdk.Tool{Name: "read", AtOnce: 2}, func(context.Context, struct{}) (string, error) {
		defer running.Add(-1)
		if n := running.Add(1); n > 2 {
			t.Errorf("%d calls run at once", n)
		}
		time.Sleep(5 * time.Millisecond)
		return large, nil
	})
	host := sdktest.New(t, p)
	var calls sync.WaitGroup
	for range 10 {
		calls.Go(func() {
			if result, err := host.Call(sdktest.Owner, "read", nil); err != nil || result.Text() != large {
				t.Error(len(result.Text()), err)
			}
		})
	}
	calls.Wait()
}
