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
)

// version is set for a release, by -ldflags "-X main.version=...".
var version string

var plugins = []cli.Plugin{
	{Name: "recall", New: recall.New}, {Name: "vector", New: vector.New}, {Name: "workflow", New: workflow.New},
	{Name: "notes", New: notes.New}, {Name: "evolution", New: evolution.New}, {Name: "live", New: live.New},
	{Name: "notify", New: notify.New},
}

func main() {
	cli.Main(cli.Program{Version: version, Plugins: plugins, Commands: []*cobra.Command{nexusdock.Command()}})
}
