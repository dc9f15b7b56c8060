package doctor

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/internal/diag"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
)

const (
	// statusTarget is a request that both kinds of node answer themselves, without running a tool.
	statusTarget       = "/internal/runtime/status"
	maxConcurrentCalls = 256
	// After maxWaits timeouts no further call starts, so that many silent nodes cannot hold up the report.
	maxWaits = 3

	// A finding names this many nodes in its summary, and in its list.
	namesInSummary = 5
	namesInList    = 100
)

// condition is the outcome of calling a node, or another problem that it has. Problems are reported in this order.
type condition int

const (
	answered condition = iota
	disabled
	silent
	lost
	stopped
	declined
	notCalled
	versionMismatch
	sharedIdentity
	serverDown
	configFault
	rejectedTools
	numConditions
)

const checkNode = `Run "agentlink status" on each, or read its AgentDock's log.`

var problems = [numConditions]struct{ label, fix string }{
	silent: {"Linked, but not answering a call",
		"If its line is slow, try a longer --wait. Otherwise restart agentlink or AgentDock there."},
	lost: {"Offline, after losing the link", "See that the machine is awake and on the network. " + checkNode},
	stopped: {"Offline",
		`Start agentlink or AgentDock there; "nexusd node remove NODE" forgets one that is gone for good. ` +
			checkNode},
	declined: {"Linked, but not taking this call",
		"If it is busy, try later or raise --max-node-calls. If it lacks the request, upgrade it."},
	notCalled: {"Not called, for lack of time", "Mend the nodes that do not answer, or try a longer --wait."},
	versionMismatch: {"Refused for the version of the link",
		`Upgrade the older end; "nexusd node list" names it for each.`},
	sharedIdentity: {"Two processes share the identity of", "Stop one of them, or pair it anew as a node of its own."},
	serverDown: {"With an MCP server that is down",
		`"nexusd mcp list NODE" gives each cause, "nexusd mcp logs NODE SERVER" the server's own words, ` +
			`and "nexusd mcp refresh NODE SERVER" tries again.`},
	configFault: {"With an MCP config that cannot be applied", "Correct the file on the node, and save it again."},
	rejectedTools: {"With tools that are set aside",
		`"nexusd node list" gives each reason. Mend the tool's definition in its server.`},
}

// nodeGroup is the nodes in one condition. They make one finding, however many they are.
type nodeGroup struct {
	names   []string
	example string // the first node's details
}

func (g *nodeGroup) add(name, details string) {
	if len(g.names) == 0 {
		g.example = details
	}
	g.names = append(g.names, name)
}

func (g *nodeGroup) warning(check diag.Check, fix, label string) diag.Finding {
	shown := slices.Clone(g.names[:min(len(g.names), namesInSummary)])
	if g.example != "" {
		shown[0] += fmt.Sprintf(" (%.300s)", strings.TrimSuffix(g.example, "."))
	}
	names := strings.Join(shown, ", ")
	if more := len(g.names) - len(shown); more > 0 {
		names += fmt.Sprintf(" and %d more", more)
	}
	finding := check.Warned(fix, "%s: %s.", label, names)
	finding.Nodes = g.names[:min(len(g.names), namesInList)]
	return finding
}

func countNodes(n int) string {
	if n == 1 {
		return "1 node"
	}
	return fmt.Sprintf("%d nodes", n)
}

// reply is the outcome of calling one node.
type reply struct {
	condition condition
	cause     string
	took      time.Duration
	skew      *time.Duration // nil if the node does not report its time
}

// survey is the outcome of calling every node.
type survey struct {
	paired  int
	groups  [numConditions]nodeGroup
	slowest time.Duration
	offsets []clockOffset
}

