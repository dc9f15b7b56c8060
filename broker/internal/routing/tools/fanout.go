package tools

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
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
)

const (
	everyNode = "*"
	// defaultWait is under the minute after which many clients give up.
	defaultWait, maxWait = 45 * time.Second, time.Hour
	maxSelectors         = 10_000
	// maxSelector is how much of one a row repeats. It holds any node's name.
	maxSelector = 4 * authn.MaxName
)

var errSelectors = fault.New(fault.InvalidArgument, "nodes must be a list of up to %d.", maxSelectors)

// selectors also takes one string for a list, as models write it.
type selectors []string

func (s *selectors) UnmarshalJSON(raw []byte) error {
	if mcp.Kind(raw) == '"' {
		raw = mcp.Array([]mcp.Raw{raw})
	}
	if mcp.WiderThan(raw, maxSelectors) {
		return errSelectors
	}
	return json.Unmarshal(raw, (*[]string)(s))
}

type waiting struct {
	WaitSeconds *float64 `json:"wait_seconds"`
}

func (w waiting) timeout() time.Duration {
	if w.WaitSeconds == nil {
		return defaultWait
	}
	return time.Duration(min(max(*w.WaitSeconds, 0), maxWait.Seconds()) * float64(time.Second))
}

type fanOutInput struct {
	Tool      string    `json:"tool"`
	Arguments mcp.Raw   `json:"arguments"`
	Nodes     selectors `json:"nodes"`
	waiting
}

func errUnknownNode(name string) *fault.Error {
	return fault.New(fault.UnknownNode, "There is no node %.100q. %s lists them.", name, ContextTool)
}

func plain(selector string) string { return strings.ToLower(strings.TrimSpace(selector)) }

func isGroup(selector string) bool {
	return selector == everyNode || strings.HasPrefix(selector, authz.TagPrefix)
}

// selectNodes returns the nodes that the caller sees among those asked for, by name, and the names that are none's.
func (s *Service) selectNodes(caller *authn.Principal, asked []string) (nodes []*fleet.Node, unknown []string) {
	wanted := map[string]bool{}
	for _, text := range asked {
		selector := plain(text)
		if node, _ := s.opts.Fleet.Find(selector); !isGroup(selector) && node != nil && sees(caller, node) {
			selector = node.ID
		} else if !isGroup(selector) && !wanted[selector] {
			unknown = append(unknown, text)
		}
		wanted[selector] = true
	}
	for _, node := range s.opts.Fleet.Nodes() {
		tagged := slices.ContainsFunc(node.Record().Tags, func(tag string) bool { return wanted[authz.TagPrefix+tag] })
		if (wanted[everyNode] || wanted[node.ID] || tagged) && sees(caller, node) {
			nodes = append(nodes, node)
		}
	}
	return nodes, unknown
}

// rowsFor has a row for each node that was named, for each in a group that has the tool
// under any name, and for each group that has no such node.
func (s *Service) rowsFor(caller *authn.Principal, in fanOutInput) (rows []*row, err error) {
	central := s.central.Load()
	switch tool := central.find("", in.Tool); {
	case in.Tool == "" || s.ownTool(in.Tool) != nil:
		return nil, fault.New(fault.InvalidArgument, "tool must name a tool that %s finds.", searchTool)
	case !mcp.Absent(in.Arguments) && mcp.Kind(in.Arguments) != '{':
		return nil, fault.New(fault.InvalidArgument, "arguments must be a JSON object.")
	case tool != nil && tool.UsableBy(caller):
		return []*row{{}}, nil // it runs once, on no node
	case s.View(caller, Place{}).providers[in.Tool] == nil:
		return nil, fault.New(fault.NotFound,
			"There is no tool named %.128q. %s finds those that exist.", in.Tool, searchTool)
	}
	nodes, unknown := s.selectNodes(caller, in.Nodes)
	named, _ := s.selectNodes(caller, slices.DeleteFunc(slices.Clone(in.Nodes), func(text string) bool {
		return isGroup(plain(text))
	}))
	served := map[string]bool{} // by selector
	for _, node := range nodes {
		isNamed := len(named) > 0 && named[0] == node // both are in the same order
		if isNamed {
			named = named[1:]
		}
		hasTool := central.mayUse(caller, node.Offer().Find(in.Tool)) || len(s.listedAs(caller, node, in.Tool)) > 0
		if isNamed || hasTool {
			rows = append(rows, &row{NodeID: node.ID, Name: node.Record().Name, node: node})
		}
		for _, tag := range node.Record().Tags {
			served[authz.TagPrefix+tag] = served[authz.TagPrefix+tag] || hasTool
		}
	}
	for _, name := range unknown {
		rows = append(rows, &row{NodeID: catalog.Clip(name, maxSelector), Status: failed, Error: errUnknownNode(name)})
	}
	if len(rows) == 0 {
		return nil, fault.New(fault.InvalidArgument,
			`nodes selects no node that has %s; give ids, names, tag:NAME or "*". %s`, in.Tool,
			s.View(caller, Place{}).providers[in.Tool])
	}
	for _, text := range in.Nodes {
		if tag := plain(text); strings.HasPrefix(tag, authz.TagPrefix) && !served[tag] {
			served[tag] = true
			rows = append(rows, &row{
				NodeID: catalog.Clip(text, maxSelector), Status: failed,
				Error: fault.New(fault.NotFound, "%.100q selects no node that has %s.", text, in.Tool),
			})
		}
	}
	return rows, nil
}

