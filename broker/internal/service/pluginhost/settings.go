package pluginhost

import (
	"context"
	"encoding/json"
	"errors"
	"maps"
	"slices"
	"strings"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/hostcore"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/sdk/protocol"
)

// Settings returns a plugin's settings, without the values of secrets.
func (h *Host) Settings(name string) (hostcore.Settings, error) {
	p, err := h.find(name)
	if err != nil {
		return hostcore.Settings{}, err
	}
	return p.state.Settings(p.version.Load().Declaration)
}

// Configure changes settings. A running plugin applies or refuses them first; one
// that is not running gets them at its next start.
func (h *Host) Configure(ctx context.Context, by *authn.Principal, name string, changes map[string]mcp.Raw) error {
	entry := by.AuditRecord("plugin.config", name+" "+strings.Join(slices.Sorted(maps.Keys(changes)), ","))
	save := func(change func(hostcore.Tx) error) error {
		return h.opts.Audit.Commit(entry, storageOf(h.opts.Store, name).within(change))
	}
	return h.manageOne(ctx, name, func(ctx context.Context, p *plugin, v *version) error {
		p.configuring.Lock()
		defer p.configuring.Unlock()
		process := p.running()
		applied := false
		err := p.state.Configure(v.Declaration, changes, func(settings []byte) error {
			if process == nil {
				return nil
			}
			ctx, cancel := context.WithTimeoutCause(context.WithoutCancel(ctx), h.opts.Timeout, errSlowSettings)
			defer cancel()
			err := process.instance.Configure(ctx, settings)
			applied = err == nil || errors.Is(err, errSlowSettings)
			return err
		}, save)
		if err != nil && applied { // it may hold settings that were not stored
			process.end(errors.New("it was restarted to return to the stored settings"))
		}
		return err
	})
}

var errSlowSettings = fault.New(fault.PluginUnavailable,
	"The plugin did not take the settings in time, so nothing was changed.")

// CheckSettings changes nothing. It fails with fault.ConfirmationRequired if the plugin warns of these changes.
func (h *Host) CheckSettings(ctx context.Context, name string, changes map[string]mcp.Raw) error {
	return h.manageOne(ctx, name, func(ctx context.Context, p *plugin, v *version) error {
		if !slices.Contains(v.GetMethods(), protocol.SettingsWarningMethod) {
			return nil
		}
		warn := func(settings []byte) error { return p.settingsWarning(ctx, settings) }
		saveNothing := func(func(hostcore.Tx) error) error { return nil }
		return p.state.Configure(v.Declaration, changes, warn, saveNothing)
	})
}

func (p *plugin) settingsWarning(ctx context.Context, settings []byte) error {
	process := p.running()
	if process == nil {
		return fault.New(fault.ConfirmationRequired,
			"The plugin %s is not running, so it cannot say whether these settings would delete data or send "+
				"it elsewhere.", p.name)
	}
	ctx, cancel := context.WithTimeoutCause(ctx, p.host.opts.Timeout, errSlowSettings)
	defer cancel()
	answer, err := process.instance.Invoke(ctx, p.state.Self, protocol.SettingsWarningMethod, settings)
	if err != nil {
		return err
	}
	var warning string
	if json.Unmarshal(answer, &warning) != nil {
		return fault.New(fault.InvalidResult,
			"The plugin %s answered %s with no string.", p.name, protocol.SettingsWarningMethod)
	}
	if warning == "" {
		return nil
	}
	return fault.New(fault.ConfirmationRequired, "%.1000s", warning)
}
