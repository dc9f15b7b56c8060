package bundled

import (
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/nexusd/nexusd/broker/cmd/nexusd/internal/routes"
	"github.com/nexusd/nexusd/broker/internal/cli"
	"github.com/nexusd/nexusd/internal/cliutil"
	"github.com/nexusd/nexusd/plugins/evolution"
)

func evolutionCommand() *cobra.Command {
	const short = `See what AgentDock nodes have learned; set up Stage 3 with "nexusd plugin config evolution"`
	return cliutil.Group("evolution", short, evolutionListCommand(),
		cli.Command("show ID", "Show a record with its evidence", cli.Call(routes.GetLesson), printRecord),
		cli.Command("remove ID", "Delete a record for good", cli.Call(routes.RemoveLesson),
			func(c *cli.Context, _ map[string]string) { c.Printf("Removed %s.\n", c.Args[0]) }),
		cli.Action("test", "Make one tiny call to Stage 3's model", testEvolution),
		cli.Action("run", "Run Stage 3 now; the broker goes on with it if you leave", runEvolution),
		cli.Command("history", "Show the latest runs of Stage 3, and when the next is due",
			cli.Call(routes.ListEvolutionRuns), printHistory),
	)
}

func evolutionListCommand() *cobra.Command {
	var q evolution.Query
	cmd := cli.Command("list [TEXT]", "List records, or search them", func(c *cli.Context) (evolution.Listing, error) {
		q.Text = strings.Join(c.Args, "")
		return routes.QueryLessons.Send(c, c.Client, q)
	}, printListing)
	cmd.Aliases = nil // unlike the other lists, it has no "ls"
	cmd.Flags().StringSliceVar(&q.Statuses, "status", nil,
		"only this `status`: provisional, active, verified, quarantine or retired")
	cmd.Flags().StringSliceVar(&q.Types, "type", nil, "only this `type`")
	cmd.Flags().StringVar(&q.Scope, "scope", "", "only this `scope`")
	cmd.Flags().StringVar(&q.Project, "project", "", "only this `project`")
	cmd.Flags().StringVar(&q.Device, "device", "", "only this `device`")
	cmd.Flags().IntVar(&q.Limit, "limit", 100, "how many records; 0 is all")
	return cmd
}

func printListing(c *cli.Context, listing evolution.Listing) {
	rows := [][]string{{"ID", "STATUS", "TYPE", "PROJECT", "STATEMENT"}}
	for _, r := range listing.Records {
		rows = append(rows, []string{r.ID, r.Status, clip(r.Type, 24), clip(r.Project, 24), clip(r.Statement, 80)})
	}
	c.Table(rows)
	if listing.Total > len(listing.Records) {
		c.Printf("\nThese are %d of %d. --limit 0 shows all.\n", len(listing.Records), listing.Total)
	}
}

func clip(text string, runes int) string { return fmt.Sprintf("%.*s", runes, text) }

func printRecord(c *cli.Context, r evolution.Record) {
	rows := [][]string{
		{"ID", r.ID}, {"Title", r.Title}, {"Statement", r.Statement}, {"Type", r.Type},
		{"Status", r.Status}, {"Scope", r.Scope}, {"Project", r.Project}, {"Device", r.Device},
		{"Key", r.CanonicalKey}, {"Tags", strings.Join(r.Tags, ", ")}, {"Source", r.Source},
		{"Superseded by", r.SupersededBy}, {"Revision", strconv.FormatInt(r.Revision, 10)},
		{"Created", r.CreatedAt}, {"Updated", r.UpdatedAt},
		{"Evidence", fmt.Sprintf("%d for, %d against", r.SupportCount, r.ContradictCount)},
	}
	for _, e := range r.Evidence {
		rows = append(rows, []string{e.Relation, e.Ref + " " + e.Rationale})
	}
	c.Table(rows)
}

func testEvolution(c *cli.Context) error {
	r, err := routes.TestEvolutionModel.Call(c, c.Client)
	if err != nil {
		return err
	}
	success := fmt.Sprintf("%s %s answered in %d ms.", r.Message, cliutil.OneLine(r.Model), r.LatencyMS)
	return printTest(c, r, r.OK, cliutil.OneLine(r.Message), success)
}

func runEvolution(c *cli.Context) error {
	run, err := routes.RunEvolution.Call(c, c.Client)
	if err != nil {
		return err
	}
	err = c.Print(run, func() { printEvolutionRun(c, run) })
	if run.Outcome == evolution.RunFailed {
		return errors.New(cliutil.OneLine(run.Message))
	}
	return err
}

func printEvolutionRun(c *cli.Context, run evolution.Run) {
	c.Printf("Run %d: %s. Sent: %d records, %d tasks, %d templates.\n", run.Number, run.Outcome, run.Sent.Records,
		run.Sent.Tasks, run.Sent.Templates)
	if run.Message != "" && run.Outcome != evolution.RunFailed {
		c.Println(cliutil.OneLine(run.Message))
	}
	for _, warning := range run.Warnings {
		c.Println(cliutil.OneLine(warning))
	}
	rows := [][]string{{"CANDIDATE", "NODE", "RECORD", "REASON"}}
	for _, candidate := range run.Candidates {
		rows = append(rows, []string{candidate.Outcome, candidate.Node, candidate.EvolutionID, candidate.Reason})
	}
	if len(rows) > 1 {
		c.Table(rows)
	}
}

func printHistory(c *cli.Context, history evolution.History) {
	header := []string{"RUN", "STARTED", "BY", "OUTCOME", "CANDIDATES", "NOTE"}
	c.Table(cli.Rows(history.Runs, header, func(run evolution.Run) []string {
		return []string{
			strconv.Itoa(run.Number), cli.LocalTime(run.StartedAt), run.Trigger, run.Outcome,
			strconv.Itoa(len(run.Candidates)), run.Message + " " + strings.Join(run.Warnings, " "),
		}
	}))
	if history.Enabled {
		c.Printf("\nThe next run is due at %s, once a node with the tool evolve is online.\n",
			cli.LocalTime(history.NextRunAt))
	} else {
		c.Println("\nThe schedule is off. Turn it on with \"nexusd plugin config evolution enabled=true\".")
	}
}
