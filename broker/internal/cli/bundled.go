package cli

import (
	"os"
	"runtime"

	"github.com/spf13/cobra"

	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/internal/cliutil"
	"github.com/nexusd/nexusd/sdk"
)

// bundledCommand starts this program as one of its plugins.
const bundledCommand = "bundled-plugin"

// serveBundledIfAsked comes before the commands, whose flags and signal handling are not a plugin's.
func (program Program) serveBundledIfAsked() {
	if len(os.Args) != 3 || os.Args[1] != bundledCommand {
		return
	}
	for _, p := range program.plugins() {
		if p.Manifest().GetName() == os.Args[2] {
			p.Serve()
		}
	}
}

func (program Program) newBroker(config broker.Config) (*broker.Broker, error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	path := self
	if runtime.GOOS == "linux" {
		path = "/proc/self/exe" // still this version, after an upgrade has replaced the file
	}
	for _, p := range program.plugins() {
		manifest := p.Manifest()
		config.Bundled = append(config.Bundled,
			broker.Bundled{Manifest: manifest, Path: path, Args: []string{self, bundledCommand, manifest.GetName()}})
	}
	config.BundledOperations = program.Operations
	return broker.New(config)
}

func openAPICommand(p Program) *cobra.Command {
	return &cobra.Command{
		Use: "openapi", Short: "Print the OpenAPI description of /v1", Args: cliutil.Args(0, 0),
		RunE: func(cmd *cobra.Command, _ []string) error {
			_, err := cmd.OutOrStdout().Write(broker.OpenAPI(p.Operations))
			return err
		},
	}
}

func (program Program) plugins() []*sdk.Plugin {
	plugins := program.Plugins()
	for _, p := range plugins {
		p.Version = program.Version
	}
	return plugins
}
