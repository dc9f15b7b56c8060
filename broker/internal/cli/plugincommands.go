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

// pluginAnnotation marks a top-level command that a plugin has added.
const pluginAnnotation = "plugin"

// ownCommandNames lists the words that no plugin may take.
func ownCommandNames(root *cobra.Command) []string {
	names := []string{"help", "completion", pluginCommandName}
	for _, cmd := range root.Commands() {
		if cmd.Annotations[pluginAnnotation] == "" {
			names = append(append(names, cmd.Name()), cmd.Aliases...)
		}
	}
	return names
}

// addPluginCommands adds those of the installed plugins, and then of the bundled ones that these leave room for.
// It needs no running broker.
func (p Program) addPluginCommands(root *cobra.Command, args []string, sources map[string]cliutil.Names) {
	if cmd, _, err := root.Find(args); err == nil && cmd != root {
		return // the broker's own commands need not wait for the plugins' manifests
	}
	taken := ownCommandNames(root)
	host := &commandHost{root: root}
	add := func(plugin string, declared []*pb.Command) {
		commands, _ := plugincmd.Commands(host, plugin, declared, sources) // the broker has refused what is wrong
		for _, cmd := range commands {
			names := append([]string{cmd.Name()}, cmd.Aliases...)
			if !slices.ContainsFunc(names, func(name string) bool { return slices.Contains(taken, name) }) {
				taken = append(taken, names...)
				cmd.Annotations = map[string]string{pluginAnnotation: plugin}
				root.AddCommand(cmd)
			}
		}
	}
	installed, _ := pluginhost.InstalledCommands(dataDirIn(root, args)) // there may be none, or it is another user's
	for _, plugin := range slices.Sorted(maps.Keys(installed)) {
		add(plugin, installed[plugin])
	}
	for _, plugin := range p.plugins() {
		manifest := plugin.Manifest()
		if _, displaced := installed[manifest.GetName()]; !displaced {
			add(manifest.GetName(), manifest.GetCommands())
		}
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
