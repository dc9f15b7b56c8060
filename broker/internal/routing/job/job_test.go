package job

import (
	"bytes"
	"context"
	"errors"
	"flag"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/fleettest"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
)

// watchedStore counts writes, and fails as many as it is told to.
type watchedStore struct {
	store.Store
	writes, failures atomic.Int64
	full             atomic.Bool
}

func (s *watchedStore) Update(ctx context.Context, change func(store.Tx) error) error {
	s.writes.Add(1)
	if s.full.Load() {
		return fault.New(fault.DiskFull, "The disk is full.")
	}
	if s.failures.Add(-1) >= 0 {
		return errors.New("the disk has failed")
	}
	s.failures.Store(0)
	return s.Store.Update(ctx, change)
}

// setup is a table, and the Runner of its rows.
type setup struct {
	*Table
	t     *testing.T
	db    *watchedStore
	owner *authn.Principal
	run   func(context.Context, Work) (mcp.Object, error)
}

func newSetup(t *testing.T) *setup {
	f := fleettest.New(t, func(*fleet.Node) fleet.Link { return nil })
	s := &setup{t: t, db: &watchedStore{Store: f.Options.Store}, owner: f.Owner}
	s.run = func(_ context.Context, w Work) (mcp.Object, error) { return mcp.AsObject(w.Call.Arguments), nil }
	s.open(Options{
		Store: s.db, Credentials: f.Credentials, Fleet: f.Fleet, MaxResult: 1 << 20, MaxSize: 1 << 20,
		RecordAfter: time.Hour, ResumeWithin: time.Millisecond,
	})
	t.Cleanup(func() { s.Close() })
	return s
}

func (s *setup) open(opts Options) {
	s.Table = Open(opts)
	must.Do(s.Start(s))
}

func (s *setup) restart() {
	s.Close()
	s.open(s.opts)
}

func (s *setup) Run(ctx context.Context, w Work) {
	result, err := s.run(ctx, w)
	_, _ = w.Row.End(result, err, false)
}

func (s *setup) Permit(Work) func() bool { return nil }

func (s *setup) token() *authn.Principal {
	_, secret, err := s.opts.Credentials.Create(s.owner, authn.NewID("t"), authz.ScopeSpec{}, time.Time{})
	must.Do(err)
	return must.Get(s.opts.Credentials.AuthenticateMCP(secret))
}

func (s *setup) fanOut(by *authn.Principal, arguments mcp.Raw, count int) *Job {
	rows := make([]*Row, count)
	for i := range rows {
		rows[i] = NewRow(Target{Name: fmt.Sprint(i)}, nil)
	}
	j := s.New(by, Client{})
	must.Do(j.FanOut(s.t.Context(), Call{Tool: "t", Input: Input{Arguments: arguments}}, rows, 0))
	j.giveHandle()
	return j
}

func (s *setup) finished(by *authn.Principal, arguments mcp.Raw) string {
	j := s.fanOut(by, arguments, 1)
	j.Wait(s.t.Context(), nil)
	check.Equal(s.t, "status", j.State().Status, Succeeded)
	return j.State().Handle
}

func (s *setup) keys() (count int) {
	must.Do(s.db.View(s.t.Context(), func(tx store.Tx) error {
		return tx.ScanKeys(KeyPrefix, "", store.Ascending, func(string) (bool, error) {
			count++
			return true, nil
		})
	}))
	return count
}

func (*setup) Reviewer(context.Context, *authn.Principal, Call) Review { return nil }

func report(j *Job) string {
	return string(must.Get(j.Report(context.Background(), true, func(int64) error { return nil })))
}

func TestAQuickCallNeverTouchesTheDisk(t *testing.T) {
	s := newSetup(t)
	for _, streams := range []bool{false, true} {
		j := s.New(s.owner, Client{RequestID: mcp.Raw("1")})
		must.Do(j.Begin(Call{Tool: "t"}, func(error) {}))
		must.Do(j.First().Sending(nil))
		if streams {
			must.Get(j.ID())
		}
		_, _ = j.First().End(mcp.Object{}, nil, false)
		j.Leave(true)
	}
	j := s.New(s.owner, Client{})
	must.Do(j.FanOut(t.Context(), Call{Tool: "t"}, []*Row{NewRow(Target{}, nil)}, time.Hour))
	j.Wait(t.Context(), nil)
	j.Leave(true)
	s.Close()
	check.Equal(t, "writes", s.db.writes.Load(), 0)
	check.Equal(t, "jobs and bytes", int64(len(s.byID))+s.sizes.Total()+s.counts.Total(), 0)
}

