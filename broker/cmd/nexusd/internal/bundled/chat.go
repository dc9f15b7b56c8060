package bundled

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/spf13/cobra"

	"github.com/nexusd/nexusd/broker/internal/cli"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
	"github.com/nexusd/nexusd/internal/cliutil"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/plugins/live"
)

func chatCommand(client *api.Client) *cobra.Command {
	newGroup := &cobra.Command{
		Use: "group NAME AGENT AGENT...", Short: "Make a thread in which you and these agents see each other",
		Args: cliutil.Args(3, math.MaxInt),
		RunE: func(cmd *cobra.Command, args []string) error {
			return askAndPrint(cmd, client, http.MethodPost, live.ThreadsPath,
				live.NewGroup{Name: args[0], Agents: args[1:]}, func(w io.Writer, t live.Thread) {
					fmt.Fprintf(w, "Made the group %q (%s).\n", t.Name, t.ID)
				})
		},
	}
	remove := &cobra.Command{
		Use: "delete THREAD", Short: "Delete a thread and its messages", Args: cliutil.Args(1, 1),
		RunE: func(cmd *cobra.Command, args []string) error {
			return askAndPrint(cmd, client, http.MethodDelete, threadPath(args[0]),
				nil, func(w io.Writer, t live.Thread) {
					fmt.Fprintf(w, "Deleted %q (%s).\n", t.Name, t.ID)
				})
		},
	}
	list := listCommand(client, "List the threads, the latest activity first", live.ThreadsPath, "threads",
		`There is no thread yet. "nexusd chat send AGENT TEXT" begins one.`,
		[]string{"NAME", "ID", "UNREAD", "ACTIVE", "LAST"}, threadRow)
	return cliutil.Group("chat", "Talk to your agents; a THREAD is an agent's name, a group's, AGENT+AGENT, or an id",
		list, chatSendCommand(client), chatReadCommand(client), newGroup, remove)
}

func threadPath(thread string) string { return live.ThreadsPath + "/" + url.PathEscape(thread) }

func threadRow(t live.Thread) []string {
	var last string
	if t.Last != nil {
		last = fmt.Sprintf("%s: %.50s", t.Last.From, t.Last.Text)
	}
	if t.Halted {
		last = "(halted until you write) " + last
	}
	return []string{t.Name, t.ID, strconv.Itoa(t.Unread), localTime(t.ActiveAt), last}
}

func chatSendCommand(client *api.Client) *cobra.Command {
	return &cobra.Command{
		Use: "send THREAD [TEXT...]", Short: "Send a message; without TEXT, what standard input holds",
		Args:    cliutil.Args(1, math.MaxInt),
		Example: "  nexusd chat send claude 'Are the tests green?'\n  nexusd chat send reviewers < plan.md",
		RunE: func(cmd *cobra.Command, args []string) error {
			draft := live.Draft{Thread: args[0], Text: strings.Join(args[1:], " ")}
			if len(args) == 1 {
				data, err := cli.ReadText(io.LimitReader(cmd.InOrStdin(), cli.MaxValueInput))
				if err != nil {
					return err
				}
				draft.Text = strings.TrimRight(strings.ReplaceAll(string(data), "\r\n", "\n"), "\n")
			}
			if !utf8.ValidString(draft.Text) {
				return errors.New("a message must be text in UTF-8, of up to 256 KiB")
			}
			return askAndPrint(cmd, client, http.MethodPost, live.MessagesPath,
				draft, func(w io.Writer, receipt live.Receipt) {
					fmt.Fprintf(w,
						"Sent message %d. For the answer: nexusd chat read %s --follow\n", receipt.ID, receipt.Thread)
				})
		},
	}
}

func chatReadCommand(client *api.Client) *cobra.Command {
	var limit, before uint64
	var follow bool
	cmd := &cobra.Command{
		Use: "read THREAD", Short: "Show a thread's latest messages, and mark them as read", Args: cliutil.Args(1, 1),
		RunE: func(cmd *cobra.Command, args []string) error {
			r := chatReader{client, threadPath(args[0])}
			query := fmt.Sprintf("limit=%d&before=%d", limit, before)
			if follow {
				return r.follow(cmd, query)
			}
			page, err := r.read(cmd.Context(), query)
			if err != nil {
				return err
			}
			return cliutil.Print(cmd, page.Messages, func(w io.Writer) {
				if len(page.Messages) == 0 {
					fmt.Fprintln(w, "There is no message.")
				} else if page.More {
					fmt.Fprintf(w, "(For earlier messages, add --before %d.)\n\n", page.Messages[0].ID)
				}
				for _, m := range page.Messages {
					printMessage(w, m)
				}
			})
		},
	}
	cmd.Flags().Uint64Var(&limit, "limit", 20, "how many messages, up to 200")
	cmd.Flags().Uint64Var(&before, "before", 0, "show those before the message with this `id`")
	cmd.Flags().BoolVarP(&follow, "follow", "f", false, "go on to show new messages; with --json, one on each line")
	return cmd
}

type chatReader struct {
	client *api.Client
	path   string
}

func (r chatReader) read(ctx context.Context, query string) (page live.Page, err error) {
	if err := r.client.Do(ctx, http.MethodGet, r.path+"/messages?"+query, nil, &page); err != nil || len(page.Messages) == 0 {
		return page, err
	}
	return page, r.client.Do(ctx, http.MethodPost, r.path+"/read",
		map[string]uint64{"through": page.Messages[len(page.Messages)-1].ID}, new(live.Thread))
}

func (r chatReader) follow(cmd *cobra.Command, query string) (err error) {
	ctx := cmd.Context()
	asJSON, _ := cmd.Flags().GetBool("json")
	var seen struct{ Version string }
	var page live.Page
	for last := uint64(0); err == nil; query = fmt.Sprint("after=", last) {
		if len(page.Messages) == 0 {
			err = r.client.Do(ctx, http.MethodGet, live.ChangesPath+"?version="+url.QueryEscape(seen.Version), nil,
				&seen)
		}
		if err == nil {
			page, err = r.read(ctx, query)
		}
		for _, m := range page.Messages {
			last = m.ID
			if asJSON {
				fmt.Fprintf(cmd.OutOrStdout(), "%s\n", mcp.Encode(m))
			} else {
				printMessage(cmd.OutOrStdout(), m)
			}
		}
	}
	if ctx.Err() != nil {
		return nil
	}
	return err
}

// printMessage indents the text, so that none can pass for another's message.
func printMessage(w io.Writer, m live.Message) {
	text := strings.NewReplacer("\r", "", "\n", "\n  ").Replace(cliutil.Printable(m.Text))
	fmt.Fprintf(w, "%s, %s (%d)\n  %s\n", m.From, localTime(m.At), m.ID, text)
	for _, need := range m.Needs {
		name := "'" + strings.ReplaceAll(need.Name, "'", `'\''`) + "'"
		switch need.State {
		case live.KeyMissing:
			fmt.Fprintf(w, "To lend that key: nexusd vault set --add-agent %s -- %s\n", m.From, name)
		case live.KeyWithheld:
			fmt.Fprintf(w, "To lend that key: nexusd vault set --add-agent %s --keep-value -- %s\n", m.From, name)
		}
	}
	fmt.Fprintln(w)
}
