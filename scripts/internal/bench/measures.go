//go:build linux

package main

import (
	"cmp"
	"context"
	"errors"
	"runtime"
	"slices"
	"time"

	"github.com/nexusd/nexusd/scripts/internal/netem"
	"github.com/nexusd/nexusd/scripts/internal/stack"
)

const (
	nginxPeer = "nginx + ssh"
	proxyPeer = "mcp-proxy"
	sshPeer   = "scp, rsync"
)

// measure is one experiment, which each stack goes through.
type measure struct {
	name, title string
	// peer is empty if Nexusd is compared with nothing.
	peer string
	// rivals are further stacks that do the job of nginxPeer. The report gives the best of them all.
	rivals []string
	// largeBodies gives the peers' proxies the buffers that suit those. The Files workload has them anyway.
	largeBodies bool
	workload    stack.Workload
	link        netem.Link
	// transport, if set, replaces that of the stack.
	transport string
	// noTransport is for a measure that does not depend on a node's transport.
	noTransport bool
	// needs lists the programs that Nexusd's side runs.
	needs []requirement
	// once is for a measure too slow to repeat.
	once  bool
	run   func(context.Context, *trial) error
	goals map[string]goal
}

// goal bounds a figure of the default transport: its ratio to the peer's, or, with no peer, the figure itself.
type goal struct {
	Must   float64 `json:"must"`
	Aim    float64 `json:"aim,omitempty"`
	AtMost bool    `json:"at_most"`
	// OfBest bounds the ratio to the best of the peer and its rivals.
	OfBest bool `json:"of_best_peer,omitempty"`
}

func atLeast(must, aim float64) goal { return goal{Must: must, Aim: aim} }
func atMost(must, aim float64) goal  { return goal{Must: must, Aim: aim, AtMost: true} }

