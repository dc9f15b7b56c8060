package cli

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"math"
	"net/http"
	"net/url"
	"time"

	"github.com/spf13/cobra"

	"github.com/nexusd/nexusd/broker/internal/routing/approval"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
	"github.com/nexusd/nexusd/internal/cliutil"
)

func approvalCommand(client *api.Client) *cobra.Command {
	list := &cobra.Command{
		Use: "list", Aliases: []string{"ls"}, Short: "Show the calls that wait, with their exact arguments",
		Args: cliutil.Args(0, 0),
		RunE: func(cmd *cobra.Command, _ []string) error {
			var list api.ApprovalList
			if err := client.Do(cmd.Context(), http.MethodGet, "/v1/approvals", nil, &list); err != nil {
				return err
			}
			return cliutil.Print(cmd, list.Approvals, func(w io.Writer) { printApprovals(w, list.Approvals) })
		},
	}
	return group("approval", "Allow or deny the destructive calls of credentials that need approval",
		list, decideCommand(client, "allow", "Let calls run", "Allowed"), decideCommand(client, "deny",
			"Fail calls without running them", "Denied"))
}

func describeCall(call approval.Call) string {
	text := call.Tool
	if call.Server != "" {
		text += fmt.Sprintf(" of the server %q", call.Server)
	}
	text += fmt.Sprintf(" on %s, for %q (%s)", cmp.Or(call.Node, "the broker"), call.Who, call.WhoID)
	if call.Via != "" {
		text += " via " + call.Via
	}
	return oneLine(text)
}

func printApprovals(w io.Writer, calls []approval.Call) {
	if len(calls) == 0 {
		fmt.Fprintln(w, "No call is waiting.")
	}
	for _, call := range calls {
		fmt.Fprintf(w, "%s  %s; denied in %v\n  %s\n", call.ID, describeCall(call),
			time.Until(call.ExpiresAt).Round(time.Second), approval.Legible(call.Arguments))
		if call.Extra != nil {
			fmt.Fprintf(w, "  with %s\n", approval.Legible(call.Extra))
		}
	}
}

func decideCommand(client *api.Client, verb, short, done string) *cobra.Command {
	return &cobra.Command{
		Use: verb + " ID...", Short: short, Args: cliutil.Args(1, math.MaxInt),
		RunE: func(cmd *cobra.Command, ids []string) (failures error) {
			decided := []approval.Call{}
			for _, id := range ids {
				var call approval.Call
				if err := client.Do(cmd.Context(), http.MethodPost, "/v1/approvals/"+url.PathEscape(id)+"/"+verb, nil, &call); err != nil {
					failures = errors.Join(failures, fmt.Errorf("%s: %w", id, err))
				} else {
					decided = append(decided, call)
				}
			}
			return errors.Join(failures, cliutil.Print(cmd, decided, func(w io.Writer) {
				for _, call := range decided {
					fmt.Fprintf(w, "%s %s.\n", done, describeCall(call))
				}
			}))
		},
	}
}
