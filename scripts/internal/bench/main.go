//go:build linux

// Bench measures Nexusd beside its peers. Run it through scripts/bench, which puts nexusd and agentlink next to it.
package main

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/nexusd/nexusd/scripts/internal/netem"
	"github.com/nexusd/nexusd/scripts/internal/proc"
	"github.com/nexusd/nexusd/scripts/internal/script"
	"github.com/nexusd/nexusd/scripts/internal/stack"
)

// The stacks, besides the rivals. The names of Nexusd's are its transports.
const (
	peerStack = "peer"
	tcpStack  = "tcp"
	quicStack = "quic"
)

var allStacks = slices.Concat([]string{peerStack}, rivalNames(), []string{tcpStack, quicStack})

type options struct {
	Only      []string `json:"only"`
	Stacks    []string `json:"stacks"`
	Runs      int      `json:"runs"`
	Seconds   float64  `json:"seconds"`
	Nodes     int      `json:"nodes"`
	QUICNodes int      `json:"quic_nodes"`
	asJSON    bool
}

func (o options) window() time.Duration { return time.Duration(o.Seconds * float64(time.Second)) }

func main() {
	roles := stack.Roles()
	roles[toolNodesRole] = runToolNodes
	roles[shopNodesRole] = runShopNodes
	script.Main("bench", roles, benchmark)
}

