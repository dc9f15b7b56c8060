// Package cli has the commands of nexusd. Most call one route of the running broker and print its answer: see Command.
package cli

import (
	"os"
	"runtime"

	"github.com/spf13/cobra"

	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/internal/cliutil"
	"github.com/nexusd/nexusd/sdk"
)

// pluginCommandName starts this program as one of its bundled plugins.
const pluginCommandName = "bundled-plugin"

// Program is what a main package adds to the broker's own commands.
type Program struct {
	// Version is the linker's, if it has set one.
	Version string
	// Plugins returns the bundled plugins.
	Plugins func() []*sdk.Plugin
	// Operations, Commands and Completions are those of the bundled plugins.
	Operations  broker.Operations
	Commands    []*cobra.Command
	Completions Completions
}

// Main runs the command line and exits.
func Main(p Program) {
	p.Version = cliutil.Version(p.Version)
	// This comes before the commands, whose flags and signal handling are not a plugin's.
	if len(os.Args) == 3 && os.Args[1] == pluginCommandName {
		for _, plugin := range p.plugins() {
			if plugin.Manifest().GetName() == os.Args[2] {
				plugin.Serve()
			}
		}
	}
	root := &cobra.Command{
		Use: "nexusd", Version: p.Version,
		Long: "Nexusd gives MCP clients one URL for the tools and files of all your machines.\n" +
			"Try it with: nexusd demo",
	}
	root.PersistentFlags().String(dataDirFlag, cliutil.DefaultDir("nexusd"), "the broker's data directory")
	cliutil.AddJSONFlag(root)
	root.AddCommand(
		p.serveCommand(), p.demoCommand(), p.openAPICommand(), healthCommand(), doctorCommand(), auditCommand(),
		pairCommand(), nodeCommand(), taskCommand(), skillCommand(), mcpCommand(), callCommand(), pluginCommand(),
		adminCommand(), tokenCommand(), grantCommand(), approvalCommand(),
		backupCommand(), restoreCommand(), archiveServiceCommand(),
	)
	root.AddCommand(p.Commands...)
	addCompletions(root, p.Completions)
	cliutil.Main(root, "NEXUS_", dataDirFlag)
}

func (p Program) plugins() []*sdk.Plugin {
	plugins := p.Plugins()
	for _, plugin := range plugins {
		plugin.Version = p.Version
	}
	return plugins
}

func (p Program) newBroker(config broker.Config) (*broker.Broker, error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	path := self
	if runtime.GOOS == "linux" {
		path = "/proc/self/exe" // still this version, after an upgrade has replaced the file
	}
	for _, plugin := range p.plugins() {
		manifest := plugin.Manifest()
		args := []string{self, pluginCommandName, manifest.GetName()}
		config.Bundled = append(config.Bundled, broker.Bundled{Manifest: manifest, Path: path, Args: args})
	}
	config.Version = p.Version
	config.BundledOperations = p.Operations
	return broker.New(config)
}

func (p Program) openAPICommand() *cobra.Command {
	return Action("openapi", "Print the OpenAPI description of /v1", func(c *Context) error {
		_, err := c.Write(broker.OpenAPI(p.Operations))
		return err
	})
}
