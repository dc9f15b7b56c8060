package filecopy

import (
	"cmp"
	"context"
	"errors"
	"strings"
	"time"

	"github.com/nexusd/nexusd/broker/internal/routing/job"
	"github.com/nexusd/nexusd/broker/internal/routing/toolset"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

// pollSeconds is how often the progress of a copy between nodes is shown.
const pollSeconds = 0.25

// copyState is the result of fleet_copy: that of the copy itself, or while it has a handle that of fleet_result.
type copyState struct {
	wire.Stored
	Resumed int64 `json:"resumed_bytes"`

	Handle  string
	Results []struct {
		Status   job.Status
		Progress job.Progress
		Result   mcp.Raw
		Error    *fault.Error
	}
}

// between has the broker copy from node to node, so that no byte passes through this process.
func (c copier) between(ctx context.Context, from, to location) (Result, error) {
	_, isFolder := c.list(ctx, from, from.path)
	if err := c.checkRecursive(from, isFolder); err != nil {
		return Result{}, err
	}
	path, err := c.nodeTarget(ctx, to, copyName(from))
	if err != nil {
		return Result{}, err
	}
	var state copyState
	// Not cut short, since without its handle the copy could not be cancelled.
	err = c.call(context.WithoutCancel(ctx), toolset.CopyTool, map[string]any{
		"from_node": from.nodeID, "from_path": cmp.Or(from.path, "."), "to_node": to.nodeID,
		"to_path": cmp.Or(strings.TrimRight(path, to.separators()), path), "overwrite": c.Overwrite,
		"wait_seconds": pollSeconds,
	}, &state)
	if err == nil && len(state.Results) > 0 {
		state, err = c.follow(ctx, state)
	}
	return Result{Folder: isFolder || state.Files > 0, Stored: state.Stored, Resumed: state.Resumed}, err
}

// follow waits for a copy that has a handle, and cancels it if the command is interrupted.
func (c copier) follow(ctx context.Context, state copyState) (ended copyState, err error) {
	handle := state.Handle
	defer func() {
		if ctx.Err() != nil {
			ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 3*time.Second)
			defer cancel()
			_, _ = api.CancelJob.Call(ctx, c.Client, handle) // it may have ended
		}
	}()
	for len(state.Results) == 1 && state.Results[0].Status == job.Running {
		progress := state.Results[0].Progress
		c.Progress("Copying", int64(progress.Progress), int64(progress.Total))
		err := c.retry(ctx, func() (int64, error) {
			state = copyState{}
			return 0, c.call(ctx, toolset.ResultTool, map[string]any{"handle": handle, "wait_seconds": pollSeconds},
				&state)
		})
		if err != nil {
			return ended, err
		}
	}
	switch {
	case len(state.Results) != 1:
		return ended, errors.New("the broker's answer is not about one copy")
	case state.Results[0].Error != nil:
		return ended, state.Results[0].Error
	}
	err = decodeResult(state.Results[0].Result, &ended)
	return ended, err
}
