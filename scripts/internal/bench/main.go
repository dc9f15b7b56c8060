//go:build linux

// Bench measures Nexusd beside its peers. Run it through scripts/bench, which
// puts nexusd and agentlink next to it.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/nexusd/nexusd/scripts/internal/stack"
)

// The stacks. The names of Nexusd's are its transports.
const peerStack, tcpStack, quicStack = "peer", "tcp", "quic"

var allStacks = []string{peerStack, tcpStack, quicStack}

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
	run := benchmark
	args := os.Args[1:]
	if len(args) > 0 {
		if role := stack.Role(args[0]); role != nil {
			run, args = role, args[1:]
		}
	}
	if err := run(args); err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

func benchmark(args []string) error {
	opts, err := parseOptions(args)
	if err != nil {
		return err
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	defer stop()
	// A closed pager must not end us before the clean-up.
	signal.Ignore(syscall.SIGPIPE)
	dir, err := os.MkdirTemp("", "nexusd-bench-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)

	result, err := (&bench{options: opts, dir: dir}).run(ctx)
	if ctx.Err() != nil {
		return errors.New("interrupted")
	} else if err != nil {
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
	flags.IntVar(&opts.Runs, "runs", 3, "runs of each measure but fleet; the median is reported")
	flags.Float64Var(&opts.Seconds, "seconds", 3, "length of a measurement; paced calls get twice as long")
	flags.IntVar(&opts.Nodes, "nodes", 5000, "nodes in the large fleet")
	flags.IntVar(&opts.QUICNodes, "quic-nodes", 1000,
		"upper limit of --nodes over QUIC, whose idle links cost far more CPU")
	flags.BoolVar(&opts.asJSON, "json", false, "print JSON, with every run's figure, in place of Markdown")
	switch err := flags.Parse(args); {
	case err != nil:
		return opts, err
	case flags.NArg() > 0:
		return opts, fmt.Errorf("unexpected argument %q; choose measures with --only", flags.Arg(0))
	case opts.Runs < 1 || opts.Seconds < 0.1 || opts.Seconds > 60 || min(opts.Nodes, opts.QUICNodes) <= smallFleet:
		return opts, fmt.Errorf("--runs must be at least 1, --seconds from 0.1 to 60, and counts of nodes more than %d",
			smallFleet)
	}
	return opts, nil
}
