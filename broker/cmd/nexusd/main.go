// Command nexusd runs and manages a Nexusd broker.
package main

import (
	"github.com/spf13/cobra"

	"github.com/nexusd/nexusd/broker/cmd/nexusd/internal/nexusdock"
	"github.com/nexusd/nexusd/broker/internal/cli"
	"github.com/nexusd/nexusd/plugins/evolution"
	"github.com/nexusd/nexusd/plugins/live"
	"github.com/nexusd/nexusd/plugins/notes"
	"github.com/nexusd/nexusd/plugins/notify"
	"github.com/nexusd/nexusd/plugins/recall"
	"github.com/nexusd/nexusd/plugins/vector"
	"github.com/nexusd/nexusd/plugins/workflow"
	"github.com/nexusd/nexusd/sdk"
)

// version is set for a release, by -ldflags "-X main.version=...".
var version string

func plugins() []*sdk.Plugin {
	return []*sdk.Plugin{
		recall.New(), vector.New(), workflow.New(), notes.New(), evolution.New(), live.New(), notify.New(),
	}
}

func main() {
	cli.Main(cli.Program{Version: version, Plugins: plugins, Commands: []*cobra.Command{nexusdock.Command()}})
}
