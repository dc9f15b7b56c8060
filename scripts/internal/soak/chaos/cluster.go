//go:build linux

package chaos

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"math/rand/v2"
	"sync"
	"syscall"
	"time"

	"github.com/nexusd/nexusd/scripts/internal/proc"
	"github.com/nexusd/nexusd/scripts/internal/stack"
)

const (
	// silence is both --link-silence and --peer-silence, shorter than by default to save time.
	silence        = 5 * time.Second
	databaseOutage = 10 * time.Second

	directCall kind = "Calls that bypass the balancer"
)

// clusterRun is a killRun with several brokers. Its faults.brokerEpoch is odd only while one is killed or frozen, so
// neither a restart nor the database's outage excuses a failed call to a node.
type clusterRun struct {
	*killRun
	cluster *stack.Cluster
	// away is odd for each member while that one is being disturbed, and anyFault during every fault.
	away     []epoch
	anyFault epoch
	done     map[string]int
}

// clusterFault disturbs a member, or all. It returns when the cause has gone.
type clusterFault struct {
	name string
	// loses is set if calls that entered through the member may fail.
	loses bool
	cause func(r *clusterRun, ctx context.Context, member int, random *rand.Rand) error
}

var clusterFaults = []clusterFault{
	{"a broker was killed", true, (*clusterRun).kill},
	{"a broker was frozen until the others had removed it", true, (*clusterRun).freezeLong},
	{"a broker was frozen briefly", true, (*clusterRun).freezeBriefly},
	{"all brokers were restarted in turn", false, (*clusterRun).restartAll},
	{"the database was away for 10 s", false, (*clusterRun).restartDatabase},
}

// RunCluster disturbs three brokers and their database, and fails if anything acknowledged is lost or runs twice.
func RunCluster(ctx context.Context, env *stack.Env, opts Options, out io.Writer) (err error) {
	ctx, cancel := context.WithTimeout(ctx, time.Duration(opts.Rounds)*5*time.Minute+setupTimeout)
	defer cancel()
	r := &clusterRun{killRun: newKillRun(opts, out), done: map[string]int{}}
	r.ledger.strict = true
	r.logf("seed %d, %d nodes, %d rounds", opts.Seed, opts.Nodes, opts.Rounds)
	r.cluster, err = env.StartCluster(ctx, false, "--link-heartbeat", "2s", "--link-silence", silence.String(),
		"--peer-silence", silence.String(), "--drain-timeout", "5s")
	if err != nil {
		return err
	}
	r.Broker, r.away = r.cluster.Broker, make([]epoch, len(r.cluster.Members))
	defer r.fleet.close()
	// The balancer passes no UDP, so the nodes that prefer QUIC fall back.
	if err := r.startHosts(ctx, opts.Nodes/2); err != nil {
		return err
	}
	if err := cmp.Or(r.cluster.AwaitOnline(ctx, opts.Nodes), r.seedRecall(ctx)); err != nil {
		return err
	}
	callers, err := r.newCallers(ctx)
	if err != nil {
		return err
	}
	if err = r.underLoad(ctx, callers, r.runRounds); err == nil {
		err = r.settle(ctx)
	}
	for _, member := range r.cluster.Members {
		err = cmp.Or(err, member.Stop(ctx, syscall.SIGTERM))
	}
	return r.conclude(ctx, err, r.report)
}

// runRounds has each fault once in each round.
func (r *clusterRun) runRounds(ctx context.Context) error {
	running, end := context.WithCancel(ctx)
	var workers sync.WaitGroup
	defer workers.Wait()
	defer end()
	for i, member := range r.cluster.Members {
		r.startWorkers(ctx, running, &workers, 2, 50*time.Millisecond, func(w *worker, ctx context.Context) {
			w.client, w.excuse = member.Client(i), &r.away[i]
			nodes := w.fleet.nodeGroups[w.random.IntN(len(w.fleet.nodeGroups))].nodes
			w.echo(ctx, directCall, nodes[w.random.IntN(len(nodes))], 0, 200*time.Millisecond)
		})
	}
	r.startWorkers(ctx, running, &workers, 3, 150*time.Millisecond, func(w *worker, ctx context.Context) {
		w.excuse = &r.anyFault
		w.write(ctx)
	})
	random := r.random()
	for range r.Rounds {
		for _, i := range random.Perm(len(clusterFaults)) {
			if err := r.disturb(ctx, clusterFaults[i], random); err != nil {
				return err
			}
		}
	}
	return nil
}

