//go:build linux

package chaos

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"math/rand/v2"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/nexusd/nexusd/scripts/internal/proc"
	"github.com/nexusd/nexusd/scripts/internal/stack"
)

const (
	// recordAfter is how long the broker lets a call run before it records it.
	recordAfter = 3 * time.Second
	// stopEvery is the number of kills for each further end by SIGTERM.
	stopEvery = 8
	// Each view and each host needs one recorded call that ran at a kill, for every killsPerWitness kills.
	killsPerWitness = 10

	tooLittle = "the run tested too little"
)

// moment is when, in the life of a broker process, it is ended.
type moment struct {
	name string
	// It comes up to span after the broker has been ready for wait. The zero span stands for its start-up.
	wait, span time.Duration
}

var (
	starting  = moment{name: "during its start-up"}
	relinking = moment{name: "while nodes linked again", span: 500 * time.Millisecond}
	serving   = moment{"in the next 1.5 s", 500 * time.Millisecond, 1500 * time.Millisecond}
	recording = moment{"after it had recorded plain calls", recordAfter + 500*time.Millisecond, time.Second}
	moments   = []moment{starting, relinking, serving, recording}
)

// killRun is a soak in which only the broker dies, and does so every few seconds.
type killRun struct {
	*soak
	// startUp is how long the latest complete one took.
	startUp time.Duration
	killsAt map[moment]int
	// quicLinks and tcpLinks add up the links that there were at each moment of recording.
	quicLinks, tcpLinks float64

	mu sync.Mutex
	// killed has the time of each kill.
	killed []time.Time
	// recorded counts calls by their view and by their host, and witnesses those of them that ran at a kill.
	recorded, witnesses map[string]int
	large               int
}

func newKillRun(opts Options, out io.Writer) *killRun {
	return &killRun{
		soak: newSoak(opts, out), killsAt: map[moment]int{}, recorded: map[string]int{}, witnesses: map[string]int{},
	}
}

// RunKills kills a broker in env again and again, and fails if a recorded call is lost, or any call runs twice.
func RunKills(ctx context.Context, env *stack.Env, opts Options, out io.Writer) (err error) {
	ctx, cancel := context.WithTimeout(ctx, time.Duration(opts.Kills)*10*time.Second+setupTimeout)
	defer cancel()
	r := newKillRun(opts, out)
	r.logf("seed %d, %d nodes, %d kills", opts.Seed, opts.Nodes, opts.Kills)
	// Without the flag, each SIGTERM would wait for the longest call.
	if r.Broker, err = env.StartBroker(ctx, "--drain-timeout", "300ms"); err != nil {
		return err
	}
	defer r.fleet.close()
	if err := cmp.Or(r.AwaitReady(ctx), r.startFleet(ctx, opts.Nodes/2)); err != nil {
		return err
	}
	callers, err := r.newCallers(ctx)
	if err != nil {
		return err
	}
	if err = r.underLoad(ctx, callers, r.killAll); err == nil {
		err = cmp.Or(r.settle(ctx), r.Stop(ctx, syscall.SIGTERM))
	}
	return r.conclude(ctx, err, r.report)
}

// underLoad runs disturb, and returns when every call has its outcome.
func (r *killRun) underLoad(ctx context.Context, callers []*caller, disturb func(context.Context) error) (err error) {
	ctx, abort := context.WithCancel(ctx)
	defer abort()
	running, end := context.WithCancel(ctx)
	var workers sync.WaitGroup
	defer workers.Wait()
	defer end()
	for _, c := range callers {
		workers.Go(func() { c.run(ctx, running) })
	}
	r.startWorkers(ctx, running, &workers, 4, 50*time.Millisecond, (*worker).callLibrary)
	r.startWorkers(ctx, running, &workers, 2, 50*time.Millisecond, (*worker).callServer)
	cuts := r.random()
	workers.Go(func() { r.cutLinks(running, cuts, 0.05) })
	if err = disturb(ctx); err != nil {
		abort() // there may be no broker to answer
	}
	return err
}

// killAll draws the moments as from a deck, so that a short run has each of them too.
func (r *killRun) killAll(ctx context.Context) error {
	random := r.random()
	f := &r.faults
	for deck := []moment{recording}; f.kills < r.Kills; deck = deck[1:] {
		at, signal := deck[0], syscall.SIGKILL
		// A process that has only just begun cannot handle a signal yet.
		if at != starting && f.stops < (f.kills+stopEvery/2)/stopEvery {
			signal = syscall.SIGTERM
		}
		if err := cmp.Or(r.await(ctx, random, at), r.endBroker(ctx, at, signal)); err != nil {
			return err
		}
		if err := cmp.Or(proc.Sleep(ctx, jitter(random, 100*time.Millisecond)), r.Start()); err != nil {
			return err
		}
		if len(deck) == 1 {
			for _, i := range random.Perm(len(moments)) {
				deck = append(deck, moments[i])
			}
		}
	}
	return r.awaitReady(ctx)
}