func TestJobsGoWhenTheyAreOldOrTheirCredentialIs(t *testing.T) {
	s := newSetup(t)
	revoked := s.token()
	old, young := s.finished(s.owner, mcp.Raw("{}")), s.finished(s.owner, mcp.Raw("{}"))
	perJob := s.keys()
	s.finished(revoked, mcp.Raw("{}"))
	must.Get(s.opts.Credentials.Revoke(s.owner, revoked.ID))
	s.mu.Lock()
	s.byID[old].updated = time.Now().Add(-Retention - time.Minute)
	s.byID[young].updated = time.Now().Add(-Retention + time.Minute)
	s.mu.Unlock()
	check.Equal(t, "listed", len(s.List(t.Context(), Query{Owner: Anyone})), 1)
	s.restart()
	check.Equal(t, "after a restart", s.List(t.Context(), Query{Owner: Anyone})[0].Handle, young)
	check.Equal(t, "fewer keys than two jobs had", s.keys() < perJob, true)
}

func TestACredentialWithinItsShareLosesNoJobToAnother(t *testing.T) {
	s := newSetup(t)
	large := mcp.TextResult(strings.Repeat("x", 100<<10))
	greedy := s.token()
	other, first := s.finished(s.owner, large), s.finished(greedy, large)
	for range 30 {
		s.finished(greedy, large)
	}
	held := s.sizes.Total()
	s.restart()
	check.Equal(t, "its own oldest is evicted", s.Find(greedy.ID, first), nil)
	check.Equal(t, "the other's is kept", s.Find(s.owner.ID, other) != nil, true)
	check.Equal(t, "bytes after a restart", s.sizes.Total(), held)
}

func TestOldResultsLeaveALaterCredentialAnEqualShare(t *testing.T) {
	s := newSetup(t)
	const credentials, results = 6, 40
	var last *authn.Principal
	for range credentials {
		last = s.token()
		for range results {
			s.finished(last, mcp.TextResult(strings.Repeat("x", 30<<10)))
		}
	}
	share := 2 * s.opts.MaxSize / (credentials + 1)
	if held := s.sizes.Held(last.ID); held < share*3/4 || s.sizes.Total() > 2*s.opts.MaxSize {
		t.Errorf("the last holds %d of %d bytes, and its share is %d", held, s.sizes.Total(), share)
	}
}

// A record that says "not sent" would have the next process send the call again.
func TestACallIsNotSentWhileTheDiskSaysThatItWasNot(t *testing.T) {
	for failures, sends := range map[int64]bool{1: true, 2: false} {
		s := newSetup(t)
		j := s.New(s.owner, Client{Tasks: TaskAtOnce})
		must.Do(j.Begin(Call{Tool: "t"}, func(error) {}))
		s.db.failures.Store(failures) // the second is that of deleting the record
		check.Equal(t, "it may be sent", j.First().Sending(nil) == nil, sends)
		if sends {
			s.restart()
			check.Equal(t, "jobs after a restart", len(s.List(t.Context(), Query{Owner: Anyone})), 0)
		}
	}
}

func TestAQuestionDoesNotWaitLongForAClientThatHasLeft(t *testing.T) {
	s := newSetup(t)
	j := s.New(s.owner, Client{RequestID: mcp.Raw("1")})
	connection, leave := context.WithCancel(t.Context())
	leave()
	_, refusal := j.First().Ask(t.Context(), connection, "who", "elicitation/create", mcp.Raw("{}"))
	check.Equal(t, "refusal", refusal, errUnanswered)
	check.Equal(t, "open questions", len(j.Questions()), 0)
}

