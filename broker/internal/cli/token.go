package cli

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
	"github.com/nexusd/nexusd/internal/cliutil"
)

func tokenCommand(client *api.Client) *cobra.Command {
	edit := editCommand(client, &cobra.Command{
		Use: "edit TOKEN", Short: "Change a token's scope or expiry, by id or name",
		Example: "  nexusd token edit reader --permission recall.read\n" +
			"  nexusd token edit reader --all-nodes --expires never",
	}, "/v1/tokens/", printTokens)
	return group("token", "Make, list, edit and revoke the tokens of MCP clients",
		tokenCreateCommand(client), tokenListCommand(client), edit, tokenRevokeCommand(client))
}

func tokenCreateCommand(client *api.Client) *cobra.Command {
	var flags scopeFlags
	cmd := &cobra.Command{
		Use: "create NAME", Short: "Make a token; without flags it reaches every tool on every node",
		Args:    cliutil.Args(1, 1),
		Example: "  nexusd token create claude\n  nexusd token create reader --node laptop --read-only --expires 30d",
		RunE: func(cmd *cobra.Command, args []string) error {
			expires, err := flags.read(cmd)
			if err != nil {
				return err
			}
			request := api.TokenRequest{
				Name: args[0], ScopeSpec: flags.ScopeSpec, Without: flags.without, ExpiresAt: expires,
			}
			var token api.NewToken
			if err := client.Do(cmd.Context(), http.MethodPost, "/v1/tokens", request, &token); err != nil {
				return err
			}
			return cliutil.Print(cmd, token, func(w io.Writer) {
				fmt.Fprintf(w,
					"Made the token %q (%s). "+
						"It is shown only now:\n\n  %s\n\nFor an MCP client's configuration:\n\n%s\n",
					token.Name, token.ID, token.Secret, clientSnippet(token))
			})
		},
	}
	flags.add(cmd)
	return cmd
}

func clientSnippet(token api.NewToken) string {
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

func tokenListCommand(client *api.Client) *cobra.Command {
	return &cobra.Command{
		Use: "list", Aliases: []string{"ls"}, Short: "List the tokens, without their secrets", Args: cliutil.Args(0, 0),
		RunE: func(cmd *cobra.Command, _ []string) error {
			var list api.TokenList
			names, err := nodeNames(cmd.Context(), client)
			if err := cmp.Or(err, client.Do(cmd.Context(), http.MethodGet, "/v1/tokens", nil, &list)); err != nil {
				return err
			}
			return cliutil.Print(cmd, list.Tokens, func(w io.Writer) { printTokens(w, list.Tokens, names) })
		},
	}
}

// nodeNames is by id.
func nodeNames(ctx context.Context, client *api.Client) (map[string]string, error) {
	var list api.NodeList
	err := client.Do(ctx, http.MethodGet, "/v1/nodes", nil, &list)
	names := map[string]string{}
	for _, node := range list.Nodes {
		names[node.ID] = node.Name
	}
	return names, err
}

func printTokens(w io.Writer, tokens []authn.Token, nodeNames map[string]string) {
	if len(tokens) == 0 {
		fmt.Fprintln(w, `There is no token yet. "nexusd token create NAME" makes one.`)
		return
	}
	rows := [][]string{tokenColumns()}
	for _, token := range tokens {
		rows = append(rows, tokenRow(token, nodeNames))
	}
	Table(w, rows)
}

func tokenColumns() []string { return []string{"NAME", "ID", "NODES", "TOOLS", "EXPIRES"} }

func tokenRow(token authn.Token, nodeNames map[string]string) []string {
	var nodes []string
	for _, selector := range token.Nodes {
		nodes = append(nodes, cmp.Or(nodeNames[selector], selector))
	}
	tools := cmp.Or(strings.Join(token.Tools, ","), "all")
	if token.ReadOnly {
		tools += " (read-only)"
	}
	if token.Approve {
		tools += " (with approval)"
	}
	for _, permission := range token.Permissions {
		tools += " +" + permission
	}
	expires := token.ExpiresAt.Local().Format(time.DateTime)
	if token.ExpiresAt.IsZero() {
		expires = never
	} else if token.ExpiresAt.Before(time.Now()) {
		expires += " (expired)"
	}
	return []string{token.Name, token.ID, cmp.Or(strings.Join(nodes, ","), "all"), tools, expires}
}

func tokenRevokeCommand(client *api.Client) *cobra.Command {
	return &cobra.Command{
		Use: "revoke TOKEN", Short: "End a token, by id or name, with its open calls and download links",
		Args: cliutil.Args(1, 1),
		RunE: func(cmd *cobra.Command, args []string) error {
			var token authn.Token
			if err := client.Do(cmd.Context(), http.MethodDelete, "/v1/tokens/"+url.PathEscape(args[0]), nil, &token); err != nil {
				return err
			}
			return cliutil.Print(cmd, token, func(w io.Writer) {
				fmt.Fprintf(w, "Revoked %q (%s).\n", token.Name, token.ID)
			})
		},
	}
}
