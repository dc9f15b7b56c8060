package notify

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/nexusd/nexusd/sdk"
)

type receiverArgs struct {
	Receiver string `arg:"RECEIVER"`
}

func (s *service) addCommands(p *sdk.Plugin) {
	complete := sdk.Completions{"RECEIVER": s.receiverNames, "--event": s.eventNames}
	p.AddCommandGroup("notify", "Hear of waiting approvals, failures and other events")
	sdk.AddCommand(p, sdk.Command{
		Name: "notify add", Summary: "Add a webhook or an ntfy topic", Complete: complete,
		Example: "  nexusd notify add phone --ntfy https://ntfy.sh/TOPIC --event approval.waiting --event 'node.*'\n" +
			"  nexusd notify add ops --webhook - < url.txt",
	}, s.addCommand)
	sdk.AddCommand(p, sdk.Command{
		Name: "notify remove", Summary: "Delete a receiver, and the notices that wait for it", Aliases: []string{"rm"},
		Complete: complete,
	}, sdk.Show(func(ctx context.Context, in receiverArgs) (Receiver, error) { return s.remove(ctx, in.Receiver) },
		func(t *sdk.Terminal, r Receiver) { t.Printf("Removed %s.\n", r.Name) }))
	sdk.AddCommand(p, sdk.Command{
		Name: "notify list", Summary: "List the receivers, without their URLs", Aliases: []string{"ls"}, ReadOnly: true,
	}, sdk.Show(func(ctx context.Context, _ sdk.None) ([]Receiver, error) {
		list, err := s.list(ctx)
		return list.Receivers, err
	}, printReceivers))
	sdk.AddCommand(p, sdk.Command{
		Name: "notify test", Summary: "Send a test notice, and wait for the answer", Complete: complete,
	}, s.testCommand)
}

func (s *service) receiverNames(ctx context.Context) (names []string, err error) {
	list, err := s.list(ctx)
	for _, r := range list.Receivers {
		names = append(names, sdk.NameOrID(r.Name, r.ID))
	}
	return names, err
}

func (s *service) eventNames(ctx context.Context) (names []string, err error) {
	list, err := s.list(ctx)
	for _, eventType := range list.EventTypes {
		names = append(names, eventType.Name)
	}
	return names, err
}

type addArgs struct {
	Name    string   `arg:"NAME"`
	Webhook string   `flag:"webhook" value:"URL" help:"post signed JSON to this URL; - reads it from standard input"`
	Ntfy    string   `flag:"ntfy" value:"URL" help:"publish to the ntfy topic at this URL; - as for --webhook"`
	Events  []string `flag:"event" value:"type" help:"send only this type of event, or a pattern such as 'node.*' (repeatable)"`
}

func (s *service) addCommand(ctx context.Context, t *sdk.Terminal, in addArgs) (err error) {
	if (in.Webhook == "") == (in.Ntfy == "") {
		return errors.New("give either --webhook URL or --ntfy URL")
	}
	if in.Events != nil && len(in.Events) == 0 {
		return errors.New("--event is empty; leave it out to get all events")
	}
	for _, address := range []*string{&in.Webhook, &in.Ntfy} {
		if *address == "-" {
			if *address, err = t.ReadSecret("Value"); err != nil {
				return err
			}
		}
	}
	added, err := s.add(ctx, NewReceiver(in))
	if err != nil {
		return err
	}
	return t.Print(added, func() {
		t.Printf("Added %s, for %s.\n", added.Name, eventsOf(added.Receiver))
		if added.Secret != "" {
			t.Printf("Its signing secret is shown only now:\n\n  %s\n\n", added.Secret)
		}
		t.Printf("Try it with: nexusd notify test %s\n", added.Name)
	})
}

func eventsOf(r Receiver) string {
	if slices.Contains(r.Events, "*") {
		return "all events"
	}
	return strings.Join(r.Events, ", ")
}

func printReceivers(t *sdk.Terminal, receivers []Receiver) {
	if len(receivers) == 0 {
		t.Println(`There is no receiver yet. "nexusd notify add NAME --ntfy URL" or "--webhook URL" adds one.`)
		return
	}
	count := func(n int) string {
		if n == 0 {
			return ""
		}
		return strconv.Itoa(n)
	}
	rows := [][]string{{"NAME", "KIND", "HOST", "EVENTS", "DELIVERED", "WAITING", "DROPPED", "ERROR"}}
	for _, r := range receivers {
		if r.Paused {
			r.Error = "Paused: whoever added it is no longer an enabled admin."
		}
		rows = append(rows, []string{
			r.Name, r.Kind, r.Host, eventsOf(r), t.Time(r.DeliveredAt), count(r.Waiting), count(r.Dropped), r.Error,
		})
	}
	t.Table(rows)
}

func (s *service) testCommand(ctx context.Context, t *sdk.Terminal, in receiverArgs) error {
	result, err := s.test(ctx, in.Receiver)
	if err != nil {
		return err
	}
	if !result.OK {
		failure := fmt.Errorf("the test did not reach %s. %s", result.Name, result.Error)
		return cmp.Or(t.Print(result, func() {}), failure)
	}
	return t.Print(result, func() { t.Println(result.Name + " has taken the test notice.") })
}
