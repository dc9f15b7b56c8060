package cli

import (
	"errors"
	"fmt"
	"io"
	"math"
	"net/http"
	"time"

	"github.com/spf13/cobra"

	"github.com/nexusd/nexusd/agentlink/mcpconfig"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
	"github.com/nexusd/nexusd/internal/cliutil"
	"github.com/nexusd/nexusd/internal/mcp"
)

const mcpAddExamples = `  nexusd mcp add laptop git -- uvx mcp-server-git
  nexusd mcp add laptop wiki --url https://wiki.example.com/mcp --header-env Authorization=WIKI_AUTH`

func mcpCommand(client *api.Client) *cobra.Command {
	control := func(action, short string) *cobra.Command {
		return runtimeCommand(client, action+" NODE SERVER", short, func(args []string) runtimeRequest {
			return runtimeRequest{
				method: http.MethodPost, path: []string{"mcp", args[0], action}, print: printServerState,
			}
		})
	}
	return group("mcp", "Manage the MCP servers of a node",
		runtimeCommand(client, "list NODE", "List a node's MCP servers", func([]string) runtimeRequest {
			return runtimeRequest{method: http.MethodGet, path: []string{"mcp"}, list: "servers",
				print: func(w io.Writer, answer mcp.Object) {
					printServers(w, answer.Array("servers"))
				}}
		}),
		runtimeCommand(client, "inspect NODE SERVER",
			"Show a server's state and definition", func(args []string) runtimeRequest {
				return runtimeRequest{method: http.MethodGet, path: []string{"mcp", args[0]}, print: printServer}
			}),
		mcpAddCommand(client),
		control("enable", "Start a disabled server"),
		control("disable", "Stop a server until it is enabled"),
		control("refresh", "Have a server list its tools again"),
		runtimeCommand(client, "remove NODE SERVER", "Stop a server and forget it", func(args []string) runtimeRequest {
			return runtimeRequest{
				method: http.MethodDelete, path: []string{"mcp", args[0]}, print: saying("Removed %q.", args[0]),
			}
		}),
		mcpAuthorizeCommand(client), mcpEnvCommand(client),
	)
}

func mcpAddCommand(client *api.Client) *cobra.Command {
	var server mcpconfig.Dynamic
	var disabled bool
	var timeout time.Duration
	cmd := &cobra.Command{
		Use: "add NODE SERVER [flags] [-- COMMAND ARGS...]", Short: "Add a server to a node, by its command or its URL",
		Example: mcpAddExamples, Args: cliutil.Args(2, math.MaxInt),
		RunE: func(cmd *cobra.Command, args []string) error {
			hasCommand := len(args) > 2
			if hasCommand == (server.URL != "") || hasCommand && cmd.ArgsLenAtDash() != 2 {
				return errors.New(`after the node and the server's name, give either --url, or "--" and a command`)
			}
			if hasCommand {
				server.Command, server.Args = args[2], args[3:]
			}
			server.Name, server.Enabled, server.TimeoutMS = args[1], new(!disabled), int(timeout.Milliseconds())
			return runtimeRequest{
				method: http.MethodPost, path: []string{"mcp"}, body: server, print: printServerState,
			}.run(cmd, client, args[0])
		},
	}
	flags := cmd.Flags()
	flags.StringVar(&server.URL, "url", "", "the address of a Streamable HTTP server, as the node reaches it")
	flags.StringVar(&server.Description, "description", "", "what the server is for")
	flags.StringVar(&server.Cwd, "cwd", "", "the `folder` on the node in which the command starts")
	flags.StringToStringVar(&server.HeaderEnv, "header-env", nil,
		"fill a header from one of the server's variables: `HEADER=NAME` (repeatable)")
	flags.StringToStringVar(&server.EnvFromEnv, "env-from-env", nil,
		"give the command one of the server's variables under another name: `OTHER=NAME` (repeatable)")
	flags.StringVar((*string)(&server.Isolation), "isolation", "",
		`"credential" gives each credential its own process or session`)
	flags.DurationVar(&timeout, "call-timeout", 0, "how long a call may take, up to 5m")
	flags.BoolVar(&disabled, "disabled", false, "do not start it yet")
	return cmd
}

func mcpAuthorizeCommand(client *api.Client) *cobra.Command {
	var choice api.Authorization
	cmd := runtimeCommand(client, "authorize NODE SERVER",
		"Begin the OAuth sign-in of a server on a newer AgentDock", func(args []string) runtimeRequest {
			return runtimeRequest{
				method: http.MethodPost, path: []string{"mcp", args[0], "authorize"}, body: choice,
				print: printAuthorization,
			}
		})
	cmd.Flags().StringVar(&choice.CallbackID, "callback", "", "where the browser returns to: local, agentdock or nexus")
	return cmd
}

func printAuthorization(w io.Writer, answer mcp.Object) {
	if address := answer.Text("authorization_url"); address != "" {
		fmt.Fprintf(w, "Open this in a browser to sign in:\n\n  %s\n\n", oneLine(address))
		printFields(w, answer, "expires_at")
		return
	}
	printRows(w, answer.Array("callback_options"), "The node gave no address to sign in at.",
		[]string{"REPEAT WITH", "TO RETURN TO"}, func(option mcp.Object) []string {
			return []string{"--callback " + option.Text("id"), option.Text("label")}
		})
}

func printServers(w io.Writer, servers []mcp.Raw) {
	printRows(w, servers, "The node has no MCP servers.",
		[]string{"NAME", "STATE", "TRANSPORT", "TOOLS", "SOURCE", "PROBLEM"}, func(server mcp.Object) []string {
			state := server.Text("status")
			if field(server, "enabled") == "false" {
				state = "disabled"
			}
			return []string{
				server.Text("name"), state, server.Text("transport"), field(server, "tool_count"),
				server.Text("source_type"), server.Text("last_error"),
			}
		})
}

func printServerState(w io.Writer, answer mcp.Object) {
	printServers(w, []mcp.Raw{answer.Get("server")})
}

func printServer(w io.Writer, answer mcp.Object) {
	printFields(w, append(answer.Object("server"), answer.Object("config")...),
		"name", "description", "source_type", "plugin_name", "enabled", "status", "last_error", "tool_count",
		"refreshed_at",
		"transport", "url", "header_env", "command", "args", "cwd", "env_from_env", "timeout_ms")
}
