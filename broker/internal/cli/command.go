package cli

import (
	"context"
	"fmt"
	"io"
	"math"
	"strings"

	"github.com/spf13/cobra"

	"github.com/nexusd/nexusd/broker/internal/transport/api"
	"github.com/nexusd/nexusd/internal/cliutil"
)

const dataDirFlag = "data-dir"

// Context is one run of a command. It ends when the user interrupts, and writes to standard output.
type Context struct {
	context.Context
	Cmd  *cobra.Command
	Args []string
	// Client reaches the broker that runs on --data-dir.
	Client *api.Client
}

func newContext(ctx context.Context, cmd *cobra.Command, args []string) *Context {
	client := &api.Client{DataDir: cmd.Flag(dataDirFlag).Value.String()}
	return &Context{Context: ctx, Cmd: cmd, Args: args, Client: client}
}

// Action returns a command that takes the arguments which its usage line names. [ARG] is optional, and ARG... repeats.
func Action(use, short string, run func(*Context) error) *cobra.Command {
	required, _, _ := strings.Cut(use, "[")
	minArgs := len(strings.Fields(required)) - 1
	maxArgs := len(strings.Fields(use)) - 1
	if strings.Contains(use, "...") {
		maxArgs = math.MaxInt
	}
	cmd := &cobra.Command{
		Use: use, Short: short, Args: cliutil.Args(minArgs, maxArgs),
		RunE: func(cmd *cobra.Command, args []string) error { return run(newContext(cmd.Context(), cmd, args)) },
	}
	if cmd.Name() == "list" {
		cmd.Aliases = []string{"ls"}
	}
	return cmd
}

// Fetch gets the answer that a command prints.
type Fetch[T any] func(*Context) (T, error)

// Command is an Action that fetches one answer, and prints it: as JSON with --json, and otherwise through text.
func Command[T any](use, short string, fetch Fetch[T], text func(*Context, T)) *cobra.Command {
	return Action(use, short, func(c *Context) error {
		answer, err := fetch(c)
		if err != nil {
			return err
		}
		return c.Print(answer, func() { text(c, answer) })
	})
}

// Call fetches from a route whose wildcards are the command's arguments.
func Call[T any](route api.Route[api.None, T]) Fetch[T] {
	return func(c *Context) (T, error) { return route.Call(c, c.Client, c.Args...) }
}

// Print writes value as JSON if --json was given, and calls text otherwise.
func (c *Context) Print(value any, text func()) error {
	return cliutil.Print(c.Cmd, value, func(io.Writer) { text() })
}

func (c *Context) Write(data []byte) (int, error) { return c.Cmd.OutOrStdout().Write(data) }

// Printf writes to standard output.
func (c *Context) Printf(format string, args ...any) { fmt.Fprintf(c, format, args...) }

// Println writes to standard output.
func (c *Context) Println(args ...any) { fmt.Fprintln(c, args...) }

// FailIf returns the error of a command that has already printed why it fails, or nil.
func FailIf(failed bool) error {
	if failed {
		return cliutil.ErrReported
	}
	return nil
}
