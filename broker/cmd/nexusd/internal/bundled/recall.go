package bundled

import (
	"errors"
	"fmt"
	"io"
	"net/http"

	"github.com/spf13/cobra"

	"github.com/nexusd/nexusd/broker/internal/cli"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
	"github.com/nexusd/nexusd/internal/cliutil"
	"github.com/nexusd/nexusd/plugins/recall"
)

func recallCommand(client *api.Client) *cobra.Command {
	return cliutil.Group("recall", "Move Markdown folders into and out of Recall",
		recallImportCommand(client), recallExportCommand(client), recallPurgeCommand(client))
}

func recallImportCommand(client *api.Client) *cobra.Command {
	var into string
	var overwrite bool
	cmd := &cobra.Command{
		Use: "import DIR", Short: "Bring in a folder's .md, .markdown and .txt files; it can be repeated",
		Args: cliutil.Args(1, 1), Example: "  nexusd recall import ~/vault --into recall/vault",
		RunE: func(cmd *cobra.Command, args []string) error {
			bar := cli.NewProgress("Importing")
			report, err := recall.Folder{Dir: args[0], Do: client.Do, Progress: bar.Show}.Import(cmd.Context(), into,
				overwrite)
			bar.Clear()
			if err != nil {
				return stoppedAfter(report, err)
			}
			where := "Recall, under their own paths"
			if report.Into != "" {
				where = report.Into + "/"
			}
			return cliutil.Print(cmd, report, func(w io.Writer) { printReport(w, "Imported into "+where, report) })
		},
	}
	cmd.Flags().StringVar(&into, "into", "",
		"the `folder` under recall/ that takes the files (default: recall/docs, but an export keeps its paths)")
	cmd.Flags().BoolVar(&overwrite, "overwrite", false,
		"let the files win over what was changed, moved or deleted in Recall")
	return cmd
}

func recallExportCommand(client *api.Client) *cobra.Command {
	var overwrite bool
	cmd := &cobra.Command{
		Use: "export DIR", Short: "Write every document into a folder, as plain files", Args: cliutil.Args(1, 1),
		RunE: func(cmd *cobra.Command, args []string) error {
			bar := cli.NewProgress("Exporting")
			report, err := recall.Folder{Dir: args[0], Do: client.Do, Progress: bar.Show}.Export(cmd.Context(),
				overwrite)
			bar.Clear()
			if err != nil {
				return stoppedAfter(report, err)
			}
			if err := cliutil.Print(cmd, report, func(w io.Writer) { printReport(w, "Exported to "+args[0], report) }); err != nil || len(report.LeftOut) == 0 {
				return err
			}
			return cliutil.ErrReported
		},
	}
	cmd.Flags().BoolVar(&overwrite, "overwrite", false, "replace files that are there and differ")
	return cmd
}

func stoppedAfter(report recall.Report, err error) error {
	if done := report.Created + report.Updated + report.Unchanged; done > 0 {
		return fmt.Errorf("stopped after %d files, and can be run again: %w", done, err)
	}
	return err
}

func printReport(w io.Writer, what string, report recall.Report) {
	for _, left := range report.LeftOut {
		fmt.Fprintf(w, "Left out %s: %s\n", cliutil.OneLine(left.File), cliutil.OneLine(left.Cause))
	}
	for _, kept := range report.Kept {
		fmt.Fprintf(w, "Conflict %s: %s\n", cliutil.OneLine(kept.File), cliutil.OneLine(kept.Cause))
	}
	fmt.Fprintf(w, "%s: %d new, %d updated, %d unchanged, %d left out.\n", what, report.Created, report.Updated,
		report.Unchanged, len(report.LeftOut))
	if len(report.Kept) > 0 {
		fmt.Fprintf(w,
			"%d in conflict, and kept as they are in Recall. --overwrite takes the files instead.\n", len(report.Kept))
	}
}

func recallPurgeCommand(client *api.Client) *cobra.Command {
	var sure bool
	cmd := &cobra.Command{
		Use: "purge PATH", Short: "Erase for good the earlier revisions and deleted documents at or under a path",
		Args: cliutil.Args(1, 1),
		RunE: func(cmd *cobra.Command, args []string) error {
			if !sure {
				return errors.New("what a purge erases cannot be restored; add --yes to go on")
			}
			var purged recall.Purged
			if err := client.Do(cmd.Context(), http.MethodPost, recall.PurgePath, recall.PurgeRequest{Path: args[0]}, &purged); err != nil {
				return err
			}
			return cliutil.Print(cmd, purged, func(w io.Writer) {
				fmt.Fprintf(w, "Erased %d revisions.\n", purged.Revisions)
			})
		},
	}
	cmd.Flags().BoolVar(&sure, "yes", false, "confirm")
	return cmd
}
