package stage3

import (
	"context"
	"fmt"
	"time"

	"github.com/nexusd/nexusd/sdk"
)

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
	if in, r.Warnings, err = gather(ctx, online); err != nil {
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

func runKey(number int) string { return fmt.Sprintf("%s%012d", runPrefix, number) }

func (r Run) save(ctx context.Context) error {
	_, err := sdk.Apply(ctx, sdk.PutJSON(runKey(r.Number), r), sdk.Delete(runKey(r.Number-runsKept)))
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
