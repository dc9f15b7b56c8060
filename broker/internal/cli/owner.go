package cli

import (
	"errors"
	"fmt"
	"io"
	"os"
	"strings"

	"github.com/mattn/go-isatty"
	"github.com/spf13/cobra"

	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/broker/internal/core/user"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
	"github.com/nexusd/nexusd/internal/cliutil"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/sysdir"
)

func adminCommand() *cobra.Command {
	signIns := Command("sign-ins", "List the browsers that are signed in", signInsFrom(api.GetOwner), printSignIns)
	signOut := Command("sign-out ID", "End one sign-in", signInsFrom(api.EndSignIn),
		func(c *Context, _ []user.SignInInfo) { c.Println("That browser is signed out.") })
	return cliutil.Group("admin", "Set up or recover the owner's account, and end its sign-ins", signIns, signOut,
		resetCommand("init", "Print a link on which to choose the owner's password"),
		resetCommand("recover", "Print a link that replaces the password, the second factor and all sign-ins"))
}

func signInsFrom(route api.Route[api.None, user.Summary]) Fetch[[]user.SignInInfo] {
	return func(c *Context) ([]user.SignInInfo, error) {
		account, err := route.Call(c, c.Client, c.Args...)
		return account.SignIns, err
	}
}

func printSignIns(c *Context, signIns []user.SignInInfo) {
	header := []string{"ID", "SINCE", "LAST SEEN", "ADDRESS", "BROWSER"}
	PrintList(c, signIns, "No browser is signed in.", header, func(s user.SignInInfo) []string {
		return []string{s.ID, LocalTime(s.CreatedAt), LocalTime(s.LastSeen), s.Address, s.UserAgent}
	})
}

func resetCommand(name, short string) *cobra.Command {
	var fromStdin bool
	cmd := Command(name+" [USER]", short, func(c *Context) (link user.Link, err error) {
		reset := user.Reset{User: strings.Join(c.Args, ""), Recover: name == "recover"}
		if fromStdin {
			if reset.Password, err = readPassword(c.Cmd.InOrStdin()); err != nil {
				return link, err
			}
		}
		if err := sysdir.Of("nexusd").DropPrivileges(c.Client.DataDir); err != nil {
			return link, err
		}
		link, err = api.ResetOwner.Send(c, c.Client, reset)
		if errors.Is(err, api.ErrNoBroker) {
			return broker.ResetOwner(c, c.Client.DataDir, reset)
		}
		return link, err
	}, func(c *Context, link user.Link) {
		if fromStdin {
			c.Println("The owner's password is set.")
		} else {
			printSetUpLink(c, "With the broker running, open this link, and choose a password:", link)
		}
	})
	cmd.Flags().BoolVar(&fromStdin, "password-stdin", false,
		"set the password that standard input holds, in place of a link")
	return cmd
}

func readPassword(in io.Reader) (string, error) {
	text, err := readText(io.LimitReader(in, 64<<10))
	password := strings.Trim(string(text), "\r\n")
	if err == nil && (password == "" || strings.ContainsAny(password, "\r\n\x00")) {
		err = errors.New("--password-stdin takes one line of text, which is the password")
	}
	return password, err
}

func printSetUpLink(w io.Writer, lead string, link user.Link) {
	fmt.Fprintf(w, "%s\n\n  %s\n\nIt works once, until %s.\n", lead, link.URL, LocalTime(link.ExpiresAt))
}

// announceSetUpLink writes JSON where the log does, since many collect both streams as one.
func announceSetUpLink(link user.Link) {
	const lead = "This broker has no owner yet. Open this link, and choose a password:"
	if isatty.IsTerminal(os.Stdout.Fd()) {
		printSetUpLink(os.Stdout, lead, link)
	} else {
		fmt.Printf("%s\n",
			mcp.Encode(map[string]any{"message": lead, "setup_url": link.URL, "expires_at": link.ExpiresAt}))
	}
}
