// Package bundled has the commands and the route descriptions of the plugins that come with nexusd.
package bundled

import (
	"context"
	"slices"

	"github.com/spf13/cobra"

	"github.com/nexusd/nexusd/broker/internal/cli"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
	"github.com/nexusd/nexusd/internal/cliutil"
	"github.com/nexusd/nexusd/plugins/live"
)

// Commands returns the plugins' commands, and "nexusd import".
func Commands(client *api.Client) []*cobra.Command {
	return []*cobra.Command{
		recallCommand(client), vectorCommand(client), notesCommand(client), evolutionCommand(client),
		importCommand(client),
		agentCommand(client), chatCommand(client), vaultCommand(client),
	}
}

// Completions returns the names that those commands complete.
func Completions(client *api.Client) map[string]cliutil.Names {
	agents := func(ctx context.Context, _ []string) []string {
		return cli.ListNames(ctx, client, live.AgentsPath, "agents")
	}
	return map[string]cliutil.Names{
		"AGENT": agents,
		"THREAD": func(ctx context.Context, _ []string) []string { // an agent has no thread before the first message
			names := append(cli.ListNames(ctx, client, live.ThreadsPath, "threads"), cli.ListNames(ctx, client, "/v1/agents", "agents")...)
			slices.Sort(names)
			return slices.Compact(names)
		},
		"KEY": func(ctx context.Context, _ []string) []string {
			return cli.ListNames(ctx, client, live.VaultPath, "entries")
		},
		"--agent": agents, "--add-agent": agents,
	}
}
