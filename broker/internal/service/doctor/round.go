package doctor

import (
	"context"
	"net/http"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/internal/diag"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
)

const (
	// statusTarget is a call that both kinds of node answer themselves, and that runs no tool.
	statusTarget       = "/internal/runtime/status"
	maxConcurrentCalls = 256
	// After this many waits no further call starts, so that a fleet of silent nodes cannot hold up the report.
	maxWaits = 3
)

// state is what came of calling a node.
type state int

const (
	answered state = iota
	disabled
	lost
	stopped
	silent
	declined
	unasked
)

// reply is a state with its details.
type reply struct {
	state state
	cause string
	took  time.Duration
	// skew is nil for a node that does not tell its time.
	clockOffset *time.Duration
}

// callNodes goes straight to each link: an audit record for each node of each run would crowd out those that matter.
func callNodes(ctx context.Context, nodes []*fleet.Node, wait time.Duration) *round {
	replies, lastStart := make([]reply, len(nodes)), time.Now().Add(maxWaits*wait)
	var calls errgroup.Group
	calls.SetLimit(maxConcurrentCalls)
	for i, node := range nodes {
		switch online := node.Link.Status().Online; {
		case !node.Record().Enabled:
			replies[i].state = disabled
		case !online && node.Expected():
			replies[i].state = lost
		case !online:
			replies[i].state = stopped
		case time.Now().After(lastStart):
			replies[i].state = unasked
		default:
			calls.Go(func() error {
				replies[i] = call(ctx, node.Link, wait)
				return nil
			})
		}
	}
	_ = calls.Wait() // no call returns an error
	return summarize(nodes, replies)
}

func call(ctx context.Context, link fleet.Link, wait time.Duration) reply {
	ctx, cancel := context.WithTimeout(ctx, wait)
	defer cancel()
	asked := time.Now()
	status, err := link.Request(ctx, "doctor", http.MethodGet, statusTarget, nil)
	switch {
	case fault.Is(err, fault.NodeBusy) || fault.Is(err, fault.NotFound):
		return reply{state: declined, cause: diag.Cause(err)}
	case err != nil:
		return reply{state: silent, cause: diag.Cause(err)}
	}
	r := reply{took: time.Since(asked)}
	if theirs, err := time.Parse(time.RFC3339, mcp.AsObject(status).Text("time")); err == nil {
		r.clockOffset = new(diag.Skew(theirs, asked, asked.Add(r.took)))
	}
	return r
}
