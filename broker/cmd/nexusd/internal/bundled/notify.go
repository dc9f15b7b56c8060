package bundled

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/nexusd/nexusd/broker/cmd/nexusd/internal/routes"
	"github.com/nexusd/nexusd/broker/internal/cli"
	"github.com/nexusd/nexusd/internal/cliutil"
	"github.com/nexusd/nexusd/plugins/notify"
)

func notifyCommand() *cobra.Command {
	remove := cli.Command("remove RECEIVER", "Delete a receiver, and the notices that wait for it",
		cli.Call(routes.RemoveReceiver), func(c *cli.Context, r notify.Receiver) { c.Printf("Removed %s.\n", r.Name) })
	remove.Aliases = []string{"rm"}
	return cliutil.Group("notify", "Hear of waiting approvals, failures and other events", notifyAddCommand(), remove,
		cli.Command("list", "List the receivers, without their URLs", listReceivers, printReceivers),
		cli.Action("test RECEIVER", "Send a test notice, and wait for the answer", testReceiver))
}

func notifyAddCommand() *cobra.Command {
	var request notify.NewReceiver
	cmd := cli.Command("add NAME",
		"Add a webhook or an ntfy topic", func(c *cli.Context) (notify.AddedReceiver, error) {
			request.Name = c.Args[0]
			if (request.Webhook == "") == (request.Ntfy == "") {
				return notify.AddedReceiver{}, errors.New("give either --webhook URL or --ntfy URL")
			}
			if c.Cmd.Flags().Changed("event") && len(request.Events) == 0 {
				return notify.AddedReceiver{}, errors.New("--event is empty; leave it out to get all events")
			}
			for _, address := range []*string{&request.Webhook, &request.Ntfy} {
				if *address == "-" {
					var err error
					if *address, err = c.ReadSecret(); err != nil {
						return notify.AddedReceiver{}, err
					}
				}
			}
			return routes.AddReceiver.Send(c, c.Client, request)
		}, func(c *cli.Context, added notify.AddedReceiver) {
			c.Printf("Added %s, for %s.\n", added.Name, eventsOf(added.Receiver))
			if added.Secret != "" {
				c.Printf("Its signing secret is shown only now:\n\n  %s\n\n", added.Secret)
			}
			c.Printf("Try it with: nexusd notify test %s\n", added.Name)
		})
	cmd.Example = "  nexusd notify add phone --ntfy https://ntfy.sh/TOPIC --event approval.waiting --event 'node.*'\n" +
		"  nexusd notify add ops --webhook - < url.txt"
	cmd.Flags().StringVar(&request.Webhook, "webhook", "",
		"post signed JSON to this `URL`; - reads it from standard input")
	cmd.Flags().StringVar(&request.Ntfy, "ntfy", "", "publish to the ntfy topic at this `URL`; - as for --webhook")
	cmd.Flags().StringSliceVar(&request.Events, "event", nil,
		"send only this `type` of event, or a pattern such as 'node.*' (repeatable)")
	return cmd
}

func eventsOf(r notify.Receiver) string {
	if slices.Contains(r.Events, "*") {
		return "all events"
	}
	return strings.Join(r.Events, ", ")
}

func listReceivers(c *cli.Context) ([]notify.Receiver, error) {
	list, err := routes.ListReceivers.Call(c, c.Client)
	return list.Receivers, err
}

func printReceivers(c *cli.Context, receivers []notify.Receiver) {
	const ifEmpty = `There is no receiver yet. "nexusd notify add NAME --ntfy URL" or "--webhook URL" adds one.`
	header := []string{"NAME", "KIND", "HOST", "EVENTS", "DELIVERED", "WAITING", "DROPPED", "ERROR"}
	cli.PrintList(c, receivers, ifEmpty, header, func(r notify.Receiver) []string {
		return []string{
			r.Name, r.Kind, r.Host, eventsOf(r), optionalTime(r.DeliveredAt), cli.Positive(r.Waiting),
			cli.Positive(r.Dropped), r.Error,
		}
	})
}

func testReceiver(c *cli.Context) error {
	result, err := cli.Call(routes.TestReceiver)(c)
	if err != nil {
		return err
	}
	return printTest(c, result, result.OK, fmt.Sprintf("the test did not reach %s. %s", result.Name, result.Error),
		result.Name+" has taken the test notice.")
}
