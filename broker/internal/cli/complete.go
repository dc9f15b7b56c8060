package cli

import (
	"context"
	"maps"

	"github.com/spf13/cobra"

	"github.com/nexusd/nexusd/broker/internal/transport/api"
	"github.com/nexusd/nexusd/internal/cliutil"
	"github.com/nexusd/nexusd/internal/hostcore"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/sdk/protocol"
)

// Completions lists the words for each placeholder of a usage line, such as NODE, and each flag, such as --node.
// They come from the running broker. Errors are dropped, since a shell's prompt cannot show them.
type Completions map[string]func(*Context) []string

// Names completes the names of the items under member in a route's answer, or their ids where a name needs quoting.
func Names[T any](route api.Route[api.None, T], member string, args ...string) func(*Context) []string {
	return func(c *Context) (names []string) {
		answer, _ := api.Route[api.None, mcp.Raw]{Pattern: route.Pattern}.Call(c, c.Client, args...)
		for _, raw := range mcp.AsObject(answer).Array(member) {
			item := mcp.AsObject(raw)
			if name := item.Text("name"); cliutil.PlainWord.MatchString(name) {
				names = append(names, name)
			} else {
				names = append(names, item.Text("id"))
			}
		}
		return names
	}
}

func addCompletions(root *cobra.Command, bundled Completions) {
	nodes := Names(api.ListNodes, "nodes")
	tokens := Names(api.ListTokens, "tokens")
	tools := Names(api.ListTools, "tools")
	all := Completions{
		"NODE": nodes, "--node": nodes, "TOKEN": tokens, "--who": tokens, "TOOL": tools, "--tool": tools,
		"PLUGIN": Names(api.ListPlugins, "plugins"), "GRANT": grantIDs,
		"--permission": permissionNames, "--without": permissionNames,
		"SERVER": func(c *Context) []string { return Names(api.GetNode, "servers", c.Args[0])(c) },
	}
	maps.Copy(all, bundled)
	sources := map[string]cliutil.Names{"--log-level": cliutil.LogLevels}
	for placeholder, list := range all {
		sources[placeholder] = func(ctx context.Context, args []string) []string {
			return list(newContext(ctx, root, args))
		}
	}
	cliutil.Complete(root, sources)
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
