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
	"github.com/nexusd/nexusd/broker/internal/routing/call"
	"github.com/nexusd/nexusd/broker/internal/routing/job"
	"github.com/nexusd/nexusd/broker/internal/routing/toolset"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/tracecontext"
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

func (in waitInput) wait() time.Duration {
	if in.WaitSeconds == nil {
		return defaultWait
	}
	return time.Duration(min(max(*in.WaitSeconds, 0), maxWait.Seconds()) * float64(time.Second))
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
	return b.runRows(ctx, tools, request, rows, in.wait(), job.Call{
		Tool: in.Tool, Via: toolset.CallTool, WantProgress: true, ReadsLinks: request.ReadsLinks,
		Private: tools.IsPrivate(in.Tool), Input: job.Input{Arguments: in.Arguments},
	})
}

// runRows makes a call for each row, and reports them when they have ended, or else after wait with a handle.
func (b builtins) runRows(
	ctx context.Context, tools toolset.Set, request call.Request, rows []*job.Row, wait time.Duration, each job.Call,
) (mcp.Raw, error) {
	// All rows count now, so that a rate limit never leaves a part of the fleet done, and a restart counts none again.
	if err := tools.Caller.Charge(max(job.Runnable(rows), 1)); err != nil {
		return nil, err
	}
	j := request.Job
	each.Trace = tracecontext.From(ctx)
	if err := j.FanOut(ctx, each, rows, wait); err != nil {
		return nil, err
	}
	if request.Connection != nil {
		defer context.AfterFunc(request.Connection, j.Depart)()
	}
	result, err := b.report(ctx, tools, request, j, wait)
	if err != nil {
		j.Abandon(err)
	}
	return result, err
}

// reporter is the call's own job, or the one that a handle names.
type reporter interface {
	Wait(ctx context.Context, progress func(params mcp.Raw))
	Report(ctx context.Context, byHandle bool, reserve job.Reserve) (mcp.Raw, error)
}

// report waits for the job as long as the caller asked, and then for the memory of its report.
func (b builtins) report(
	ctx context.Context, tools toolset.Set, request call.Request, j reporter, wait time.Duration,
) (mcp.Raw, error) {
	limited, cancel := context.WithTimeout(ctx, wait)
	defer cancel()
	if j.Wait(limited, request.Progress()); ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	return j.Report(ctx, j != request.Job, func(size int64) error {
		return b.pipeline.ReserveResult(ctx, tools.Caller, request.Memory, size)
	})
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
		node := tools.Find(selector)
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

func rowOn(node *fleet.Node) *job.Row {
	return job.NewRow(job.Target{NodeID: node.ID, Name: node.Record().Name}, nil)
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
		return []*job.Row{job.NewRow(job.Target{}, nil)}, nil // it runs once, on no node
	}
	providers := tools.Providers(in.Tool)
	if providers == nil {
		return nil, fault.New(fault.NotFound,
			"There is no tool named %.128q. %s finds those that exist.", in.Tool, toolset.SearchTool)
	}
	fail := func(selector string, err *fault.Error) {
		rows = append(rows, job.NewRow(job.Target{NodeID: catalog.Clip(selector, maxSelector)}, err))
	}
	// An empty list may be a script's that came out so, and selects nothing.
	if only := tools.OnlyProvider(in.Tool); in.Nodes == nil && only != nil {
		return []*job.Row{rowOn(only)}, nil
	}
	found := b.selectNodes(tools, in.Nodes)
	hasRow := map[string]bool{} // by tag
	for _, node := range found.nodes {
		hasTool := tools.MayUse(node, node.Offer().Find(in.Tool)) || len(tools.ListedAs(node, in.Tool)) > 0
		if hasTool || found.named[node] {
			rows = append(rows, rowOn(node))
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
