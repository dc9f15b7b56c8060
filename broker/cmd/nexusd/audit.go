package main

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

	"github.com/nexusd/nexusd/agentlink/cmdkit"
	"github.com/nexusd/nexusd/broker/internal/api"
	"github.com/nexusd/nexusd/broker/internal/audit"
)

func auditCommand(client *api.Client) *cobra.Command {
	var q audit.Query
	cmd := &cobra.Command{
		Use: "audit", Short: "Show the latest calls, downloads and changes", Args: cmdkit.Args(0, 0),
		RunE: func(cmd *cobra.Command, _ []string) error {
			query := url.Values{"who": {q.Who}, "node": {q.Node}, "tool": {q.Tool}, "limit": {strconv.Itoa(q.Limit)}}
			var list api.AuditList
			if err := client.Do(cmd.Context(), http.MethodGet, "/v1/audit?"+query.Encode(), nil, &list); err != nil {
				return err
			}
			return cmdkit.Print(cmd, list.Records, func(w io.Writer) { printAudit(w, list.Records) })
		},
	}
	cmd.Flags().StringVar(&q.Who, "who", "", "only this `token`, by name or id")
	cmd.Flags().StringVar(&q.Node, "node", "", "only this `node`, by name or id")
	cmd.Flags().StringVar(&q.Tool, "tool", "", "only this `tool`")
	cmd.Flags().IntVar(&q.Limit, "limit", 100, "how many records")
	return cmd
}

func printAudit(w io.Writer, records []audit.Record) {
	rows := [][]string{{"TIME", "WHO", "ACTION", "WHAT", "NODE", "OUTCOME", "TOOK", "SIZE"}}
	for _, r := range records {
		who := r.Who
		if r.Via != "" {
			who += " via " + r.Via
		}
		var took, size string
		if r.DurationMS > 0 {
			took, size = fmt.Sprintf("%.1fms", r.DurationMS), humanize.IBytes(uint64(r.ResultBytes))
		}
		rows = append(rows, []string{r.Time.Local().Format(time.DateTime), who, r.Action, cmp.Or(r.Tool, r.Subject), r.Node, r.Outcome, took, size})
	}
	table(w, rows)
}
