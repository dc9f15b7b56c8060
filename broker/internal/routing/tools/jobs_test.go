package tools

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/platform/memory"
	"github.com/nexusd/nexusd/internal/mcp"
)

func TestOldResultsAreFreedWithoutAnotherCall(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		table := newJobs(t.Context(), 1<<20, 8<<20)
		_, err := table.start(t.Context(), &authn.Principal{}, "t", 1, []*row{{}},
			func(context.Context, *row, *memory.Reservation) (mcp.Object, error) { return nil, nil })
		time.Sleep(jobMemory + 2*time.Minute)
		table.close()
		if err != nil || len(table.all) > 0 || table.sizes.Total() > 0 {
			t.Errorf("%d jobs of %d bytes are kept: %v", len(table.all), table.sizes.Total(), err)
		}
	})
}
