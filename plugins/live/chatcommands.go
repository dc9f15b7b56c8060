package live

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"strconv"
	"strings"
	"unicode/utf8"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/nexusd/nexusd/plugins/live/internal/chat"
	"github.com/nexusd/nexusd/sdk"
)

type (
	threadArgs struct {
		Thread string `arg:"THREAD"`
	}
	groupArgs struct {
		Name   string   `arg:"NAME"`
		First  string   `arg:"AGENT"`
		Others []string `arg:"AGENT..."`
	}
)

func (h handlers) addChatCommands(p *sdk.Plugin, complete sdk.Completions) {
	p.AddCommandGroup("chat",
		"Talk to your agents; a THREAD is an agent's name, a group's, AGENT+AGENT, AGENT@PERSON, or an id")
	addCommand(p, sdk.Command{
		Name: "chat send", Summary: "Send a message; without TEXT, what standard input holds", Complete: complete,
		Example: "  nexusd chat send claude 'Are the tests green?'\n  nexusd chat send reviewers < plan.md",
	}, h.sendCommand)
	addCommand(p, sdk.Command{
		Name: "chat read", Summary: "Show a thread's latest messages, and mark them as read", Complete: complete,
	}, h.readCommand)
	addCommand(p, sdk.Command{
		Name: "chat list", Summary: "List the threads, the latest activity first", Aliases: []string{"ls"},
		ReadOnly: true,
	}, sdk.Show(func(ctx context.Context, _ none) ([]Thread, error) { return h.chat.Threads(ctx, chat.Owner()) },
		printThreads))
	addCommand(p, sdk.Command{
		Name: "chat group", Summary: "Make a thread in which you and these agents see each other", Complete: complete,
	}, sdk.Show(func(ctx context.Context, in groupArgs) (Thread, error) {
		return h.chat.CreateGroup(ctx, in.Name, append([]string{in.First}, in.Others...))
	}, func(t *sdk.Terminal, group Thread) { t.Printf("Made the group %q (%s).\n", group.Name, group.ID) }))
	addCommand(p, sdk.Command{Name: "chat delete", Summary: "Delete a thread and its messages", Complete: complete},
		sdk.Show(func(ctx context.Context, in threadArgs) (Thread, error) {
			return h.chat.DeleteThread(ctx, in.Thread)
		}, func(t *sdk.Terminal, thread Thread) { t.Printf("Deleted %q (%s).\n", thread.Name, thread.ID) }))
}

func printThreads(t *sdk.Terminal, threads []Thread) {
	if len(threads) == 0 {
		t.Println(`There is no thread yet. "nexusd chat send AGENT TEXT" begins one.`)
		return
	}
	rows := [][]string{{"NAME", "ID", "UNREAD", "ACTIVE", "LAST"}}
	for _, thread := range threads {
		var last string
		if thread.Last != nil {
			last = fmt.Sprintf("%s: %.50s", thread.Last.From, thread.Last.Text)
		}
		if thread.Halted {
			last = "(halted until you write) " + last
		}
		rows = append(rows, []string{
			thread.Name, thread.ID, strconv.Itoa(thread.Unread), t.Time(thread.ActiveAt), last,
		})
	}
	t.Table(rows)
}

type sendArgs struct {
	Thread string   `arg:"THREAD"`
	Text   []string `arg:"[TEXT...]"`
}

// maxInput is more than a message may have, so that what is truncated here is refused.
const maxInput = 1 << 20

func (h handlers) sendCommand(ctx context.Context, t *sdk.Terminal, in sendArgs) error {
	draft := Draft{Thread: in.Thread, Text: strings.Join(in.Text, " ")}
	if in.Text == nil {
		// Windows writes text with a byte order mark.
		data, err := io.ReadAll(transform.NewReader(io.LimitReader(t, maxInput), unicode.BOMOverride(transform.Nop)))
		if err != nil {
			return err
		}
		draft.Text = strings.TrimRight(strings.ReplaceAll(string(data), "\r\n", "\n"), "\n")
	}
	if !utf8.ValidString(draft.Text) {
		return errors.New("a message must be text in UTF-8, of up to 256 KiB")
	}
	receipt, err := h.chat.Send(ctx, chat.Owner(), draft)
	if err != nil {
		return err
	}
	return t.Print(receipt, func() {
		t.Printf("Sent message %d. For the answer: nexusd chat read %s --follow\n", receipt.ID, receipt.Thread)
	})
}

type readArgs struct {
	Thread string `arg:"THREAD"`
	Limit  uint64 `flag:"limit" default:"20" help:"how many messages, up to 200"`
	Before uint64 `flag:"before" value:"id" help:"show those before the message with this id"`
	Follow bool   `flag:"follow,f" help:"go on to show new messages; with --json, one on each line"`
}

func (h handlers) readCommand(ctx context.Context, t *sdk.Terminal, in readArgs) error {
	span := chat.Span{Before: in.Before, Limit: int(min(in.Limit, math.MaxInt32))}
	if in.Follow {
		return h.follow(ctx, t, in.Thread, span)
	}
	page, err := h.readPage(ctx, in.Thread, span)
	if err != nil {
		return err
	}
	return t.Print(page.Messages, func() {
		if len(page.Messages) == 0 {
			t.Println("There is no message.")
		} else if page.More {
			t.Printf("(For earlier messages, add --before %d.)\n\n", page.Messages[0].ID)
		}
		for _, m := range page.Messages {
			printMessage(t, m)
		}
	})
}

// readPage returns a page of the thread, and marks it as read.
func (h handlers) readPage(ctx context.Context, thread string, span chat.Span) (Page, error) {
	page, err := h.chat.History(ctx, chat.Owner(), thread, span)
	if err == nil && len(page.Messages) > 0 {
		_, err = h.chat.MarkRead(ctx, thread, page.Messages[len(page.Messages)-1].ID)
	}
	return page, err
}

func (h handlers) follow(ctx context.Context, t *sdk.Terminal, thread string, span chat.Span) (err error) {
	t.UntilInterrupted()
	var version string
	var page Page
	for last := uint64(0); !h.chat.Stopping(); span = (chat.Span{After: &last}) {
		if len(page.Messages) == 0 {
			if version, err = h.chat.AwaitChange(ctx, version, defaultWait); err != nil {
				return err
			}
		}
		if page, err = h.readPage(ctx, thread, span); err != nil {
			return err
		}
		for _, m := range page.Messages {
			last = m.ID
			if err := t.PrintItem(m, func() { printMessage(t, m) }); err != nil {
				return err
			}
		}
	}
	return errors.New("the broker or its plugin live is stopping; run the command again once it is back")
}

// printMessage indents the text, so that none can pass for another's message.
func printMessage(t *sdk.Terminal, m Message) {
	text := strings.NewReplacer("\r", "", "\n", "\n  ").Replace(m.Text)
	t.Printf("%s, %s (%d)\n  %s\n", m.From, t.Time(m.At), m.ID, text)
	for _, need := range m.Needs {
		name := "'" + strings.ReplaceAll(need.Name, "'", `'\''`) + "'"
		switch need.State {
		case chat.Missing:
			t.Printf("To lend that key: nexusd vault set --add-agent %s -- %s\n", m.From, name)
		case chat.Withheld:
			t.Printf("To lend that key: nexusd vault set --add-agent %s --keep-value -- %s\n", m.From, name)
		}
	}
	t.Println()
}
