package api

import (
	"context"
	"encoding/json"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/service/pluginhost"
	"github.com/nexusd/nexusd/internal/fault"
)

// installPattern takes a program as its body, not JSON.
const installPattern = "POST /v1/plugins"

// PluginList answers GET /v1/plugins.
type PluginList struct {
	Plugins []pluginhost.Info `json:"plugins"`
}

func (a *API) listPlugins(request) (any, error) { return PluginList{a.Plugins.List()}, nil }

func (a *API) showPlugin(r request) (any, error) { return a.Plugins.Info(r.PathValue("plugin")) }

// installPlugin runs a program as the broker's user, which the API token does not earn.
func (a *API) installPlugin(r request) (any, error) {
	if r.owner != a.Access.Local() {
		return nil, fault.New(fault.Forbidden,
			`Plugins are installed on the broker's host only, with "nexusd plugin install".`)
	}
	return a.Plugins.Install(r.Context(), r.owner, r.Body)
}

func (a *API) controlPlugin(r request) (any, error) {
	name, action := r.PathValue("plugin"), r.PathValue("action")
	control := map[string]func(context.Context, *authn.Principal, string) error{
		"restart": a.Plugins.Restart, "enable": a.Plugins.Enable, "disable": a.Plugins.Disable,
	}[action]
	if control == nil {
		return nil, fault.New(fault.NotFound, "A plugin can be told to restart, enable or disable.")
	}
	if err := control(r.Context(), r.owner, name); err != nil {
		return nil, err
	}
	return a.Plugins.Info(name)
}

// RemovedPlugin answers DELETE /v1/plugins/{plugin}.
type RemovedPlugin struct {
	Name   string `json:"name"`
	Purged bool   `json:"purged"`
}

func (a *API) removePlugin(r request) (any, error) {
	name, purge := r.PathValue("plugin"), r.URL.Query().Get("purge") == "true"
	if err := a.Plugins.Remove(r.Context(), r.owner, name, purge); err != nil {
		return nil, err
	}
	return RemovedPlugin{name, purge}, nil
}

func (a *API) showSettings(r request) (any, error) { return a.Plugins.Settings(r.PathValue("plugin")) }

func (a *API) changeSettings(r request) (any, error) {
	var changes map[string]json.RawMessage
	if err := r.decode(&changes); err != nil {
		return nil, err
	}
	name := r.PathValue("plugin")
	if r.URL.Query().Get("confirmed") != "true" {
		if err := a.Plugins.CheckSettings(r.Context(), name, changes); err != nil {
			return nil, err
		}
	}
	if err := a.Plugins.Configure(r.Context(), r.owner, name, changes); err != nil {
		return nil, err
	}
	return a.Plugins.Settings(name)
}