// await returns at a moment in the life of the broker that has just been started.
func (r *killRun) await(ctx context.Context, random *rand.Rand, at moment) error {
	part := random.Float64()
	if at == starting {
		return proc.Sleep(ctx, time.Duration(part*float64(r.startUp)))
	}
	if err := cmp.Or(r.awaitReady(ctx), proc.Sleep(ctx, at.wait)); err != nil {
		return err
	}
	if at == recording {
		quic, quicErr := r.Metric(ctx, `nexusd_links{transport="quic"}`)
		tcp, tcpErr := r.Metric(ctx, `nexusd_links{transport="tcp"}`)
		if err := cmp.Or(quicErr, tcpErr); err != nil {
			return err
		}
		r.quicLinks, r.tcpLinks = r.quicLinks+quic, r.tcpLinks+tcp
	}
	return proc.Sleep(ctx, time.Duration(part*float64(at.span)))
}

func (r *killRun) awaitReady(ctx context.Context) error {
	start := time.Now()
	if err := r.AwaitReady(ctx); err != nil {
		return err
	}
	if epoch := &r.faults.brokerEpoch; epoch.Load()%2 == 1 {
		epoch.Add(1)
		r.startUp = time.Since(start)
	}
	return nil
}

func (r *killRun) endBroker(ctx context.Context, at moment, signal syscall.Signal) error {
	f := &r.faults
	f.brokerEpoch.Or(1)
	if signal == syscall.SIGTERM {
		f.stops++
	} else {
		f.kills++
		r.killsAt[at]++
		r.noteKill()
		if f.kills%20 == 0 {
			r.logf("%d kills", f.kills)
		}
	}
	return cmp.Or(r.Env.Check(), r.Stop(ctx, signal))
}

func (r *killRun) noteKill() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.killed = append(r.killed, time.Now())
}

// count notes a recorded call. It is a witness if a kill came after its recording, and before it can have ended.
func (r *killRun) count(c *longCall, delivered bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	next, _ := slices.BinarySearchFunc(r.killed, c.recordedAt, time.Time.Compare)
	witness := delivered && next < len(r.killed) && r.killed[next].Before(c.began.Add(c.length))
	for _, name := range []string{string(c.kind), c.host.name} {
		r.recorded[name]++
		if witness {
			r.witnesses[name]++
		}
	}
	if witness && c.padding == largePadding {
		r.large++
	}
}

// settle waits for the jobs that no client has heard of, since they might yet run twice, and then reads the journal.
func (r *killRun) settle(ctx context.Context) error {
	err := r.Env.Await(ctx, "the last jobs to end", pollTimeout, func() error {
		var running []struct{ Handle, Node string }
		if err := r.Manage(ctx, &running, "job", "list"); err != nil || len(running) == 0 {
			return err
		}
		return fmt.Errorf("%d still run, such as %v", len(running), running[0])
	})
	marks, marksErr := r.collectMarks(ctx)
	if marksErr == nil {
		r.ledger.reconcile(marks)
	}
	return cmp.Or(err, marksErr, r.Env.Check())
}

// report also fails a run that has tested too little to mean anything.
func (r *killRun) report() {
	l, f := r.ledger, &r.faults
	fmt.Fprintf(r.out, "\nThe broker was stopped %d times, and killed %d times:\n", f.stops, f.kills)
	for _, at := range moments {
		fmt.Fprintf(r.out, "- %d %s\n", r.killsAt[at], at.name)
		if r.killsAt[at] == 0 {
			l.addFinding(tooLittle, "no kill %s", at.name)
		}
	}
	fmt.Fprintf(r.out, "\n%d TCP and %d QUIC connections were cut, and %.0f%% of the links used QUIC.\n",
		f.tcpCuts, f.quicCuts, 100*r.quicLinks/(r.quicLinks+r.tcpLinks))
	fmt.Fprintf(r.out, "%d cancels ended a call, and %d calls with a large result ran at a kill.\n",
		l.cancels(), r.large)
	if min(f.stops, f.tcpCuts, int(r.quicLinks), l.cancels(), r.large) == 0 {
		l.addFinding(tooLittle, "it had no SIGTERM, cut, QUIC link, cancel or large result")
	}
	r.reportCalls(r.Kills/killsPerWitness, libraryCall, serverCall)
}

// reportCalls needs so many witnesses of each view and each host. kinds are those of the other requests.
func (r *killRun) reportCalls(need int, kinds ...kind) {
	var names []string
	for _, v := range views {
		kinds, names = append(kinds, v.kind), append(names, string(v.kind))
	}
	for _, h := range r.fleet.hosts() {
		names = append(names, h.name)
	}
	r.reportOutcomes(kinds...)
	fmt.Fprint(r.out, "\n| Recorded calls | All | Ran at a kill, and delivered |\n|---|--:|--:|\n")
	for _, name := range names {
		fmt.Fprintf(r.out, "| %s | %d | %d |\n", name, r.recorded[name], r.witnesses[name])
		if r.witnesses[name] < need {
			r.ledger.addFinding(tooLittle, "%s: %d calls ran at a kill, and %d must", name, r.witnesses[name], need)
		}
	}
}
