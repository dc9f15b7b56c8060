// Package cliutil has what both commands share: flags, variables, output and logging.
package cliutil

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"runtime/debug"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/nexusd/nexusd/internal/home"
	"github.com/nexusd/nexusd/internal/termtext"
)

// Version returns the one that the linker has set, or else that of the module which this program was built from.
func Version(linked string) string {
	if linked != "" {
		return linked
	}
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" && info.Main.Version != "(devel)" {
		return info.Main.Version
	}
	return "dev"
}

// ErrReported ends a command with status 1 after it has printed the problem itself.
var ErrReported = errors.New("already reported")

// ExitError ends a command with a status of its own. Without a message, it has printed the problem itself.
type ExitError struct {
	Status  int
	Message string
}

func (e *ExitError) Error() string { return e.Message }

// NoVariable is the annotation of a flag that only the command line sets.
const NoVariable = "no-variable"

// OtherHome is the annotation of a command that acts for another account, and so expands ~ in dirFlag itself.
const OtherHome = "other-home"

// Main runs root and exits. Each flag can also be set by a variable: envPrefix
// and the flag's name in capitals. dirFlag names the flag that must not be empty.
// The first SIGINT or SIGTERM ends the command's context; a second ends the process.
func Main(root *cobra.Command, envPrefix, dirFlag string) {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop)
	root.Long += fmt.Sprintf("\n\nEvery flag is also a variable: --%s is %s.", dirFlag, variableFor(envPrefix, dirFlag))
	root.PersistentPreRunE = func(cmd *cobra.Command, _ []string) error {
		if err := applyEnv(cmd.Flags(), envPrefix); err != nil {
			return err
		}
		// A package's build prints the completion scripts, as a user who may have no home.
		completes := cmd.Name() == cobra.ShellCompRequestCmd || cmd.HasParent() && cmd.Parent().Name() == "completion"
		dir := root.PersistentFlags().Lookup(dirFlag)
		if !completes && dir.Value.String() == "" {
			return fmt.Errorf("--%s is needed: it is empty, or this user has no home folder", dirFlag)
		}
		if cmd.Annotations[OtherHome] != "" {
			return nil
		}
		return dir.Value.Set(home.Expand(dir.Value.String()))
	}
	if status := Execute(ctx, root); status != 0 {
		os.Exit(status)
	}
}

// Execute runs root, prints its error, and returns the exit status.
func Execute(ctx context.Context, root *cobra.Command) int {
	root.SilenceUsage = true
	root.SilenceErrors = true
	root.SetFlagErrorFunc(func(cmd *cobra.Command, err error) error {
		return fmt.Errorf("%w; see %s --help", err, cmd.CommandPath())
	})
	err := root.ExecuteContext(ctx)
	if err == nil {
		return 0
	}
	if !errors.Is(err, ErrReported) && err.Error() != "" {
		fmt.Fprintf(root.ErrOrStderr(), "%s: %v\n", root.Name(), err)
	}
	if exit, ok := errors.AsType[*ExitError](err); ok {
		return exit.Status
	}
	return 1
}

func variableFor(prefix, flag string) string {
	return prefix + strings.ToUpper(strings.ReplaceAll(flag, "-", "_"))
}

// applyEnv sets the flags that the command line left alone.
func applyEnv(flags *pflag.FlagSet, prefix string) (err error) {
	flags.VisitAll(func(flag *pflag.Flag) {
		variable := variableFor(prefix, flag.Name)
		// A variable from a file with CRLF line ends carries the CR.
		text := strings.TrimSpace(os.Getenv(variable))
		if text == "" || flag.Changed || flag.Name == "help" || flag.Name == "version" ||
			flag.Annotations[NoVariable] != nil {
			return
		}
		values := []string{text}
		if flag.Value.Type() == "stringArray" { // paths, which may hold commas
			values = filepath.SplitList(text)
		}
		for _, value := range values {
			if setErr := flags.Set(flag.Name, value); setErr != nil {
				err = errors.Join(err, fmt.Errorf("%s: %w", variable, setErr))
			}
		}
	})
	return err
}

