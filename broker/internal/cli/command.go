package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/mattn/go-isatty"
	"github.com/schollz/progressbar/v3"
	"github.com/spf13/cobra"

	"github.com/nexusd/nexusd/broker/internal/transport/api"
	"github.com/nexusd/nexusd/internal/cliutil"
	"github.com/nexusd/nexusd/internal/termtext"
)

// Context is one run of a command. It ends when the user interrupts, and writes to standard output.
type Context struct {
	context.Context
	Cmd  *cobra.Command
	Args []string
	// Client reaches the broker that the command is for: see target.
	Client *api.Client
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
		RunE: func(cmd *cobra.Command, args []string) error {
			client, err := connect(cmd)
			if err != nil {
				return err
			}
			return run(&Context{Context: cmd.Context(), Cmd: cmd, Args: args, Client: client})
		},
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

// eachCommand calls a route for each id, and goes on after a failure.
func eachCommand[T any](use, short string, route api.Route[api.None, T], text func(*Context, T)) *cobra.Command {
	return Action(use, short, func(c *Context) (failures error) {
		decided := []T{}
		for _, id := range c.Args {
			if answer, err := route.Call(c, c.Client, id); err != nil {
				failures = errors.Join(failures, fmt.Errorf("%s: %w", id, err))
			} else {
				decided = append(decided, answer)
			}
		}
		return errors.Join(failures, c.Print(decided, func() {
			for _, answer := range decided {
				text(c, answer)
			}
		}))
	})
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

// Table prints aligned columns. An empty cell shows as a dash.
func (c *Context) Table(rows [][]string) { new(termtext.Columns).Print(c, rows) }

// PrintList prints a Table with a row for each item, or ifEmpty if there is none.
func PrintList[T any](c *Context, items []T, ifEmpty string, header []string, row func(T) []string) {
	if len(items) == 0 {
		c.Println(ifEmpty)
		return
	}
	c.Table(Rows(items, header, row))
}

// Rows returns the header, unless it is nil, and a row for each item.
func Rows[T any](items []T, header []string, row func(T) []string) (rows [][]string) {
	if header != nil {
		rows = append(rows, header)
	}
	for _, item := range items {
		rows = append(rows, row(item))
	}
	return rows
}

// LocalTime formats a time for the user's zone.
func LocalTime(at time.Time) string { return at.Local().Format(time.DateTime) }

// Positive formats a number for a Table, in which zero is an empty cell.
func Positive(n int) string {
	if n <= 0 {
		return ""
	}
	return strconv.Itoa(n)
}

// Progress is a bar on standard error, if that is a terminal.
type Progress struct {
	Label string
	bar   *progressbar.ProgressBar
}

// Show draws the bar.
func (p *Progress) Show(done, total int) { p.show(int64(done), int64(total)) }

// ShowBytes draws the bar with sizes and a speed. A new label starts a new bar.
func (p *Progress) ShowBytes(label string, done, total int64) {
	if label != p.Label {
		p.Clear()
		p.Label, p.bar = label, nil
	}
	p.show(done, total, progressbar.OptionShowBytes(true), progressbar.OptionUseIECUnits(true),
		progressbar.OptionSetWidth(15))
}

func (p *Progress) show(done, total int64, options ...progressbar.Option) {
	// A bar that was once full draws no more, and the total may still grow.
	if done >= total || !isatty.IsTerminal(os.Stderr.Fd()) {
		return
	}
	if p.bar == nil {
		p.bar = progressbar.NewOptions64(total, append(options, progressbar.OptionSetWriter(os.Stderr),
			progressbar.OptionShowCount(), progressbar.OptionSetDescription(p.Label),
			progressbar.OptionThrottle(50*time.Millisecond))...)
	}
	p.bar.ChangeMax64(total)
	_ = p.bar.Set64(done) // it is only for show
}

// Clear erases the bar.
func (p *Progress) Clear() {
	if p.bar != nil {
		_ = p.bar.Clear()
	}
}
