package job

import (
	"context"
	"slices"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/platform/cluster"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
)

const (
	// movingFor is how long after a change of the members a job may be in no broker's table.
	movingFor = 15 * time.Second
	// storedListTimeout bounds what a list waits for the store.
	storedListTimeout = 3 * time.Second
)

const listJobs cluster.Method[Query, []toldState] = "job/list"

// Query chooses among the recorded jobs that run or whose outcome waits to be fetched.
type Query struct {
	// Owner is a credential's id, or Anyone.
	Owner   string
	Running bool
	// Awaited chooses instead the running jobs for whose outcome the Session's streams wait: all, or one request's.
	Awaited            bool
	Session, RequestID string
}

// matches needs table.mu.
func (q Query) matches(j *Job) bool {
	switch {
	case q.Owner != Anyone && j.Owner != q.Owner:
		return false
	case q.Awaited:
		isRequest := j.Client.RequestID != nil && (q.RequestID == "" || string(j.Client.RequestID) == q.RequestID)
		return isRequest && j.Client.Session == q.Session && j.running > 0 && j.Kind == ""
	}
	return j.listed() && (j.running > 0 || !q.Running && !j.expired())
}

// toldState is a State as one broker tells it to another.
type toldState struct {
	State  State
	Caller authn.Likeness
}

func tell(s State) toldState { return toldState{s, s.Caller.Likeness()} }

func (s toldState) state() State {
	s.State.Caller = s.Caller.Principal()
	return s.State
}

// List describes the jobs of all brokers, the newest first.
func (t *Table) List(ctx context.Context, q Query) []State {
	states := t.listOwn(q)
	if c := t.opts.Cluster; c != nil {
		answered := map[cluster.ID]bool{c.Self(): true}
		for _, answer := range listJobs.Gather(ctx, c, q) {
			answered[answer.From] = answer.Err == nil
			for _, told := range answer.Value {
				states = append(states, told.state())
			}
		}
		silent := slices.ContainsFunc(c.Members(), func(m cluster.Member) bool { return !answered[m.ID] })
		if searched := t.searched.Load(); silent || searched == nil || time.Since(*searched) < movingFor {
			states = append(states, t.listStored(ctx, q, answered, states)...)
		}
		seen := map[string]bool{} // a job that has just moved may have been told twice
		states = slices.DeleteFunc(states, func(s State) bool {
			again := seen[s.Handle]
			seen[s.Handle] = true
			return again
		})
	}
	slices.SortStableFunc(states, func(a, b State) int { return b.StartedAt.Compare(a.StartedAt) })
	return states
}

func (t *Table) listOwn(q Query) (states []State) {
	var jobs []*Job
	t.mu.Lock()
	if !q.Awaited {
		t.expire()
	}
	for _, j := range t.byID {
		if q.matches(j) {
			jobs = append(jobs, j)
		}
	}
	slices.SortFunc(jobs, func(a, b *Job) int { return b.Created.Compare(a.Created) })
	t.mu.Unlock()
	for _, j := range jobs {
		states = append(states, j.State())
	}
	return states
}

func (t *Table) serveList(_ context.Context, q Query) (told []toldState, _ error) {
	for _, state := range t.listOwn(q) {
		told = append(told, tell(state))
	}
	return told, nil
}

// listStored reads from their records the jobs that no answer could have: those of a silent broker, and those on their
// way to another. A client that missed one in a list might repeat its call.
func (t *Table) listStored(ctx context.Context, q Query, answered map[cluster.ID]bool, known []State) (found []State) {
	ctx, cancel := context.WithTimeout(ctx, storedListTimeout)
	defer cancel()
	holders, _ := t.holders(ctx) // without the store, the list has what the brokers have told
	for _, state := range known {
		delete(holders, state.Handle)
	}
	_ = t.opts.Store.View(ctx, func(tx store.Tx) error {
		for id, h := range holders {
			if q.Owner != Anyone && h.Credential != q.Owner || answered[h.Broker] && time.Since(h.Adopted) > movingFor {
				continue
			}
			entries := map[string]int{}
			if err := countEntries(tx, KeyPrefix+id+"/", entries); err != nil {
				return err
			}
			if j, err := t.readRecord(tx, id, entries[id]); err == nil && j.caller != nil && q.matches(j) {
				found = append(found, j.State())
			}
		}
		return nil
	})
	return found
}
