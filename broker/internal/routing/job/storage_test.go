package job

import (
	"context"
	"encoding/json"
	"errors"
	"testing"

	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/internal/mcp"
)

// storedRows returns the rows as a later process would find them.
func (s *setup) storedRows(j *Job) map[int]rowState {
	all := entry{Rows: map[int]rowState{}}
	must.Do(s.db.View(s.t.Context(), func(tx store.Tx) error {
		for number := 1; ; number++ {
			data, err := j.read(tx, entryName(number))
			if errors.Is(err, store.ErrNotFound) {
				return nil
			}
			must.Do(json.Unmarshal(must.Get(data, err), &all))
		}
	}))
	return all.Rows
}

// A write that is under way when a row changes does not have that change.
func TestRowsThatShareWritesAreEachStoredBeforeTheyGoOn(t *testing.T) {
	const rows, rounds = 12, 3
	s := newSetup(t)
	s.run = func(_ context.Context, w Work) (mcp.Object, error) {
		for round := 1; round <= rounds; round++ {
			must.Do(w.Row.Sending(nil))
			if stored := s.storedRows(w.Row.job)[w.Row.index].Rounds; stored != round {
				t.Errorf("row %d may send its round %d, but the disk has %d", w.Row.index, round, stored)
			}
		}
		return mcp.Object{}, nil
	}
	j := s.fanOut(s.owner, mcp.Raw("{}"), rows)
	j.Wait(t.Context(), nil)
	check.Equal(t, "status", j.State().Status, Succeeded)
	stored := s.storedRows(j)
	for i := range rows {
		check.Equal(t, "a stored status", stored[i].Status, Succeeded)
	}
}
