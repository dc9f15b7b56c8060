package doctor

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/internal/diag"
	"github.com/nexusd/nexusd/internal/fault"
)

// A finding has this many names in its sentence, and in its list.
const namesInSummary, namesInList = 5, 100

// group is the nodes that have one kind of trouble. They make one finding, however many they are.
type group struct {
	names []string
	// example is the trouble of the first.
	example string
}

func (g *group) add(name, trouble string) {
	g.names = append(g.names, name)
	if len(g.names) == 1 {
		g.example = trouble
	}
}

type verdict func(fix, format string, args ...any) diag.Finding

func (g *group) finding(judge verdict, fix, label string) diag.Finding {
	shown := slices.Clone(g.names[:min(len(g.names), namesInSummary)])
	if g.example != "" {
		shown[0] += fmt.Sprintf(" (%.300s)", strings.TrimSuffix(g.example, "."))
	}
	names := strings.Join(shown, ", ")
	if more := len(g.names) - len(shown); more > 0 {
		names += fmt.Sprintf(" and %d more", more)
	}
	finding := judge(fix, "%s: %s.", label, names)
	finding.Nodes = g.names[:min(len(g.names), namesInList)]
	return finding
}

func countNodes(n int) string {
	if n == 1 {
		return "1 node"
	}
	return fmt.Sprintf("%d nodes", n)
}

// round is the outcome of calling the fleet.
type round struct {
	paired                         int
	byState                        [unasked + 1]group
	doubled, serversDown, setAside group
	mismatched                     group
	slowest                        time.Duration
	offsets                        []clockOffset
}

func summarize(nodes []*fleet.Node, replies []reply) *round {
	r := &round{paired: len(nodes)}
	for i, node := range nodes {
		name, reply := node.Record().Name, replies[i]
		r.byState[reply.state].add(name, reply.cause)
		if reply.clockOffset != nil {
			r.offsets = append(r.offsets, clockOffset{name, *reply.clockOffset})
		}
		if warning := node.Link.Status().Warning; strings.HasPrefix(warning, string(fault.VersionMismatch)) {
			r.mismatched.add(name, warning)
		} else if warning != "" {
			r.doubled.add(name, "")
		}
		if reply.state == answered {
			r.slowest = max(r.slowest, reply.took)
			r.noteOffer(name, node.Offer())
		}
	}
	return r
}

func (r *round) noteOffer(name string, offer *fleet.Offer) {
	if at := slices.IndexFunc(offer.Servers, func(s catalog.Server) bool { return s.Error != "" }); at >= 0 {
		r.serversDown.add(name, fmt.Sprintf("%q: %s", offer.Servers[at].Name, offer.Servers[at].Error))
	}
	if at := slices.IndexFunc(offer.Rejected, func(t catalog.RejectedTool) bool { return !t.Central }); at >= 0 {
		r.setAside.add(name, fmt.Sprintf("%q: %s", offer.Rejected[at].Tool, offer.Rejected[at].Reason))
	}
}

func (r *round) findings() (found findings) {
	const checkNode = `Run "agentlink status" on each, or read its AgentDock's log.`
	count := func(s state) int { return len(r.byState[s].names) }
	enabled := r.paired - count(disabled)
	switch {
	case r.paired == 0:
		return findings{nodeCheck.Warned(`"nexusd pair" prints the command that adds one.`, "No node is paired.")}
	case enabled == 0:
		return findings{nodeCheck.Warned(`"nexusd node enable NODE" lets one link again.`, "Every node is disabled.")}
	case count(answered) > 0:
		found = findings{
			nodeCheck.Passed("%d of %s answered a call, the slowest in %v.", count(answered), countNodes(enabled),
				r.slowest.Round(100*time.Microsecond)),
		}
	}
	// Machines sleep, so being offline is a failure only if it leaves nothing to call.
	offline := nodeCheck.Warned
	if count(lost)+count(stopped) == enabled {
		offline = nodeCheck.Failed
	}
	for _, trouble := range []struct {
		*group
		judge      verdict
		label, fix string
	}{
		{
			&r.byState[silent], nodeCheck.Failed, "Linked, but not answering a call",
			"If its line is slow, try a longer --wait. Otherwise restart agentlink or AgentDock there.",
		},
		{
			&r.byState[lost], offline, "Offline, after losing the link",
			"See that the machine is awake and on the network. " + checkNode,
		},
		{
			&r.byState[stopped], offline, "Offline",
			`Start agentlink or AgentDock there; "nexusd node remove NODE" forgets one that is gone for good. ` +
				checkNode,
		},
		{
			&r.byState[declined], nodeCheck.Warned, "Linked, but not taking this call",
			"If it is busy, try later or raise --max-node-calls. If it lacks the request, upgrade it.",
		},
		{
			&r.byState[unasked], nodeCheck.Warned, "Not called, for lack of time",
			"Mend the nodes that do not answer, or try a longer --wait.",
		},
		{
			&r.mismatched, nodeCheck.Failed, "Refused for the version of the link",
			`Upgrade the older end; "nexusd node list" names it for each.`,
		},
		{
			&r.doubled, nodeCheck.Warned, "Two processes share the identity of",
			"Stop one of them, or pair it anew as a node of its own.",
		},
		{
			&r.serversDown, nodeCheck.Warned, "With an MCP server that is down",
			`"nexusd mcp list NODE" gives each cause, and "nexusd mcp refresh NODE SERVER" tries again.`,
		},
		{
			&r.setAside, nodeCheck.Warned, "With tools that are set aside",
			`"nexusd node list" gives each reason. Mend the tool's definition in its server.`,
		},
	} {
		if len(trouble.names) > 0 {
			found = append(found, trouble.finding(trouble.judge, trouble.fix, trouble.label))
		}
	}
	return found
}
