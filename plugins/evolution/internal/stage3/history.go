package stage3

import (
	"context"
	"fmt"

	"github.com/nexusd/nexusd/sdk"
)

const (
	runPrefix = "run/"
	runsKept  = 100
)

func runKey(number int) string { return fmt.Sprintf("%s%012d", runPrefix, number) }

func (r Run) save(ctx context.Context) error {
	_, err := sdk.Apply(ctx, sdk.PutJSON(runKey(r.Number), r), sdk.Delete(runKey(r.Number-runsKept)))
	return err
}

// latestRuns returns the newest first.
func latestRuns(ctx context.Context, most int) ([]Run, error) {
	runs := []Run{}
	for run, err := range sdk.DecodeJSON[Run](sdk.Scan(ctx, sdk.Range{Prefix: runPrefix, Reverse: true})) {
		if err != nil {
			return nil, fmt.Errorf("reading the history of Stage 3: %w", err)
		}
		runs = append(runs, run)
		if len(runs) == most {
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
	last.Outcome, last.Message = Interrupted, "The plugin stopped during this run. "+
		"Some proposals may have been delivered."
	return last.save(ctx)
}