func TestEachRowRunsAtMostOnceAndItsOutcomeSurvivesRestarts(t *testing.T) {
	must.Do(flag.Set("rapid.seed", "1"))
	must.Do(flag.Set("rapid.checks", "25"))
	s := newSetup(t)
	rapid.Check(t, func(r *rapid.T) {
		// Each row succeeds, fails, is cut off while it runs, or has its turn only once the broker is stopping.
		plans := rapid.SliceOfN(rapid.SampledFrom([]string{"ok", "fail", "cut", "wait"}), 1, 40).Draw(r, "plans")
		var sent sync.Map
		var restarted atomic.Bool
		var begun sync.WaitGroup
		begun.Add(len(plans))
		s.run = func(ctx context.Context, w Work) (mcp.Object, error) {
			plan := plans[w.Row.index]
			if plan == "wait" && !restarted.Load() {
				begun.Done()
				<-ctx.Done()
			}
			if err := w.Row.Sending(nil); err != nil {
				return nil, err
			}
			if plan != "wait" {
				begun.Done()
			}
			if _, again := sent.LoadOrStore(w.Target.Name, true); again {
				t.Errorf("row %s ran twice", w.Target.Name)
			} else if plan == "wait" && !restarted.Load() {
				t.Errorf("row %s began during the stop", w.Target.Name)
			}
			switch plan {
			case "cut":
				<-ctx.Done()
				return nil, context.Cause(ctx)
			case "fail":
				return nil, fault.New(fault.Failed, "failure %s.", w.Target.Name)
			}
			return mcp.AsObject(mcp.TextResult(fmt.Sprintf("result %s of %s.", w.Target.Name, w.Call.Arguments))), nil
		}
		handle := s.fanOut(s.owner, mcp.Raw("[7]"), len(plans)).State().Handle
		begun.Wait()
		s.Close()
		restarted.Store(true)
		s.open(s.opts)
		j := s.Find(s.owner.ID, handle)
		j.Wait(t.Context(), nil)
		got := report(j)
		for i, plan := range plans {
			want := fmt.Sprintf("result %d of [7].", i)
			switch plan {
			case "fail":
				want = fmt.Sprintf("failure %d.", i)
			case "cut":
				want = fmt.Sprintf(`"name":"%d","status":"error"`, i)
			}
			if !strings.Contains(got, want) {
				r.Fatalf("no %s in %s", want, got)
			}
		}
		s.restart()
		if again := report(s.Find(s.owner.ID, handle)); again != got {
			r.Fatalf("the report changed to %s", again)
		}
	})
}

// task begins a recorded call that the test ends.
func (s *setup) task(call Call) *Job {
	j := s.New(s.owner, Client{Tasks: TaskAtOnce})
	must.Do(j.Begin(call, func(error) {}))
	return j
}

func TestTheParamsThatWereSetAreStoredBeforeTheCallIsSent(t *testing.T) {
	s := newSetup(t)
	j := s.task(Call{Tool: "t", Input: Input{Extra: mcp.Raw(`{"_meta":"unseen"}`)}})
	j.First().SetExtra(mcp.Raw(`{"_meta":"shown"}`))
	must.Do(j.First().Sending(nil))
	must.Do(s.db.View(t.Context(), func(tx store.Tx) error {
		loaded, err := s.readJob(tx, j.id, j.storage.entries)
		check.Equal(t, "what a later process loads", string(loaded.Call.Extra), `{"_meta":"shown"}`)
		return err
	}))
}

func TestWaitReportsProgressOnlyWhenARowEnds(t *testing.T) {
	s := newSetup(t)
	next := make(chan struct{})
	s.run = func(context.Context, Work) (mcp.Object, error) {
		<-next
		return mcp.Object{}, nil
	}
	j := s.fanOut(s.owner, nil, 3)
	var reports []string
	j.Wait(t.Context(), func(params mcp.Raw) {
		if reports = append(reports, string(mcp.AsObject(params).Get("progress"))); len(reports) <= 3 {
			j.First().Notify(mcp.Progress, params) // as fleet_call does
			go func() { next <- struct{}{} }()
		}
	})
	check.Equal(t, "reports", strings.Join(reports, " "), "0 1 2")
}