func measures() []measure {
	const roundTrip = 50 * time.Millisecond
	return slices.Concat([]measure{{
		name: "calls-library", title: "Tool in the agentlink library", peer: nginxPeer, workload: stack.Library,
		run: onStack(callRate), goals: map[string]goal{callsPerSecond: atLeast(2, 2.5)}, rivals: strongRivals,
	}, {
		name: "calls-http", title: "HTTP MCP server behind agentlink", peer: nginxPeer, workload: stack.HTTP,
		run: onStack(callRate), goals: map[string]goal{callsPerSecond: atLeast(1.1, 1.5)}, rivals: strongRivals,
	}, {
		name: "calls-limit", title: "In Nexusd's place, the HTTP server alone with TLS", peer: nginxPeer,
		noTransport: true, run: limitRate,
	}, {
		name: "calls-stdio", title: "One stdio server", peer: proxyPeer, workload: stack.Stdio,
		run: onStack(callRate), goals: map[string]goal{callsPerSecond: atLeast(4, 8)},
	}, {
		name: "download", title: "Verified download", peer: nginxPeer, workload: stack.Files,
		rivals: strongRivals,
		run:    onStack(downloadRate), goals: map[string]goal{downloadMBs: atLeast(1.2, 2)},
	}, {
		name: "download-50ms", title: "Verified download", peer: nginxPeer, workload: stack.Files,
		rivals: strongRivals,
		link:   netem.Link{RoundTrip: roundTrip},
		run:    onStack(downloadRate), goals: map[string]goal{downloadMBs: atLeast(4, 6)},
	}, {
		name: "busy-link", title: "Calls beside 4 downloads", peer: nginxPeer, workload: stack.Files,
		rivals: strongRivals,
		// The queue is the textbook one: a round trip's worth.
		link: netem.Link{RoundTrip: roundTrip, BitsPerSecond: 100e6, Queue: roundTrip},
		run:  onStack(busyLink), goals: map[string]goal{busyP99: atMost(0.3, 0.13), busyMBs: atLeast(0.9, 0)},
	}, {
		name: "upload-50ms", title: "Upload", peer: sshPeer, workload: stack.Files,
		link: netem.Link{RoundTrip: roundTrip}, run: fileRate(uploadPeers, (*stack.Nexusd).Upload),
		goals: map[string]goal{copyMBs: atLeast(2, 4)}, needs: []requirement{{"curl", "curl", ""}},
	}, {
		name: "copy-50ms", title: "Copy between nodes", peer: sshPeer, workload: stack.Files,
		link: netem.Link{RoundTrip: roundTrip},
		run:  fileRate(copyPeers, (*stack.Nexusd).FleetCopy), goals: map[string]goal{copyMBs: atLeast(2, 4)},
	}, {
		name: "small-files", title: "10,000 small files between nodes", peer: sshPeer, workload: stack.Files,
		link: netem.Link{RoundTrip: roundTrip},
		run:  smallFileRate, goals: map[string]goal{filesPerSecond: atLeast(1, 0)},
	}, {
		name: "busy-upload", title: "Calls beside 4 downloads, and beside 4 uploads", workload: stack.Files,
		link: netem.Link{RoundTrip: roundTrip, BitsPerSecond: 100e6, Queue: roundTrip},
		// The bounds allow for the difference between two runs of the same load.
		run: onNexusd(busyUploads), goals: map[string]goal{uploadsP99: atMost(1.1, 0), uploadsMBs: atLeast(0.9, 0)},
	}, {
		name: "large-file", title: "Uploading and copying 5 GiB", workload: stack.Files, noTransport: true, once: true,
		run: onNexusd(largeFile),
	}, {
		name: "lossy-link", title: "Calls and one download", peer: nginxPeer, workload: stack.Files,
		rivals: strongRivals,
		link:   netem.Link{RoundTrip: roundTrip, Loss: 0.02},
		run:    onStack(lossyLink), goals: map[string]goal{busyMBs: atLeast(1, 2)},
	}, {
		name: "agentdock", title: "Verified download from an AgentDock", workload: stack.Files, noTransport: true,
		link: netem.Link{RoundTrip: agentDockRoundTrip}, transport: stack.AgentDockTransport,
		run:   onNexusd(agentDockDownload),
		goals: map[string]goal{overChunks: atLeast(3, 0), busyOverChunks: atLeast(3, 0)},
	}, {
		name: "plugin", title: "A plugin's tool, against a ping that the broker answers itself, and a guard's hooks",
		run: onNexusd(pluginCall), goals: map[string]goal{
			pluginAdds: atMost(300, 0), hookRatio(stack.GuardBefore): atMost(1.2, 0),
			hookRatio(stack.GuardAfter): atMost(1.2, 0),
		},
	}, {
		name: "recall", title: "Recall with 10,000 notes of 2 KB", noTransport: true,
		run:   onNexusd(recallSearch(10_000)),
		goals: map[string]goal{searchP50: atMost(5, 0), recallPeak: atMost(150, 0)},
	}, {
		name: "recall-large", title: "Recall with 100,000 notes of 2 KB", noTransport: true, once: true,
		run: onNexusd(recallSearch(100_000)),
	}, {
		name: "recall-vectors", title: "Recall with 10,000 notes and their vectors", noTransport: true, once: true,
		run: onNexusd(vectorSearch),
	}, {
		name: "restart", title: "A lone node after the broker is killed",
		run: onNexusd(loneRestart), goals: map[string]goal{loneReturn: atMost(3, 0)},
	}, {
		name: "fleet", title: "A large fleet of idle nodes", once: true,
		run: largeFleet, goals: map[string]goal{
			residentPerNode: atMost(48, 32), callSlowdown: atMost(1.3, 1.1), listSlowdown: atMost(1.3, 1.1),
		},
	}, {
		name: "cluster-calls", title: "Calls through three brokers, against one", noTransport: true,
		needs: clusterNeeds(), run: clusterCalls, goals: map[string]goal{
			directCost: atMost(1.05, 0), hopCost: atMost(1.6, 0),
		},
	}, {
		name: "cluster-fleet", title: "What idle nodes cost three brokers", noTransport: true, once: true,
		needs: clusterNeeds(), run: clusterFleet,
	}, {
		name: "cluster-loss", title: "1,000 nodes lose their broker", noTransport: true, once: true,
		needs: clusterNeeds(), run: clusterLoss,
		goals: map[string]goal{afterKill: atMost(5, 0), afterFreeze: atMost(30, 0)},
	}, {
		name: "tools", title: "A large fleet with 2,000 distinct tools", noTransport: true, once: true,
		run: largeToolList, goals: map[string]goal{listSlowdown: atMost(1.3, 0), searchSlowdown: atMost(1.3, 0)},
	}},
		resultMeasures(),
		sizeMeasures(),
		wideMeasures(),
		storedMeasures(),
	)
}

const trialTimeout = 15 * time.Minute

// trial is one measure of one stack, started afresh on a network of its own.
type trial struct {
	*bench
	measure measure
	stack   string
	network *netem.Network
	envs    []*stack.Env
	figures []figure
	// turn is full while one of the run's trials has the machine.
	turn chan struct{}
}

