package stage3

import (
	"cmp"
	"context"
	"fmt"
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
	return j.settings.Load().test(ctx), nil
}

// TestTyped is Test for settings that need not be saved.
func TestTyped(ctx context.Context, typed Settings) (string, error) {
	s, err := typed.resolved()
	if err != nil {
		return "", err
	}
	tested := s.test(ctx)
	if !tested.OK {
		return "", sdk.Errorf(sdk.Unavailable, "The test failed. %s", tested.Message)
	}
	return fmt.Sprintf("%s The model %s answered in %d ms.", tested.Message, tested.Model, tested.LatencyMS), nil
}

func (s Settings) test(ctx context.Context) TestResult {
	if !s.configured() {
		return TestResult{Message: sdk.Message(errNotConfigured)}
	}
	started := time.Now()
	_, err := s.ask(ctx, `Answer with the JSON object {"candidates": []}.`, "This is a connection test.")
	tested := TestResult{err == nil, s.Model, time.Since(started).Milliseconds(), "The endpoint works."}
	if err != nil {
		tested.Message = sdk.Message(err)
	}
	return tested
}

const (
	runPrefix   = "run/"
	runsKept    = 100
	maxWarnings = 32
)

// The outcomes of a run.
const (
	Running     = "running"
	Completed   = "completed"
	Skipped     = "skipped"
	Failed      = "failed"
	Interrupted = "interrupted"
)

// Run is one attempt. It holds neither the input nor the candidates' text.
type Run struct {
	Number int `json:"number"`
	// Trigger is schedule or owner.
	Trigger    string     `json:"trigger"`
	StartedAt  time.Time  `json:"started_at"`
	FinishedAt time.Time  `json:"finished_at,omitzero"`
	Outcome    string     `json:"outcome"`
	Message    string     `json:"message,omitempty"`
	Model      string     `json:"model"`
	Sent       Sent       `json:"sent"`
	Candidates []Delivery `json:"candidates,omitempty"`
	Warnings   []string   `json:"warnings,omitempty"`
}

// Sent counts what the model was given.
type Sent struct {
	Records   int `json:"records"`
	Tasks     int `json:"tasks"`
	Templates int `json:"templates"`
	Bytes     int `json:"bytes"`
}

// run records the run before it begins, so that the model is not asked again after a crash.
func (j *Job) run(ctx context.Context, s Settings, trigger string) (Run, error) {
	defer j.running.Store(false)
	if !s.configured() {
		return Run{}, errNotConfigured
	}
	last, err := lastRun(ctx)
	if err != nil {
		return Run{}, err
	}
	run := Run{Number: last.Number + 1, Trigger: trigger, StartedAt: time.Now().UTC(), Outcome: Running, Model: s.Model}
	if err := run.save(ctx); err != nil {
		return run, err
	}
	if run.Outcome, err = run.work(ctx, s); err != nil {
		run.Message = sdk.Message(err)
	}
	run.FinishedAt = time.Now().UTC()
	run.Warnings = run.Warnings[:min(len(run.Warnings), maxWarnings)]
	sdk.Log(ctx).Info("Stage 3 ran", "number", run.Number, "outcome", run.Outcome, "code", sdk.Code(err), "candidates",
		len(run.Candidates))
	return run, run.save(ctx)
}

func (r *Run) work(ctx context.Context, s Settings) (outcome string, err error) {
	online, recipients, err := onlineNodes(ctx)
	if err != nil {
		return Failed, err
	}
	if len(recipients) == 0 {
		r.Message = "No online node has the tool evolve, so the model was not asked."
		return Skipped, nil
	}
	var in input
	if in, r.Warnings, err = gather(ctx, online, inputBudget(s.ContextTokens)); err != nil {
		return Failed, err
	}
	if len(in.Records)+len(in.Tasks)+len(in.Templates) == 0 {
		r.Message = "There is nothing to learn from yet, so the model was not asked."
		return Skipped, nil
	}
	text := encode(in)
	r.Sent = Sent{len(in.Records), len(in.Tasks), len(in.Templates), len(text)}
	candidates, err := s.ask(ctx, instructions, text)
	if err != nil {
		return Failed, err
	}
	if len(candidates) > maxCandidates {
		r.Message = fmt.Sprintf("The model gave %d candidates, of which the first %d count.", len(candidates),
			maxCandidates)
		candidates = candidates[:maxCandidates]
	}
	refs := citable(in.Tasks)
	for _, raw := range candidates {
		r.Candidates = append(r.Candidates, deliver(ctx, raw, recipients, refs))
	}
	return Completed, nil
}

func (r Run) save(ctx context.Context) error {
	key := func(number int) string { return fmt.Sprintf("%s%012d", runPrefix, number) }
	_, err := sdk.Apply(ctx, sdk.PutJSON(key(r.Number), r), sdk.Delete(key(r.Number-runsKept)))
	return err
}

// latestRuns returns the newest first.
func latestRuns(ctx context.Context, limit int) ([]Run, error) {
	runs := []Run{}
	for run, err := range sdk.DecodeJSON[Run](sdk.Scan(ctx, sdk.Range{Prefix: runPrefix, Reverse: true})) {
		if err != nil {
			return nil, fmt.Errorf("reading the history of Stage 3: %w", err)
		}
		runs = append(runs, run)
		if len(runs) == limit {
			break
		}
	}
	return runs, nil
}

// lastRun is the zero Run before the first.
func lastRun(ctx context.Context) (Run, error) {
	runs, err := latestRuns(ctx, 1)
	if len(runs) == 0 {
		return Run{}, err
	}
	return runs[0], nil
}

// closeInterrupted ends a run that the process before this one left open.
func closeInterrupted(ctx context.Context) error {
	last, err := lastRun(ctx)
	if err != nil || last.Outcome != Running {
		return err
	}
	last.Outcome = Interrupted
	last.Message = "The plugin stopped during this run. Some proposals may have been delivered."
	return last.save(ctx)
}
