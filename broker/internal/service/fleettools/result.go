package fleettools

import (
	"context"
	"slices"

	"github.com/nexusd/nexusd/broker/internal/routing/call"
	"github.com/nexusd/nexusd/broker/internal/routing/job"
	"github.com/nexusd/nexusd/broker/internal/routing/toolset"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
)

// jobsPerPage keeps a list small in a model's context.
const jobsPerPage = 50

// result is fleet_result.
func (b builtins) result(ctx context.Context, tools toolset.Set, r call.Request, args mcp.Object) (mcp.Raw, error) {
	in, err := decode[struct {
		Handle string `json:"handle"`
		Cancel bool   `json:"cancel"`
		Offset int    `json:"offset"`
		waitInput
	}](toolset.ResultTool, args)
	if err != nil {
		return nil, err
	}
	if name, found := inputs[toolset.ResultTool].Unknown(args); found && in.Cancel {
		return nil, fault.New(fault.InvalidArgument,
			"%s takes handle, wait_seconds, cancel and offset, and no %.64q. Nothing was run or cancelled.",
			toolset.ResultTool, name)
	}
	if in.Handle == "" && in.Cancel {
		return nil, fault.New(fault.InvalidArgument, "cancel needs a handle. Nothing was cancelled.")
	} else if in.Handle == "" {
		return listJobs(b.jobsOf(ctx, tools, r), in.Offset), nil
	}
	j, err := b.pipeline.Jobs.Reach(ctx, tools.Caller.ID, in.Handle)
	if err != nil {
		return nil, err
	} else if j == nil || !mayRead(r, j.State()) {
		return nil, fault.New(fault.NotFound, "There is no such handle. Results are kept for %d hours after their "+
			"last call has ended; the calls may have run. Without a handle, %s lists those that there are.",
			int(job.Retention.Hours()), toolset.ResultTool)
	}
	if in.Cancel {
		if _, err := j.Cancel(ctx); err != nil {
			return nil, err
		}
	}
	return b.report(ctx, tools, r, j, in.wait())
}

// mayRead keeps a plugin, which acts with its caller's credential, to the results of the tools that it declares.
func mayRead(r call.Request, state job.State) bool {
	if r.Declares == nil {
		return true
	}
	// A built-in tool passes on any tool's results, and at a server's endpoint the name is not the declared one.
	return r.Declares(state.Tool) && state.Endpoint == "" && !slices.Contains(toolset.BuiltinNames(), state.Tool)
}

func (b builtins) jobsOf(ctx context.Context, tools toolset.Set, r call.Request) []job.State {
	jobs := b.pipeline.Jobs.List(ctx, job.Query{Owner: tools.Caller.ID})
	own := r.Job.State().Handle
	return slices.DeleteFunc(jobs, func(j job.State) bool { return j.Handle == own || !mayRead(r, j) })
}

func listJobs(jobs []job.State, offset int) mcp.Raw {
	start := min(max(offset, 0), len(jobs))
	end := min(start+jobsPerPage, len(jobs))
	summaries := []job.Summary{}
	for _, j := range jobs[start:end] {
		summaries = append(summaries, j.Summary)
	}
	output := map[string]any{"jobs": summaries, "total": len(jobs)}
	if end < len(jobs) {
		output["next_offset"] = end
	}
	return mcp.StructuredResult(mcp.Encode(output))
}