// Args requires between minArgs and maxArgs arguments, and shows the usage otherwise.
func Args(minArgs, maxArgs int) cobra.PositionalArgs {
	return func(cmd *cobra.Command, args []string) error {
		if len(args) < minArgs || len(args) > maxArgs {
			return fmt.Errorf("wrong number of arguments; usage: %s", cmd.UseLine())
		}
		return nil
	}
}

// SecretArgs requires n arguments, of which the last names a secret and must not be NAME=VALUE.
func SecretArgs(n int) cobra.PositionalArgs {
	return func(cmd *cobra.Command, args []string) error {
		if len(args) != n || strings.Contains(args[n-1], "=") {
			const rule = "the value comes from standard input, never from the command line"
			return fmt.Errorf("%s; usage: %s", rule, cmd.UseLine())
		}
		return nil
	}
}

// Group is a command that only holds others, and fails on a misspelt one.
func Group(use, short string, commands ...*cobra.Command) *cobra.Command {
	cmd := &cobra.Command{
		Use: use, Short: short, Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return cmd.Help() },
	}
	cmd.AddCommand(commands...)
	return cmd
}

const completionTimeout = 2 * time.Second

// Names lists what can stand for a placeholder, after the arguments that come before it.
type Names func(ctx context.Context, args []string) []string

// OneOf is a fixed list of Names.
func OneOf(names ...string) Names {
	return func(context.Context, []string) []string { return names }
}

// Complete has the shell complete the arguments and flags of cmd and all below it. It goes by the
// placeholders of each usage line, such as NODE, and by the names of flags, such as --node.
func Complete(cmd *cobra.Command, sources map[string]Names) {
	for _, child := range cmd.Commands() {
		Complete(child, sources)
	}
	placeholders := slices.DeleteFunc(strings.Fields(cmd.Use)[1:], func(word string) bool {
		return word != strings.ToUpper(word)
	})
	if !cmd.HasSubCommands() && cmd.ValidArgsFunction == nil {
		cmd.ValidArgsFunction = func(cmd *cobra.Command, args []string, typed string) ([]string, directive) {
			var placeholder string
			last := len(placeholders) - 1
			if len(args) <= last || last >= 0 && strings.Contains(placeholders[last], "...") {
				placeholder = strings.Trim(placeholders[min(len(args), last)], "[].")
			}
			return completer(placeholder, sources[placeholder])(cmd, args, typed)
		}
	}
	cmd.LocalFlags().VisitAll(func(flag *pflag.Flag) {
		kind, _ := pflag.UnquoteUsage(flag)
		if strings.HasSuffix(flag.Name, "-dir") {
			kind = "dir"
		}
		if source := sources["--"+flag.Name]; source != nil || kind == "dir" || kind == "folder" {
			// It fails only for a flag that has a completion already.
			_ = cmd.RegisterFlagCompletionFunc(flag.Name, completer(strings.ToUpper(kind), source))
		}
	})
}

type directive = cobra.ShellCompDirective

func completer(placeholder string, source Names) cobra.CompletionFunc {
	switch {
	case source != nil:
	case placeholder == "DIR" || placeholder == "FOLDER" || strings.HasSuffix(placeholder, "_DIR"):
		return cobra.FixedCompletions(nil, cobra.ShellCompDirectiveFilterDirs)
	case slices.Contains([]string{"FILE", "SOURCE", "TARGET", "--", "COMMAND", "ARGS"}, placeholder),
		strings.HasSuffix(placeholder, "_FILE"):
		return cobra.FixedCompletions(nil, cobra.ShellCompDirectiveDefault)
	default:
		return cobra.NoFileCompletions
	}
	return func(cmd *cobra.Command, args []string, typed string) (words []string, _ directive) {
		ctx, cancel := context.WithTimeout(cmd.Context(), completionTimeout)
		defer cancel()
		for _, name := range source(ctx, args) {
			if strings.HasPrefix(name, typed) && termtext.PlainWord.MatchString(name) {
				words = append(words, name)
			}
		}
		return words, cobra.ShellCompDirectiveNoFileComp
	}
}
