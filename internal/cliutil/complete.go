package cliutil

import (
	"context"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
)

const completionTimeout = 2 * time.Second

// PlainWord matches text that needs no shell quoting. Nothing else is offered, since nodes choose their own names.
var PlainWord = regexp.MustCompile(`^[\pL\pN_][\pL\pN_.:@+-]*$`)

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
	case placeholder == "DIR" || placeholder == "FOLDER":
		return cobra.FixedCompletions(nil, cobra.ShellCompDirectiveFilterDirs)
	case slices.Contains([]string{"FILE", "--", "COMMAND", "ARGS"}, placeholder):
		return cobra.FixedCompletions(nil, cobra.ShellCompDirectiveDefault)
	default:
		return cobra.NoFileCompletions
	}
	return func(cmd *cobra.Command, args []string, typed string) (words []string, _ directive) {
		ctx, cancel := context.WithTimeout(cmd.Context(), completionTimeout)
		defer cancel()
		for _, name := range source(ctx, args) {
			if strings.HasPrefix(name, typed) && PlainWord.MatchString(name) {
				words = append(words, name)
			}
		}
		return words, cobra.ShellCompDirectiveNoFileComp
	}
}