func TestACancelDuringAStopHoldsInTheNextProcess(t *testing.T) {
	s := newSetup(t)
	j := s.task(Call{Tool: "t"})
	s.Drain()
	done, _ := j.First().End(nil, fault.New(fault.NotApproved, "The broker is stopping."), false)
	check.Equal(t, "it has ended", done, false)
	check.Equal(t, "cancelled", j.Cancel(t.Context()), true)
	s.run = func(context.Context, Work) (mcp.Object, error) {
		t.Error("it ran")
		return nil, nil
	}
	s.restart()
	j = s.Find(s.owner.ID, j.id)
	j.Wait(t.Context(), nil)
	check.Equal(t, "status", j.State().Status, Cancelled)
}

func TestAResultThatCannotFitEvictsNothing(t *testing.T) {
	s := newSetup(t)
	kept := s.finished(s.owner, mcp.Raw("{}"))
	j := s.task(Call{Tool: "t"})
	_, _ = j.First().End(mcp.AsObject(mcp.TextResult(strings.Repeat("x", int(s.opts.MaxSize)))), nil, false)
	check.Equal(t, "failure", j.State().Failure, fault.ResultTooLarge)
	check.Equal(t, "the older job is kept", s.Find(s.owner.ID, kept) != nil, true)
}

func TestAResultLargerThanAStoredValueSurvivesARestart(t *testing.T) {
	s := newSetup(t)
	s.opts.MaxSize = 4 * partSize
	j := s.task(Call{Tool: "t"})
	result := mcp.Object{{Name: "text", Value: mcp.Raw(`"` + strings.Repeat("abc", 2*partSize/3+1) + `"`)}}
	_, _ = j.First().End(result, nil, false)
	s.restart()
	got := must.Get(s.Find(s.owner.ID, j.id).Outcome(t.Context(), func(int64) error { return nil }))
	check.Equal(t, "the same result", bytes.Equal(got.Get("text"), result.Get("text")), true)
}

func TestAFleetCallWithNothingToRunWakesItsFollowers(t *testing.T) {
	s := newSetup(t)
	j := s.task(Call{Tool: "fleet_call"})
	changed := j.Changed()
	must.Do(j.FanOut(t.Context(), Call{Tool: "t"}, []*Row{NewRow(Target{}, errTooMany)}, 0))
	check.Receive(t, changed)
}

func TestAPrivateCallIsNeverSentWithoutItsArguments(t *testing.T) {
	s := newSetup(t)
	j := s.task(Call{Tool: "t", Private: true})
	must.Do(j.First().Sending(nil))
	err := j.First().Resend()
	check.Equal(t, "sending it anew", err, error(errArgumentsLost))
	_, _ = j.First().End(nil, err, false)
	s.restart()
	check.Contains(t, report(s.Find(s.owner.ID, j.id)), "It did not run")
}

func TestOnAFailingDiskResultsStayInMemory(t *testing.T) {
	s := newSetup(t)
	j := s.task(Call{Tool: "t"})
	must.Do(j.First().Sending(nil))
	s.db.failures.Store(1)
	_, _ = j.First().End(mcp.AsObject(mcp.TextResult("kept")), nil, false)
	check.Contains(t, report(s.Find(s.owner.ID, j.id)), "kept")
	s.restart()
	s.restart() // the first has deleted what was left
	check.Equal(t, "keys", s.keys(), 0)
}

func TestATaskRunsOnAFullDisk(t *testing.T) {
	s := newSetup(t)
	s.db.full.Store(true)
	j := s.task(Call{Tool: "t"})
	must.Do(j.First().Sending(nil))
	_, _ = j.First().End(mcp.AsObject(mcp.TextResult("kept")), nil, false)
	check.Contains(t, report(s.Find(s.owner.ID, j.id)), "kept")
}

func TestAResultThatIsDeliveredLateCanBeFetchedAgain(t *testing.T) {
	s := newSetup(t)
	j := s.New(s.owner, Client{RequestID: mcp.Raw("1")})
	must.Do(j.Begin(Call{Tool: "t"}, func(error) {}))
	_, _ = j.First().End(mcp.Object{}, nil, true)
	j.Leave(false)
	unlock := j.lock()
	j.updated = time.Now().Add(-time.Hour)
	unlock()
	j.Leave(true)
	check.Equal(t, "the job", s.Find(s.owner.ID, j.id), j)
}

