// Command nexusd runs and manages a Nexusd broker.
package main

import (
	"cmp"
	"fmt"
	"io"
	"strings"
	"unicode/utf8"

	"github.com/spf13/cobra"

	"github.com/nexusd/nexusd/broker/internal/transport/api"
	"github.com/nexusd/nexusd/internal/cliutil"
)

// version is set for a release, by -ldflags "-X main.version=...".
var version string

func main() {
	serveBundledIfAsked()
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
		serveCommand(&client.DataDir), demoCommand(), pairCommand(client), nodeCommand(client),
		tokenCommand(client), callCommand(client), auditCommand(client), pluginCommand(client),
		taskCommand(client), skillCommand(client), mcpCommand(client), healthCommand(client),
		adminCommand(client), grantCommand(client), approvalCommand(client),
		doctorCommand(client), openAPICommand(),
		backupCommand(client), restoreCommand(&client.DataDir), serviceArchiveCommand(&client.DataDir),
		recallCommand(client), vectorCommand(client), notesCommand(client), evolutionCommand(client),
		importCommand(client),
		agentCommand(client), chatCommand(client), vaultCommand(client),
	)
	root.Version = cliutil.Version(version)
	cliutil.Complete(root, completions(client))
	cliutil.Main(root, "NEXUS_", "data-dir")
}

var group = cliutil.Group

// table prints aligned columns. An empty cell shows as a dash.
func table(w io.Writer, rows [][]string) { new(columns).print(w, rows) }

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
