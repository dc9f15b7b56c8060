// Package cli has the commands of nexusd. Most call one route of the running broker and print its answer: see Command.
package cli

import (
	"context"
	"os"
	"runtime"

	"github.com/spf13/cobra"

	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/broker/internal/cli/scaffold"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/service/pluginhost"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
	"github.com/nexusd/nexusd/internal/cliutil"
	"github.com/nexusd/nexusd/internal/hostcore"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/openapi"
	"github.com/nexusd/nexusd/internal/termtext"
	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/protocol"
)

// pluginCommandName starts this program as one of its bundled plugins.
const pluginCommandName = "bundled-plugin"

// Program is what a main package adds to the broker's own commands.
type Program struct {
	// Version is the linker's, if it has set one.
	Version string
	// Plugins are the bundled ones.
	Plugins []Plugin
	// Commands join the broker's own.
	Commands []*cobra.Command
}

// Plugin is a bundled plugin. Making one takes milliseconds, so a process makes only those that it needs.
type Plugin struct {
	Name string
	New  func() *sdk.Plugin
}

// Main runs the command line and exits.
func Main(p Program) {
	p.Version = cliutil.Version(p.Version)
	// This comes before the commands, whose flags and signal handling are not a plugin's.
	if len(os.Args) == 3 && os.Args[1] == pluginCommandName {
		for _, plugin := range p.Plugins {
			if plugin.Name == os.Args[2] {
				p.build(plugin).Serve()
			}
		}
	}
	root := &cobra.Command{
		Use: "nexusd", Version: p.Version,
		Long: "Nexusd gives MCP clients one URL for the tools and files of all your machines.\n" +
			"Try it with: nexusd demo",
	}
	addTargetFlags(root, cliutil.DefaultDir("nexusd"))
	cliutil.AddJSONFlag(root)
	root.AddCommand(
		runsBroker(p.serveCommand()), runsBroker(p.demoCommand()), ignoresLogin(p.openAPICommand()),
		loginCommand(), logoutCommand(), whoAmICommand(), healthCommand(), doctorCommand(), auditCommand(),
		pairCommand(), nodeCommand(), taskCommand(), skillCommand(), mcpCommand(), toolCommand(), callCommand(),
		copyCommand(),
		pluginCommand(), adminCommand(), userCommand(), tokenCommand(), grantCommand(), approvalCommand(),
		jobCommand(),
		guardCommand(), clusterCommand(),
		hostOnly(backupCommand()), restoreCommand(), ignoresLogin(archiveServiceCommand()),
	)
	root.AddCommand(p.Commands...)
	sources := completionSources(root)
	cliutil.Complete(root, sources)
	p.addPluginCommands(root, os.Args[1:], sources)
	cliutil.Main(root, "NEXUS_", dataDirFlag)
}

func (p Program) build(bundled Plugin) *sdk.Plugin {
	plugin := bundled.New()
	plugin.Version = p.Version
	return plugin
}

func (p Program) newBroker(root *cobra.Command, config broker.Config) (*broker.Broker, error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	path := self
	if runtime.GOOS == "linux" {
		path = "/proc/self/exe" // still this version, after an upgrade has replaced the file
	}
	for _, plugin := range p.Plugins {
		manifest := p.build(plugin).Manifest()
		args := []string{self, pluginCommandName, manifest.GetName()}
		config.Bundled = append(config.Bundled, broker.Bundled{Manifest: manifest, Path: path, Args: args})
	}
	config.Version = p.Version
	config.ReservedCommands = takenNames(root)
	return broker.New(config)
}

func (p Program) openAPICommand() *cobra.Command {
	return Action("openapi", "Print the OpenAPI description of /v1", func(c *Context) error {
		var parts []openapi.Part
		for _, plugin := range p.Plugins {
			manifest := p.build(plugin).Manifest()
			parts = append(parts, openapi.Part{Plugin: manifest.GetName(), Fragment: manifest.GetOpenapiJson()})
		}
		_, err := c.Write(api.Describe(parts))
		return err
	})
}

// Completions lists the words for each placeholder of a usage line, such as NODE, and each flag, such as --node.
// They come from the running broker. Errors are dropped, since a shell's prompt cannot show them.
type Completions map[string]func(*Context) []string

// Names completes the names of the items under member in a route's answer, or their ids where a name needs quoting.
func Names[T any](route api.Route[api.None, T], member string, args ...string) func(*Context) []string {
	return func(c *Context) (names []string) {
		answer, _ := api.Route[api.None, mcp.Raw]{Pattern: route.Pattern}.Call(c, c.Client, args...)
		for _, raw := range mcp.AsObject(answer).Array(member) {
			item := mcp.AsObject(raw)
			if name := item.Text("name"); termtext.PlainWord.MatchString(name) {
				names = append(names, name)
			} else {
				names = append(names, item.Text("id"))
			}
		}
		return names
	}
}

func completionSources(root *cobra.Command) map[string]cliutil.Names {
	nodes := Names(api.ListNodes, "nodes")
	tokens := Names(api.ListTokens, "tokens")
	tools := Names(api.ListCatalog, "tools")
	all := Completions{
		"NODE": nodes, "--node": nodes, "TOKEN": tokens, "--who": tokens, "TOOL": tools, "--tool": tools,
		"PLUGIN": Names(api.ListPlugins, "plugins"), "GRANT": grantIDs, "GUARD": Names(api.ListGuards, "guards"),
		"CREDENTIAL": func(c *Context) []string { return append(tokens(c), grantIDs(c)...) },
		"USER":       Names(api.ListUsers, "users"), "--user": Names(api.ListUsers, "users"),
		"--permission": permissionNames, "--without": permissionNames,
		"SERVER": func(c *Context) []string { // its node is the first argument, if there is one
			return Names(api.GetNode, "servers", c.Args[:min(len(c.Args), 1)]...)(c)
		},
	}
	sources := map[string]cliutil.Names{
		"--lang":      cliutil.OneOf(scaffold.Go, scaffold.Python),
		"--log-level": cliutil.LogLevels, "--list": cliutil.OneOf(authz.FullList, authz.CompactList),
		"--role":       cliutil.OneOf(string(authz.Admin), string(authz.Member), string(authz.Auditor)),
		"--on-failure": cliutil.OneOf(pluginhost.RefuseOnFailure, pluginhost.AllowOnFailure),
	}
	for placeholder, list := range all {
		sources[placeholder] = func(ctx context.Context, args []string) []string {
			client, err := targetOf(root).client()
			if err != nil {
				return nil
			}
			return list(&Context{Context: ctx, Cmd: root, Args: args, Client: client})
		}
	}
	return sources
}

func grantIDs(c *Context) (ids []string) {
	grants, _ := listGrants(c)
	for _, grant := range grants {
		ids = append(ids, grant.ID)
	}
	return ids
}

func permissionNames(c *Context) (names []string) {
	plugins, _ := listPlugins(c)
	for _, plugin := range plugins {
		for _, permission := range plugin.Permissions {
			if hostcore.CanHold(protocol.Token, permission) {
				names = append(names, plugin.Name+"."+permission.GetName())
			}
		}
	}
	return names
}
