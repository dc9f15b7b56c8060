package cli

import (
	"cmp"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strconv"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
	"github.com/nexusd/nexusd/internal/cliutil"
	"github.com/nexusd/nexusd/internal/clock"
	"github.com/nexusd/nexusd/internal/mcp"
)

const followEvery = 250 * time.Millisecond

func auditCommand(client *api.Client) *cobra.Command {
	var q audit.Query
	var since string
	var follow bool
	cmd := &cobra.Command{
		Use: "audit", Short: "Show the latest calls, downloads, sign-ins and changes", Args: cliutil.Args(0, 0),
		Example: "  nexusd audit --who claude --since 2h\n  nexusd audit --outcome failed --follow",
		RunE: func(cmd *cobra.Command, _ []string) (err error) {
			if q.Since, err = parseTime("--since", since, behind); err != nil {
				return err
			}
			query := url.Values{
				"who": {q.Who}, "node": {q.Node}, "tool": {q.Tool}, "action": {q.Action}, "outcome": {q.Outcome},
				"since": {q.Since.Format(time.RFC3339Nano)}, "limit": {strconv.Itoa(q.Limit)},
			}
			if follow {
				return followAudit(cmd, client, query)
			}
			var list api.AuditList
			if err := client.Do(cmd.Context(), http.MethodGet, "/v1/audit?"+query.Encode(), nil, &list); err != nil {
				return err
			}
			return cliutil.Print(cmd, list.Records, func(w io.Writer) {
				if len(list.Records) == 0 {
					fmt.Fprintln(w, "No record matches.")
				} else {
					Table(w, auditRows(list.Records))
				}
			})
		},
	}
	cmd.Flags().StringVar(&q.Who, "who", "", "only this `credential`, by name or id")
	cmd.Flags().StringVar(&q.Node, "node", "", "only this `node`, by name or id")
	cmd.Flags().StringVar(&q.Tool, "tool", "", "only this `tool`")
	cmd.Flags().StringVar(&q.Action, "action", "", "only this `action`, such as call, download, token or owner.sign_in")
	cmd.Flags().StringVar(&q.Outcome, "outcome", "", "only this `outcome`: ok, failed, or a code such as NODE_OFFLINE")
	cmd.Flags().StringVar(&since, "since", "", "only from this `time`: 2h or 7d ago, or a date")
	cmd.Flags().IntVar(&q.Limit, "limit", 100, "how many records")
	cmd.Flags().BoolVarP(&follow, "follow", "f", false, "go on to show new records; with --json, one on each line")
	return cmd
}

func followAudit(cmd *cobra.Command, client *api.Client, query url.Values) error {
	ctx, out := cmd.Context(), cmd.OutOrStdout()
	asJSON, _ := cmd.Flags().GetBool("json")
	var widths columns
	for headings := 0; ctx.Err() == nil; headings = 1 {
		var list api.AuditList
		if err := client.Do(ctx, http.MethodGet, "/v1/audit?"+query.Encode(), nil, &list); err != nil && ctx.Err() == nil {
			return err
		}
		if asJSON {
			for _, record := range list.Records {
				fmt.Fprintf(out, "%s\n", mcp.Encode(record))
			}
		} else {
			widths.print(out, auditRows(list.Records)[headings:])
		}
		query.Set("after", strconv.FormatInt(list.Cursor, 10))
		query.Set("limit", strconv.Itoa(api.MaxAuditRecords))
		if len(list.Records) < api.MaxAuditRecords {
			clock.Sleep(ctx, followEvery)
		}
	}
	return nil
}

func auditRows(records []audit.Record) [][]string {
	rows := [][]string{{"TIME", "WHO", "ACTION", "WHAT", "NODE", "OUTCOME", "TOOK", "SIZE"}}
	for _, r := range records {
		who := r.Who
		if authn.IsGrantID(r.WhoID) { // it has chosen its own name
			who = fmt.Sprintf("%s %q", r.WhoID, who)
		}
		if r.Via != "" {
			who += " via " + r.Via
		}
		var took, size string
		if r.DurationMS > 0 {
			took, size = fmt.Sprintf("%.1fms", r.DurationMS), humanize.IBytes(uint64(r.ResultBytes))
		}
		rows = append(rows, []string{
			r.Time.Local().Format(time.DateTime), who, r.Action, cmp.Or(r.Tool, r.Subject), r.Node, r.Outcome, took,
			size,
		})
	}
	return rows
}
