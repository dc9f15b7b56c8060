package cli

import (
	"cmp"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"time"

	"github.com/spf13/cobra"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
	"github.com/nexusd/nexusd/internal/cliutil"
)

func grantCommand(client *api.Client) *cobra.Command {
	list := &cobra.Command{
		Use: "list", Aliases: []string{"ls"}, Short: "List the grants, with their last use", Args: cliutil.Args(0, 0),
		RunE: func(cmd *cobra.Command, _ []string) error {
			var list api.GrantList
			names, err := nodeNames(cmd.Context(), client)
			if err := cmp.Or(err, client.Do(cmd.Context(), http.MethodGet, "/v1/grants", nil, &list)); err != nil {
				return err
			}
			return cliutil.Print(cmd, list.Grants, func(w io.Writer) { printGrants(w, list.Grants, names) })
		},
	}
	revoke := &cobra.Command{
		Use: "revoke GRANT", Short: "End a grant, with its open calls and download links", Args: cliutil.Args(1, 1),
		RunE: func(cmd *cobra.Command, args []string) error {
			var grant authn.Grant
			if err := client.Do(cmd.Context(), http.MethodDelete, "/v1/grants/"+url.PathEscape(args[0]), nil, &grant); err != nil {
				return err
			}
			return cliutil.Print(cmd, grant, func(w io.Writer) {
				fmt.Fprintf(w, "Revoked the grant of %q (%s).\n", grant.Name, grant.ID)
			})
		},
	}
	edit := editCommand(client, &cobra.Command{
		Use: "edit GRANT", Short: "Change a grant's scope or expiry, by its id",
		Example: "  nexusd grant edit grant_0123456789abcdef --permission recall.read",
	}, "/v1/grants/", printGrants)
	return group("grant", "List, edit and revoke what you have allowed OAuth clients", list, edit, revoke)
}

func printGrants(w io.Writer, grants []authn.Grant, nodeNames map[string]string) {
	if len(grants) == 0 {
		fmt.Fprintln(w, "There is no grant. A client gets one when you allow it on the consent page.")
		return
	}
	rows := [][]string{append(tokenColumns(), "LAST USED", "ENDPOINT", "REDIRECT")}
	for _, grant := range grants {
		rows = append(rows, append(tokenRow(grant.Token, nodeNames), grant.LastUsed.Local().Format(time.DateTime),
			grant.Resource, grant.RedirectURI))
	}
	Table(w, rows)
}