// figure is one number that a trial found. Its label names the unit.
type figure struct {
	label string
	value float64
}

func (f figure) String() string { return f.label + " = " + number(f.value) }

func (t *trial) record(label string, value float64) {
	t.figures = append(t.figures, figure{label, value})
}

func (t *trial) run(ctx context.Context, seed uint64) (err error) {
	ctx, cancel := context.WithTimeout(ctx, trialTimeout)
	defer cancel()
	if t.network, err = netem.Open(ctx, t.measure.link, seed); err != nil {
		return err
	}
	defer t.network.Close()
	defer func() {
		for _, env := range t.envs {
			err = errors.Join(err, env.Close())
		}
	}()
	return t.measure.run(ctx, t)
}

// start starts the trial's stack. It runs until the trial ends.
func (t *trial) start(ctx context.Context) (stack.Stack, error) {
	if !t.isPeer() {
		return t.startNexusd(ctx)
	}
	env, err := t.newEnv()
	if err != nil {
		return nil, err
	}
	if t.measure.peer == proxyPeer {
		return env.StartMCPProxy(ctx, t.mcpProxy)
	}
	peer := rivals[t.stack] // the zero Peer is nginx + ssh
	peer.Rathole, peer.LargeBodies = t.rathole, t.measure.largeBodies || t.measure.workload == stack.Files
	return env.StartPeer(ctx, peer)
}

func (t *trial) isPeer() bool { return t.stack == peerStack || isRival(t.stack) }

func (t *trial) startNexusd(ctx context.Context) (*stack.Nexusd, error) {
	env, err := t.newEnv()
	if err != nil {
		return nil, err
	}
	return env.StartNexusd(ctx, cmp.Or(t.measure.transport, t.stack), t.measure.workload)
}

func (t *trial) newEnv() (*stack.Env, error) {
	env, err := stack.NewEnv(t.dir, t.network)
	if err != nil {
		return nil, err
	}
	env.Share = t.share()
	t.envs = append(t.envs, env)
	return env, nil
}

// onStack runs a measurement on a fresh stack. Starting verifies the stack, and so does the end.
func onStack(run func(context.Context, *trial, stack.Stack) error) func(context.Context, *trial) error {
	return func(ctx context.Context, t *trial) error {
		running, err := t.start(ctx)
		if err != nil {
			return err
		}
		if err := run(ctx, t, running); err != nil {
			return err
		}
		return running.Verify(ctx)
	}
}

// onNexusd runs a measurement that has no peer on a fresh broker and node.
func onNexusd(run func(context.Context, *trial, *stack.Nexusd) error) func(context.Context, *trial) error {
	return func(ctx context.Context, t *trial) error {
		broker, err := t.startNexusd(ctx)
		if err != nil {
			return err
		}
		return run(ctx, t, broker)
	}
}

// turns is how often a stack gets the machine for one figure. Shared cores change their speed by a quarter within
// seconds, so only short turns give a steady ratio.
const turns = 12

// settleTime is longer than the broker waits before it writes a call's audit record.
const settleTime = 350 * time.Millisecond

// cost runs work in turns with the run's other trials, until it has taken the window. It returns its wall time and the
// CPU time of the stack's processes. The client and the link's relay are no part of a stack.
func (t *trial) cost(work func(time.Duration) error) (wall, cpu time.Duration, err error) {
	env := t.envs[0]
	takesTurns := t.measure.link == (netem.Link{}) // on a long path, a pause would cost a new slow start
	putsOff := takesTurns && !t.isPeer()
	if putsOff {
		settle(env) // after the warm-up
	}
	cpuBefore := env.CPU()
	for err == nil && wall < t.window() {
		if takesTurns {
			<-t.turn
			t.turn <- struct{}{} // behind those that wait
		}
		start := time.Now()
		err = work(t.window() / turns)
		if wall += time.Since(start); putsOff {
			wall += settle(env)
		}
	}
	return wall, env.CPU() - cpuBefore, err
}

// settle waits for the work that a turn has put off, which would otherwise cost its stack nothing and slow the next.
// It returns the time that this work takes from all cores.
func settle(env *stack.Env) time.Duration {
	before := env.CPU()
	time.Sleep(settleTime)
	return (env.CPU() - before) / time.Duration(runtime.NumCPU())
}

func micros(d time.Duration) float64 { return d.Seconds() * 1e6 }
func millis(d time.Duration) float64 { return d.Seconds() * 1e3 }

func megabytesPerSecond(bytes int64, d time.Duration) float64 {
	return float64(bytes) / 1e6 / d.Seconds()
}
