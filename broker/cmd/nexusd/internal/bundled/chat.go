package bundled

import (
	"errors"
	"fmt"
	"net/url"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/spf13/cobra"

	"github.com/nexusd/nexusd/broker/cmd/nexusd/internal/routes"
	"github.com/nexusd/nexusd/broker/internal/cli"
	"github.com/nexusd/nexusd/internal/cliutil"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/plugins/live"
)

func chatCommand() *cobra.Command {
	send := cli.Command("send THREAD [TEXT...]", "Send a message; without TEXT, what standard input holds",
		sendMessage, func(c *cli.Context, receipt live.Receipt) {
			c.Printf("Sent message %d. For the answer: nexusd chat read %s --follow\n", receipt.ID, receipt.Thread)
		})
	send.Example = "  nexusd chat send claude 'Are the tests green?'\n  nexusd chat send reviewers < plan.md"
	return cliutil.Group("chat", "Talk to your agents; a THREAD is an agent's name, a group's, AGENT+AGENT, or an id",
		send, chatReadCommand(),
		cli.Command("list", "List the threads, the latest activity first", listThreads, printThreads),
		cli.Command("group NAME AGENT AGENT...", "Make a thread in which you and these agents see each other",
			createGroup, func(c *cli.Context, t live.Thread) { c.Printf("Made the group %q (%s).\n", t.Name, t.ID) }),
		cli.Command("delete THREAD", "Delete a thread and its messages", cli.Call(routes.DeleteThread),
			func(c *cli.Context, t live.Thread) { c.Printf("Deleted %q (%s).\n", t.Name, t.ID) }),
	)
}

func createGroup(c *cli.Context) (live.Thread, error) {
	return routes.CreateGroup.Send(c, c.Client, live.NewGroup{Name: c.Args[0], Agents: c.Args[1:]})
}

func listThreads(c *cli.Context) ([]live.Thread, error) {
	list, err := routes.ListThreads.Call(c, c.Client)
	return list.Threads, err
}

func printThreads(c *cli.Context, threads []live.Thread) {
	const ifEmpty = `There is no thread yet. "nexusd chat send AGENT TEXT" begins one.`
	cli.PrintList(c, threads, ifEmpty, []string{"NAME", "ID", "UNREAD", "ACTIVE", "LAST"}, threadRow)
}

func threadRow(t live.Thread) []string {
	var last string
	if t.Last != nil {
		last = fmt.Sprintf("%s: %.50s", t.Last.From, t.Last.Text)
	}
	if t.Halted {
		last = "(halted until you write) " + last
	}
	return []string{t.Name, t.ID, strconv.Itoa(t.Unread), optionalTime(t.ActiveAt), last}
}

func sendMessage(c *cli.Context) (live.Receipt, error) {
	draft := live.Draft{Thread: c.Args[0], Text: strings.Join(c.Args[1:], " ")}
	if len(c.Args) == 1 {
		data, err := c.ReadInput()
		if err != nil {
			return live.Receipt{}, err
		}
		draft.Text = strings.TrimRight(strings.ReplaceAll(string(data), "\r\n", "\n"), "\n")
	}
	if !utf8.ValidString(draft.Text) {
		return live.Receipt{}, errors.New("a message must be text in UTF-8, of up to 256 KiB")
	}
	return routes.SendMessage.Send(c, c.Client, draft)
}

func chatReadCommand() *cobra.Command {
	var limit, before uint64
	var follow bool
	cmd := cli.Action("read THREAD",
		"Show a thread's latest messages, and mark them as read", func(c *cli.Context) error {
			query := url.Values{"limit": {fmt.Sprint(limit)}, "before": {fmt.Sprint(before)}}
			if follow {
				return followThread(c, query)
			}
			page, err := readMessages(c, query)
			if err != nil {
				return err
			}
			return c.Print(page.Messages, func() {
				if len(page.Messages) == 0 {
					c.Println("There is no message.")
				} else if page.More {
					c.Printf("(For earlier messages, add --before %d.)\n\n", page.Messages[0].ID)
				}
				for _, m := range page.Messages {
					printMessage(c, m)
				}
			})
		})
	cmd.Flags().Uint64Var(&limit, "limit", 20, "how many messages, up to 200")
	cmd.Flags().Uint64Var(&before, "before", 0, "show those before the message with this `id`")
	cmd.Flags().BoolVarP(&follow, "follow", "f", false, "go on to show new messages; with --json, one on each line")
	return cmd
}

// readMessages returns a page of the thread, and marks it as read.
func readMessages(c *cli.Context, query url.Values) (live.Page, error) {
	page, err := routes.ListMessages.WithQuery(query).Call(c, c.Client, c.Args...)
	if err == nil && len(page.Messages) > 0 {
		mark := routes.ReadMark{Through: int64(page.Messages[len(page.Messages)-1].ID)}
		_, err = routes.MarkRead.Send(c, c.Client, mark, c.Args...)
	}
	return page, err
}

func followThread(c *cli.Context, query url.Values) (err error) {
	var seen routes.ChatVersion
	var page live.Page
	for last := uint64(0); err == nil; query = (url.Values{"after": {fmt.Sprint(last)}}) {
		if len(page.Messages) == 0 {
			seen, err = routes.AwaitChatChange.WithQuery(url.Values{"version": {seen.Version}}).Call(c, c.Client)
		}
		if err == nil {
			page, err = readMessages(c, query)
		}
		for _, m := range page.Messages {
			last = m.ID
			if cliutil.WantsJSON(c.Cmd) {
				c.Printf("%s\n", mcp.Encode(m))
			} else {
				printMessage(c, m)
			}
		}
	}
	if c.Err() != nil {
		return nil
	}
	return err
}

// printMessage indents the text, so that none can pass for another's message.
func printMessage(c *cli.Context, m live.Message) {
	text := strings.NewReplacer("\r", "", "\n", "\n  ").Replace(cliutil.Printable(m.Text))
	c.Printf("%s, %s (%d)\n  %s\n", m.From, optionalTime(m.At), m.ID, text)
	for _, need := range m.Needs {
		name := "'" + strings.ReplaceAll(need.Name, "'", `'\''`) + "'"
		switch need.State {
		case live.KeyMissing:
			c.Printf("To lend that key: nexusd vault set --add-agent %s -- %s\n", m.From, name)
		case live.KeyWithheld:
			c.Printf("To lend that key: nexusd vault set --add-agent %s --keep-value -- %s\n", m.From, name)
		}
	}
	c.Println()
}
