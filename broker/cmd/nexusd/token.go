package main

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

	"github.com/nexusd/nexusd/agentlink/cmdkit"
	"github.com/nexusd/nexusd/broker/internal/access"
	"github.com/nexusd/nexusd/broker/internal/api"
)

func tokenCommand(client *api.Client) *cobra.Command {
	return group("token", "Make, list and revoke the tokens of MCP clients",
		tokenCreateCommand(client), tokenListCommand(client), tokenRevokeCommand(client))
}

func tokenCreateCommand(client *api.Client) *cobra.Command {
	var request api.TokenRequest
	var expires string
	cmd := &cobra.Command{
		Use: "create NAME", Short: "Make a token; without flags it reaches every tool on every node", Args: cmdkit.Args(1, 1),
		Example: "  nexusd token create claude\n  nexusd token create reader --node laptop --read-only --expires 30d",
		RunE: func(cmd *cobra.Command, args []string) (err error) {
			// An unset shell variable must not turn into a token for everything.
			for flag, empty := range map[string]bool{"node": len(request.Nodes) == 0, "tool": len(request.Tools) == 0, "without": len(request.Without) == 0, "expires": expires == ""} {
				if empty && cmd.Flags().Changed(flag) {
					return fmt.Errorf("--%s is empty; give it a value, or leave it out for no limit", flag)
				}
			}
			request.Name = args[0]
			if request.ExpiresAt, err = parseTime("--expires", expires, ahead); err != nil {
				return err
			}
			var token api.NewToken
			if err := client.Do(cmd.Context(), http.MethodPost, "/v1/tokens", request, &token); err != nil {
				return err
			}
			return cmdkit.Print(cmd, token, func(w io.Writer) {
				fmt.Fprintf(w, "Made the token %q (%s). It is shown only now:\n\n  %s\n\nFor an MCP client's configuration:\n\n%s\n",
					token.Name, token.ID, token.Secret, clientSnippet(token))
			})
		},
	}
	cmd.Flags().StringSliceVar(&request.Nodes, "node", nil, "allow only this `node`: an id, a name or tag:NAME (repeatable)")
	cmd.Flags().StringSliceVar(&request.Tools, "tool", nil, "allow only this tool, or a `pattern` such as 'read_*' (repeatable)")
	cmd.Flags().BoolVar(&request.ReadOnly, "read-only", false, "allow only tools that their node marks as read-only")
	cmd.Flags().BoolVar(&request.Approve, "approve", false, `hold each destructive call until "nexusd approval allow"`)
	cmd.Flags().StringSliceVar(&request.Permissions, "permission", nil, "grant a plugin's permission, as `PLUGIN.NAME` (repeatable)")
	cmd.Flags().StringSliceVar(&request.Without, "without", nil, "withhold a `permission` that the token would get unasked, such as notes.private (repeatable)")
	cmd.Flags().StringVar(&expires, "expires", "", "`when` it ends: after 12h or 30d, or at a date such as 2030-01-31")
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
		Use: "list", Aliases: []string{"ls"}, Short: "List the tokens, without their secrets", Args: cmdkit.Args(0, 0),
		RunE: func(cmd *cobra.Command, _ []string) error {
			var list api.TokenList
			names, err := nodeNames(cmd.Context(), client)
			if err := cmp.Or(err, client.Do(cmd.Context(), http.MethodGet, "/v1/tokens", nil, &list)); err != nil {
				return err
			}
			return cmdkit.Print(cmd, list.Tokens, func(w io.Writer) { printTokens(w, list.Tokens, names) })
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

func printTokens(w io.Writer, tokens []access.Token, nodeNames map[string]string) {
	if len(tokens) == 0 {
		fmt.Fprintln(w, `There is no token yet. "nexusd token create NAME" makes one.`)
		return
	}
	rows := [][]string{tokenColumns()}
	for _, token := range tokens {
		rows = append(rows, tokenRow(token, nodeNames))
	}
	table(w, rows)
}

func tokenColumns() []string { return []string{"NAME", "ID", "NODES", "TOOLS", "EXPIRES"} }

func tokenRow(token access.Token, nodeNames map[string]string) []string {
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
		expires = "never"
	} else if token.ExpiresAt.Before(time.Now()) {
		expires += " (expired)"
	}
	return []string{token.Name, token.ID, cmp.Or(strings.Join(nodes, ","), "all"), tools, expires}
}

func tokenRevokeCommand(client *api.Client) *cobra.Command {
	return &cobra.Command{
		Use: "revoke TOKEN", Short: "End a token, by id or name, with its open calls and download links", Args: cmdkit.Args(1, 1),
		RunE: func(cmd *cobra.Command, args []string) error {
			var token access.Token
			if err := client.Do(cmd.Context(), http.MethodDelete, "/v1/tokens/"+url.PathEscape(args[0]), nil, &token); err != nil {
				return err
			}
			return cmdkit.Print(cmd, token, func(w io.Writer) { fmt.Fprintf(w, "Revoked %q (%s).\n", token.Name, token.ID) })
		},
	}
}