// callNodes bypasses the call pipeline: an audit record per node and run would crowd out those that matter.
func callNodes(ctx context.Context, nodes []*fleet.Node, wait time.Duration) *survey {
	replies := make([]reply, len(nodes))
	lastStart := time.Now().Add(maxWaits * wait)
	var calls errgroup.Group
	calls.SetLimit(maxConcurrentCalls)
	for i, node := range nodes {
		online := node.Link.Status().Online
		switch {
		case !node.Record().Enabled:
			replies[i].condition = disabled
		case !online && node.Expected():
			replies[i].condition = lost
		case !online:
			replies[i].condition = stopped
		case time.Now().After(lastStart):
			replies[i].condition = notCalled
		default:
			calls.Go(func() error {
				replies[i] = call(ctx, node.Link, wait)
				return nil
			})
		}
	}
	_ = calls.Wait() // no call returns an error
	s := &survey{paired: len(nodes)}
	for i, node := range nodes {
		s.add(node, replies[i])
	}
	return s
}

func call(ctx context.Context, link fleet.Link, wait time.Duration) reply {
	ctx, cancel := context.WithTimeout(ctx, wait)
	defer cancel()
	asked := time.Now()
	status, err := link.Request(ctx, "doctor", http.MethodGet, statusTarget, nil)
	switch {
	case fault.Is(err, fault.NodeBusy) || fault.Is(err, fault.NotFound):
		return reply{condition: declined, cause: diag.Cause(err)}
	case err != nil:
		return reply{condition: silent, cause: diag.Cause(err)}
	}
	r := reply{took: time.Since(asked)}
	if theirs, err := time.Parse(time.RFC3339, mcp.AsObject(status).Text("time")); err == nil {
		r.skew = new(diag.Skew(theirs, asked, asked.Add(r.took)))
	}
	return r
}

func (s *survey) add(node *fleet.Node, r reply) {
	name := node.Label()
	s.groups[r.condition].add(name, r.cause)
	if r.skew != nil {
		s.offsets = append(s.offsets, clockOffset{name, *r.skew})
	}
	if warning := node.Link.Status().Warning; strings.HasPrefix(warning, string(fault.VersionMismatch)) {
		s.groups[versionMismatch].add(name, warning)
	} else if warning != "" {
		s.groups[sharedIdentity].add(name, "")
	}
	if r.condition != answered {
		return
	}
	s.slowest = max(s.slowest, r.took)
	if node.Record().Personal { // its servers and tools are for its user to know
		return
	}
	offer := node.Offer()
	if i := slices.IndexFunc(offer.Servers, catalog.Server.Failing); i >= 0 {
		server := offer.Servers[i]
		s.groups[serverDown].add(name, fmt.Sprintf("%q: %s", server.Name, cmp.Or(server.Error, server.Warning)))
	}
	if offer.Warning != "" {
		s.groups[configFault].add(name, offer.Warning)
	}
	if i := slices.IndexFunc(offer.Rejected, func(t catalog.RejectedTool) bool { return !t.Central }); i >= 0 {
		s.groups[rejectedTools].add(name, fmt.Sprintf("%q: %s", offer.Rejected[i].Tool, offer.Rejected[i].Reason))
	}
}

func (s *survey) count(c condition) int { return len(s.groups[c].names) }

func (s *survey) findings() (found findings) {
	enabled := s.paired - s.count(disabled)
	switch {
	case s.paired == 0:
		return findings{nodeCheck.Warned(`"nexusd pair" prints the command that adds one.`, "No node is paired.")}
	case enabled == 0:
		return findings{nodeCheck.Warned(`"nexusd node enable NODE" lets one link again.`, "Every node is disabled.")}
	case s.count(answered) > 0:
		found = append(found, nodeCheck.Passed("%d of %s answered a call, the slowest in %v.",
			s.count(answered), countNodes(enabled), s.slowest.Round(100*time.Microsecond)))
	}
	// Machines sleep, so being offline is a failure only if it leaves nothing to call.
	allOffline := s.count(lost)+s.count(stopped) == enabled
	for c := silent; c < numConditions; c++ {
		if s.count(c) == 0 {
			continue
		}
		finding := s.groups[c].warning(nodeCheck, problems[c].fix, problems[c].label)
		if c == silent || c == versionMismatch || allOffline && (c == lost || c == stopped) {
			finding.Level = diag.Fail
		}
		found = append(found, finding)
	}
	return found
}
