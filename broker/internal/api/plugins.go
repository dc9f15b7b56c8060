package api

import (
	"context"
	"encoding/json"
	"maps"
	"slices"
	"strings"

	"github.com/nexusd/nexusd/agentlink/fault"
	"github.com/nexusd/nexusd/broker/internal/audit"
	"github.com/nexusd/nexusd/broker/internal/pluginhost"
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
		return nil, fault.New(fault.Forbidden, `Plugins are installed on the broker's host only, with "nexusd plugin install".`)
	}
	info, err := a.Plugins.Install(r.Context(), r.Body)
	if err == nil {
		a.record(r, audit.Record{Action: "plugin.install", Subject: info.Name + " sha256:" + info.SHA256})
	}
	return info, err
}

func (a *API) controlPlugin(r request) (any, error) {
	name, action := r.PathValue("plugin"), r.PathValue("action")
	control := map[string]func(context.Context, string) error{
		"restart": a.Plugins.Restart, "enable": a.Plugins.Enable, "disable": a.Plugins.Disable,
	}[action]
	if control == nil {
		return nil, fault.New(fault.NotFound, "A plugin can be told to restart, enable or disable.")
	}
	if err := control(r.Context(), name); err != nil {
		return nil, err
	}
	a.record(r, audit.Record{Action: "plugin." + action, Subject: name})
	return a.Plugins.Info(name)
}

// RemovedPlugin answers DELETE /v1/plugins/{plugin}.
type RemovedPlugin struct {
	Name   string `json:"name"`
	Purged bool   `json:"purged"`
}

func (a *API) removePlugin(r request) (any, error) {
	name, purge := r.PathValue("plugin"), r.URL.Query().Get("purge") == "true"
	if err := a.Plugins.Remove(r.Context(), name, purge); err != nil {
		return nil, err
	}
	a.record(r, audit.Record{Action: map[bool]string{false: "plugin.remove", true: "plugin.purge"}[purge], Subject: name})
	return RemovedPlugin{name, purge}, nil
}

func (a *API) showSettings(r request) (any, error) { return a.Plugins.Settings(r.PathValue("plugin")) }

func (a *API) changeSettings(r request) (any, error) {
	var changes map[string]json.RawMessage
	if err := r.decode(&changes); err != nil {
		return nil, err
	}
	name := r.PathValue("plugin")
	if err := a.Plugins.Configure(r.Context(), name, changes); err != nil {
		return nil, err
	}
	a.record(r, audit.Record{Action: "plugin.config", Subject: name + " " + strings.Join(slices.Sorted(maps.Keys(changes)), ",")})
	return a.Plugins.Settings(name)
}
