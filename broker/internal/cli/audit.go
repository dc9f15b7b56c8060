package cli

import (
	"cmp"
	"fmt"
	"net/url"
	"strconv"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
	"github.com/nexusd/nexusd/internal/cliutil"
	"github.com/nexusd/nexusd/internal/clock"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/termtext"
)

const followInterval = 250 * time.Millisecond

var auditHeader = []string{"TIME", "WHO", "ACTION", "WHAT", "NODE", "OUTCOME", "TOOK", "SIZE"}

func auditCommand() *cobra.Command {
	var q audit.Query
	var since string
	var follow bool
	cmd := Action("audit", "Show the latest calls, downloads, sign-ins and changes", func(c *Context) (err error) {
		if q.Since, err = parseTime("--since", since, behind); err != nil {
			return err
		}
		query := url.Values{
			"who": {q.Who}, "node": {q.Node}, "tool": {q.Tool}, "action": {q.Action}, "outcome": {q.Outcome},
			"since": {q.Since.Format(time.RFC3339Nano)}, "limit": {strconv.Itoa(q.Limit)}, "user": {c.userFlag()},
		}
		if follow {
			return followAudit(c, query)
		}
		page, err := api.ListAudit.WithQuery(query).Call(c, c.Client)
		if err != nil {
			return err
		}
		return c.Print(page.Records, func() {
			recordUsers.printList(c, page.Records, "No record matches.", auditHeader, auditRow)
		})
	})
	cmd.Example = "  nexusd audit --who claude --since 2h\n  nexusd audit --outcome failed --follow"
	cmd.Flags().StringVar(&q.Who, "who", "", "only this `credential`, by name or id")
	cmd.Flags().StringVar(&q.Node, "node", "", "only this `node`, by name or id")
	cmd.Flags().StringVar(&q.Tool, "tool", "", "only this `tool`")
	cmd.Flags().StringVar(&q.Action, "action", "", "only this `action`, such as call, download, token or owner.sign_in")
	cmd.Flags().StringVar(&q.Outcome, "outcome", "", "only this `outcome`: ok, failed, or a code such as NODE_OFFLINE")
	cmd.Flags().StringVar(&since, "since", "", "only from this `time`: 2h or 7d ago, or a date")
	cmd.Flags().IntVar(&q.Limit, "limit", 100, "how many records")
	cmd.Flags().BoolVarP(&follow, "follow", "f", false, "go on to show new records; with --json, one on each line")
	return withUserFlag(cmd, "only what was done for this `user`, by name or id")
}

func followAudit(c *Context, query url.Values) error {
	var widths termtext.Columns
	row, hasUsers := auditRow, false
	for header := auditHeader; c.Err() == nil; header = nil {
		page, err := api.ListAudit.WithQuery(query).Call(c, c.Client)
		if err != nil && c.Err() == nil {
			return err
		}
		if cliutil.WantsJSON(c.Cmd) {
			for _, record := range page.Records {
				c.Printf("%s\n", mcp.Encode(record))
			}
		} else {
			if !hasUsers && recordUsers.neededFor(page.Records) {
				header, row = recordUsers.addTo(auditHeader, auditRow)
				widths, hasUsers = termtext.Columns{}, true
			}
			widths.Print(c, Rows(page.Records, header, row))
		}
		query.Set("after", strconv.FormatInt(page.Cursor, 10))
		query.Set("limit", strconv.Itoa(api.MaxAuditRecords))
		if len(page.Records) < api.MaxAuditRecords {
			clock.Sleep(c, followInterval)
		}
	}
	return nil
}

func auditRow(r audit.Record) []string {
	who := r.Who
	if authn.IsGrantID(r.WhoID) { // an OAuth client chooses its own name
		who = fmt.Sprintf("%s %q", r.WhoID, who)
	}
	if r.MadeBy != "" {
		who += " (made by someone else)"
	}
	if r.Via != "" {
		who += " via " + r.Via
	}
	var took, size string
	if r.DurationMS > 0 {
		took = fmt.Sprintf("%.1fms", r.DurationMS)
		size = humanize.IBytes(uint64(r.ResultBytes))
	}
	what := cmp.Or(r.Tool, r.Subject)
	if strings.HasPrefix(r.Action, "tool.") && r.Subject != "" {
		what = fmt.Sprintf("%s (%s)", r.Tool, r.Subject)
	}
	return []string{LocalTime(r.Time), who, r.Action, what, r.Node, r.Outcome, took, size}
}
