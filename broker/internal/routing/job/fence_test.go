package job

import (
	"context"
	"testing"

	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/broker/internal/platform/store/postgres"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
)

// fencedStore is that of a broker which the others have removed.
type fencedStore struct{ store.Store }

func (fencedStore) Update(context.Context, func(store.Tx) error) error { return postgres.ErrFenced }

func TestARemovedBrokerNeverSaysThatARecordedCallDidNotRun(t *testing.T) {
	s := newSetup(t)
	j := s.New(s.token(), Client{})
	must.Do(j.Begin(Call{Tool: "t", Input: Input{Arguments: mcp.Raw(`{"ran":true}`)}}, func(error) {}))
	must.Do(j.recordRunning())
	id, db := must.Get(j.ID()), s.db.Store

	s.db.Store = fencedStore{db}
	_, err := j.First().End(nil, fault.New(fault.NodeOffline, "It did not run."), false)
	check.Equal(t, "its caller is told that the outcome is unknown", fault.Is(err, fault.OutcomeUnknown), true)
	check.Contains(t, err.Error(), id)
	check.Contains(t, report(j), string(fault.OutcomeUnknown))

	s.Close()
	s.db.Store = db
	s.open(s.opts)
	adopted := s.Find(Anyone, id)
	adopted.Wait(t.Context(), nil)
	check.Equal(t, "what the next broker makes of it", adopted.State().Status, Succeeded)
}

func TestACallWhoseRecordWasRefusedIsNotAnnouncedAsRecorded(t *testing.T) {
	s := newSetup(t)
	var listener promiseCounter
	j := s.New(s.token(), Client{Listener: &listener})
	must.Do(j.Begin(Call{Tool: "t"}, func(error) {}))
	s.db.Store = fencedStore{s.db.Store}
	must.Do(j.recordRunning())
	check.Equal(t, "events that say so", listener.promises, 0)
}
