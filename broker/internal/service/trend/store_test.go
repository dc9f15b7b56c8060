package trend

import (
	"context"
	"errors"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/rs/zerolog"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/broker/internal/platform/store/badger"
)

type countingStore struct {
	store.Store
	writes int
	full   bool
}

func (s *countingStore) Update(ctx context.Context, change func(store.Tx) error) error {
	if s.full {
		return errors.New("the disk is full")
	}
	s.writes++
	return s.Store.Update(ctx, change)
}

func TestOnlySaveWritesAndWhatItWritesComesBack(t *testing.T) {
	db, err := badger.Open(t.TempDir(), zerolog.Nop())
	if err != nil {
		t.Fatal(err)
	}
	defer db.Close()
	disk := &countingStore{Store: db}
	random, now := rand.New(rand.NewPCG(5, 6)), time.Date(2030, 1, 2, 0, 0, 0, 0, time.UTC)
	tool := audit.ToolKey{Listing: 7}
	counted := Open(disk, zerolog.Nop())
	for round := range 20 { // over two days, so that hours replace others
		before := disk.writes
		for range 50 {
			now = now.Add(time.Duration(random.IntN(400)) * time.Second)
			counted.Count(&audit.Record{
				Time: now, Action: "call", Listed: tool, Outcome: []string{audit.OK, audit.ToolError}[random.IntN(2)],
				WhoID: "tok", DurationMS: 900 * random.Float64(),
			})
		}
		disk.full = true
		counted.Save()
		disk.full = false
		if disk.writes != before {
			t.Fatal("counting wrote to the store")
		}
		counted.Save()
		before = disk.writes
		counted.Save()
		loaded := Open(disk, zerolog.Nop())
		_, want := counted.Last(now, 24, time.Hour)
		_, got := loaded.Last(now, 24, time.Hour)
		if got != want || got.Calls == 0 || loaded.ToolCalls(now, tool) != counted.ToolCalls(now, tool) ||
			loaded.UseBy(now, "tok") != (Use{want.Calls, want.Errors}) || disk.writes != before {
			t.Fatalf("round %d: got %v, want %v, after %d needless writes", round, got, want, disk.writes-before)
		}
	}
}
