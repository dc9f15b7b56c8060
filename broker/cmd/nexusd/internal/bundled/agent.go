package bundled

import (
	"cmp"
	"errors"
	"fmt"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/spf13/cobra"

	"github.com/nexusd/nexusd/broker/cmd/nexusd/internal/routes"
	"github.com/nexusd/nexusd/broker/internal/cli"
	"github.com/nexusd/nexusd/internal/cliutil"
	"github.com/nexusd/nexusd/plugins/live"
)

func agentCommand() *cobra.Command {
	create := cli.Command("create NAME", "Make an agent, and print the prompt that connects it",
		func(c *cli.Context) (live.Invitation, error) {
			return routes.CreateAgent.Send(c, c.Client, routes.NewAgent{Name: c.Args[0]})
		}, printInvitation)
	create.Example = "  nexusd agent create claude-laptop"
	return cliutil.Group("agent", "Connect running agents, to chat with them", create,
		cli.Command("list", "List the agents, and whether they are listening", listAgents, printAgents),
		cli.Command("rekey AGENT", "End an agent's key, and print a prompt with a new one; its threads stay",
			cli.Call(routes.RekeyAgent), printInvitation),
		cli.Command("revoke AGENT", "End an agent, by name or id; you keep its threads", cli.Call(routes.RevokeAgent),
			func(c *cli.Context, agent live.Agent) { c.Printf("Revoked %s (%s).\n", agent.Name, agent.ID) }),
	)
}

func listAgents(c *cli.Context) ([]live.Agent, error) {
	list, err := routes.ListAgents.Call(c, c.Client)
	return list.Agents, err
}

func printAgents(c *cli.Context, agents []live.Agent) {
	const ifEmpty = `There is no agent yet. "nexusd agent create NAME" makes one.`
	cli.PrintList(c, agents, ifEmpty, []string{"NAME", "ID", "PRESENCE", "SEEN"}, func(agent live.Agent) []string {
		return []string{agent.Name, agent.ID, string(agent.Presence), optionalTime(agent.SeenAt)}
	})
}

// printInvitation keeps standard output for the prompt, so that it can be piped to the clipboard.
func printInvitation(c *cli.Context, invitation live.Invitation) {
	fmt.Fprint(c, invitation.Prompt)
	fmt.Fprintf(c.Cmd.ErrOrStderr(), "\n---\nRead this prompt, and paste it into a session of your agent. "+
		"It holds the key of %s, and is shown only now.\nThen: nexusd chat send %[1]s Hello\n", invitation.Name)
}

func optionalTime(at time.Time) string {
	if at.IsZero() {
		return ""
	}
	return cli.LocalTime(at)
}

func vaultCommand() *cobra.Command {
	remove := cli.Command("remove KEY", "Delete a key", cli.Call(routes.RemoveVaultEntry),
		func(c *cli.Context, entry live.VaultEntry) { c.Printf("Removed %q.\n", entry.Name) })
	remove.Aliases = []string{"rm"}
	return cliutil.Group("vault", "Store keys that your agents may use; no value is ever shown again",
		vaultSetCommand(), remove, cli.Command("list", "List the keys, without their values", listVault, printVault))
}

func listVault(c *cli.Context) ([]live.VaultEntry, error) {
	list, err := routes.ListVault.Call(c, c.Client)
	return list.Entries, err
}

func printVault(c *cli.Context, entries []live.VaultEntry) {
	const ifEmpty = `The vault is empty. "nexusd vault set NAME" stores a key.`
	cli.PrintList(c, entries, ifEmpty, []string{"NAME", "FOR", "CHANGED"}, func(entry live.VaultEntry) []string {
		return []string{entry.Name, allowedAgents(entry), optionalTime(entry.UpdatedAt)}
	})
}

func allowedAgents(entry live.VaultEntry) string {
	if entry.AllAgents {
		return "all agents"
	}
	return cmp.Or(strings.Join(entry.Agents, ", "), "no agent")
}

func vaultSetCommand() *cobra.Command {
	var change live.VaultChange
	var all, keepValue bool
	const short = "Store what standard input holds; a new key is for all agents, and a replaced one keeps its own"
	cmd := cli.Command("set NAME", short, func(c *cli.Context) (entry live.VaultEntry, _ error) {
		given := c.Cmd.Flags().Changed
		if given("agent") && len(change.Agents) == 0 || given("add-agent") && len(change.AddAgents) == 0 {
			return entry, errors.New("an agent's name is empty")
		}
		if all {
			change.AllAgents = &all
		}
		if !keepValue {
			value, err := c.ReadSecret()
			if errors.Is(err, cli.ErrNoValue) || !utf8.ValidString(value) {
				err = errors.New("standard input must hold the value, as text; store binary data as Base64")
			}
			if err != nil {
				return entry, err
			}
			change.Value = &value
		}
		return routes.SetVaultEntry.Send(c, c.Client, change, c.Args...)
	}, func(c *cli.Context, entry live.VaultEntry) {
		c.Printf("Stored %q, for %s.\n", entry.Name, allowedAgents(entry))
	})
	cmd.Args = cli.SecretArgs(1)
	cmd.Example = "  nexusd vault set GEMINI_API_KEY\n  nexusd vault set deploy-token --agent claude < token.txt\n" +
		"  nexusd vault set deploy-token --keep-value --add-agent codex"
	cmd.Flags().StringSliceVar(&change.Agents, "agent", nil, "lend it only to this `agent` (repeatable)")
	cmd.Flags().StringSliceVar(&change.AddAgents, "add-agent", nil, "lend it to this `agent` too (repeatable)")
	cmd.Flags().BoolVar(&all, "all-agents", false, "lend it to all agents, later ones too")
	cmd.Flags().BoolVar(&keepValue, "keep-value", false, "change only who may use it")
	return cmd
}
