package bundled

import (
	"errors"
	"fmt"
	"io"
	"strconv"

	"github.com/spf13/cobra"

	"github.com/nexusd/nexusd/broker/cmd/nexusd/internal/nexusdock"
	"github.com/nexusd/nexusd/broker/internal/cli"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
	"github.com/nexusd/nexusd/internal/cliutil"
)

func importCommand(client *api.Client) *cobra.Command {
	return cliutil.Group("import", "Bring in the data of another broker", importNexusDockCommand(client))
}

func importNexusDockCommand(client *api.Client) *cobra.Command {
	var run nexusdock.Import
	cmd := &cobra.Command{
		Use: "nexusdock",
		Short: "Bring in NexusDock's Recall, Evolution records, Workflow templates and private notes; it can " +
			"be repeated", Args: cliutil.Args(0, 0),
		Example: "  nexusd import nexusdock --recall-dir ./recall --nexus-data ./nexus-data --dry-run",
		RunE: func(cmd *cobra.Command, _ []string) error {
			if run.RecallDir == "" && run.DataDir == "" {
				return errors.New("name NexusDock's folders with --recall-dir and --nexus-data, or one of them")
			}
			bar := cli.NewProgress("Importing")
			run.Do, run.Progress = client.Do, bar.Show
			report, err := run.Run(cmd.Context())
			bar.Clear()
			if err != nil {
				if none := (nexusdock.Tally{}); report.Recall != none || report.Evolution != none || report.Notes != none || report.Workflow != none {
					return fmt.Errorf("stopped part of the way, and can be run again: %w", err)
				}
				return err
			}
			if err := cliutil.Print(cmd, report, func(w io.Writer) { printMigration(w, report) }); err != nil || !report.Incomplete {
				return err
			}
			return cliutil.ErrReported
		},
	}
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
	return cmd
}

func printMigration(w io.Writer, report *nexusdock.Report) {
	list := func(what string, remarks []nexusdock.Remark) {
		for _, remark := range remarks {
			fmt.Fprintf(w, "%s %s: %s\n", what, cliutil.OneLine(remark.File), cliutil.OneLine(remark.Cause))
		}
	}
	list("Left out", report.LeftOut)
	list("Passed over", report.Kept)
	list("Adjusted", report.Adjusted)
	row := func(kind string, t nexusdock.Tally) []string {
		return []string{
			kind, strconv.Itoa(t.Imported), strconv.Itoa(t.Updated), strconv.Itoa(t.Unchanged), strconv.Itoa(t.Kept),
		}
	}
	cli.Table(w, [][]string{
		{"KIND", "NEW", "UPDATED", "UNCHANGED", "KEPT AS HERE"},
		row("Recall documents", report.Recall), row("Evolution records", report.Evolution),
		row("Workflow templates", report.Workflow), row("Private notes", report.Notes),
	})
	fmt.Fprintf(w, "%d left out.\n", len(report.LeftOut))
	if report.Incomplete {
		fmt.Fprintln(w, "The broker could not take everything. Put right what is named above, and run this again.")
	}
	if report.DryRun {
		fmt.Fprintln(w, "This was a dry run: nothing was written.")
	} else {
		fmt.Fprintln(w,
			`Devices must pair again ("nexusd pair"), and clients need a new token ("nexusd token create") or a new sign-in.`)
	}
}
