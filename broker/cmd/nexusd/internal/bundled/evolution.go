package bundled

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/nexusd/nexusd/broker/internal/cli"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
	"github.com/nexusd/nexusd/internal/cliutil"
	"github.com/nexusd/nexusd/plugins/evolution"
)

func evolutionCommand(client *api.Client) *cobra.Command {
	return cliutil.Group("evolution",
		`See what AgentDock nodes have learned; set up Stage 3 with "nexusd plugin config evolution"`,
		evolutionListCommand(client), evolutionShowCommand(client), evolutionRemoveCommand(client),
		evolutionTestCommand(client), evolutionRunCommand(client), evolutionHistoryCommand(client))
}

func evolutionListCommand(client *api.Client) *cobra.Command {
	var q evolution.Query
	cmd := &cobra.Command{
		Use: "list [TEXT]", Short: "List records, or search them", Args: cliutil.Args(0, 1),
		RunE: func(cmd *cobra.Command, args []string) error {
			q.Text = strings.Join(args, "")
			var listing evolution.Listing
			if err := client.Do(cmd.Context(), http.MethodPost, evolution.QueryPath, q, &listing); err != nil {
				return err
			}
			return cliutil.Print(cmd, listing, func(w io.Writer) {
				rows := [][]string{{"ID", "STATUS", "TYPE", "PROJECT", "STATEMENT"}}
				for _, r := range listing.Records {
					rows = append(rows, []string{
						r.ID, r.Status, fmt.Sprintf("%.24s", r.Type), fmt.Sprintf("%.24s", r.Project),
						fmt.Sprintf("%.80s", r.Statement),
					})
				}
				cli.Table(w, rows)
				if listing.Total > len(listing.Records) {
					fmt.Fprintf(w, "\nThese are %d of %d. --limit 0 shows all.\n", len(listing.Records), listing.Total)
				}
			})
		},
	}
	cmd.Flags().StringSliceVar(&q.Statuses, "status", nil,
		"only this `status`: provisional, active, verified, quarantine or retired")
	cmd.Flags().StringSliceVar(&q.Types, "type", nil, "only this `type`")
	cmd.Flags().StringVar(&q.Scope, "scope", "", "only this `scope`")
	cmd.Flags().StringVar(&q.Project, "project", "", "only this `project`")
	cmd.Flags().StringVar(&q.Device, "device", "", "only this `device`")
	cmd.Flags().IntVar(&q.Limit, "limit", 100, "how many records; 0 is all")
	return cmd
}

func evolutionShowCommand(client *api.Client) *cobra.Command {
	return &cobra.Command{
		Use: "show ID", Short: "Show a record with its evidence", Args: cliutil.Args(1, 1),
		RunE: func(cmd *cobra.Command, args []string) error {
			var r evolution.Record
			if err := client.Do(cmd.Context(), http.MethodGet, evolution.RecordPath+url.PathEscape(args[0]), nil, &r); err != nil {
				return err
			}
			return cliutil.Print(cmd, r, func(w io.Writer) {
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
				cli.Table(w, rows)
			})
		},
	}
}

func evolutionRemoveCommand(client *api.Client) *cobra.Command {
	return &cobra.Command{
		Use: "remove ID", Short: "Delete a record for good", Args: cliutil.Args(1, 1),
		RunE: func(cmd *cobra.Command, args []string) error {
			var answer map[string]string
			if err := client.Do(cmd.Context(), http.MethodDelete, evolution.RecordPath+url.PathEscape(args[0]), nil, &answer); err != nil {
				return err
			}
			return cliutil.Print(cmd, answer, func(w io.Writer) { fmt.Fprintf(w, "Removed %s.\n", args[0]) })
		},
	}
}

func evolutionTestCommand(client *api.Client) *cobra.Command {
	return endpointTestCommand(client,
		"Make one tiny call to Stage 3's model", evolution.TestPath, func(r evolution.TestResult) (bool, string) {
			if !r.OK {
				return false, cliutil.OneLine(r.Message)
			}
			return true, fmt.Sprintf("%s %s answered in %d ms.", r.Message, cliutil.OneLine(r.Model), r.LatencyMS)
		})
}

func evolutionRunCommand(client *api.Client) *cobra.Command {
	return &cobra.Command{
		Use: "run", Short: "Run Stage 3 now; the broker goes on with it if you leave", Args: cliutil.Args(0, 0),
		RunE: func(cmd *cobra.Command, _ []string) error {
			var run evolution.Run
			if err := client.Do(cmd.Context(), http.MethodPost, evolution.RunsPath, nil, &run); err != nil {
				return err
			}
			err := cliutil.Print(cmd, run, func(w io.Writer) { printEvolutionRun(w, run) })
			if run.Outcome == evolution.RunFailed {
				return errors.New(cliutil.OneLine(run.Message))
			}
			return err
		},
	}
}

func printEvolutionRun(w io.Writer, run evolution.Run) {
	fmt.Fprintf(w, "Run %d: %s. Sent: %d records, %d tasks, %d templates.\n", run.Number, run.Outcome, run.Sent.Records,
		run.Sent.Tasks, run.Sent.Templates)
	if run.Message != "" && run.Outcome != evolution.RunFailed {
		fmt.Fprintln(w, cliutil.OneLine(run.Message))
	}
	for _, warning := range run.Warnings {
		fmt.Fprintln(w, cliutil.OneLine(warning))
	}
	rows := [][]string{{"CANDIDATE", "NODE", "RECORD", "REASON"}}
	for _, c := range run.Candidates {
		rows = append(rows, []string{c.Outcome, c.Node, c.EvolutionID, c.Reason})
	}
	if len(rows) > 1 {
		cli.Table(w, rows)
	}
}

func evolutionHistoryCommand(client *api.Client) *cobra.Command {
	return &cobra.Command{
		Use: "history", Short: "Show the latest runs of Stage 3, and when the next is due", Args: cliutil.Args(0, 0),
		RunE: func(cmd *cobra.Command, _ []string) error {
			var history evolution.History
			if err := client.Do(cmd.Context(), http.MethodGet, evolution.RunsPath, nil, &history); err != nil {
				return err
			}
			return cliutil.Print(cmd, history, func(w io.Writer) {
				rows := [][]string{{"RUN", "STARTED", "BY", "OUTCOME", "CANDIDATES", "NOTE"}}
				for _, run := range history.Runs {
					note := run.Message + " " + strings.Join(run.Warnings, " ")
					rows = append(rows, []string{
						strconv.Itoa(run.Number), run.StartedAt.Local().Format(time.DateTime), run.Trigger, run.Outcome,
						strconv.Itoa(len(run.Candidates)), note,
					})
				}
				cli.Table(w, rows)
				if history.Enabled {
					fmt.Fprintf(w, "\nThe next run is due at %s, once a node with the tool evolve is online.\n",
						history.NextRunAt.Local().Format(time.DateTime))
				} else {
					fmt.Fprintln(w,
						"\nThe schedule is off. Turn it on with \"nexusd plugin config evolution enabled=true\".")
				}
			})
		},
	}
}
