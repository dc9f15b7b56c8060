// Package cli has the commands of nexusd.
package cli

import (
	"cmp"
	"fmt"
	"io"
	"maps"
	"strings"
	"unicode/utf8"

	"github.com/spf13/cobra"

	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
	"github.com/nexusd/nexusd/internal/cliutil"
	"github.com/nexusd/nexusd/sdk"
)

// Program is what a main package adds to the broker's own commands.
type Program struct {
	// Version is the linker's, if it has set one.
	Version string
	// Plugins returns the bundled plugins.
	Plugins func() []*sdk.Plugin
	// Operations describes their routes under /v1.
	Operations broker.Operations
	// Commands returns their commands.
	Commands func(*api.Client) []*cobra.Command
	// Completions returns the names that their commands complete.
	Completions func(*api.Client) map[string]cliutil.Names
}

// Main runs the command line and exits.
func Main(p Program) {
	p.Version = cliutil.Version(p.Version)
	p.serveBundledIfAsked()
	root := &cobra.Command{
		Use: "nexusd",
		Long: "Nexusd gives MCP clients one URL for the tools and files of all your machines.\nTry it with: " +
			"nexusd demo",
	}
	client := &api.Client{}
	root.PersistentFlags().StringVar(&client.DataDir, "data-dir", cliutil.DefaultDir("nexusd"),
		"the broker's data directory")
	cliutil.AddJSONFlag(root)
	root.AddCommand(
		serveCommand(p, &client.DataDir), demoCommand(p), pairCommand(client), nodeCommand(client),
		tokenCommand(client), callCommand(client), auditCommand(client), pluginCommand(client),
		taskCommand(client), skillCommand(client), mcpCommand(client), healthCommand(client),
		adminCommand(client), grantCommand(client), approvalCommand(client),
		doctorCommand(client), openAPICommand(p),
		backupCommand(p.Version, client), restoreCommand(&client.DataDir), serviceArchiveCommand(p.Version, &client.DataDir),
	)
	root.Version = p.Version
	root.AddCommand(p.Commands(client)...)
	names := completions(client)
	maps.Copy(names, p.Completions(client))
	cliutil.Complete(root, names)
	cliutil.Main(root, "NEXUS_", "data-dir")
}

var group = cliutil.Group

// table prints aligned columns. An empty cell shows as a dash.
func Table(w io.Writer, rows [][]string) { new(columns).print(w, rows) }

// columns are the widths of a table that is printed in parts. They only grow.
type columns []int

func (c *columns) print(w io.Writer, rows [][]string) {
	for _, row := range rows {
		for i, cell := range row {
			row[i] = cmp.Or(oneLine(cell), "-")
			if i == len(*c) {
				*c = append(*c, 0)
			}
			(*c)[i] = max((*c)[i], utf8.RuneCountInString(row[i]))
		}
	}
	for _, row := range rows {
		var line string
		for i, cell := range row {
			line += fmt.Sprintf("%-*s  ", (*c)[i], cell)
		}
		fmt.Fprintln(w, strings.TrimSpace(line))
	}
}

func oneLine(text string) string { return cliutil.OneLine(text) }
