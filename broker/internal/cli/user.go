package cli

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/core/user"
	"github.com/nexusd/nexusd/broker/internal/service/admin"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
	"github.com/nexusd/nexusd/internal/cliutil"
)

func userCommand() *cobra.Command {
	setDisabled := func(disabled bool) Fetch[user.Info] {
		return func(c *Context) (user.Info, error) {
			return api.EditUser.Send(c, c.Client, admin.UserChange{Disabled: &disabled}, c.Args[0])
		}
	}
	say := func(format string) func(*Context, user.Info) {
		return func(c *Context, u user.Info) { c.Printf(format+"\n", u.Name, u.ID) }
	}
	return cliutil.Group("user", "Invite people, and set their roles and what they reach",
		userInviteCommand(), credentialsCommand("List the users", listUsers, printUsers),
		withNodes("show USER", "Show what a user reaches, and their sign-ins", Call(api.GetUser), showUser),
		userEditCommand(),
		Command("disable USER", "Sign a user out, and stop their credentials until they are enabled", setDisabled(true),
			say(`Disabled %q (%s). Nothing is deleted, and "nexusd user enable" undoes this.`)),
		Command("enable USER", "Let a disabled user and their credentials in again", setDisabled(false),
			func(c *Context, u user.Info) {
				say("Enabled %q (%s).")(c, u)
				if u.Status == user.Suspended {
					c.Println("They stay suspended until the single sign-on provider confirms them.")
				}
			}),
		Command("remove USER", "Delete a user for good, with their credentials, personal nodes and private data",
			Call(api.RemoveUser), say("Removed %q (%s), with their credentials, personal nodes and private data.")))
}

// withNodes is a Command whose text names nodes.
func withNodes[T any](use, short string, fetch Fetch[T], text func(*Context, T, []fleet.Info)) *cobra.Command {
	return Command(use, short, fetch, func(c *Context, answer T) {
		nodes, _ := listNodes(c) // ids will do: the answer may hold a link that is shown only now
		text(c, answer, nodes)
	})
}

const reachHelp = `An admin manages everything, and an auditor only reads the state and the audit log. A member reaches
their own nodes and private data, and besides only what the flags give: shared nodes with --node or --all-nodes, and
shared plugins with --permission.`

const userEditHelp = `Only what you give changes. --node, --tool and --rate replace their lists; --permission adds and
--without removes. To lift a limit: --all-tools, --no-rates, --read-only=false or --approve=false.`

func userInviteCommand() *cobra.Command {
	var flags userFlags
	const short = "Print a link on which a person joins; for one who has not joined yet, replace it"
	cmd := withNodes("invite NAME", short, func(c *Context) (admin.Invitation, error) {
		change, err := flags.change(c.Cmd)
		if err != nil {
			return admin.Invitation{}, err
		}
		return api.InviteUser.Send(c, c.Client,
			admin.InviteRequest{Name: c.Args[0], Role: change.Role, ReachChange: change.ReachChange})
	}, func(c *Context, invited admin.Invitation, nodes []fleet.Info) {
		printSetUpLink(c, fmt.Sprintf("Invited %q. Send them this link, which is shown only now:", invited.Name),
			user.Link{URL: invited.URL, ExpiresAt: invited.ExpiresAt})
		c.Println()
		printUser(c, invited.Info, nodes)
	})
	cmd.Long = short + ".\n\n" + reachHelp
	cmd.Example = "  nexusd user invite ada --role member\n" +
		"  nexusd user invite bob --role member --node tag:lab --read-only --permission recall.read"
	flags.add(cmd)
	return cmd
}

func userEditCommand() *cobra.Command {
	var flags userFlags
	const short = "Rename a user, or change their role or what they reach, at once"
	cmd := withNodes("edit USER", short, func(c *Context) (user.Info, error) {
		change, err := flags.change(c.Cmd)
		if err == nil && change.IsZero() {
			err = errNoFlag(c.Cmd)
		}
		if err != nil {
			return user.Info{}, err
		}
		return api.EditUser.Send(c, c.Client, change, c.Args[0])
	}, printUser)
	cmd.Long = short + ".\n\n" + reachHelp + "\n\n" + userEditHelp
	cmd.Example = "  nexusd user edit ada --node nas --permission recall.write\n  nexusd user edit ada --no-nodes"
	flags.add(cmd)
	cmd.Flags().StringVar(&flags.name, "name", "", "the user's new `name`")
	return cmd
}

// userFlags are those of the commands that invite or edit a user.
type userFlags struct {
	scopeFlags
	name, role string
	noNodes    bool
}