func (r *clusterRun) disturb(ctx context.Context, fault clusterFault, random *rand.Rand) error {
	// Plain calls must have been recorded, and some must run from start to end without an excuse.
	if err := proc.Sleep(ctx, recordAfter+jitter(random, 500*time.Millisecond)); err != nil {
		return err
	}
	member := random.IntN(len(r.cluster.Members))
	epochs := []*epoch{&r.anyFault}
	if fault.loses {
		epochs = append(epochs, &r.faults.brokerEpoch, &r.away[member])
		r.noteKill()
	}
	for _, e := range epochs {
		e.Add(1)
		defer e.Add(1)
	}
	start := time.Now()
	if err := fault.cause(r, ctx, member, random); err != nil {
		return err
	}
	err := r.cluster.AwaitOnline(ctx, r.Nodes)
	r.done[fault.name]++
	r.logf("%s, and all was well after %.1f s", fault.name, time.Since(start).Seconds())
	return err
}

// kill starts the successor either before or after the others have removed the broker.
func (r *clusterRun) kill(ctx context.Context, member int, random *rand.Rand) error {
	b := r.cluster.Members[member]
	if err := b.Stop(ctx, syscall.SIGKILL); err != nil {
		return err
	}
	return cmp.Or(proc.Sleep(ctx, time.Duration(random.Float64()*1.5*float64(silence))), b.Start())
}

func (r *clusterRun) freezeLong(ctx context.Context, member int, random *rand.Rand) error {
	if err := r.freeze(ctx, member, silence+time.Second+jitter(random, 2*time.Second)); err != nil {
		return err
	}
	return proc.Sleep(ctx, time.Second) // until then it might still pass for ready
}

func (r *clusterRun) freezeBriefly(ctx context.Context, member int, random *rand.Rand) error {
	return r.freeze(ctx, member, jitter(random, silence/3))
}

func (r *clusterRun) freeze(ctx context.Context, member int, length time.Duration) error {
	pid := r.cluster.Members[member].Process.PID()
	return cmp.Or(syscall.Kill(pid, syscall.SIGSTOP), proc.Sleep(ctx, length), syscall.Kill(pid, syscall.SIGCONT))
}

func (r *clusterRun) restartAll(ctx context.Context, _ int, _ *rand.Rand) error {
	for i, b := range r.cluster.Members {
		r.away[i].Add(1) // a client that bypasses the balancer is refused meanwhile
		err := b.Stop(ctx, syscall.SIGTERM)
		if err == nil {
			err = cmp.Or(b.Start(), b.AwaitReady(ctx), r.cluster.Balancer.AwaitReady(len(r.cluster.Members)))
		}
		r.away[i].Add(1)
		if err != nil {
			return err
		}
	}
	return nil
}

// restartDatabase stops it cleanly, or has it crash.
func (r *clusterRun) restartDatabase(ctx context.Context, _ int, random *rand.Rand) error {
	db := r.cluster.Database
	stop := []func() error{db.Stop, db.Crash}[random.IntN(2)]
	return cmp.Or(stop(), proc.Sleep(ctx, databaseOutage), db.Start())
}

// report also fails a run that has tested too little to mean anything.
func (r *clusterRun) report() {
	fmt.Fprint(r.out, "\n| Fault | Times |\n|---|--:|\n")
	for _, fault := range clusterFaults {
		fmt.Fprintf(r.out, "| %s | %d |\n", fault.name, r.done[fault.name])
	}
	fmt.Fprintf(r.out, "| a link was cut | %d |\n", r.faults.tcpCuts)
	if min(r.faults.tcpCuts, r.ledger.cancels(), r.large) == 0 {
		r.ledger.addFinding(tooLittle, "it had no cut, cancel or large result")
	}
	r.reportCalls(r.Rounds, libraryCall, serverCall, directCall, recallWrite)
}
