package cli

import (
	"cmp"
	"context"
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/spf13/cobra"

	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/routing/approval"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
	"github.com/nexusd/nexusd/internal/cliutil"
	"github.com/nexusd/nexusd/internal/clock"
)

func approvalCommand() *cobra.Command {
	return cliutil.Group("approval", "Allow or deny the calls that need approval",
		Command("list", "Show the calls to decide on, with their exact arguments", listApprovals, printApprovals),
		eachCommand("allow ID...", "Let calls run or, if the client has left, the identical call once",
			api.AllowCall, printAllowed),
		eachCommand("deny ID...", "Fail calls without running them", api.DenyCall,
			func(c *Context, call approval.Call) { c.Printf("Denied %s.\n", describeCall(call)) }),
		Command("allow-tool ID", "Let a call run, and for an hour its credential's calls of that tool on that node",
			Call(api.AllowTool), func(c *Context, a approval.Allowance) {
				c.Printf("Allowed %s, with any arguments, until %s.\n\"nexusd approval revoke %s\" ends that.\n",
					describeAllowance(a), LocalTime(a.ExpiresAt), a.ID)
			}),
		Command("allowances", "Show what credentials may call without asking", listAllowances, printAllowances),
		eachCommand("revoke ID...", "End allowances", api.RevokeAllowance, func(c *Context, a approval.Allowance) {
			c.Printf("Ended the allowance of %s.\n", describeAllowance(a))
		}))
}

func listApprovals(c *Context) ([]approval.Call, error) {
	list, err := api.ListApprovals.Call(c, c.Client)
	return list.Approvals, err
}

// announceHeldCalls tells the user of their calls from the command line that a guard holds from now until stop. The
// command would otherwise seem to hang.
func announceHeldCalls(c *Context) (stop func()) {
	ctx, cancel := context.WithCancel(c)
	began, announced := time.Now(), map[string]bool{}
	var polling sync.WaitGroup
	polling.Go(func() {
		for clock.Sleep(ctx, time.Second) {
			list, _ := api.ListApprovals.Call(ctx, c.Client) // the command reports a broker that is away
			if len(list.Approvals) == 0 {
				continue
			}
			me, _ := api.WhoAmI.Call(ctx, c.Client)
			since := me.Now.Add(-time.Since(began)).Truncate(time.Millisecond) // the broker's clock may differ
			for _, call := range list.Approvals {
				if call.WhoID != me.ID || call.StartedAt.Before(since) || announced[call.ID] {
					continue
				}
				announced[call.ID] = true
				for _, demand := range call.Demands {
					fmt.Fprintln(c.Cmd.ErrOrStderr(), cliutil.OneLine(fmt.Sprintf(
						`The guard %s holds %s: %s To let it run, use "nexusd approval allow %s" in another shell.`,
						demand.Guard, call.Tool, demand.Reason, call.ID)))
				}
			}
		}
	})
	return func() {
		cancel()
		polling.Wait()
	}
}

func describeCall(call approval.Call) string {
	text := call.Tool
	if call.Server != "" {
		text += fmt.Sprintf(" of the server %q", call.Server)
	}
	text += fmt.Sprintf(" on %s, for %q (%s)", cmp.Or(call.Node, "the broker"), call.Who, call.WhoID)
	if call.UserID != "" && (call.UserID != authz.FirstUser || call.Withheld) {
		text += " of " + call.User
	}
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
		fate := "denied"
		if call.ClientLeft {
			fate = "its client has left; dropped"
		}
		arguments := approval.Legible(call.Arguments)
		if call.Withheld {
			arguments = "Only the call's own user sees its arguments."
		}
		c.Printf("%s  %s; %s in %v\n  %s\n", call.ID, describeCall(call), fate,
			time.Until(call.ExpiresAt).Round(time.Second), arguments)
		for _, demand := range call.Demands {
			c.Printf("  held by %s\n", cliutil.OneLine(strings.TrimSuffix(demand.Guard+": "+demand.Reason, ": ")))
		}
		if call.Extra != nil {
			c.Printf("  with %s\n", approval.Legible(call.Extra))
		}
	}
}

func printAllowed(c *Context, call approval.Call) {
	c.Printf("Allowed %s.\n", describeCall(call))
	if call.ClientLeft {
		c.Println("  Its client has left, so nothing ran. The identical call may run once within 15 minutes.")
	}
}

func listAllowances(c *Context) ([]approval.Allowance, error) {
	list, err := api.ListAllowances.Call(c, c.Client)
	return list.Allowances, err
}

func describeAllowance(a approval.Allowance) string {
	return describeCall(approval.Call{
		Who: a.Who, WhoID: a.WhoID, User: a.User, UserID: a.UserID, Tool: a.Tool, Node: a.Node, Server: a.Server,
	})
}

func printAllowances(c *Context, allowances []approval.Allowance) {
	header := []string{"ID", "WHO", "TOOL", "NODE", "SERVER", "ALLOWS", "USES", "UNTIL"}
	allowanceUsers.printList(c, allowances, "There is no allowance.", header, func(a approval.Allowance) []string {
		allows := "any call"
		if a.Once {
			allows = "one identical call"
		}
		return []string{a.ID, a.Who, a.Tool, a.Node, a.Server, allows, Positive(a.Uses), LocalTime(a.ExpiresAt)}
	})
}
