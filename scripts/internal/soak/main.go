//go:build linux

// Soak tests Nexusd under faults and at its limits. Run it through scripts/soak,
// which puts nexusd, agentlink and a plugin next to it.
package main

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"time"

	"github.com/nexusd/nexusd/scripts/internal/netem"
	"github.com/nexusd/nexusd/scripts/internal/script"
	"github.com/nexusd/nexusd/scripts/internal/soak/chaos"
	"github.com/nexusd/nexusd/scripts/internal/soak/limits"
	"github.com/nexusd/nexusd/scripts/internal/stack"
)

type options struct {
	soak     chaos.Options
	limits   limits.Options
	atLimits bool
	logFile  string
}

func main() {
	roles := chaos.Roles()
	maps.Copy(roles, limits.Roles())
	script.Main("soak", roles, soak)
}

func soak(ctx context.Context, args []string) (err error) {
	opts, err := parseOptions(args)
	if err != nil {
		return err
	}
	dir, err := os.MkdirTemp("", "nexusd-soak-")
	if err != nil {
		return err
	}
	env := &stack.Env{Network: netem.Local(), Dir: dir}
	defer func() { err = errors.Join(err, env.Close()) }()
	if opts.logFile != "" {
		log, err := os.Create(opts.logFile)
		if err != nil {
			return err
		}
		defer log.Close()
		env.Log = log
	}
	if opts.atLimits {
		return limits.Run(ctx, env, opts.limits, os.Stdout)
	}
	if opts.soak.Rounds > 0 {
		return chaos.RunCluster(ctx, env, opts.soak, os.Stdout)
	}
	if opts.soak.Kills > 0 {
		return chaos.RunKills(ctx, env, opts.soak, os.Stdout)
	}
	return chaos.Run(ctx, env, opts.soak, os.Stdout)
}

func parseOptions(args []string) (opts options, err error) {
	flags := flag.NewFlagSet("scripts/soak", flag.ExitOnError)
	flags.DurationVar(&opts.soak.Duration, "duration", 20*time.Minute,
		"time under load; the start and the quiet samples come on top")
	flags.IntVar(&opts.soak.Kills, "kills", 0, "kill the broker so many times under long calls, in place of the soak")
	flags.IntVar(&opts.soak.Rounds, "cluster", 0,
		"put three brokers and their database through so many `rounds` of faults, in place of the soak")
	flags.IntVar(&opts.soak.Nodes, "nodes", 0,
		"nodes, of which two are the agentlink command (default 1000, or 20 with --kills or --cluster)")
	flags.Uint64Var(&opts.soak.Seed, "seed", rand.Uint64N(1e9),
		"decides the faults and the load; a new one for each run")
	flags.StringVar(&opts.logFile, "log", "", "`file` for the log of the brokers")
	flags.BoolVar(&opts.atLimits, "limits", false, "try each limit under a memory cap, in place of the soak")
	flags.IntVar(&opts.limits.CapMiB, "cap", 512, "with --limits: the memory of the broker and its plugins, in `MiB`")
	flags.StringVar(&opts.limits.Only, "only", "", "with --limits: try those whose name holds this `text`")
	_ = flags.Parse(args) // it exits on an error
	if opts.soak.Kills > 0 || opts.soak.Rounds > 0 {
		opts.soak.Nodes = cmp.Or(opts.soak.Nodes, 20)
	}
	opts.soak.Nodes = cmp.Or(opts.soak.Nodes, 1000)
	switch {
	case flags.NArg() > 0:
		return opts, fmt.Errorf("unexpected argument %q", flags.Arg(0))
	case opts.soak.Duration < 30*time.Second || opts.soak.Duration > 2*time.Hour || opts.soak.Nodes < 10 ||
		opts.soak.Nodes > 5000:
		return opts, errors.New("--duration must be from 30s to 2h, and --nodes from 10 to 5000")
	case opts.soak.Kills != 0 && (opts.soak.Kills < 10 || opts.soak.Kills > 2000 || opts.atLimits):
		return opts, errors.New("--kills must be from 10 to 2000, and excludes --limits")
	case opts.soak.Rounds < 0 || opts.soak.Rounds > 100,
		opts.soak.Rounds > 0 && (opts.atLimits || opts.soak.Kills > 0):
		return opts, errors.New("--cluster must be from 1 to 100, and excludes --kills and --limits")
	case opts.limits.CapMiB < 64 || opts.limits.CapMiB > 8192:
		return opts, errors.New("--cap must be from 64 to 8192")
	}
	return opts, nil
}
