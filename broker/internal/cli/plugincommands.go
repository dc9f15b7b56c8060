package cli

import (
	"context"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/nexusd/nexusd/broker/internal/service/pluginhost"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
	"github.com/nexusd/nexusd/internal/cliutil"
	"github.com/nexusd/nexusd/internal/hostcore"
	"github.com/nexusd/nexusd/internal/plugincmd"
	pb "github.com/nexusd/nexusd/sdk/pluginv1"
)

// sharedCompletions are the broker's that plugins' commands get too. A word such as --list may mean anything there.
var sharedCompletions = []string{"NODE", "TOOL", "TOKEN", "PLUGIN", "--node", "--tool"}

// builtIn are the commands that cobra adds at the last moment.
var builtIn = []string{"help", "completion", cobra.ShellCompRequestCmd, cobra.ShellCompNoDescRequestCmd}

// takenNames lists the words that root's commands have.
func takenNames(root *cobra.Command) []string {
	names := append([]string{pluginCommandName}, builtIn...)
	for _, cmd := range root.Commands() {
		names = append(append(names, cmd.Name()), cmd.Aliases...)
	}
	return names
}

// addPluginCommands adds those of the bundled plugins, and then of the installed ones. No local broker need run.
// The broker's user can write the list of the latter, and a remote broker sends it, so it must not turn the arguments
// of a command that the user knows into paths.
func (p Program) addPluginCommands(root *cobra.Command, args []string, sources map[string]cliutil.Names) {
	words := args
	if len(args) > 1 && strings.HasPrefix(args[0], cobra.ShellCompRequestCmd) {
		words = args[1 : len(args)-1] // the last is still being typed
	}
	isKnown := func() bool {
		cmd, _, err := root.Find(words)
		return err == nil && cmd != root
	}
	if isKnown() || len(args) == 1 && slices.Contains([]string{"--version", "-v"}, args[0]) {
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
	for _, plugin := range p.Plugins {
		if add(plugin.Name, p.build(plugin).Manifest().GetCommands()); isKnown() {
			return
		}
	}
	if len(args) > 0 && slices.Contains([]string{"completion", "--version", "-v"}, args[0]) {
		return // these need not wait for a remote broker
	}
	t := targetIn(root, args)
	installed, err := installedCommands(t)
	for _, plugin := range slices.Sorted(maps.Keys(installed)) {
		add(plugin, installed[plugin])
	}
	if _, _, unknown := root.Find(args); unknown != nil && !slices.Contains(builtIn, args[0]) {
		root.PrintErr(t.unusedLogin()) // its broker may have the command
		if err != nil {
			root.PrintErrf("nexusd: the commands of installed plugins are not known: %v\n", err)
		}
	}
}

// listTimeout keeps help and completion from waiting long for a remote broker.
const listTimeout = 3 * time.Second

// installedCommands returns the installed plugins' commands, unchecked. It fails only for a remote broker.
func installedCommands(t target) (pluginhost.Commands, error) {
	client, err := t.client()
	if err != nil {
		return nil, err
	}
	if client.Remote == nil {
		installed, _ := pluginhost.InstalledCommands(t.dataDir) // there may be none, or it is another user's
		return installed, nil
	}
	ctx, cancel := context.WithTimeout(context.Background(), listTimeout)
	defer cancel()
	return client.InstalledCommands(ctx)
}

// commandHost connects plugins' commands to the broker and the terminal.
type commandHost struct {
	root *cobra.Command
	bar  Progress
}

func (h *commandHost) Run(ctx context.Context, plugin string, start *pb.CommandStart, t hostcore.Terminal) error {
	open := connect
	if start.GetComplete() != "" { // a shell's prompt cannot show a notice
		open = func(root *cobra.Command) (*api.Client, error) { return targetOf(root).client() }
	}
	client, err := open(h.root)
	if err != nil {
		return err
	}
	return client.RunCommand(ctx, plugin, start, t)
}

func (h *commandHost) ReadSecret(cmd *cobra.Command, prompt string) (string, error) {
	return (&Context{Context: cmd.Context(), Cmd: cmd}).askSecret(prompt)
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
