package cli

import (
	"fmt"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/dustin/go-humanize/english"
	"github.com/spf13/cobra"

	"github.com/nexusd/nexusd/broker/internal/cli/filecopy"
	"github.com/nexusd/nexusd/internal/cliutil"
)

func copyCommand() *cobra.Command {
	var opts filecopy.Options
	fetch := func(c *Context) (filecopy.Result, error) {
		var bar Progress
		defer bar.Clear()
		opts.Client, opts.Progress = c.Client, bar.ShowBytes
		opts.Notice = func(text string) {
			bar.Clear()
			fmt.Fprintln(c.Cmd.ErrOrStderr(), cliutil.OneLine(text))
		}
		defer announceHeldCalls(c)()
		return filecopy.Copy(c, opts, c.Args[0], c.Args[1])
	}
	cmd := Command("cp SOURCE TARGET", "Copy a file or folder to, from or between nodes", fetch, printCopy)
	cmd.Long = "Copy a file or folder to, from or between nodes. " +
		"SOURCE and TARGET are each NODE:PATH or a local path.\n" +
		"If TARGET is a folder, the copy goes inside it. An interrupted upload or download resumes when repeated."
	cmd.Example = "  nexusd cp report.pdf nas:\n  nexusd cp laptop:notes/todo.md .\n" +
		"  nexusd cp -r desktop:~/build server:/srv/inbox"
	cmd.Flags().BoolVarP(&opts.Recursive, "recursive", "r", false, "copy a folder and all that it holds")
	cmd.Flags().BoolVar(&opts.Overwrite, "overwrite", false, "replace a file that exists, or add to a folder that does")
	cmd.Flags().DurationVar(&opts.RetryFor, "retry-for", time.Minute,
		"how long to wait for a node or the broker that goes away during the copy")
	return cmd
}

func printCopy(c *Context, result filecopy.Result) {
	what := humanize.IBytes(uint64(max(result.Size, 0)))
	if result.Folder {
		what = fmt.Sprintf("%s (%s)", english.Plural(result.Files, "file", ""), what)
	}
	c.Printf("Copied %s to %s\n", what, cliutil.OneLine(result.Target))
	if result.Resumed > 0 {
		c.Printf("Resumed after %s.\n", humanize.IBytes(uint64(result.Resumed)))
	}
	for _, entry := range result.LeftOut.Entries {
		c.Printf("Left out %s: %s\n", cliutil.OneLine(entry.Path), cliutil.OneLine(entry.Reason))
	}
	if more := result.LeftOut.More; more > 0 {
		c.Printf("Left out %d more.\n", more)
	}
	if hidden := result.LeftOut.Hidden; hidden > 0 {
		c.Printf("Left out %s.\n", english.Plural(hidden, "hidden file or folder", "hidden files or folders"))
	}
}
