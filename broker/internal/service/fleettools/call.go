package fleettools

import (
	"context"
	"slices"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/platform/memory"
	"github.com/nexusd/nexusd/broker/internal/routing/call"
	"github.com/nexusd/nexusd/broker/internal/routing/job"
	"github.com/nexusd/nexusd/broker/internal/routing/toolset"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
)

const (
	// defaultWait is under the minute after which many clients give up.
	defaultWait = 45 * time.Second
	maxWait     = time.Hour
)

type waitInput struct {
	WaitSeconds *float64 `json:"wait_seconds"`
}

type callInput struct {
	Tool      string    `json:"tool"`
	Arguments mcp.Raw   `json:"arguments"`
	Nodes     selectors `json:"nodes"`
	waitInput
}

// call is fleet_call. Each of its calls takes the pipeline by itself.
func (b builtins) call(ctx context.Context, tools toolset.Set, request call.Request, args mcp.Object) (mcp.Raw, error) {
	for _, member := range args {
		// With "arguments" misspelt, the tool would run everywhere without any.
		if !slices.Contains([]string{"tool", "arguments", "nodes", "wait_seconds"}, member.Name) {
			return nil, fault.New(fault.InvalidArgument,
				"%s takes tool, arguments, nodes and wait_seconds, and no %.64q. Nothing was run.",
				toolset.CallTool, member.Name)
		}
	}
	in, err := decode[callInput](toolset.CallTool, args)
	if err != nil {
		return nil, err
	}
	if request.Declares != nil && !request.Declares(in.Tool) {
		return nil, fault.New(fault.Forbidden,
			"The plugin %s does not declare in its Uses that it uses the tool %.128s.", request.Via, in.Tool)
	}
	rows, err := b.rowsFor(tools, in)
	if err != nil {
		return nil, err
	}
	in.Nodes = nil // the job would keep them, uncounted
	run := func(ctx context.Context, row *job.Row, reserved *memory.Reservation) (mcp.Object, error) {
		return b.pipeline.Call(ctx, tools.Caller, call.Request{
			Via: toolset.CallTool, Tool: in.Tool, Node: row.Node, Arguments: in.Arguments, SharesArguments: true,
			Caller: fleet.Caller{Memory: reserved}, Authorized: func(permit call.Permit) { row.Permit = permit },
		})
	}
	j, err := b.jobs.Start(ctx, tools.Caller.ID, in.Tool, int64(len(in.Arguments)), rows, run)
	if err != nil {
		return nil, err
	}
	if b.wait(ctx, tools.Caller, request, j, in.waitInput) != nil || ctx.Err() != nil {
		j.Discard()
		return nil, context.Cause(ctx)
	}
	result, done := report(j, false)
	if done {
		j.Discard()
	}
	return result, nil
}

// result is fleet_result.
func (b builtins) result(ctx context.Context, tools toolset.Set, r call.Request, args mcp.Object) (mcp.Raw, error) {
	in, err := decode[struct {
		Handle string `json:"handle"`
		Cancel bool   `json:"cancel"`
		waitInput
	}](toolset.ResultTool, args)
	if err != nil {
		return nil, err
	}
	j := b.jobs.Find(tools.Caller.ID, in.Handle)
	if j == nil {
		return nil, fault.New(fault.NotFound, "There is no such handle. Results are kept for %v after their last "+
			"call has ended, and not across a restart of the broker; the calls may have run.", job.Retention)
	}
	if in.Cancel {
		j.Cancel()
		in.WaitSeconds = nil
	}
	if err := b.wait(ctx, tools.Caller, r, j, in.waitInput); err != nil {
		return nil, err
	}
	result, _ := report(j, true)
	return result, nil
}

// wait waits for the job as long as the caller asked, and then for the memory of its report.
func (b builtins) wait(ctx context.Context, by *authn.Principal, request call.Request, j *job.Job, in waitInput) error {
	timeout := defaultWait
	if in.WaitSeconds != nil {
		timeout = time.Duration(min(max(*in.WaitSeconds, 0), maxWait.Seconds()) * float64(time.Second))
	}
	limited, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	j.Wait(limited, request.Progress())
	return b.pipeline.ReserveResult(ctx, by, request.Memory, 3*j.Size()) // each row is there twice, once escaped
}

// report returns the tool's result. It has a handle if calls still run, or if one was given before.
func report(j *job.Job, hasHandle bool) (result mcp.Raw, done bool) {
	rows := j.Rows()
	counts := map[string]int{job.Succeeded: 0, job.Failed: 0, job.Running: 0}
	for _, row := range rows {
		counts[row.Status]++
	}
	done = counts[job.Running] == 0
	output := map[string]any{"tool": j.Tool, "results": rows, "counts": counts, "done": done}
	if hasHandle || !done {
		output["handle"] = j.Handle
	}
	if !done {
		output["note"] = "Some calls are still running. Pass the handle to " + toolset.ResultTool +
			" to wait for them, or to cancel them."
	}
	return mcp.StructuredResult(mcp.Encode(output)), done
}
