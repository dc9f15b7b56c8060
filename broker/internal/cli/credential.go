package cli

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/service/admin"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
	"github.com/nexusd/nexusd/internal/cliutil"
)

func tokenCommand() *cobra.Command {
	edit := editCommand("edit TOKEN", "Change a token's scope or expiry, by id or name", api.EditToken, printTokens)
	edit.Example = "  nexusd token edit reader --permission recall.read\n" +
		"  nexusd token edit reader --all-nodes --expires never"
	list := credentialsCommand("List the tokens, without their secrets", listTokens, printTokens)
	revoke := Command("revoke TOKEN", "End a token, by id or name, with its open calls and download links",
		callOfUser(api.RevokeToken), func(c *Context, t authn.Token) { c.Printf("Revoked %q (%s).\n", t.Name, t.ID) })
	return cliutil.Group("token", "Make, list, edit and revoke the tokens of MCP clients",
		tokenCreateCommand(), list, withUserFlag(edit, whoseToken), withUserFlag(revoke, whoseToken))
}

func grantCommand() *cobra.Command {
	edit := editCommand("edit GRANT", "Change a grant's scope or expiry, by its id", api.EditGrant, printGrants)
	edit.Example = "  nexusd grant edit grant_0123456789abcdef --permission recall.read"
	list := credentialsCommand("List the grants, with their last use", listGrants, printGrants)
	revoke := Command("revoke GRANT", "End a grant, with its open calls and download links", Call(api.RevokeGrant),
		func(c *Context, g authn.Grant) { c.Printf("Revoked the grant of %q (%s).\n", g.Name, g.ID) })
	return cliutil.Group("grant", "List, edit and revoke what you have allowed OAuth clients", list, edit, revoke)
}

func tokenCreateCommand() *cobra.Command {
	var flags scopeFlags
	const short = "Make a token; without flags it reaches all that its user does"
	cmd := Command("create NAME", short, func(c *Context) (admin.NewToken, error) {
		expires, err := flags.read(c.Cmd)
		if err != nil {
			return admin.NewToken{}, err
		}
		return api.CreateToken.Send(c, c.Client, admin.TokenRequest{
			Name: c.Args[0], ScopeSpec: flags.ScopeSpec, Without: flags.without, ExpiresAt: expires,
			User: c.userFlag(),
		})
	}, func(c *Context, token admin.NewToken) {
		c.Printf("Made the token %q (%s). It is shown only now:\n\n  %s\n\n", token.Name, token.ID, token.Secret)
		if token.MadeBy != "" {
			c.Printf("It acts for %s, within their rights, and never reaches their private data.\n\n", token.User)
		}
		c.Printf("For an MCP client's configuration:\n\n%s\n", clientSnippet(token))
	})
	cmd.Example = "  nexusd token create claude\n  nexusd token create reader --node laptop --read-only --expires 30d"
	flags.add(cmd)
	return withUserFlag(cmd, "make it for this `user`, within their rights")
}

func clientSnippet(token admin.NewToken) string {
	return fmt.Sprintf(`  {
    "mcpServers": {
      "nexusd": {
        "type": "http",
        "url": %q,
        "headers": {"Authorization": "Bearer %s"}
      }
    }
  }`, token.MCPURL, token.Secret)
}

// credentialPrinter prints tokens or grants, whose scopes hold the ids of nodes.
type credentialPrinter[T any] func(c *Context, credentials []T, nodes []fleet.Info)

func credentialsCommand[T any](short string, list Fetch[[]T], text credentialPrinter[T]) *cobra.Command {
	return Action("list", short, func(c *Context) error {
		nodes, nodesErr := listNodes(c)
		credentials, err := list(c)
		if err := cmp.Or(nodesErr, err); err != nil {
			return err
		}
		return c.Print(credentials, func() { text(c, credentials, nodes) })
	})
}

