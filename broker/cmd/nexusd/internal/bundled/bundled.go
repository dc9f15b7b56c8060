// Package bundled has the commands of the plugins that come with nexusd.
package bundled

import (
	"cmp"
	"errors"
	"slices"

	"github.com/spf13/cobra"

	"github.com/nexusd/nexusd/broker/cmd/nexusd/internal/nexusdock"
	"github.com/nexusd/nexusd/broker/cmd/nexusd/internal/routes"
	"github.com/nexusd/nexusd/broker/internal/cli"
	"github.com/nexusd/nexusd/internal/cliutil"
)

// Commands returns the plugins' commands, and "nexusd import".
func Commands() []*cobra.Command {
	return []*cobra.Command{
		recallCommand(), vectorCommand(), notesCommand(), evolutionCommand(),
		agentCommand(), chatCommand(), vaultCommand(), notifyCommand(),
		cliutil.Group("import", "Bring in the data of another broker", nexusdock.Command()),
	}
}

// Completions returns the names that those commands complete.
func Completions() cli.Completions {
	agents := cli.Names(routes.ListAgents, "agents")
	return cli.Completions{
		"AGENT": agents, "--agent": agents, "--add-agent": agents, "KEY": cli.Names(routes.ListVault, "entries"),
		"RECEIVER": cli.Names(routes.ListReceivers, "receivers"),
		"--event":  cli.Names(routes.ListReceivers, "event_types"),
		"THREAD": func(c *cli.Context) []string { // an agent has no thread before the first message
			names := append(cli.Names(routes.ListThreads, "threads")(c), agents(c)...)
			slices.Sort(names)
			return slices.Compact(names)
		},
	}
}

// printTest prints the result of a plugin's test of an outside service, and fails if the test did.
func printTest(c *cli.Context, result any, ok bool, failure, success string) error {
	if !ok {
		return cmp.Or(c.Print(result, func() {}), errors.New(failure))
	}
	return c.Print(result, func() { c.Println(success) })
}
