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
	signIns := Command("sign-ins", "List the sign-ins", listSignIns, printSignIns)
	signOut := Command("sign-out ID", "End one sign-in", func(c *Context) ([]user.SignInInfo, error) {
		account, err := api.EndSignIn.Call(c, c.Client, c.Args...)
		return account.SignIns, err
	}, func(c *Context, _ []user.SignInInfo) { c.Println("That sign-in is ended.") })
	return cliutil.Group("admin", "Set up the first account, recover an account, and end sign-ins", signIns, signOut,
		resetCommand("init", "Print a link on which to choose the first admin's password"),
		resetCommand("recover", "Print a link that replaces a password, its second factor and its sign-ins"))
}

// listedSignIn names its user if the list is of several.
type listedSignIn struct {
	user.SignInInfo
	User string `json:"user,omitempty"`
}

func listSignIns(c *Context) ([]listedSignIn, error) {
	users, err := listUsers(c)
	return signInsOf(users), err
}

func signInsOf(users []user.Info) []listedSignIn {
	listed := []listedSignIn{}
	for _, u := range users {
		if len(users) == 1 {
			u.Name = ""
		}
		for _, s := range u.SignIns {
			listed = append(listed, listedSignIn{s, u.Name})
		}
	}
	return listed
}

func printSignIns(c *Context, signIns []listedSignIn) {
	header := []string{"USER", "ID", "SINCE", "LAST SEEN", "ADDRESS", "BROWSER"}
	from := 1
	if len(signIns) > 0 && signIns[0].User != "" {
		from = 0
	}
	PrintList(c, signIns, "Nobody is signed in.", header[from:], func(s listedSignIn) []string {
		return []string{s.User, s.ID, LocalTime(s.CreatedAt), LocalTime(s.LastSeen), s.Address, s.UserAgent}[from:]
	})
}

func resetCommand(name, short string) *cobra.Command {
	var fromStdin bool
	var account string
	var database broker.Cluster
	cmd := Command(name+" [USER]", short, func(c *Context) (link user.Link, err error) {
		reset := user.Reset{User: strings.Join(c.Args, ""), Account: account, Recover: name == "recover"}
		// An unset shell variable must not reset the first admin.
		if c.Cmd.Flags().Changed("user") && (account == "" || len(c.Args) > 0) {
			return link, errors.New("--user takes the name of one user, in place of the argument")
		}
		if fromStdin {
			if reset.Password, err = readPassword(c.Cmd.InOrStdin()); err != nil {
				return link, err
			}
		}
		if err := sysdir.Of("nexusd").DropPrivileges(c.Client.DataDir); err != nil {
			return link, err
		}
		link, err = unlessDatabase(c, database, func() (user.Link, error) {
			return api.ResetOwner.Send(c, c.Client, reset)
		})
		if errors.Is(err, api.ErrNoBroker) {
			return broker.ResetOwner(c, broker.Place{DataDir: c.Client.DataDir, Cluster: database}, reset)
		}
		return link, err
	}, func(c *Context, link user.Link) {
		if fromStdin {
			c.Printf("The password of %q is set.\n", link.User)
		} else {
			printSetUpLink(c, fmt.Sprintf("With the broker running, open this link, and choose a password for %q:",
				link.User), link)
		}
	})
	cmd.Flags().BoolVar(&fromStdin, "password-stdin", false,
		"set the password that standard input holds, in place of a link")
	databaseFlags(cmd.Flags(), &database, "that has the account")
	if name == "recover" {
		cmd.Flags().StringVar(&account, "user", "",
			"the `user` to recover, by id or name; the default is the first admin")
	}
	return hostOnly(cmd)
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
