package nexusdock

import (
	"cmp"
	"errors"
	"fmt"
	"strconv"

	"github.com/spf13/cobra"

	"github.com/nexusd/nexusd/broker/internal/cli"
	"github.com/nexusd/nexusd/internal/cliutil"
)

// Command returns "nexusd import", with "nexusdock" below it.
func Command() *cobra.Command {
	var run Import
	const short = "Bring in NexusDock's Recall, Evolution records, Workflow templates and private notes; " +
		"it can be repeated"
	cmd := cli.Action("nexusdock", short, func(c *cli.Context) error {
		if run.RecallDir == "" && run.DataDir == "" {
			return errors.New("name NexusDock's folders with --recall-dir and --nexus-data, or one of them")
		}
		bar := cli.Progress{Label: "Importing"}
		run.Do = c.Client.Do
		run.Progress = bar.Show
		report, err := run.Run(c)
		bar.Clear()
		if err != nil && cmp.Or(report.Recall, report.Evolution, report.Notes, report.Workflow) != (Tally{}) {
			return fmt.Errorf("stopped part of the way, and can be run again: %w", err)
		} else if err != nil {
			return err
		}
		return cmp.Or(c.Print(report, func() { printReport(c, report) }), cli.FailIf(report.Incomplete))
	})
	cmd.Example = "  nexusd import nexusdock --recall-dir ./recall --nexus-data ./nexus-data --dry-run"
	flags := cmd.Flags()
	flags.StringVar(&run.RecallDir, "recall-dir", "",
		"NexusDock's RECALL_REPO_DIR: the `folder` with profile.md, recall/ and private-notes/")
	flags.StringVar(&run.DataDir, "nexus-data", "",
		"NexusDock's NEXUS_DATA_DIR: the `folder` with nexus.db and workflow-templates/")
	flags.StringVar(&run.IdentityFile, "identity", "",
		"a `file` with the private notes' age key, if it is not in private-notes/.keys")
	flags.BoolVar(&run.Overwrite, "overwrite", false,
		"let Recall documents and Evolution records win over what was changed or removed here")
	flags.BoolVar(&run.DryRun, "dry-run", false, "say what would happen, and write nothing")
	return cliutil.Group("import", "Bring in the data of another broker", cmd)
}

func printReport(c *cli.Context, report *Report) {
	list := func(what string, remarks []Remark) {
		for _, remark := range remarks {
			c.Printf("%s %s: %s\n", what, cliutil.OneLine(remark.File), cliutil.OneLine(remark.Cause))
		}
	}
	list("Left out", report.LeftOut)
	list("Passed over", report.Kept)
	list("Adjusted", report.Adjusted)
	row := func(kind string, t Tally) []string {
		return []string{
			kind, strconv.Itoa(t.Imported), strconv.Itoa(t.Updated), strconv.Itoa(t.Unchanged), strconv.Itoa(t.Kept),
		}
	}
	c.Table([][]string{
		{"KIND", "NEW", "UPDATED", "UNCHANGED", "KEPT AS HERE"},
		row("Recall documents", report.Recall), row("Evolution records", report.Evolution),
		row("Workflow templates", report.Workflow), row("Private notes", report.Notes),
	})
	c.Printf("%d left out.\n", len(report.LeftOut))
	if report.Incomplete {
		c.Println("The broker could not take everything. Put right what is named above, and run this again.")
	}
	if report.DryRun {
		c.Println("This was a dry run: nothing was written.")
	} else {
		c.Println(`Devices must pair again ("nexusd pair"), ` +
			`and clients need a new token ("nexusd token create") or a new sign-in.`)
	}
}
