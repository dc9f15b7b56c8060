//go:build linux

package main

import (
	"cmp"
	"context"
	"errors"
	"syscall"
	"time"

	"github.com/nexusd/nexusd/scripts/internal/load"
	"github.com/nexusd/nexusd/scripts/internal/proc"
	"github.com/nexusd/nexusd/scripts/internal/stack"
)

const (
	directCost  = "CPU of a call at its node's broker ÷ a single broker's"
	hopCost     = "CPU of a call with the hop ÷ a single broker's"
	afterKill   = "all linked elsewhere after a kill, s"
	afterFreeze = "all linked elsewhere after a freeze, s"

	// callTurns alternate between the paths, so that a drift of the machine's speed falls on all alike.
	callTurns = 6
	lostNodes = 1000
)

// Debian keeps PostgreSQL's server off the path, so its absence shows only when a trial starts it.
func clusterNeeds() []requirement { return []requirement{{"haproxy", "haproxy", ""}} }

func (t *trial) startCluster(ctx context.Context, ownTLS bool) (*stack.Cluster, error) {
	env, err := t.newEnv()
	if err != nil {
		return nil, err
	}
	return env.StartCluster(ctx, ownTLS)
}

// callPath is one way to a node, with what its calls have cost.
type callPath struct {
	name    string
	target  load.Target
	readCPU func() (brokers, database time.Duration)

	callers                 load.Callers
	calls                   float64
	wall, brokers, database time.Duration
	// brokersAtRest and databaseAtRest are the cores that they use without calls.
	brokersAtRest, databaseAtRest float64
}

// saturate also counts the audit records that are written after the calls have ended.
func (p *callPath) saturate(ctx context.Context, window time.Duration) error {
	const auditDelay = 300 * time.Millisecond
	brokersBefore, databaseBefore := p.readCPU()
	start := time.Now()
	timings, err := p.callers.Saturate(window, (*load.Caller).Echo)
	p.wall += time.Since(start)
	err = cmp.Or(err, proc.Sleep(ctx, auditDelay))
	brokers, database := p.readCPU()
	p.calls += float64(len(timings))
	elapsed := float64(time.Since(start))
	p.brokers += brokers - brokersBefore - time.Duration(p.brokersAtRest*elapsed)
	p.database += database - databaseBefore - time.Duration(p.databaseAtRest*elapsed)
	return err
}

// rest measures what the paths' processes use without calls, which is no cost of a call.
func rest(ctx context.Context, paths []*callPath) error {
	const window = 10 * time.Second
	add := func(sign float64) {
		for _, p := range paths {
			brokers, database := p.readCPU()
			p.brokersAtRest += sign * brokers.Seconds() / window.Seconds()
			p.databaseAtRest += sign * database.Seconds() / window.Seconds()
		}
	}
	add(-1)
	defer add(1)
	return proc.Sleep(ctx, window)
}

func (p *callPath) cost() float64 { return micros(p.brokers+p.database) / p.calls }

// clusterCalls goes past the balancer, to choose the broker. The CPU is that of all brokers and the database, without
// the node.
func clusterCalls(ctx context.Context, t *trial) error {
	single, err := t.startNexusd(ctx)
	if err != nil {
		return err
	}
	cluster, err := t.startCluster(ctx, true)
	if err != nil {
		return err
	}
	if _, err := cluster.Members[0].WithNode(ctx, tcpStack, stack.Library); err != nil {
		return err
	}
	singleCPU := func() (brokers, database time.Duration) { return proc.CPUOf(single.Process.PID()), 0 }
	paths := []*callPath{
		{name: "single broker", target: single.Target(), readCPU: singleCPU},
		{name: "at the node's broker", target: cluster.Members[0].Target(), readCPU: cluster.CPU},
		{name: "with the hop", target: cluster.Members[1].Target(), readCPU: cluster.CPU},
	}
	if err := rest(ctx, paths); err != nil {
		return err
	}
	for _, p := range paths {
		if p.callers, err = p.target.Connect(ctx, manyCallers); err != nil {
			return err
		}
		if _, err := p.callers.Saturate(callWarmUp, (*load.Caller).Echo); err != nil {
			return err
		}
	}
	for turn := range callTurns * len(paths) {
		if err := paths[turn%len(paths)].saturate(ctx, 2*t.window()/callTurns); err != nil {
			return err
		}
	}
	t.record(directCost, paths[1].cost()/paths[0].cost())
	t.record(hopCost, paths[2].cost()/paths[0].cost())
	for _, p := range paths {
		alone, err := p.callers[:1].Saturate(t.window()/4, (*load.Caller).Echo)
		if err != nil {
			return err
		}
		t.record(p.name+": "+callsPerSecond, p.calls/p.wall.Seconds())
		t.record(p.name+": brokers' CPU µs a call", micros(p.brokers)/p.calls)
		t.record(p.name+": call p50, 1 caller, µs", micros(alone.Percentile(50)))
	}
	t.record("database's CPU µs a call", micros(paths[1].database)/paths[1].calls)
	t.record("at rest: single broker's CPU, ms a second", 1000*paths[0].brokersAtRest)
	t.record("at rest: three brokers' CPU, ms a second", 1000*paths[1].brokersAtRest)
	t.record("at rest: database's CPU, ms a second", 1000*paths[1].databaseAtRest)
	return nil
}

