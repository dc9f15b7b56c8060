package bundled

import (
	"fmt"
	"io"
	"net/http"
	"net/url"
	"time"

	"github.com/spf13/cobra"

	"github.com/nexusd/nexusd/broker/internal/cli"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
	"github.com/nexusd/nexusd/internal/cliutil"
	"github.com/nexusd/nexusd/plugins/live"
)

func agentCommand(client *api.Client) *cobra.Command {
	create := &cobra.Command{
		Use: "create NAME", Short: "Make an agent, and print the prompt that connects it", Args: cliutil.Args(1, 1),
		Example: "  nexusd agent create claude-laptop",
		RunE: func(cmd *cobra.Command, args []string) error {
			return printInvitation(cmd, client, live.AgentsPath, map[string]string{"name": args[0]})
		},
	}
	rekey := &cobra.Command{
		Use: "rekey AGENT", Short: "End an agent's key, and print a prompt with a new one; its threads stay",
		Args: cliutil.Args(1, 1),
		RunE: func(cmd *cobra.Command, args []string) error {
			return printInvitation(cmd, client, live.AgentsPath+"/"+url.PathEscape(args[0])+"/key", nil)
		},
	}
	revoke := &cobra.Command{
		Use: "revoke AGENT", Short: "End an agent, by name or id; you keep its threads", Args: cliutil.Args(1, 1),
		RunE: func(cmd *cobra.Command, args []string) error {
			return askAndPrint(cmd, client, http.MethodDelete, live.AgentsPath+"/"+url.PathEscape(args[0]),
				nil, func(w io.Writer, agent live.Agent) {
					fmt.Fprintf(w, "Revoked %s (%s).\n", agent.Name, agent.ID)
				})
		},
	}
	list := listCommand(client, "List the agents, and whether they are listening", live.AgentsPath, "agents",
		`There is no agent yet. "nexusd agent create NAME" makes one.`, []string{"NAME", "ID", "PRESENCE", "SEEN"},
		func(agent live.Agent) []string {
			return []string{agent.Name, agent.ID, string(agent.Presence), localTime(agent.SeenAt)}
		})
	return cliutil.Group("agent", "Connect running agents, to chat with them", create, list, rekey, revoke)
}

// printInvitation keeps standard output for the prompt, so that it can be piped to the clipboard.
func printInvitation(cmd *cobra.Command, client *api.Client, path string, body any) error {
	return askAndPrint(cmd, client, http.MethodPost, path, body, func(w io.Writer, made live.Invitation) {
		fmt.Fprint(w, made.Prompt)
		fmt.Fprintf(cmd.ErrOrStderr(),
			"\n---\nRead this prompt, and paste it into a session of your agent. "+
				"It holds the key of %s, and is shown only now.\n"+
				"Then: nexusd chat send %[1]s Hello\n", made.Name)
	})
}

func askAndPrint[T any](
	cmd *cobra.Command, client *api.Client, method, path string, body any, forPeople func(io.Writer, T),
) error {
	var answer T
	if err := client.Do(cmd.Context(), method, path, body, &answer); err != nil {
		return err
	}
	return cliutil.Print(cmd, answer, func(w io.Writer) { forPeople(w, answer) })
}

// listCommand prints the array that a route's answer has under field.
func listCommand[T any](
	client *api.Client, short, path, field, whenEmpty string, headings []string, row func(T) []string,
) *cobra.Command {
	return &cobra.Command{
		Use: "list", Aliases: []string{"ls"}, Short: short, Args: cliutil.Args(0, 0),
		RunE: func(cmd *cobra.Command, _ []string) error {
			var answer map[string][]T
			if err := client.Do(cmd.Context(), http.MethodGet, path, nil, &answer); err != nil {
				return err
			}
			return cliutil.Print(cmd, answer[field], func(w io.Writer) {
				rows := [][]string{headings}
				for _, item := range answer[field] {
					rows = append(rows, row(item))
				}
				if len(rows) == 1 {
					fmt.Fprintln(w, whenEmpty)
				} else {
					cli.Table(w, rows)
				}
			})
		},
	}
}

func localTime(at time.Time) string {
	if at.IsZero() {
		return ""
	}
	return at.Local().Format(time.DateTime)
}
