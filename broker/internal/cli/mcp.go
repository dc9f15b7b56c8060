package cli

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/spf13/cobra"

	"github.com/nexusd/nexusd/agentlink/mcpconfig"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
	"github.com/nexusd/nexusd/internal/cliutil"
	"github.com/nexusd/nexusd/internal/mcp"
)

var (
	serverHeader = []string{"NAME", "STATE", "TRANSPORT", "TOOLS", "SOURCE", "RESTARTS", "PROBLEM"}
	serverState  = view{text: func(c *Context, answer mcp.Object) {
		c.Table([][]string{serverHeader, serverRow(answer.Object("server"))})
	}}
)

func mcpCommand() *cobra.Command {
	return cliutil.Group("mcp", "Manage the MCP servers of a node",
		mcpAddCommand(), mcpEditCommand(), mcpAuthorizeCommand(), mcpEnvCommand(),
		runtimeCommand("list NODE", "List a node's MCP servers", Call(api.ListServers),
			view{"servers", printServers}),
		runtimeCommand("logs NODE SERVER", "Show what a server last wrote to stderr", Call(api.GetServerLog),
			view{text: printServerLog}),
		runtimeCommand("deauthorize NODE SERVER", "Have the node forget a server's OAuth tokens",
			Call(api.DeauthorizeServer), messageView("The node has forgotten its sign-in to %q.\n")),
		runtimeCommand("inspect NODE SERVER", "Show a server's state and definition", Call(api.GetServer),
			view{text: printServer}),
		runtimeCommand("enable NODE SERVER", "Start a disabled server", Call(api.EnableServer), serverState),
		runtimeCommand("disable NODE SERVER",
			"Stop a server until it is enabled", Call(api.DisableServer), serverState),
		runtimeCommand("refresh NODE SERVER",
			"Have a server list its tools again", Call(api.RefreshServer), serverState),
		runtimeCommand("remove NODE SERVER", "Stop a server and forget it", Call(api.RemoveServer),
			messageView("Removed %q.\n")),
	)
}

func serverRow(server mcp.Object) []string {
	state := server.Text("status")
	if field(server, "enabled") == "false" {
		state = "disabled"
	}
	return []string{
		server.Text("name"), state, server.Text("transport"), field(server, "tool_count"),
		server.Text("source_type"), field(server, "restarts"),
		cmp.Or(server.Text("last_error"), server.Text("warning")),
	}
}

func printServers(c *Context, answer mcp.Object) {
	PrintList(c, objects(answer.Array("servers")), "The node has no MCP servers.", serverHeader, serverRow)
	if problem := answer.Text("config_error"); problem != "" {
		c.Printf("\n%s\n", cliutil.OneLine(problem))
	}
}

func printServerLog(c *Context, answer mcp.Object) {
	if text := answer.Text("stderr"); text != "" {
		printDocument(c, text)
	} else {
		fmt.Fprintln(os.Stderr, "The server has written nothing to stderr.")
	}
}

func printServer(c *Context, answer mcp.Object) {
	printFields(c, append(answer.Object("server"), answer.Object("config")...),
		"name", "description", "source_type", "plugin_name", "enabled", "status", "last_error", "warning",
		"restarts", "last_failure", "last_failure_at", "exit_status", "signed_in", "tool_count",
		"refreshed_at", "transport", "url", "header_env", "command", "args", "cwd", "env_from_env", "timeout_ms")
}

func mcpAddCommand() *cobra.Command {
	var server mcpconfig.Dynamic
	var disabled bool
	var timeout time.Duration
	const short = "Add a server to a node, by its command or its URL"
	cmd := Action("add NODE SERVER [flags] [-- COMMAND ARGS...]", short, func(c *Context) error {
		hasCommand := len(c.Args) > 2
		if hasCommand == (server.URL != "") || hasCommand && c.Cmd.ArgsLenAtDash() != 2 {
			return errors.New(`after the node and the server's name, give either --url, or "--" and a command`)
		}
		if hasCommand {
			server.Command, server.Args = c.Args[2], c.Args[3:]
		}
		server.Name = c.Args[1]
		server.Enabled = new(!disabled)
		server.TimeoutMS = int(timeout.Milliseconds())
		raw, err := api.AddServer.Send(c, c.Client, server, c.Args[0])
		return serverState.print(c, raw, err)
	})
	cmd.Example = `  nexusd mcp add laptop git -- uvx mcp-server-git
  nexusd mcp add laptop wiki --url https://wiki.example.com/mcp --header-env Authorization=WIKI_AUTH`
	defineServerFlags(cmd, &server, &timeout)
	cmd.Flags().BoolVar(&disabled, "disabled", false, "do not start it yet")
	return cmd
}