// fleetCost is what a cluster takes at rest.
type fleetCost struct {
	// resident and cores are those of the first and the second broker. cores has the database's after them.
	resident       [2]float64
	cores          [3]float64
	commits, bytes float64
}

func measureAtRest(ctx context.Context, cluster *stack.Cluster) (cost fleetCost, err error) {
	const window = 2 * settleStep
	pids := []int{cluster.Members[0].Process.PID(), cluster.Members[1].Process.PID(), cluster.Database.PID()}
	if err := proc.Sleep(ctx, settleStep); err != nil {
		return cost, err
	}
	for i, pid := range pids {
		cost.cores[i] -= proc.CPUOf(pid).Seconds() / window.Seconds()
	}
	err = proc.Sleep(ctx, window)
	for i, pid := range pids {
		cost.cores[i] += proc.CPUOf(pid).Seconds() / window.Seconds()
	}
	for i := range cost.resident {
		memory, failure := proc.MemoryOf(pids[i])
		cost.resident[i], err = memory.Anonymous, cmp.Or(err, failure)
	}
	var failure error
	cost.commits, cost.bytes, failure = cluster.DatabaseUse(ctx)
	return cost, cmp.Or(err, failure)
}

// clusterFleet links every node to the first broker, so the second shows the cost of a node that is linked elsewhere.
func clusterFleet(ctx context.Context, t *trial) error {
	cluster, err := t.startCluster(ctx, false)
	if err != nil {
		return err
	}
	empty, err := measureAtRest(ctx, cluster)
	if err != nil {
		return err
	}
	start := time.Now()
	if err := cluster.OnlyTo(0, func() error { return cluster.Grow(ctx, t.Nodes) }); err != nil {
		return err
	}
	nodes := float64(t.Nodes)
	t.record("nodes", nodes)
	t.record("nodes paired and linked a second, one at a time", nodes/time.Since(start).Seconds())
	full, err := measureAtRest(ctx, cluster)
	for i, name := range []string{"its own broker", "each other broker"} {
		t.record("RssAnon an idle node on "+name+", KiB", (full.resident[i]-empty.resident[i])/nodes)
	}
	for i, name := range []string{"their own broker", "each other broker", "the database"} {
		t.record("CPU of 1,000 idle nodes on "+name+", ms a second", (full.cores[i]-empty.cores[i])*1e6/nodes)
	}
	t.record("RssAnon of a broker without nodes, MiB", empty.resident[1]/1024)
	t.record("database, KiB a node", (full.bytes-empty.bytes)/1024/nodes)
	t.record("commits to pair and link a node", (full.commits-empty.commits)/nodes)
	return cmp.Or(err, cluster.AwaitOnline(ctx, t.Nodes))
}

// clusterLoss kills the broker that has all the nodes. They move to the second, which is then frozen.
func clusterLoss(ctx context.Context, t *trial) error {
	cluster, err := t.startCluster(ctx, false)
	if err != nil {
		return err
	}
	if err := cluster.OnlyTo(0, func() error { return cluster.Grow(ctx, lostNodes) }); err != nil {
		return err
	}
	if err := cmp.Or(cluster.AwaitOnline(ctx, lostNodes), proc.Sleep(ctx, settleStep)); err != nil {
		return err
	}
	before, _, err := cluster.DatabaseUse(ctx)
	if err != nil {
		return err
	}
	took, err := cluster.TimeLinks(ctx, lostNodes, func() error {
		_, err := cluster.Balancer.Command("set server nexusd/broker2 state drain")
		cluster.Env.Kill(cluster.Members[0].Process)
		return err
	})
	t.record(afterKill, took.Seconds())
	after, _, useErr := cluster.DatabaseUse(ctx)
	t.record("commits for that", after-before)
	if err := cmp.Or(err, useErr, proc.Sleep(ctx, settleStep)); err != nil {
		return err
	}
	took, err = cluster.TimeLinks(ctx, lostNodes, func() error {
		_, err := cluster.Balancer.Command("set server nexusd/broker2 state ready")
		return errors.Join(err, syscall.Kill(cluster.Members[1].Process.PID(), syscall.SIGSTOP))
	})
	t.record(afterFreeze, took.Seconds())
	return err
}
