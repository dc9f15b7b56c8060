package cli

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/nexusd/nexusd/broker/internal/routing/approval"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
	"github.com/nexusd/nexusd/internal/cliutil"
)

func approvalCommand() *cobra.Command {
	return cliutil.Group("approval", "Allow or deny the destructive calls of credentials that need approval",
		Command("list", "Show the calls that wait, with their exact arguments", listApprovals, printApprovals),
		decideCommand("allow ID...", "Let calls run", api.AllowCall, "Allowed"),
		decideCommand("deny ID...", "Fail calls without running them", api.DenyCall, "Denied"))
}

func listApprovals(c *Context) ([]approval.Call, error) {
	list, err := api.ListApprovals.Call(c, c.Client)
	return list.Approvals, err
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
	return cliutil.OneLine(text)
}

func printApprovals(c *Context, calls []approval.Call) {
	if len(calls) == 0 {
		c.Println("No call is waiting.")
	}
	for _, call := range calls {
		c.Printf("%s  %s; denied in %v\n  %s\n", call.ID, describeCall(call),
			time.Until(call.ExpiresAt).Round(time.Second), approval.Legible(call.Arguments))
		if call.Extra != nil {
			c.Printf("  with %s\n", approval.Legible(call.Extra))
		}
	}
}

func decideCommand(use, short string, route api.Route[api.None, approval.Call], done string) *cobra.Command {
	return Action(use, short, func(c *Context) (failures error) {
		decided := []approval.Call{}
		for _, id := range c.Args {
			if call, err := route.Call(c, c.Client, id); err != nil {
				failures = errors.Join(failures, fmt.Errorf("%s: %w", id, err))
			} else {
				decided = append(decided, call)
			}
		}
		return errors.Join(failures, c.Print(decided, func() {
			for _, call := range decided {
				c.Printf("%s %s.\n", done, describeCall(call))
			}
		}))
	})
}
