package job

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/nexusd/nexusd/broker/internal/platform/memory"
	"github.com/nexusd/nexusd/internal/mcp"
)

func TestOldResultsAreFreedWithoutAnotherCall(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		table := NewTable(t.Context(), 1<<20, 8<<20)
		_, err := table.Start(t.Context(), "", "t", 1, []*Row{{}},
			func(context.Context, *Row, *memory.Reservation) (mcp.Object, error) { return nil, nil })
		time.Sleep(Retention + 2*time.Minute)
		table.Close()
		if err != nil || len(table.jobs) > 0 || table.sizes.Total() > 0 {
			t.Errorf("%d jobs of %d bytes are kept: %v", len(table.jobs), table.sizes.Total(), err)
		}
	})
}