func benchmark(ctx context.Context, args []string) error {
	opts, err := parseOptions(args)
	if err != nil {
		return err
	}
	dir, err := os.MkdirTemp("", "nexusd-bench-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)

	result, err := (&bench{options: opts, dir: dir}).run(ctx)
	if err != nil {
		return err
	}
	if err := result.print(os.Stdout, opts.asJSON); err != nil {
		return err
	}
	if len(result.Failures) > 0 {
		return fmt.Errorf("%d trials failed", len(result.Failures))
	}
	return nil
}

func parseOptions(args []string) (options, error) {
	var names []string
	for _, m := range measures() {
		names = append(names, m.name)
	}
	opts := options{Only: names, Stacks: allStacks}
	flags := flag.NewFlagSet("scripts/bench", flag.ExitOnError)
	choose := func(name, what string, chosen *[]string) {
		known := *chosen
		flags.Func(name, what+" to run, as `NAME,...` (default "+strings.Join(known, ",")+")", func(list string) error {
			*chosen = strings.Split(list, ",")
			for _, item := range *chosen {
				if !slices.Contains(known, item) {
					return fmt.Errorf("%q is unknown", item)
				}
			}
			return nil
		})
	}
	choose("only", "measures", &opts.Only)
	choose("stacks", "stacks", &opts.Stacks)
	flags.IntVar(&opts.Runs, "runs", 3, "runs of each measure but the largest; the median is reported")
	flags.Float64Var(&opts.Seconds, "seconds", 3, "length of a measurement; paced calls get twice as long")
	flags.IntVar(&opts.Nodes, "nodes", 5000, "nodes in the large fleet")
	flags.IntVar(&opts.QUICNodes, "quic-nodes", 1000,
		"upper limit of --nodes over QUIC, whose idle links cost far more CPU")
	flags.BoolVar(&opts.asJSON, "json", false, "print JSON, with every run's figure, in place of Markdown")
	_ = flags.Parse(args) // it exits on an error
	switch {
	case flags.NArg() > 0:
		return opts, fmt.Errorf("unexpected argument %q; choose measures with --only", flags.Arg(0))
	case opts.Runs < 1 || opts.Seconds < 0.1 || opts.Seconds > 60 || min(opts.Nodes, opts.QUICNodes) <= smallFleet:
		return opts, fmt.Errorf("--runs must be at least 1, --seconds from 0.1 to 60, and counts of nodes more than %d",
			smallFleet)
	}
	return opts, nil
}

const fileSize = 256 << 20

// bench is one run of the whole benchmark.
type bench struct {
	options
	dir string
	// mcpProxy and rathole are the paths of those programs, if a measure needs them.
	mcpProxy, rathole string
	// content is the file that is downloaded.
	content []byte
}

func (b *bench) share() string { return filepath.Join(b.dir, "share") }

// stacksOf returns the chosen stacks that m applies to.
func (b *bench) stacksOf(m measure) []string {
	return slices.DeleteFunc(slices.Clone(allStacks), func(name string) bool {
		return !slices.Contains(b.Stacks, name) || name == peerStack && m.peer == "" ||
			name == quicStack && m.noTransport || isRival(name) && !slices.Contains(m.rivals, name)
	})
}

func (b *bench) run(ctx context.Context) (*report, error) {
	chosen := slices.DeleteFunc(measures(), func(m measure) bool {
		return !slices.Contains(b.Only, m.name) || len(b.stacksOf(m)) == 0
	})
	if len(chosen) == 0 {
		return nil, errors.New("none of those measures applies to those stacks")
	}
	result := &report{Options: b.options, Machine: describeMachine()}
	var err error
	if result.Versions, err = b.findPrograms(ctx, chosen); err != nil {
		return nil, err
	}
	if slices.ContainsFunc(chosen, func(m measure) bool { return m.workload == stack.Files }) {
		if b.content, err = stack.CreateShare(b.share(), fileSize); err != nil {
			return nil, err
		}
	}
	for _, m := range chosen {
		if m.link != (netem.Link{}) {
			capacity, err := netem.Probe(ctx, m.link, b.window()/2)
			if err != nil {
				return nil, fmt.Errorf("cannot emulate a link of %v: %w", m.link, err)
			}
			result.Links = append(result.Links, capacity)
		}
		if err := b.runMeasure(ctx, m, result); err != nil {
			return nil, err
		}
	}
	return result, nil
}

// runMeasure gives the machine to the stacks in shuffled order, so that a drift of its
// speed falls on all alike. A failed trial is reported, and the rest go on.
func (b *bench) runMeasure(ctx context.Context, m measure, result *report) error {
	runs := b.Runs
	if m.once {
		runs = 1
	}
	outcome := &section{Name: m.name, Title: m.title, Peer: m.peer, Link: m.link.String()}
	for run := 1; run <= runs; run++ {
		order := b.stacksOf(m)
		rand.Shuffle(len(order), func(i, j int) { order[i], order[j] = order[j], order[i] })
		turn := make(chan struct{}, 1)
		var trials sync.WaitGroup
		for _, name := range order {
			trials.Go(func() {
				turn <- struct{}{}
				defer func() { <-turn }()
				t := &trial{bench: b, measure: m, stack: name, turn: turn}
				label := fmt.Sprintf("%s, %s, run %d of %d", m.name, name, run, runs)
				start := time.Now()
				switch err := t.run(ctx, uint64(run)); {
				case ctx.Err() != nil:
				case err != nil:
					result.Failures = append(result.Failures, fmt.Sprintf("%s: %v", label, err))
					fmt.Fprintf(os.Stderr, "%s: FAILED: %v\n", label, err)
				default:
					outcome.add(name, t.figures)
					fmt.Fprintf(os.Stderr, "%s (%.0f s): %v\n", label, time.Since(start).Seconds(), t.figures[0])
				}
			})
		}
		if trials.Wait(); ctx.Err() != nil {
			return ctx.Err()
		}
	}
	outcome.evaluate(m)
	result.Measures = append(result.Measures, outcome)
	return nil
}

type machine struct {
	CPU        string `json:"cpu"`
	Cores      int    `json:"cores"`
	Kernel     string `json:"kernel"`
	Congestion string `json:"tcp_congestion_control"`
	SendBuffer string `json:"tcp_wmem"`
}

func describeMachine() machine {
	setting := func(name string) string {
		value, _ := os.ReadFile("/proc/sys/" + name) // shown as unknown
		return cmp.Or(strings.Join(strings.Fields(string(value)), " "), "unknown")
	}
	cpuInfo, _ := os.ReadFile("/proc/cpuinfo") // likewise
	return machine{
		CPU: cmp.Or(proc.Field(cpuInfo, "model name"), runtime.GOARCH), Cores: runtime.NumCPU(),
		Kernel: setting("kernel/osrelease"), Congestion: setting("net/ipv4/tcp_congestion_control"),
		SendBuffer: setting("net/ipv4/tcp_wmem"),
	}
}

// requirement is a program that must be installed.
type requirement struct {
	program, debianPackage string
	// versionFlag is empty if the version does not bear on the figures.
	versionFlag string
}

var peerRequirements = map[string][]requirement{
	nginxPeer: tunnelNeeds(stack.Peer{}),
	sshPeer: {
		{"ssh", "openssh-client", "-V"}, {"ssh-keygen", "openssh-client", ""}, {"scp", "openssh-client", ""},
		{"sshd", "openssh-server", ""}, {"rsync", "rsync", "--version"},
	},
	proxyPeer: {{"node", "nodejs", "--version"}, {"npm", "npm", ""}},
}

// findPrograms fails before anything is measured if the chosen measures lack
// something. It returns the versions of what they use.
func (b *bench) findPrograms(ctx context.Context, chosen []measure) (map[string]string, error) {
	// Debian keeps nginx and sshd off an ordinary user's path.
	if err := os.Setenv("PATH", os.Getenv("PATH")+":/usr/sbin:/sbin"); err != nil {
		return nil, err
	}

	versions := map[string]string{"go": runtime.Version()}
	for _, m := range chosen {
		withPeer := slices.Contains(b.stacksOf(m), peerStack)
		needed := slices.Clone(m.needs)
		if withPeer {
			needed = append(needed, peerRequirements[m.peer]...)
		}
		for _, name := range b.stacksOf(m) {
			if isRival(name) {
				needed = append(needed, tunnelNeeds(rivals[name])...)
			}
		}
		if m.link != (netem.Link{}) {
			if os.Geteuid() != 0 {
				return nil, fmt.Errorf("%s makes network namespaces, which needs root; use sudo, or choose other "+
					"measures with --only", m.name)
			}
			needed = append(needed, requirement{"ip", "iproute2", ""})
		}
		for _, r := range needed {
			if err := r.find(ctx, versions); err != nil {
				return nil, fmt.Errorf("%s: %w", m.name, err)
			}
		}
		if withPeer && m.peer == proxyPeer {
			program, err := stack.InstallMCPProxy(ctx)
			if err != nil {
				return nil, err
			}
			b.mcpProxy = program
			versions[proxyPeer] = stack.MCPProxyVersion
		}
		if slices.ContainsFunc(b.stacksOf(m), func(name string) bool { return rivals[name].Tunnel == stack.Rathole }) {
			program, err := stack.InstallRathole(ctx)
			if err != nil {
				return nil, fmt.Errorf("%s: %w\nThat needs cargo, a C compiler, pkg-config and libssl-dev. "+
					"To go without it, choose other stacks with --stacks", m.name, err)
			}
			b.rathole = program
			versions["rathole"] = stack.RatholeVersion
		}
	}
	return versions, nil
}

func (r requirement) find(ctx context.Context, versions map[string]string) error {
	if _, err := exec.LookPath(r.program); err != nil {
		return fmt.Errorf("%s is missing; install it (on Debian: apt-get install %s)", r.program, r.debianPackage)
	}
	if r.versionFlag == "" {
		return nil
	}
	out, err := proc.Command(ctx, r.program, r.versionFlag).CombinedOutput()
	if err != nil {
		return fmt.Errorf("%s does not run: %w: %s", r.program, err, out)
	}
	version, _, _ := strings.Cut(strings.TrimSpace(string(out)), ",")
	for _, prefix := range []string{"rsync  version ", "HAProxy version "} {
		if rest, found := strings.CutPrefix(version, prefix); found {
			version, _, _ = strings.Cut(rest, " ")
		}
	}
	versions[r.program] = strings.TrimPrefix(version, "nginx version: nginx/")
	return nil
}
