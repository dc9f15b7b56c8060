package job

import (
	"context"
	"strings"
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

func TestOneCredentialsJobsNeverEvictAnothers(t *testing.T) {
	table := NewTable(t.Context(), 1<<20, 1<<20)
	defer table.Close()
	run := func(owner string) *Job {
		result := mcp.AsObject(mcp.TextResult(strings.Repeat("x", 100<<10)))
		j, err := table.Start(t.Context(), owner, "t", 1, []*Row{{}},
			func(context.Context, *Row, *memory.Reservation) (mcp.Object, error) { return result, nil })
		if err != nil {
			t.Fatal(err)
		}
		j.Wait(t.Context(), nil)
		if row := j.Rows()[0]; row.Status != Succeeded {
			t.Fatal(row.Error)
		}
		return j
	}
	other := run("other")
	first := run("greedy")
	for range 30 {
		run("greedy")
	}
	if table.Find("greedy", first.Handle) != nil {
		t.Error("nothing was evicted")
	}
	if table.Find("other", other.Handle) != other {
		t.Error("another credential's job was evicted")
	}
}
