package api

import (
	"context"
	"encoding/json"
	"io"

	"github.com/nexusd/nexusd/broker/internal/service/admin"
	"github.com/nexusd/nexusd/broker/internal/service/pluginhost"
)

// CommandList answers ListCommands. Each command is the plugin contract's Command.
type CommandList struct {
	Plugins pluginhost.Commands `json:"plugins"`
}

// DiscardRequest is the body of DiscardLink.
type DiscardRequest struct {
	URL string `json:"url"`
}

// The routes that a command line needs besides those of management.
var (
	WhoAmI = Route[None, admin.Identity]{
		Pattern: "GET /v1/me/credential", ID: "whoAmI", Summary: "Show the request's own credential and user",
		serve: func(r *request, _ None) (admin.Identity, error) { return r.admin.Identity() },
	}
	LogOut = Route[None, admin.Identity]{
		Pattern: "DELETE /v1/me/credential", ID: "logOut", Summary: `End the request's own "nexusd login"`,
		serve: func(r *request, _ None) (admin.Identity, error) { return r.admin.LogOut() },
	}
	ListCommands = Route[None, CommandList]{
		Pattern: "GET /v1/me/commands", ID: "listCommands", Summary: "List the commands of each installed plugin",
		Shape: commandList{},
		serve: func(r *request, _ None) (CommandList, error) {
			commands, err := r.admin.PluginCommands()
			return CommandList{commands}, err
		},
	}
	DiscardLink = Route[DiscardRequest, struct{}]{
		Pattern: "POST /v1/nodes/discard-link", ID: "discardLink", Required: []string{"url"},
		Summary: "End a file's link that this credential obtained, which frees the node's disk",
		serve: func(r *request, body DiscardRequest) (struct{}, error) {
			return struct{}{}, r.api.Transfers.DiscardOwn(r.Context(), r.actor, body.URL)
		},
	}
)

type commandList struct {
	Plugins map[string][]anyObject `json:"plugins"`
}

// InstalledCommands asks for what pluginhost.InstalledCommands reads on the broker's host. They are as unchecked.
func (c *Client) InstalledCommands(ctx context.Context) (pluginhost.Commands, error) {
	content, err := ListCommands.Open(ctx, c, None{})
	if err != nil {
		return nil, err
	}
	defer content.Close()
	var list CommandList
	err = json.NewDecoder(io.LimitReader(content, pluginhost.MaxCommandsSize)).Decode(&list)
	return list.Plugins, err
}
