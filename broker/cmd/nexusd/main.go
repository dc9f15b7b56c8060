// Command nexusd runs and manages a Nexusd broker.
package main

import (
	"fmt"
	"io"
	"strings"
	"text/tabwriter"

	"github.com/spf13/cobra"

	"github.com/nexusd/nexusd/agentlink/cmdkit"
	"github.com/nexusd/nexusd/broker/internal/api"
)

func main() {
	serveBundledIfAsked()
	root := &cobra.Command{
		Use:  "nexusd",
		Long: "Nexusd gives MCP clients one URL for the tools and files of all your machines.\nTry it with: nexusd demo",
	}
	client := &api.Client{}
	root.PersistentFlags().StringVar(&client.DataDir, "data-dir", cmdkit.DefaultDir("nexusd"), "the broker's data directory")
	cmdkit.AddJSONFlag(root)
	root.AddCommand(
		serveCommand(&client.DataDir), demoCommand(), pairCommand(client), nodeCommand(client),
		tokenCommand(client), callCommand(client), auditCommand(client), pluginCommand(client),
		recallCommand(client), vectorCommand(client), notesCommand(client),
	)
	cmdkit.Main(root, "NEXUS_", "data-dir")
}

// group is a command that only holds others, and fails on a misspelt one.
func group(use, short string, commands ...*cobra.Command) *cobra.Command {
	cmd := &cobra.Command{Use: use, Short: short, Args: cobra.NoArgs, RunE: func(cmd *cobra.Command, _ []string) error { return cmd.Help() }}
	cmd.AddCommand(commands...)
	return cmd
}

// table prints aligned columns. An empty cell shows as a dash.
func table(w io.Writer, rows [][]string) {
	out := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	for _, row := range rows {
		for i, cell := range row {
			if row[i] = oneLine(cell); row[i] == "" {
				row[i] = "-"
			}
		}
		fmt.Fprintln(out, strings.Join(row, "\t"))
	}
	_ = out.Flush() // stdout is closed
}

func oneLine(text string) string { return strings.Join(strings.Fields(cmdkit.Printable(text)), " ") }