func mcpEditCommand() *cobra.Command {
	var given mcpconfig.Dynamic
	var timeout time.Duration
	const short = "Change what is given of an added server, and restart it"
	cmd := Action("edit NODE SERVER [flags] [-- COMMAND ARGS...]", short, func(c *Context) error {
		given.TimeoutMS = int(timeout.Milliseconds())
		change := mcpconfig.Change{
			URL: ifGiven(c, "url", &given.URL), Description: ifGiven(c, "description", &given.Description),
			Cwd: ifGiven(c, "cwd", &given.Cwd), HeaderEnv: ifGiven(c, "header-env", &given.HeaderEnv),
			EnvFromEnv: ifGiven(c, "env-from-env", &given.EnvFromEnv),
			Isolation:  ifGiven(c, "isolation", &given.Isolation),
			TimeoutMS:  ifGiven(c, "call-timeout", &given.TimeoutMS),
		}
		if len(c.Args) > 2 && c.Cmd.ArgsLenAtDash() == 2 {
			change.Command, change.Args = &c.Args[2], new(c.Args[3:])
		} else if len(c.Args) > 2 || change == (mcpconfig.Change{}) {
			return errors.New(`after the node and the server's name, give the flags to change, or "--" and a command`)
		}
		raw, err := api.EditServer.Send(c, c.Client, change, c.Args[:2]...)
		return serverState.print(c, raw, err)
	})
	cmd.Example = "  nexusd mcp edit laptop git -- uvx mcp-server-git --repository /srv/code"
	defineServerFlags(cmd, &given, &timeout)
	return cmd
}

func ifGiven[T any](c *Context, flag string, value *T) *T {
	if c.Cmd.Flags().Changed(flag) {
		return value
	}
	return nil
}

func defineServerFlags(cmd *cobra.Command, server *mcpconfig.Dynamic, timeout *time.Duration) {
	flags := cmd.Flags()
	flags.StringVar(&server.URL, "url", "", "the address of an HTTP server, as the node reaches it")
	flags.StringVar(&server.Description, "description", "", "what the server is for")
	flags.StringVar(&server.Cwd, "cwd", "", "the `folder` on the node in which the command starts")
	flags.StringToStringVar(&server.HeaderEnv, "header-env", nil,
		"fill a header from one of the server's variables: `HEADER=NAME` (repeatable)")
	flags.StringToStringVar(&server.EnvFromEnv, "env-from-env", nil,
		"give the command one of the server's variables under another name: `OTHER=NAME` (repeatable)")
	flags.StringVar((*string)(&server.Isolation), "isolation", "",
		`"credential" gives each credential its own process or session`)
	flags.DurationVar(timeout, "call-timeout", 0, "how long a call may take, up to 5m")
}

func mcpAuthorizeCommand() *cobra.Command {
	var choice api.Authorization
	const short = "Get the address at which to sign in to a server that needs OAuth"
	cmd := runtimeCommand("authorize NODE SERVER", short, func(c *Context) (mcp.Raw, error) {
		return api.AuthorizeServer.Send(c, c.Client, choice, c.Args...)
	}, view{text: printAuthorization})
	cmd.Flags().StringVar(&choice.CallbackID, "callback", "",
		"on an AgentDock, where the browser returns to: local, agentdock or nexus")
	return cmd
}

func printAuthorization(c *Context, answer mcp.Object) {
	if address := answer.Text("authorization_url"); address != "" {
		c.Printf("Open this in a browser to sign in:\n\n  %s\n\n", cliutil.OneLine(address))
		printFields(c, answer, "expires_at")
		return
	}
	PrintList(c, objects(answer.Array("callback_options")), "The node gave no address to sign in at.",
		[]string{"REPEAT WITH", "TO RETURN TO"}, func(option mcp.Object) []string {
			return []string{"--callback " + option.Text("id"), option.Text("label")}
		})
}

func mcpEnvCommand() *cobra.Command {
	set := Action("set NODE SERVER NAME", "Set a variable to what standard input holds", setVariable)
	set.Args = cliutil.SecretArgs(3)
	set.Example = "  nexusd mcp env set laptop wiki WIKI_AUTH < key.txt"
	variables := listView("items", "The server has no variables.", []string{"NAME", "STATE"},
		func(item mcp.Object) []string { return []string{item.Text("key"), setOrNot(item.Flag("configured"))} })
	return cliutil.Group("env", "Set, unset and list a server's variables; no value is ever read back", set,
		runtimeCommand("list NODE SERVER",
			"List the names of a server's variables", Call(api.ListVariables), variables),
		runtimeCommand("unset NODE SERVER NAME", "Remove a variable", Call(api.UnsetVariable), view{text: printUnset}),
	)
}

func setVariable(c *Context) error {
	server, name := c.Args[1], c.Args[2]
	if err := mcpconfig.CheckVariable(name); err != nil {
		return err
	}
	value, err := c.ReadSecret()
	if err := cmp.Or(err, checkNames("set NODE SERVER NAME", c.Args)); err != nil {
		return err
	}
	raw, err := api.SetVariable.Send(c, c.Client, api.Variable{Value: &value}, c.Args...)
	done := view{text: func(c *Context, _ mcp.Object) { c.Printf("Set %s for %q.\n", name, server) }}
	return done.print(c, raw, err)
}

func printUnset(c *Context, answer mcp.Object) {
	server, name := c.Args[1], c.Args[2]
	if answer.Flag("removed") {
		c.Printf("Unset %s for %q.\n", name, server)
	} else {
		c.Printf("%s was not set for %q.\n", name, server)
	}
}