func (s *Service) fanOut(
	ctx context.Context, caller *authn.Principal, request Request, arguments mcp.Object,
) (mcp.Raw, error) {
	for _, member := range arguments {
		// With "arguments" misspelt, the tool would run everywhere without any.
		if !slices.Contains([]string{"tool", "arguments", "nodes", "wait_seconds"}, member.Name) {
			return nil, fault.New(fault.InvalidArgument,
				"%s takes tool, arguments, nodes and wait_seconds, and no %.64q. Nothing was run.", fanOutTool,
				member.Name)
		}
	}
	in, err := readOwn[fanOutInput](fanOutTool, arguments)
	if err != nil {
		return nil, err
	}
	if request.Declares != nil && !request.Declares(in.Tool) {
		return nil, fault.New(fault.Forbidden,
			"The plugin %s does not declare in its Uses that it uses the tool %.128s.", request.Via, in.Tool)
	}
	rows, err := s.rowsFor(caller, in)
	if err != nil {
		return nil, err
	}
	in.Nodes = nil // the job would keep them, uncounted
	j, err := s.jobs.start(ctx, caller, in.Tool, len(in.Arguments),
		rows, func(ctx context.Context, r *row, room *memory.Reservation) (mcp.Object, error) {
			copies, err := s.opts.Copies.Wait(ctx, caller.ID, int64(len(in.Arguments)))
			if err != nil {
				return nil, errBeforeItsTurn
			}
			defer copies.Release()
			return s.Call(ctx, caller, Request{
				Via: fanOutTool, Tool: in.Tool, Arguments: in.Arguments, on: r.node, permit: &r.permit,
				Caller: fleet.Caller{Memory: room},
			})
		})
	if err != nil {
		return nil, err
	}
	j.wait(ctx, in.timeout(), request.progress())
	if s.Reserve(ctx, caller, request.Memory, j.answerSize()) != nil || ctx.Err() != nil { // nobody has its handle
		s.jobs.drop(j)
		return nil, context.Cause(ctx)
	}
	answer, done := j.report(false)
	if done {
		s.jobs.drop(j)
	}
	return answer, nil
}

func (s *Service) awaitFanOut(
	ctx context.Context, caller *authn.Principal, request Request, arguments mcp.Object,
) (mcp.Raw, error) {
	in, err := readOwn[struct {
		Handle string `json:"handle"`
		Cancel bool   `json:"cancel"`
		waiting
	}](resultTool, arguments)
	if err != nil {
		return nil, err
	}
	j := s.jobs.find(caller, in.Handle)
	if j == nil {
		return nil, fault.New(fault.NotFound,
			"There is no such handle. Results are kept for %v after their last call has ended, and not across a "+
				"restart of the broker; the calls may have run.", jobMemory)
	}
	if in.Cancel {
		j.cancel(errJobCancelled)
		in.WaitSeconds = nil
	}
	j.wait(ctx, in.timeout(), request.progress())
	if err := s.Reserve(ctx, caller, request.Memory, j.answerSize()); err != nil {
		return nil, err
	}
	answer, _ := j.report(true)
	return answer, nil
}
