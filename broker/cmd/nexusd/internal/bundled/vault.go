package bundled

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"
	"unicode/utf8"

	"github.com/spf13/cobra"

	"github.com/nexusd/nexusd/broker/internal/cli"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
	"github.com/nexusd/nexusd/internal/cliutil"
	"github.com/nexusd/nexusd/plugins/live"
)

func vaultCommand(client *api.Client) *cobra.Command {
	remove := &cobra.Command{
		Use: "remove KEY", Aliases: []string{"rm"}, Short: "Delete a key", Args: cliutil.Args(1, 1),
		RunE: func(cmd *cobra.Command, args []string) error {
			return askAndPrint(cmd, client, http.MethodDelete, vaultPath(args[0]),
				nil, func(w io.Writer, entry live.VaultEntry) {
					fmt.Fprintf(w, "Removed %q.\n", entry.Name)
				})
		},
	}
	list := listCommand(client, "List the keys, without their values", live.VaultPath, "entries",
		`The vault is empty. "nexusd vault set NAME" stores a key.`, []string{"NAME", "FOR", "CHANGED"},
		func(entry live.VaultEntry) []string {
			return []string{entry.Name, borrowers(entry), localTime(entry.UpdatedAt)}
		})
	return cliutil.Group("vault",
		"Store keys that your agents may use; no value is ever shown again", vaultSetCommand(client), list, remove)
}

func vaultPath(name string) string { return live.VaultPath + "/" + url.PathEscape(name) }

func borrowers(entry live.VaultEntry) string {
	if entry.AllAgents {
		return "all agents"
	}
	return cmp.Or(strings.Join(entry.Agents, ", "), "no agent")
}

func vaultSetCommand(client *api.Client) *cobra.Command {
	var change live.VaultChange
	var all, keepValue bool
	cmd := &cobra.Command{
		Use:   "set NAME",
		Short: "Store what standard input holds; a new key is for all agents, and a replaced one keeps its own",
		Example: "  nexusd vault set GEMINI_API_KEY\n  nexusd vault set deploy-token --agent claude < token.txt\n  " +
			"nexusd vault set deploy-token --keep-value --add-agent codex",
		RunE: func(cmd *cobra.Command, args []string) error {
			switch {
			case len(args) != 1 || strings.Contains(args[0], "="):
				return fmt.Errorf("the value comes from standard input, never from the command line; usage: %s",
					cmd.UseLine())
			case cmd.Flags().Changed("agent") && len(change.Agents) == 0 ||
				cmd.Flags().Changed("add-agent") && len(change.AddAgents) == 0:
				return errors.New("an agent's name is empty")
			case all:
				change.AllAgents = &all
			}
			if !keepValue {
				value, err := cli.ReadValue(cmd)
				if errors.Is(err, cli.ErrNoValue) || !utf8.ValidString(value) {
					return errors.New("standard input must hold the value, as text; store binary data as Base64")
				}
				change.Value = &value
				if err != nil {
					return err
				}
			}
			return askAndPrint(cmd, client, http.MethodPut, vaultPath(args[0]),
				change, func(w io.Writer, entry live.VaultEntry) {
					fmt.Fprintf(w, "Stored %q, for %s.\n", entry.Name, borrowers(entry))
				})
		},
	}
	cmd.Flags().StringSliceVar(&change.Agents, "agent", nil, "lend it only to this `agent` (repeatable)")
	cmd.Flags().StringSliceVar(&change.AddAgents, "add-agent", nil, "lend it to this `agent` too (repeatable)")
	cmd.Flags().BoolVar(&all, "all-agents", false, "lend it to all agents, later ones too")
	cmd.Flags().BoolVar(&keepValue, "keep-value", false, "change only who may use it")
	return cmd
}
