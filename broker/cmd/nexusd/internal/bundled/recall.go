package bundled

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/nexusd/nexusd/broker/cmd/nexusd/internal/routes"
	"github.com/nexusd/nexusd/broker/internal/cli"
	"github.com/nexusd/nexusd/internal/cliutil"
	"github.com/nexusd/nexusd/plugins/recall"
)

func recallCommand() *cobra.Command {
	return cliutil.Group("recall", "Move Markdown folders into and out of Recall",
		recallImportCommand(), recallExportCommand(), recallPurgeCommand())
}

func recallImportCommand() *cobra.Command {
	var into string
	var overwrite bool
	const short = "Bring in a folder's .md, .markdown and .txt files; it can be repeated"
	cmd := cli.Command("import DIR", short, func(c *cli.Context) (recall.Report, error) {
		bar := cli.Progress{Label: "Importing"}
		defer bar.Clear()
		report, err := recall.Folder{Dir: c.Args[0], Do: c.Client.Do, Progress: bar.Show}.Import(c, into, overwrite)
		return report, stoppedAfter(report, err)
	}, func(c *cli.Context, report recall.Report) {
		where := "Recall, under their own paths"
		if report.Into != "" {
			where = report.Into + "/"
		}
		printReport(c, "Imported into "+where, report)
	})
	cmd.Example = "  nexusd recall import ~/vault --into recall/vault"
	cmd.Flags().StringVar(&into, "into", "",
		"the `folder` under recall/ that takes the files (default: recall/docs, but an export keeps its paths)")
	cmd.Flags().BoolVar(&overwrite, "overwrite", false,
		"let the files win over what was changed, moved or deleted in Recall")
	return cmd
}

func recallExportCommand() *cobra.Command {
	var overwrite bool
	cmd := cli.Action("export DIR", "Write every document into a folder, as plain files", func(c *cli.Context) error {
		bar := cli.Progress{Label: "Exporting"}
		report, err := recall.Folder{Dir: c.Args[0], Do: c.Client.Do, Progress: bar.Show}.Export(c, overwrite)
		bar.Clear()
		if err != nil {
			return stoppedAfter(report, err)
		}
		err = c.Print(report, func() { printReport(c, "Exported to "+c.Args[0], report) })
		return cmp.Or(err, cli.FailIf(len(report.LeftOut) > 0))
	})
	cmd.Flags().BoolVar(&overwrite, "overwrite", false, "replace files that are there and differ")
	return cmd
}

func stoppedAfter(report recall.Report, err error) error {
	if done := report.Created + report.Updated + report.Unchanged; err != nil && done > 0 {
		return fmt.Errorf("stopped after %d files, and can be run again: %w", done, err)
	}
	return err
}

func printReport(c *cli.Context, what string, report recall.Report) {
	for _, left := range report.LeftOut {
		c.Printf("Left out %s: %s\n", cliutil.OneLine(left.File), cliutil.OneLine(left.Cause))
	}
	for _, kept := range report.Kept {
		c.Printf("Conflict %s: %s\n", cliutil.OneLine(kept.File), cliutil.OneLine(kept.Cause))
	}
	c.Printf("%s: %d new, %d updated, %d unchanged, %d left out.\n", what, report.Created, report.Updated,
		report.Unchanged, len(report.LeftOut))
	if len(report.Kept) > 0 {
		c.Printf("%d in conflict, and kept as they are in Recall. --overwrite takes the files instead.\n",
			len(report.Kept))
	}
}

func recallPurgeCommand() *cobra.Command {
	var confirmed bool
	const short = "Erase for good the earlier revisions and deleted documents at or under a path"
	cmd := cli.Command("purge PATH", short, func(c *cli.Context) (recall.Purged, error) {
		if !confirmed {
			return recall.Purged{}, errors.New("what a purge erases cannot be restored; add --yes to go on")
		}
		return routes.PurgeDocuments.Send(c, c.Client, recall.PurgeRequest{Path: c.Args[0]})
	}, func(c *cli.Context, purged recall.Purged) {
		c.Printf("Erased %d revisions.\n", purged.Revisions)
	})
	cmd.Flags().BoolVar(&confirmed, "yes", false, "confirm")
	return cmd
}
