//go:build linux

package main

import (
	"context"
	"errors"
	"fmt"
	"math"
	"time"

	"github.com/nexusd/nexusd/scripts/internal/load"
	"github.com/nexusd/nexusd/scripts/internal/origin"
	"github.com/nexusd/nexusd/scripts/internal/proc"
	"github.com/nexusd/nexusd/scripts/internal/stack"
)

const (
	residentPerNode = "RSS an idle node, KiB"
	callSlowdown    = "call p50, large ÷ small fleet"
	listSlowdown    = "tools/list p50, large ÷ small fleet"
	loneReturn      = "online again after, s"

	smallFleet = 5
	// outage is long enough for a node's redial pause to reach its cap.
	outage = 3 * time.Second
	// settleStep is one heartbeat, so that every link has been used in it.
	settleStep   = 10 * time.Second
	settleSteps  = 6
	settleChange = 0.02
)

func loneRestart(ctx context.Context, t *trial, broker *stack.Nexusd) error {
	recovery, err := broker.Crash(ctx, outage)
	t.record(loneReturn, recovery.Took.Seconds())
	t.record("nodes back on another transport", float64(recovery.FellBack))
	return err
}

// largeFleet runs a broker with few nodes and one with many, side by side.
func largeFleet(ctx context.Context, t *trial) error {
	small, err := t.startFleet(ctx, smallFleet)
	if err != nil {
		return err
	}
	t.record("nodes in the large fleet", float64(t.fleetSize()))
	large, err := t.startFleet(ctx, t.fleetSize())
	if err != nil {
		return err
	}
	if err := t.compareMemory(ctx, small, large); err != nil {
		return err
	}
	if err := t.compareLatency(ctx, small, large); err != nil {
		return err
	}
	if err := errors.Join(small.Verify(ctx), large.Verify(ctx)); err != nil {
		return err
	}
	slowest, err := large.SlowestPage(ctx, "/console", "/console/nodes?q=99", "/console/mcp/choose", "/console/tools",
		"/console/tools/"+origin.Tool, "/console/activity", "/console/access/token")
	if err != nil {
		return err
	}
	t.record("console, slowest page's p50, ms", millis(slowest))
	recovery, err := large.Crash(ctx, outage)
	t.record("broker killed: all online again after, s", recovery.Took.Seconds())
	t.record("broker killed: most links in one second", float64(recovery.PeakLinks))
	t.record("broker killed: nodes back on another transport", float64(recovery.FellBack))
	return err
}

func (t *trial) fleetSize() int {
	if t.stack == quicStack {
		return min(t.Nodes, t.QUICNodes)
	}
	return t.Nodes
}

func (t *trial) startFleet(ctx context.Context, nodes int) (*stack.Nexusd, error) {
	broker, err := t.startNexusd(ctx)
	if err != nil {
		return nil, err
	}
	return broker, broker.Grow(ctx, nodes)
}

// compareMemory divides the difference of the two brokers' resident memory by the difference of their nodes. It reads
// /proc once the large one has changed by less than 2% in a heartbeat, or after a minute. No collection is forced, so
// the figure includes garbage and what pairing left behind, as an owner would see it. The kernel's socket buffers are
// not in it.
func (t *trial) compareMemory(ctx context.Context, small, large *stack.Nexusd) error {
	many, err := large.Memory()
	for step, settled := 0, false; err == nil && !settled && step < settleSteps; step++ {
		before := many
		if err = proc.Sleep(ctx, settleStep); err == nil {
			many, err = large.Memory()
		}
		settled = math.Abs(many.Total-before.Total) < settleChange*before.Total
	}
	few, smallErr := small.Memory()
	added := float64(t.fleetSize() - smallFleet)
	t.record(residentPerNode, (many.Total-few.Total)/added)
	t.record("RssAnon an idle node, KiB", (many.Anonymous-few.Anonymous)/added)
	t.record("broker RSS, large fleet, MiB", many.Total/1024)
	return errors.Join(err, smallErr)
}

// compareLatency calls a node that has a process of its own in each fleet.
func (t *trial) compareLatency(ctx context.Context, small, large *stack.Nexusd) error {
	toSmall, smallErr := small.Target().Connect(ctx, 1)
	toLarge, largeErr := large.Target().Connect(ctx, 1)
	if err := errors.Join(smallErr, largeErr); err != nil {
		return err
	}
	compare := func(name, ratioLabel string, request func(*load.Caller) error) error {
		few, many, err := t.interleave(side{toSmall, request}, side{toLarge, request})
		if err != nil {
			return err
		}
		t.record(fmt.Sprintf("%s p50, %d nodes, µs", name, smallFleet), few)
		t.record(name+" p50, large fleet, µs", many)
		t.record(ratioLabel, many/few)
		return nil
	}
	return errors.Join(compare("call", callSlowdown, (*load.Caller).Echo),
		compare("tools/list", listSlowdown, (*load.Caller).ListTools))
}
