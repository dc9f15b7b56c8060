package cli

import (
	"errors"
	"net/url"
	"slices"

	"github.com/spf13/cobra"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/routing/approval"
	"github.com/nexusd/nexusd/broker/internal/service/admin"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
)

// userColumn names the user of each row. It shows only once a row is somebody else's than the first user's, so that a
// broker of one person has none.
type userColumn[T any] func(T) (id, name string)

func (userOf userColumn[T]) neededFor(items []T) bool {
	return slices.ContainsFunc(items, func(item T) bool {
		id, _ := userOf(item)
		return id != "" && id != authz.FirstUser
	})
}

// addTo makes it a table's second column.
func (userOf userColumn[T]) addTo(header []string, row func(T) []string) ([]string, func(T) []string) {
	return slices.Insert(slices.Clone(header), 1, "USER"), func(item T) []string {
		_, name := userOf(item)
		return slices.Insert(row(item), 1, name)
	}
}

// printList is PrintList with the column, if that is needed.
func (userOf userColumn[T]) printList(c *Context, items []T, ifEmpty string, header []string, row func(T) []string) {
	if userOf.neededFor(items) {
		header, row = userOf.addTo(header, row)
	}
	PrintList(c, items, ifEmpty, header, row)
}

var (
	tokenUsers     = userColumn[authn.Token](func(t authn.Token) (string, string) { return t.UserID, t.User })
	grantUsers     = userColumn[authn.Grant](func(g authn.Grant) (string, string) { return g.UserID, g.User })
	jobUsers       = userColumn[admin.Job](func(j admin.Job) (string, string) { return j.UserID, j.User })
	recordUsers    = userColumn[audit.Record](func(r audit.Record) (string, string) { return r.UserID, r.User })
	allowanceUsers = userColumn[approval.Allowance](func(a approval.Allowance) (string, string) {
		return a.UserID, a.User
	})
	nodeUsers = userColumn[fleet.Info](func(n fleet.Info) (string, string) {
		if n.Personal {
			return n.UserID, n.User + " (personal)"
		}
		return n.UserID, n.User
	})
)

const userFlagName = "user"

// withUserFlag adds --user to a command, which reads it with userFlag.
func withUserFlag(cmd *cobra.Command, usage string) *cobra.Command {
	cmd.Flags().String(userFlagName, "", usage)
	run := cmd.RunE
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		// An unset shell variable must not turn a member's token into an admin's.
		if flag := cmd.Flag(userFlagName); flag.Changed && flag.Value.String() == "" {
			return errors.New("--user is empty; give it a value, or leave it out")
		}
		return run(cmd, args)
	}
	return cmd
}

// userFlag is empty also for a command that has no such flag.
func (c *Context) userFlag() string {
	if flag := c.Cmd.Flag(userFlagName); flag != nil {
		return flag.Value.String()
	}
	return ""
}

const whoseToken = "the `user` whose token the name means, if it is not yours"

// ofUser has a route that takes a token's name look among the tokens of --user.
func ofUser[Body, Answer any](c *Context, route api.Route[Body, Answer]) api.Route[Body, Answer] {
	if c.userFlag() == "" {
		return route
	}
	return route.WithQuery(url.Values{"user": {c.userFlag()}})
}

// callOfUser is Call for such a route.
func callOfUser[T any](route api.Route[api.None, T]) Fetch[T] {
	return func(c *Context) (T, error) { return Call(ofUser(c, route))(c) }
}
