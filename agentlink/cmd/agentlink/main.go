// Command agentlink connects a machine's MCP servers and folders to a Nexusd broker.
package main

import (
	"github.com/spf13/cobra"

	"github.com/nexusd/nexusd/agentlink/cmdkit"
	"github.com/nexusd/nexusd/agentlink/mcpconfig"
	"github.com/nexusd/nexusd/agentlink/wire"
)

// version is set for a release, by -ldflags "-X main.version=...".
var version string

func main() {
	root := &cobra.Command{
		Use:  "agentlink",
		Long: "agentlink connects this machine's MCP servers and folders to a Nexusd broker.\nIt dials out and opens no port.",
	}
	stateDir := root.PersistentFlags().String("state-dir", cmdkit.DefaultDir("agentlink"), "folder for the identity and published files")
	cmdkit.AddJSONFlag(root)
	root.AddCommand(pairCommand(stateDir), runCommand(stateDir), statusCommand(stateDir), serviceCommand(stateDir))
	root.Version = cmdkit.Version(version)
	cmdkit.Complete(root, map[string]cmdkit.Names{
		"--transport": cmdkit.OneOf(wire.TransportTCP, wire.TransportQUIC), "--log-level": cmdkit.LogLevels,
		"--isolation": cmdkit.OneOf(string(mcpconfig.IsolationCredential), string(mcpconfig.IsolationNone)),
	})
	cmdkit.Main(root, "AGENTLINK_", "state-dir")
}
