// Command cluster runs the tests that need PostgreSQL. scripts/cluster builds it.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/nexusd/nexusd/internal/testservers"
	"github.com/nexusd/nexusd/scripts/internal/script"
)

const usage = `Usage: scripts/cluster [--pgbouncer] [--short] [./PACKAGE...] [-run PATTERN] [other flags of go test]

It starts PostgreSQL, and runs the tests that have the build tag "cluster". It then runs the end-to-end suite, with
three brokers behind HAProxy in place of each test's one.

  --pgbouncer  reach PostgreSQL through PgBouncer in transaction mode
  --short      run only a selection of the end-to-end suite, through PgBouncer
`

type options struct {
	help, pgBouncer, short bool
	packages               []string
	run                    string
	// flags are for go test.
	flags []string
}

func parse(args []string) (o options, err error) {
	for i := 0; i < len(args); i++ {
		switch arg := args[i]; {
		case arg == "--help" || arg == "-h":
			o.help = true
		case arg == "--pgbouncer":
			o.pgBouncer = true
		case arg == "--short":
			o.short, o.pgBouncer = true, true
		case arg == "-run":
			if i++; i == len(args) {
				return o, errors.New("-run needs a pattern")
			}
			o.run = args[i]
		case strings.HasPrefix(arg, "-run="):
			o.run = strings.TrimPrefix(arg, "-run=")
		case strings.HasPrefix(arg, "./"):
			o.packages = append(o.packages, arg)
		default:
			o.flags = append(o.flags, arg)
		}
	}
	if o.packages == nil {
		o.packages = []string{"./..."}
	}
	return o, nil
}

func main() { script.Main("scripts/cluster", nil, run) }

func run(ctx context.Context, args []string) (err error) {
	o, err := parse(args)
	if o.help {
		fmt.Print(usage)
	}
	if err != nil || o.help {
		return err
	}
	parts, err := selectTests(ctx, o)
	if err != nil {
		return err
	}
	server, err := testservers.StartPostgres(testservers.PostgresOptions{})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, server.Close()) }()
	url := server.URL
	if o.pgBouncer {
		pooler, err := testservers.StartPgBouncer(server)
		if err != nil {
			return err
		}
		defer pooler.Close()
		url = pooler.URL
	}
	for _, p := range parts {
		fmt.Println("==", p.title)
		results := newReport(os.Stdout, slices.Contains(o.flags, "-v"))
		env := append(os.Environ(), testservers.PostgresVariable+"="+url, testservers.BalancedVariable+"="+p.balanced)
		err = errors.Join(err, results.follow(ctx, env, slices.Concat(p.args, o.flags)))
		results.summarize(p.balanced != "")
	}
	return err
}
