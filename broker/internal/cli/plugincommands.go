package cli

import (
	"cmp"
	"context"
	"maps"
	"os"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/nexusd/nexusd/broker/internal/service/pluginhost"
	"github.com/nexusd/nexusd/internal/cliutil"
	"github.com/nexusd/nexusd/internal/home"
	"github.com/nexusd/nexusd/internal/hostcore"
	"github.com/nexusd/nexusd/internal/plugincmd"
	pb "github.com/nexusd/nexusd/sdk/pluginv1"
)

// sharedCompletions are the broker's that plugins' commands get too. A word such as --list may mean anything there.
var sharedCompletions = []string{"NODE", "TOOL", "TOKEN", "PLUGIN", "--node", "--tool"}

// takenNames lists the words that root's commands have.
func takenNames(root *cobra.Command) []string {
	names := []string{"help", "completion", pluginCommandName}
	for _, cmd := range root.Commands() {
		names = append(append(names, cmd.Name()), cmd.Aliases...)
	}
	return names
}

// addPluginCommands adds those of the bundled plugins, and then of the installed ones. It needs no running broker.
// The broker's user can write the list of the latter, which therefore must not turn the arguments of a command
// that the user knows into paths.
func (p Program) addPluginCommands(root *cobra.Command, args []string, sources map[string]cliutil.Names) {
	if cmd, _, err := root.Find(args); err == nil && cmd != root {
		return // the broker's own commands need not wait for the plugins' manifests
	}
	shared := map[string]cliutil.Names{}
	for _, key := range sharedCompletions {
		shared[key] = sources[key]
	}
	host := &commandHost{root: root}
	add := func(plugin string, declared []*pb.Command) {
		taken := takenNames(root)
		isTaken := func(name string) bool { return slices.Contains(taken, name) }
		commands, _ := plugincmd.Commands(host, plugin, declared, shared) // the broker has refused what is wrong
		for _, cmd := range commands {
			if cmd.Aliases = slices.DeleteFunc(cmd.Aliases, isTaken); !isTaken(cmd.Name()) {
				root.AddCommand(cmd)
			}
		}
	}
	for _, plugin := range p.plugins() {
		manifest := plugin.Manifest()
		add(manifest.GetName(), manifest.GetCommands())
	}
	installed, _ := pluginhost.InstalledCommands(dataDirIn(root, args)) // there may be none, or it is another user's
	for _, plugin := range slices.Sorted(maps.Keys(installed)) {
		add(plugin, installed[plugin])
	}
}

// dataDirIn finds --data-dir before the command line can be parsed, for which its commands must be known.
func dataDirIn(root *cobra.Command, args []string) string {
	dir := cmp.Or(strings.TrimSpace(os.Getenv("NEXUS_DATA_DIR")), root.Flag(dataDirFlag).DefValue)
	for i := 0; i < len(args) && args[i] != "--"; i++ {
		if value, ok := strings.CutPrefix(args[i], "--"+dataDirFlag+"="); ok {
			dir = value
		} else if args[i] == "--"+dataDirFlag && i+1 < len(args) {
			dir = args[i+1]
		}
	}
	return cmp.Or(home.Expand(dir), os.DevNull) // an empty one must not mean the current folder
}

// commandHost connects plugins' commands to the broker and the terminal.
type commandHost struct {
	root *cobra.Command
	bar  Progress
}

func (h *commandHost) Run(ctx context.Context, plugin string, start *pb.CommandStart, t hostcore.Terminal) error {
	return newContext(ctx, h.root, nil).Client.RunCommand(ctx, plugin, start, t)
}

func (h *commandHost) ReadSecret(cmd *cobra.Command, prompt string) (string, error) {
	return newContext(cmd.Context(), cmd, nil).askSecret(prompt)
}

func (h *commandHost) ShowProgress(label string, done, total int64) {
	if label != h.bar.Label {
		h.ClearProgress()
		h.bar.Label = label
	}
	h.bar.show(done, total)
}

func (h *commandHost) ClearProgress() {
	h.bar.Clear()
	h.bar = Progress{}
}
