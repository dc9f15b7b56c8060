package sdktest

import (
	"context"
	"io"
	"strings"

	"github.com/spf13/cobra"

	"github.com/nexusd/nexusd/internal/cliutil"
	"github.com/nexusd/nexusd/internal/hostcore"
	"github.com/nexusd/nexusd/internal/plugincmd"
	pb "github.com/nexusd/nexusd/sdk/pluginv1"
	"github.com/nexusd/nexusd/sdk/protocol"
)

// Output is what a command printed, and its exit status.
type Output struct {
	Stdout, Stderr string
	Status         int
}

// Run runs a plugin's command in person. args are the words after "nexusd", and paths among them are real ones.
func (h *Host) Run(args ...string) Output {
	return h.RunContext(h.t.Context(), strings.NewReader(""), args...)
}

// RunContext is Run with standard input, and a context whose end interrupts the command.
func (h *Host) RunContext(ctx context.Context, stdin io.Reader, args ...string) Output {
	root := &cobra.Command{Use: "nexusd"}
	cliutil.AddJSONFlag(root)
	for _, p := range h.all() {
		// Install has checked them.
		commands, _ := plugincmd.Commands(commandHost{h}, p.GetName(), p.GetCommands(), nil)
		root.AddCommand(commands...)
	}
	var stdout, stderr strings.Builder
	root.SetIn(stdin)
	root.SetOut(&stdout)
	root.SetErr(&stderr)
	root.SetArgs(append([]string{}, args...)) // nil would mean the test's own
	status := cliutil.Execute(ctx, root)
	return Output{stdout.String(), stderr.String(), status}
}

// commandHost has no terminal.
type commandHost struct{ host *Host }

func (c commandHost) Run(ctx context.Context, plugin string, start *pb.CommandStart, t hostcore.Terminal) error {
	p := c.host.mustFind(plugin)
	return p.RunCommand(ctx, c.host.known(c.host.signIn(), p), start, t)
}

func (commandHost) ReadSecret(cmd *cobra.Command, _ string) (string, error) {
	data, err := io.ReadAll(cmd.InOrStdin())
	if err == nil && len(data) == 0 {
		err = protocol.ErrNoValue
	}
	return strings.TrimSuffix(strings.TrimSuffix(string(data), "\n"), "\r"), err
}

func (commandHost) ShowProgress(string, int64, int64) {}

func (commandHost) ClearProgress() {}
