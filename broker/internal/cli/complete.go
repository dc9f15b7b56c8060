package cli

import (
	"context"
	"net/http"
	"net/url"

	"github.com/nexusd/nexusd/broker/internal/transport/api"
	"github.com/nexusd/nexusd/internal/cliutil"
	"github.com/nexusd/nexusd/internal/hostcore"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/sdk/protocol"
)

// completions asks the running broker for names. With none running, nothing is offered.
func completions(client *api.Client) map[string]cliutil.Names {
	all := func(things string) cliutil.Names {
		return func(ctx context.Context, _ []string) []string { return ListNames(ctx, client, "/v1/"+things, things) }
	}
	permissions := func(ctx context.Context, _ []string) (names []string) {
		var answer api.PluginList
		_ = client.Do(ctx, http.MethodGet, "/v1/plugins", nil, &answer) // as above
		for _, plugin := range answer.Plugins {
			for _, permission := range plugin.Permissions {
				if hostcore.CanHold(protocol.Token, permission) {
					names = append(names, plugin.Name+"."+permission.GetName())
				}
			}
		}
		return names
	}
	return map[string]cliutil.Names{
		"NODE": all("nodes"), "TOKEN": all("tokens"), "PLUGIN": all("plugins"), "TOOL": all("tools"),
		"GRANT": func(ctx context.Context, _ []string) (ids []string) {
			var answer api.GrantList
			_ = client.Do(ctx, http.MethodGet, "/v1/grants", nil, &answer) // as above
			for _, grant := range answer.Grants {
				ids = append(ids, grant.ID)
			}
			return ids
		},
		"--permission": permissions, "--without": permissions,
		"SERVER": func(ctx context.Context, args []string) []string {
			return ListNames(ctx, client, "/v1/nodes/"+url.PathEscape(args[0]), "servers")
		},
		"--node": all("nodes"), "--tool": all("tools"), "--who": all("tokens"), "--log-level": cliutil.LogLevels,
	}
}

// ListNames returns the names in a list.
func ListNames(ctx context.Context, client *api.Client, path, member string) (names []string) {
	var answer mcp.Raw
	_ = client.Do(ctx, http.MethodGet, path, nil, &answer) // a prompt is no place for an error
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
