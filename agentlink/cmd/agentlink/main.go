// Command agentlink connects a machine's MCP servers and folders to a Nexusd broker.
package main

import (
	"github.com/spf13/cobra"

	"github.com/nexusd/nexusd/agentlink/mcpconfig"
	"github.com/nexusd/nexusd/internal/cliutil"
	"github.com/nexusd/nexusd/internal/wire"
)

// version is set for a release, by -ldflags "-X main.version=...".
var version string

func main() {
	root := &cobra.Command{
		Use: "agentlink",
		Long: "agentlink connects this machine's MCP servers and folders to a Nexusd broker.\nIt dials out and " +
			"opens no port.",
	}
	stateDir := root.PersistentFlags().String("state-dir", cliutil.DefaultDir("agentlink"),
		"folder for the identity and published files")
	cliutil.AddJSONFlag(root)
	root.AddCommand(pairCommand(stateDir), runCommand(stateDir), statusCommand(stateDir), serviceCommand(stateDir))
	root.Version = cliutil.Version(version)
	cliutil.Complete(root, map[string]cliutil.Names{
		"--transport": cliutil.OneOf(wire.TransportTCP, wire.TransportQUIC), "--log-level": cliutil.LogLevels,
		"--isolation": cliutil.OneOf(string(mcpconfig.IsolationCredential), string(mcpconfig.IsolationNone)),
	})
	cliutil.Main(root, "AGENTLINK_", "state-dir")
}
