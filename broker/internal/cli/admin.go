package cli

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"strings"
	"time"

	"github.com/mattn/go-isatty"
	"github.com/spf13/cobra"

	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/broker/internal/core/owner"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
	"github.com/nexusd/nexusd/internal/cliutil"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/sysdir"
)

func adminCommand(client *api.Client) *cobra.Command {
	return group("admin", "Set up or recover the owner's account, and end its sign-ins",
		resetCommand(client, "init", "Print a link on which to choose the owner's password", false),
		resetCommand(client, "recover",
			"Print a link that replaces the password, the second factor and all sign-ins", true),
		signInsCommand(client), signOutCommand(client))
}

func resetCommand(client *api.Client, name, short string, replace bool) *cobra.Command {
	var fromStdin bool
	cmd := &cobra.Command{
		Use: name + " [USER]", Short: short, Args: cliutil.Args(0, 1),
		RunE: func(cmd *cobra.Command, args []string) (err error) {
			reset := owner.Reset{User: strings.Join(args, ""), Recover: replace}
			if fromStdin {
				if reset.Password, err = readPassword(cmd.InOrStdin()); err != nil {
					return err
				}
			}
			if err := sysdir.Of("nexusd").DropPrivileges(client.DataDir); err != nil {
				return err
			}
			var link owner.Link
			if err = client.Do(cmd.Context(), http.MethodPut, "/v1/owner", reset, &link); errors.Is(err, api.ErrNoBroker) {
				link, err = broker.ResetOwner(cmd.Context(), client.DataDir, reset)
			}
			if err != nil {
				return err
			}
			return cliutil.Print(cmd, link, func(w io.Writer) {
				if fromStdin {
					fmt.Fprintln(w, "The owner's password is set.")
				} else {
					printSetUpLink(w, "With the broker running, open this link, and choose a password:", link)
				}
			})
		},
	}
	cmd.Flags().BoolVar(&fromStdin, "password-stdin", false,
		"set the password that standard input holds, in place of a link")
	return cmd
}

func readPassword(in io.Reader) (string, error) {
	text, err := ReadText(io.LimitReader(in, 64<<10))
	password := strings.Trim(string(text), "\r\n")
	if err == nil && (password == "" || strings.ContainsAny(password, "\r\n\x00")) {
		err = errors.New("--password-stdin takes one line of text, which is the password")
	}
	return password, err
}

func printSetUpLink(w io.Writer, lead string, link owner.Link) {
	fmt.Fprintf(w,
		"%s\n\n  %s\n\nIt works once, until %s.\n", lead, link.URL, link.ExpiresAt.Local().Format(time.DateTime))
}

// announceSetUpLink writes JSON where the log does, since many collect both streams as one.
func announceSetUpLink(link owner.Link) {
	const lead = "This broker has no owner yet. Open this link, and choose a password:"
	if isatty.IsTerminal(os.Stdout.Fd()) {
		printSetUpLink(os.Stdout, lead, link)
	} else {
		fmt.Printf("%s\n",
			mcp.Encode(map[string]any{"message": lead, "setup_url": link.URL, "expires_at": link.ExpiresAt}))
	}
}

func signInsCommand(client *api.Client) *cobra.Command {
	return &cobra.Command{
		Use: "sign-ins", Short: "List the browsers that are signed in", Args: cliutil.Args(0, 0),
		RunE: func(cmd *cobra.Command, _ []string) error {
			var account owner.Summary
			if err := client.Do(cmd.Context(), http.MethodGet, "/v1/owner", nil, &account); err != nil {
				return err
			}
			return cliutil.Print(cmd, account.SignIns, func(w io.Writer) {
				rows := [][]string{{"ID", "SINCE", "LAST SEEN", "ADDRESS", "BROWSER"}}
				for _, s := range account.SignIns {
					rows = append(rows, []string{
						s.ID, s.CreatedAt.Local().Format(time.DateTime), s.LastSeen.Local().Format(time.DateTime),
						s.Address, s.UserAgent,
					})
				}
				if len(rows) == 1 {
					rows = [][]string{{"No browser is signed in."}}
				}
				Table(w, rows)
			})
		},
	}
}

func signOutCommand(client *api.Client) *cobra.Command {
	return &cobra.Command{
		Use: "sign-out ID", Short: "End one sign-in", Args: cliutil.Args(1, 1),
		RunE: func(cmd *cobra.Command, args []string) error {
			var account owner.Summary
			if err := client.Do(cmd.Context(), http.MethodDelete, "/v1/owner/sign-ins/"+url.PathEscape(args[0]), nil, &account); err != nil {
				return err
			}
			return cliutil.Print(cmd, account.SignIns, func(w io.Writer) {
				fmt.Fprintln(w, "That browser is signed out.")
			})
		},
	}
}