func editCommand[T any](
	use, short string, route api.Route[admin.ScopeChange, T], text credentialPrinter[T],
) *cobra.Command {
	var flags scopeFlags
	cmd := Action(use, short, func(c *Context) error {
		change, err := flags.change(c.Cmd)
		if err == nil && change.IsZero() {
			err = errNoFlag(c.Cmd)
		}
		if err != nil {
			return err
		}
		nodes, err := listNodes(c)
		if err != nil {
			return err
		}
		edited, err := ofUser(c, route).Send(c, c.Client, change, c.Args...)
		if err != nil {
			return err
		}
		return c.Print(edited, func() { text(c, []T{edited}, nodes) })
	})
	cmd.Long = short + ".\n\n" + editHelp
	flags.addForEdit(cmd)
	return cmd
}

func listTokens(c *Context) ([]authn.Token, error) {
	list, err := api.ListTokens.Call(c, c.Client)
	return list.Tokens, err
}

func listGrants(c *Context) ([]authn.Grant, error) {
	list, err := api.ListGrants.Call(c, c.Client)
	return list.Grants, err
}

func printTokens(c *Context, tokens []authn.Token, nodes []fleet.Info) {
	const ifEmpty = `There is no token yet. "nexusd token create NAME" makes one.`
	header := []string{"NAME", "ID", "NODES", "TOOLS", "EXPIRES"}
	tokenUsers.printList(c, tokens, ifEmpty, header, func(t authn.Token) []string { return tokenRow(t, nodes) })
}

func printGrants(c *Context, grants []authn.Grant, nodes []fleet.Info) {
	const ifEmpty = "There is no grant. A client gets one when you allow it on the consent page."
	header := []string{"NAME", "ID", "NODES", "TOOLS", "EXPIRES", "LAST USED", "ENDPOINT", "REDIRECT"}
	grantUsers.printList(c, grants, ifEmpty, header, func(grant authn.Grant) []string {
		return append(tokenRow(grant.Token, nodes), LocalTime(grant.LastUsed), grant.Resource, grant.RedirectURI)
	})
}

// nodeNames joins a scope's selectors, with names in place of the ids that are known.
func nodeNames(selectors []string, known []fleet.Info) string {
	var nodes []string
	for _, selector := range selectors {
		if i := slices.IndexFunc(known, func(node fleet.Info) bool { return node.ID == selector }); i >= 0 {
			selector = known[i].Name
		}
		nodes = append(nodes, selector)
	}
	return strings.Join(nodes, ",")
}

func describeTools(scope authz.ScopeSpec) string {
	tools := cmp.Or(strings.Join(scope.Tools, ","), "all")
	if scope.ReadOnly {
		tools += " (read-only)"
	}
	if scope.Approve {
		tools += " (with approval)"
	}
	if scope.List == authz.CompactList {
		tools += " (compact list)"
	}
	for _, permission := range scope.Permissions {
		tools += " +" + permission
	}
	return tools
}

func tokenRow(token authn.Token, known []fleet.Info) []string {
	tools := describeTools(token.ScopeSpec)
	for _, use := range token.RateUse {
		tools += fmt.Sprintf(" (%d of %s)", use.Used, use.Rate)
	}
	expires := LocalTime(token.ExpiresAt)
	if token.ExpiresAt.IsZero() {
		expires = never
	} else if token.ExpiresAt.Before(time.Now()) {
		expires += " (expired)"
	}
	return []string{token.Name, token.ID, cmp.Or(nodeNames(token.Nodes, known), "all"), tools, expires}
}

// never is the value of --expires for no expiry.
const never = "never"

const editHelp = `Only what you give changes, at once, and the secret stays. --node, --tool and --rate replace their
lists; --permission adds and --without removes. To lift a limit: --all-nodes, --all-tools, --no-rates,
--read-only=false, --approve=false or --expires never.`

// scopeFlags are those of the commands that make or edit a credential.
type scopeFlags struct {
	authz.ScopeSpec
	without                     []string
	expires                     string
	allNodes, allTools, noRates bool
}

