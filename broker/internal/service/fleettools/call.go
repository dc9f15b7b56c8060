package fleettools

import (
	"context"
	"encoding/json"
	"slices"
	"strings"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/catalog"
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

	everyNode    = "*"
	maxSelectors = 10_000
	// maxSelector is how much of a selector a row repeats. It holds any node's name.
	maxSelector = 4 * authn.MaxName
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
	// With "arguments" misspelt, the tool would run everywhere without any.
	if name, found := inputs[toolset.CallTool].Unknown(args); found {
		return nil, fault.New(fault.InvalidArgument,
			"%s takes tool, arguments, nodes and wait_seconds, and no %.64q. Nothing was run.", toolset.CallTool, name)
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
	// A copy, or the job would keep the request too.
	readsLinks := request.ReadsLinks
	run := func(ctx context.Context, row *job.Row, reserved *memory.Reservation) (mcp.Object, error) {
		return b.pipeline.Call(ctx, tools.Caller, call.Request{
			Via: toolset.CallTool, Tool: in.Tool, Node: row.Node, Arguments: in.Arguments, SharesArguments: true,
			Caller: fleet.Caller{Memory: reserved}, Authorized: func(permit call.Permit) { row.Permit = permit },
			ReadsLinks: readsLinks,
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
	if name, found := inputs[toolset.ResultTool].Unknown(args); found && in.Cancel {
		return nil, fault.New(fault.InvalidArgument,
			"%s takes handle, wait_seconds and cancel, and no %.64q. Nothing was run or cancelled.",
			toolset.ResultTool, name)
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

// selectors are node ids, names, tag:NAME or "*". One string stands for a list of one, as models write it.
type selectors []string

func (s *selectors) UnmarshalJSON(raw []byte) error {
	if mcp.Kind(raw) == '"' {
		raw = mcp.Array([]mcp.Raw{raw})
	}
	if mcp.WiderThan(raw, maxSelectors) {
		return fault.New(fault.InvalidArgument, "nodes must be a list of up to %d.", maxSelectors)
	}
	return json.Unmarshal(raw, (*[]string)(s))
}

func normalize(selector string) string { return strings.ToLower(strings.TrimSpace(selector)) }

// selection is what selectors find among the nodes that a caller sees.
type selection struct {
	nodes   []*fleet.Node        // by name
	named   map[*fleet.Node]bool // those that were selected by id or name
	unknown []string
}

func (b builtins) selectNodes(tools toolset.Set, asked selectors) selection {
	found := selection{named: map[*fleet.Node]bool{}}
	seen := map[string]bool{}
	for _, text := range asked {
		selector := normalize(text)
		node, _ := b.pipeline.Fleet.Find(selector)
		switch {
		case seen[selector] || selector == everyNode || strings.HasPrefix(selector, authz.TagPrefix):
		case tools.Sees(node):
			found.named[node] = true
		default:
			found.unknown = append(found.unknown, text)
		}
		seen[selector] = true
	}
	for _, node := range tools.Nodes() {
		tagged := slices.ContainsFunc(node.Record().Tags, func(tag string) bool { return seen[authz.TagPrefix+tag] })
		if seen[everyNode] || found.named[node] || tagged {
			found.nodes = append(found.nodes, node)
		}
	}
	return found
}

// rowsFor has a row for each node that was named, for each node in a group that has the tool under any name, and for
// each group that has no such node.
func (b builtins) rowsFor(tools toolset.Set, in callInput) (rows []*job.Row, err error) {
	switch {
	case in.Tool == "" || slices.Contains(toolset.BuiltinNames(), in.Tool):
		return nil, fault.New(fault.InvalidArgument, "tool must name a tool that %s finds.", toolset.SearchTool)
	case !mcp.Absent(in.Arguments) && mcp.Kind(in.Arguments) != '{':
		return nil, fault.New(fault.InvalidArgument, "arguments must be a JSON object.")
	case tools.MayUsePlugin(tools.PluginTool("", in.Tool)):
		return []*job.Row{{}}, nil // it runs once, on no node
	}
	providers := tools.Providers(in.Tool)
	if providers == nil {
		return nil, fault.New(fault.NotFound,
			"There is no tool named %.128q. %s finds those that exist.", in.Tool, toolset.SearchTool)
	}
	fail := func(selector string, err *fault.Error) {
		rows = append(rows, &job.Row{NodeID: catalog.Clip(selector, maxSelector), Status: job.Failed, Error: err})
	}
	// An empty list may be a script's that came out so, and selects nothing.
	if only := tools.OnlyProvider(in.Tool); in.Nodes == nil && only != nil {
		return []*job.Row{{NodeID: only.ID, Name: only.Record().Name, Node: only}}, nil
	}
	found := b.selectNodes(tools, in.Nodes)
	hasRow := map[string]bool{} // by tag
	for _, node := range found.nodes {
		hasTool := tools.MayUse(node.Offer().Find(in.Tool)) || len(tools.ListedAs(node, in.Tool)) > 0
		if hasTool || found.named[node] {
			rows = append(rows, &job.Row{NodeID: node.ID, Name: node.Record().Name, Node: node})
		}
		for _, tag := range node.Record().Tags {
			hasRow[tag] = hasRow[tag] || hasTool
		}
	}
	for _, name := range found.unknown {
		fail(name, toolset.ErrUnknownNode(name))
	}
	if len(rows) == 0 {
		return nil, fault.New(fault.InvalidArgument,
			`nodes selects no node that has %s; give ids, names, tag:NAME or "*". %s`, in.Tool, providers)
	}
	for _, text := range in.Nodes {
		if tag, isTag := strings.CutPrefix(normalize(text), authz.TagPrefix); isTag && !hasRow[tag] {
			hasRow[tag] = true
			fail(text, fault.New(fault.NotFound, "%.100q selects no node that has %s.", text, in.Tool))
		}
	}
	return rows, nil
}
