package api

import (
	"io"
	"net/http"

	"github.com/nexusd/nexusd/broker/internal/service/pluginhost"
	"github.com/nexusd/nexusd/broker/internal/transport/openapi"
	"github.com/nexusd/nexusd/internal/hostcore"
)

// PluginList answers ListPlugins.
type PluginList struct {
	Plugins []pluginhost.Info `json:"plugins"`
}

// RemovedPlugin answers RemovePlugin.
type RemovedPlugin struct {
	Name   string `json:"name"`
	Purged bool   `json:"purged"`
}

// The routes that manage plugins.
var (
	ListPlugins = Route[None, PluginList]{
		Pattern: "GET /v1/plugins", ID: "listPlugins", Summary: "List the plugins",
		serve: func(r *request, _ None) (PluginList, error) { return PluginList{r.admin.Plugins()}, nil },
	}
	InstallPlugin = Route[io.Reader, pluginhost.Info]{
		Pattern: "POST /v1/plugins", ID: "installPlugin",
		Summary: "Install or upgrade a plugin; the body is its program", Status: http.StatusCreated, Auth: openapi.Host,
		serve: func(r *request, program io.Reader) (pluginhost.Info, error) {
			return r.admin.InstallPlugin(r.Context(), program)
		},
	}
	GetPlugin = Route[None, pluginhost.Info]{
		Pattern: "GET /v1/plugins/{plugin}", ID: "getPlugin", Summary: "Show a plugin",
		serve: func(r *request, _ None) (pluginhost.Info, error) { return r.admin.Plugin(r.PathValue("plugin")) },
	}
	RemovePlugin = Route[None, RemovedPlugin]{
		Pattern: "DELETE /v1/plugins/{plugin}", ID: "removePlugin", Summary: "Uninstall a plugin",
		Params: []Param{{Name: "purge", Type: "boolean", Description: "Delete its data too."}},
		serve: func(r *request, _ None) (RemovedPlugin, error) {
			removed := RemovedPlugin{Name: r.PathValue("plugin"), Purged: r.query("purge") == "true"}
			return removed, r.admin.RemovePlugin(r.Context(), removed.Name, removed.Purged)
		},
	}
	ControlPlugin = Route[None, pluginhost.Info]{
		Pattern: "POST /v1/plugins/{plugin}/{action}", ID: "controlPlugin",
		Summary: "Restart, enable or disable a plugin",
		Params:  []Param{{Name: "action", Enum: []string{"restart", "enable", "disable"}}},
		serve: func(r *request, _ None) (pluginhost.Info, error) {
			return r.admin.ControlPlugin(r.Context(), r.PathValue("plugin"), r.PathValue("action"))
		},
	}
	GetSettings = Route[None, hostcore.Settings]{
		Pattern: "GET /v1/plugins/{plugin}/settings", ID: "getSettings",
		Summary: "Show a plugin's settings, without its secrets",
		serve:   func(r *request, _ None) (hostcore.Settings, error) { return r.admin.Settings(r.PathValue("plugin")) },
	}
	ChangeSettings = Route[anyObject, hostcore.Settings]{
		Pattern: "PATCH /v1/plugins/{plugin}/settings", ID: "changeSettings",
		Summary: "Change settings; null resets one",
		Params: []Param{{
			Name: "confirmed", Type: "boolean",
			Description: "Go on although the plugin warns, as when data would be deleted.",
		}},
		serve: func(r *request, changes anyObject) (hostcore.Settings, error) {
			plugin := r.PathValue("plugin")
			if err := r.admin.ChangeSettings(r.Context(), plugin, changes, r.query("confirmed") == "true"); err != nil {
				return hostcore.Settings{}, err
			}
			return r.admin.Settings(plugin)
		},
	}
)
