package evolution

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/nexusd/nexusd/plugins/evolution/internal/lifecycle"
	"github.com/nexusd/nexusd/plugins/evolution/internal/stage3"
	"github.com/nexusd/nexusd/sdk"
)

type recordArgs struct {
	ID string `arg:"ID"`
}

func addCommands(p *sdk.Plugin, job *stage3.Job) {
	p.AddCommandGroup("evolution",
		`See what AgentDock nodes have learned; set up Stage 3 with "nexusd plugin config evolution"`)
	sdk.AddCommand(p, sdk.Command{
		Name: "evolution list", Summary: "List records, or search them", ReadOnly: true, Members: true,
	}, sdk.Show(listCommand, printListing))
	sdk.AddCommand(p, sdk.Command{
		Name: "evolution show", Summary: "Show a record with its evidence", ReadOnly: true, Members: true,
	}, sdk.Show(func(ctx context.Context, in recordArgs) (Record, error) {
		return lifecycle.Get(ctx, in.ID)
	}, printRecord))
	sdk.AddCommand(p, sdk.Command{Name: "evolution remove", Summary: "Delete a record for good"},
		sdk.Show(func(ctx context.Context, in recordArgs) (map[string]string, error) {
			return remove(ctx, in.ID)
		}, func(t *sdk.Terminal, answer map[string]string) { t.Printf("Removed %s.\n", answer["removed"]) }))

	commands := stage3Commands{job}
	sdk.AddCommand(p, sdk.Command{Name: "evolution test", Summary: "Make one tiny call to Stage 3's model"},
		commands.test)
	sdk.AddCommand(p, sdk.Command{
		Name: "evolution run", Summary: "Run Stage 3 now; the broker goes on with it if you leave",
	}, commands.run)
	sdk.AddCommand(p, sdk.Command{
		Name: "evolution history", Summary: "Show the latest runs of Stage 3, and when the next is due", ReadOnly: true,
	}, sdk.Show(job.History, printHistory))
}

type listArgs struct {
	Text     string   `arg:"[TEXT]"`
	Statuses []string `flag:"status" value:"status" help:"only this status: provisional, active, verified, quarantine or retired"`
	Types    []string `flag:"type" value:"type" help:"only this type"`
	Scope    string   `flag:"scope" value:"scope" help:"only this scope"`
	Project  string   `flag:"project" value:"project" help:"only this project"`
	Device   string   `flag:"device" value:"device" help:"only this device"`
	Limit    int      `flag:"limit" default:"100" help:"how many records; 0 is all"`
}

func listCommand(ctx context.Context, in listArgs) (Listing, error) {
	return list(ctx, Query{
		Text: in.Text, Statuses: in.Statuses, Types: in.Types, Scope: in.Scope, Project: in.Project, Device: in.Device,
		Limit: in.Limit,
	})
}

func printListing(t *sdk.Terminal, listing Listing) {
	clip := func(text string, runes int) string { return fmt.Sprintf("%.*s", runes, text) }
	rows := [][]string{{"ID", "STATUS", "TYPE", "PROJECT", "STATEMENT"}}
	for _, r := range listing.Records {
		rows = append(rows, []string{r.ID, r.Status, clip(r.Type, 24), clip(r.Project, 24), clip(r.Statement, 80)})
	}
	t.Table(rows)
	if listing.Total > len(listing.Records) {
		t.Printf("\nThese are %d of %d. --limit 0 shows all.\n", len(listing.Records), listing.Total)
	}
}

func printRecord(t *sdk.Terminal, r Record) {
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
	t.Table(rows)
}

type stage3Commands struct{ job *stage3.Job }

func (c stage3Commands) test(ctx context.Context, t *sdk.Terminal, in sdk.None) error {
	r, err := c.job.Test(ctx, in)
	if err != nil {
		return err
	}
	if !r.OK {
		return cmp.Or(t.Print(r, func() {}), errors.New(sdk.OneLine(r.Message)))
	}
	return t.Print(r, func() { t.Printf("%s %s answered in %d ms.\n", r.Message, sdk.OneLine(r.Model), r.LatencyMS) })
}

func (c stage3Commands) run(ctx context.Context, t *sdk.Terminal, in sdk.None) error {
	run, err := c.job.RunNow(ctx, in)
	if err != nil {
		return err
	}
	err = t.Print(run, func() { printRun(t, run) })
	if run.Outcome == stage3.Failed {
		return errors.New(sdk.OneLine(run.Message))
	}
	return err
}

func printRun(t *sdk.Terminal, run Run) {
	t.Printf("Run %d: %s. Sent: %d records, %d tasks, %d templates.\n", run.Number, run.Outcome, run.Sent.Records,
		run.Sent.Tasks, run.Sent.Templates)
	if run.Message != "" && run.Outcome != stage3.Failed {
		t.Println(sdk.OneLine(run.Message))
	}
	for _, warning := range run.Warnings {
		t.Println(sdk.OneLine(warning))
	}
	rows := [][]string{{"CANDIDATE", "NODE", "RECORD", "REASON"}}
	for _, candidate := range run.Candidates {
		rows = append(rows, []string{candidate.Outcome, candidate.Node, candidate.EvolutionID, candidate.Reason})
	}
	if len(rows) > 1 {
		t.Table(rows)
	}
}

func printHistory(t *sdk.Terminal, history History) {
	rows := [][]string{{"RUN", "STARTED", "BY", "OUTCOME", "CANDIDATES", "NOTE"}}
	for _, run := range history.Runs {
		rows = append(rows, []string{
			strconv.Itoa(run.Number), t.Time(run.StartedAt), run.Trigger, run.Outcome,
			strconv.Itoa(len(run.Candidates)), run.Message + " " + strings.Join(run.Warnings, " "),
		})
	}
	t.Table(rows)
	if history.Enabled {
		t.Printf("\nThe next run is due at %s, once a node with the tool evolve is online.\n",
			t.Time(history.NextRunAt))
	} else {
		t.Println("\nThe schedule is off. Turn it on with \"nexusd plugin config evolution enabled=true\".")
	}
}