func (f *userFlags) add(cmd *cobra.Command) {
	f.addForEdit(cmd)
	flags := cmd.Flags()
	flags.StringVar(&f.role, "role", "", "the `role`: admin, member (a new user's) or auditor")
	flags.BoolVar(&f.noNodes, "no-nodes", false, "leave them only their own nodes")
	flags.Lookup("node").Usage = "let them reach this shared `node`: an id, a name or tag:NAME (repeatable)"
	flags.Lookup("all-nodes").Usage = "let them reach every shared node"
	flags.Lookup("without").Usage = "take a `permission` away (repeatable)"
	flags.Lookup("list").Usage = "the `kind` of tool list: compact for all their clients, or full to leave it to them"
	flags.Lookup("expires").Hidden = true // the broker says why it is refused
	cmd.MarkFlagsMutuallyExclusive("node", "all-nodes", "no-nodes")
}

func (f *userFlags) change(cmd *cobra.Command) (change admin.UserChange, err error) {
	if cmd.Flags().Changed("role") && f.role == "" {
		return change, errors.New("--role is empty; give it a value, or leave it out")
	}
	if cmd.Flags().Changed("name") {
		change.Name = &f.name
	}
	change.Role, change.NoNodes = authz.Role(f.role), f.noNodes
	change.ScopeChange, err = f.scopeFlags.change(cmd)
	return change, err
}

func listUsers(c *Context) ([]user.Info, error) {
	list, err := api.ListUsers.Call(c, c.Client)
	return list.Users, err
}

func printUsers(c *Context, users []user.Info, nodes []fleet.Info) {
	header := []string{"NAME", "ID", "ROLE", "STATUS", "SHARED NODES", "TOOLS", "LAST SEEN"}
	if slices.ContainsFunc(users, func(u user.Info) bool { return u.SSO != nil }) {
		header = append(header, "SIGN-IN")
	}
	c.Table(Rows(users, header, func(u user.Info) []string {
		var shared, tools, seen string
		if u.Role.HasReach() {
			shared, tools = sharedNodes(u.Reach, nodes), describeTools(u.Reach.ScopeSpec)
		}
		if at := u.LastSeen(); !at.IsZero() {
			seen = LocalTime(at)
		}
		return []string{u.Name, u.ID, string(u.Role), userStatus(u), shared, tools, seen, wayIn(u)}[:len(header)]
	}))
}

// wayIn shows whom the provider has no say over.
func wayIn(u user.Info) string {
	if u.SSO != nil {
		return u.SSO.Way
	} else if u.HasPassword {
		return "password"
	}
	return ""
}

func userStatus(u user.Info) string {
	if u.Status == user.Invited && u.InvitedUntil.IsZero() {
		return "invited (expired)"
	}
	return u.Status
}

func sharedNodes(reach authz.Reach, known []fleet.Info) string {
	if reach.AllNodes {
		return "all"
	}
	return cmp.Or(nodeNames(reach.Nodes, known), "none")
}

func printUser(c *Context, u user.Info, nodes []fleet.Info) {
	rows := [][]string{{"User:", u.Name + " (" + u.ID + ")"}, {"Role:", string(u.Role)}, {"Status:", userStatus(u)}}
	if !u.Role.HasReach() {
		c.Table(rows)
		return
	}
	reach := u.Reach
	rows = append(rows,
		[]string{"Own nodes:", "all of their tools"}, []string{"Shared nodes:", sharedNodes(reach, nodes)})
	limits := authz.ScopeSpec{Tools: reach.Tools, ReadOnly: reach.ReadOnly}
	hasNodes, limited := reach.AllNodes || len(reach.Nodes) > 0, len(reach.Tools) > 0 || reach.ReadOnly
	if hasNodes || limited {
		rows = append(rows, []string{"Shared tools:", describeTools(limits)})
	}
	rows = append(rows, []string{"Permissions:", cmp.Or(strings.Join(reach.Permissions, ","), "none")})
	var always []string
	for _, use := range u.RateUse {
		always = append(always, fmt.Sprintf("%s (%d used)", use.Rate, use.Used))
	}
	if reach.Approve {
		always = append(always, "approval of destructive calls")
	}
	if reach.List == authz.CompactList {
		always = append(always, "the compact tool list")
	}
	if always != nil {
		rows = append(rows, []string{"Everywhere:", strings.Join(always, ", ")})
	}
	c.Table(rows)
	if limited && !hasNodes {
		c.Println("\nThey reach no shared node, and --tool and --read-only do not limit their own nodes. " +
			"To give them some, use --node or --all-nodes.")
	}
}

func showUser(c *Context, u user.Info, nodes []fleet.Info) {
	printUser(c, u, nodes)
	if u.SSO != nil {
		c.Printf("Single sign-on (%s): %q at %s, last confirmed %s.\n",
			u.SSO.Way, u.SSO.Subject, u.SSO.Issuer, u.SSO.ConfirmedAt.Local().Format(time.DateTime))
	}
	c.Println()
	printSignIns(c, signInsOf([]user.Info{u}))
}
