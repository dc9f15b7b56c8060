package stage3

import (
	"cmp"
	"context"
	"sync/atomic"
	"time"

	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/wakeup"
)

// Job owns the schedule, and makes one run at a time.
type Job struct {
	settings     atomic.Pointer[Settings]
	running      atomic.Bool // whoever sets it may make a run, which clears it
	reconfigured wakeup.Signal
	requests     chan chan<- result
}

type result struct {
	run Run
	err error
}

// NewJob returns a job that needs Configure before anything else.
func NewJob() *Job {
	return &Job{reconfigured: wakeup.New(), requests: make(chan chan<- result)}
}

// Configure takes new settings, or refuses them. A run under way keeps the old ones.
func (j *Job) Configure(next Settings) error {
	next, err := next.resolved()
	if err != nil {
		return err
	}
	j.settings.Store(&next)
	j.reconfigured.Notify()
	return nil
}

// dueAt follows from the history alone, so a restart neither adds a run nor delays one.
func (s Settings) dueAt(last Run) time.Time {
	return cmp.Or(last.FinishedAt, last.StartedAt).Add(time.Duration(s.IntervalMinutes) * time.Minute)
}

// Serve works until ctx ends.
func (j *Job) Serve(ctx context.Context) error {
	ticker := time.NewTicker(time.Minute)
	defer ticker.Stop()
	// Restarting the plugin for such an error would take the store from the nodes.
	logFailure := func(err error) {
		if err != nil && ctx.Err() == nil {
			sdk.Log(ctx).Error("Stage 3 cannot keep its schedule", "error", err)
		}
	}
	logFailure(closeInterrupted(ctx))
	for ctx.Err() == nil {
		logFailure(j.runIfDue(ctx))
		select {
		case <-ctx.Done():
		case <-ticker.C:
		case <-j.reconfigured:
		case reply := <-j.requests:
			run, err := j.run(ctx, *j.settings.Load(), "owner")
			reply <- result{run, err}
		}
	}
	return nil
}

func (j *Job) runIfDue(ctx context.Context) error {
	s := *j.settings.Load()
	if !s.Enabled {
		return nil
	}
	last, err := lastRun(ctx)
	if err != nil || time.Now().Before(s.dueAt(last)) {
		return err
	}
	// Just after a restart no node is back yet, and that should not cost a whole interval.
	if _, recipients, err := onlineNodes(ctx); err != nil || len(recipients) == 0 {
		return err
	}
	if !j.running.CompareAndSwap(false, true) {
		return nil // the owner's run is about to begin
	}
	_, err = j.run(ctx, s, "schedule")
	return err
}

func (j *Job) request(ctx context.Context) (<-chan result, error) {
	if !j.running.CompareAndSwap(false, true) {
		return nil, sdk.Errorf(sdk.Conflict, "Stage 3 is running already. Its history shows how that run ends.")
	}
	reply := make(chan result, 1)
	select {
	case j.requests <- reply:
		return reply, nil
	case <-ctx.Done():
		j.running.Store(false)
		return nil, ctx.Err()
	}
}

// Start begins a run, and does not wait for it.
func (j *Job) Start(ctx context.Context) error {
	if !j.settings.Load().configured() {
		return errNotConfigured
	}
	_, err := j.request(ctx)
	return err
}

// RunNow waits for a run, which goes on if the caller leaves.
func (j *Job) RunNow(ctx context.Context, _ struct{}) (Run, error) {
	reply, err := j.request(ctx)
	if err != nil {
		return Run{}, err
	}
	select {
	case r := <-reply:
		return r.run, r.err
	case <-ctx.Done():
		return Run{}, ctx.Err()
	}
}

// State is the job at this moment. Model is empty until it is set up.
type State struct {
	Model   string
	Running bool
}

// State returns the job's state without reading storage.
func (j *Job) State() State {
	state := State{Running: j.running.Load()}
	if s := j.settings.Load(); s.configured() {
		state.Model = s.Model
	}
	return state
}

// History is the state of the schedule, and the runs that are kept, newest first.
type History struct {
	Enabled   bool      `json:"enabled"`
	NextRunAt time.Time `json:"next_run_at,omitzero"`
	Runs      []Run     `json:"runs"`
}

// History gives the present as the time of a run that is overdue.
func (j *Job) History(ctx context.Context, _ struct{}) (History, error) {
	s := *j.settings.Load()
	runs, err := latestRuns(ctx, runsKept)
	h := History{Enabled: s.Enabled, Runs: runs}
	if s.Enabled {
		h.NextRunAt = time.Now().UTC()
		if len(runs) > 0 && s.dueAt(runs[0]).After(h.NextRunAt) {
			h.NextRunAt = s.dueAt(runs[0])
		}
	}
	return h, err
}

// TestResult is the outcome of one small call to the model.
type TestResult struct {
	OK        bool   `json:"ok"`
	Model     string `json:"model"`
	LatencyMS int64  `json:"latency_ms"`
	Message   string `json:"message"`
}

// Test asks as a run does, with none of the fleet's data.
func (j *Job) Test(ctx context.Context, _ struct{}) (TestResult, error) {
	s := *j.settings.Load()
	if !s.configured() {
		return TestResult{Message: sdk.Message(errNotConfigured)}, nil
	}
	started := time.Now()
	_, err := s.ask(ctx, `Answer with the JSON object {"candidates": []}.`, "This is a connection test.")
	tested := TestResult{err == nil, s.Model, time.Since(started).Milliseconds(), "The endpoint works."}
	if err != nil {
		tested.Message = sdk.Message(err)
	}
	return tested, nil
}