func (f *scopeFlags) add(cmd *cobra.Command) {
	flags := cmd.Flags()
	flags.StringSliceVar(&f.Nodes, "node", nil,
		"allow only this `node`: an id, a name or tag:NAME; plugins then need --permission or --tool (repeatable)")
	flags.StringSliceVar(&f.Tools, "tool", nil,
		"allow only this tool, or a `pattern` such as 'read_*'; '!wipe' excludes (repeatable)")
	flags.BoolVar(&f.ReadOnly, "read-only", false, "allow only tools that their node marks as read-only")
	flags.BoolVar(&f.Approve, "approve", false, `hold each destructive call until "nexusd approval allow"`)
	flags.StringSliceVar(&f.Rates, "rate", nil,
		"allow at most so many calls, as a `limit` such as 60/m or 5000/d, in s, m, h or d (repeatable)")
	flags.StringVar(&f.List, "list", "",
		"the `kind` of tool list: full (a new token's), or compact, with only the fleet tools and featured tools")
	flags.StringSliceVar(&f.Permissions, "permission", nil,
		"grant a plugin's permission, as `PLUGIN.NAME`, such as recall.read or recall.write (repeatable)")
	flags.StringSliceVar(&f.without, "without", nil,
		"withhold a `permission` that it has or would get unasked, such as notes.private (repeatable)")
	flags.StringVar(&f.expires, "expires", "",
		"`when` it ends: after 12h or 30d, at a date such as 2030-01-31, or never")
}

func (f *scopeFlags) addForEdit(cmd *cobra.Command) {
	f.add(cmd)
	cmd.Flags().BoolVar(&f.allNodes, "all-nodes", false, "allow every node again")
	cmd.Flags().BoolVar(&f.allTools, "all-tools", false, "allow every tool again")
	cmd.Flags().BoolVar(&f.noRates, "no-rates", false, "lift every rate limit")
	cmd.MarkFlagsMutuallyExclusive("rate", "no-rates")
	cmd.MarkFlagsMutuallyExclusive("node", "all-nodes")
	cmd.MarkFlagsMutuallyExclusive("tool", "all-tools")
}

// read checks the flags, and returns the expiry.
func (f *scopeFlags) read(cmd *cobra.Command) (time.Time, error) {
	for i, rate := range f.Rates { // the console writes "60/m, 5000/d"
		f.Rates[i] = strings.TrimSpace(rate)
	}
	// An unset shell variable must not turn into a credential for everything.
	for flag, empty := range map[string]bool{
		"node": len(f.Nodes) == 0, "tool": len(f.Tools) == 0, "without": len(f.without) == 0,
		"expires": f.expires == "", "list": f.List == "", "rate": len(f.Rates) == 0,
	} {
		if empty && cmd.Flags().Changed(flag) {
			return time.Time{}, fmt.Errorf("--%s is empty; give it a value, or leave it out", flag)
		}
	}
	if strings.EqualFold(f.expires, never) {
		return time.Time{}, nil
	}
	return parseTime("--expires", f.expires, ahead)
}

func (f *scopeFlags) change(cmd *cobra.Command) (admin.ScopeChange, error) {
	expires, err := f.read(cmd)
	change := admin.ScopeChange{
		Nodes: f.Nodes, AllNodes: f.allNodes, Tools: f.Tools, AllTools: f.allTools, Permissions: f.Permissions,
		List: f.List, Without: f.without, ExpiresAt: expires, NeverExpires: strings.EqualFold(f.expires, never),
		Rates: f.Rates, NoRates: f.noRates,
	}
	if cmd.Flags().Changed("read-only") {
		change.ReadOnly = &f.ReadOnly
	}
	if cmd.Flags().Changed("approve") {
		change.Approve = &f.Approve
	}
	return change, err
}

func errNoFlag(cmd *cobra.Command) error {
	return errors.New("no flag says what to change; see " + cmd.CommandPath() + " --help")
}