func TestARowThatAReportShowsAsRunningOutlivesAStop(t *testing.T) {
	for _, wait := range []time.Duration{0, time.Second} {
		s := newSetup(t)
		stop := make(chan struct{})
		succeed := s.run
		s.run = func(context.Context, Work) (mcp.Object, error) {
			<-stop
			return nil, fault.New(fault.NodeOffline, "The broker is stopping.")
		}
		j := s.New(s.owner, Client{})
		call := Call{Tool: "t", Input: Input{Arguments: mcp.Raw("{}")}}
		must.Do(j.FanOut(t.Context(), call, []*Row{NewRow(Target{}, nil)}, wait))
		check.Equal(t, "stored before its rows begin", s.keys() > 0, wait == 0)
		// The stop comes while the report waits for memory.
		shown := must.Get(j.Report(context.Background(), false, func(int64) error {
			s.Drain()
			close(stop)
			j.Wait(t.Context(), nil)
			return nil
		}))
		check.Contains(t, string(shown), `"done":false`, j.id)
		j.Leave(true)
		s.run = succeed
		s.restart()
		j = s.Find(s.owner.ID, j.id)
		j.Wait(t.Context(), nil)
		check.Equal(t, "status", j.State().Status, Succeeded)
	}
}

// failedCall is one that its link has failed, though its row has not heard of that yet.
type failedCall struct{ fleet.SentCall }

func (failedCall) Keep() (fleet.Claim, bool) { return fleet.Claim{}, false }

type promiseCounter struct {
	Listener
	promises int
}

func (c *promiseCounter) Recorded() { c.promises++ }

func TestACallThatAStopHasCutOffIsNotAnnouncedAsRecorded(t *testing.T) {
	s := newSetup(t)
	var listener promiseCounter
	j := s.New(s.owner, Client{Tasks: TaskIfLong, Listener: &listener})
	must.Do(j.Begin(Call{Tool: "t"}, func(error) {}))
	must.Do(j.First().Sending(failedCall{}))
	s.Drain()
	must.Do(j.recordRunning())
	check.Equal(t, "events that say so", listener.promises, 0)
	check.Equal(t, "it is a task", j.IsTask(), false)
}

// keptCall is one that its node keeps.
type keptCall struct{ released *bool }

func (keptCall) Keep() (fleet.Claim, bool) { return fleet.Claim{Boot: "boot"}, true }

func (keptCall) Wait(context.Context, fleet.Caller) (mcp.Raw, error) { return nil, fleet.ErrAway }

func (c keptCall) Release() { *c.released = true }

// The round may be the first, or the answer to a question that the node still keeps.
func TestARoundThatFindsNoLinkDuringAStopIsLeftToTheNextProcess(t *testing.T) {
	for _, stopping := range []bool{false, true} {
		s := newSetup(t)
		j, released := s.task(Call{Tool: "t"}), false
		must.Do(j.First().Sending(keptCall{&released}))
		if stopping {
			s.Drain()
		}
		done, _ := j.First().End(nil, fault.New(fault.NodeOffline, "The node is offline."), false)
		check.Equal(t, "it has ended", done, !stopping)
		check.Equal(t, "its node may forget it", released, !stopping)
	}
}

func TestAResultThatItsResponseCarriesIsStoredOnlyIfThatFails(t *testing.T) {
	for _, delivered := range []bool{true, false} {
		s := newSetup(t)
		j := s.New(s.owner, Client{RequestID: mcp.Raw("1")})
		must.Do(j.Begin(Call{Tool: "t"}, func(error) {}))
		must.Do(j.recordRunning())
		before := s.db.writes.Load()
		result := mcp.AsObject(mcp.TextResult("carried"))
		_, _ = j.First().End(result, nil, false)
		result.Take("content")
		check.Equal(t, "writes before the response", s.db.writes.Load(), before)
		j.Leave(delivered)
		s.restart()
		if jobs := s.List(t.Context(), Query{Owner: Anyone}); delivered {
			check.Equal(t, "keys", len(jobs)+s.keys(), 0)
		} else {
			check.Contains(t, report(s.Find(Anyone, jobs[0].Handle)), "carried")
		}
	}
}
