package pluginhost

import (
	"context"
	"encoding/json"
	"slices"

	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/hostcore"
	"github.com/nexusd/nexusd/sdk/protocol"
)

// CheckSettings changes nothing. It fails with fault.ConfirmationRequired if the plugin warns of these changes.
func (h *Host) CheckSettings(ctx context.Context, name string, changes map[string]json.RawMessage) error {
	return h.manageOne(ctx, name, func(ctx context.Context, p *plugin, v *version) error {
		if !slices.Contains(v.GetMethods(), protocol.SettingsWarningMethod) {
			return nil
		}
		warn := func(settings []byte) error { return h.settingsWarning(ctx, p, name, settings) }
		saveNothing := func(func(hostcore.Tx) error) error { return nil }
		return p.state.Configure(v.Declaration, changes, warn, saveNothing)
	})
}

func (h *Host) settingsWarning(ctx context.Context, p *plugin, name string, settings []byte) error {
	process := p.running()
	if process == nil {
		return fault.New(fault.ConfirmationRequired,
			"The plugin %s is not running, so it cannot say whether these settings would delete data or send "+
				"it elsewhere.", name)
	}
	ctx, cancel := context.WithTimeoutCause(ctx, h.opts.Timeout, errSlowSettings)
	defer cancel()
	answer, err := process.instance.Invoke(ctx, p.state.Self, protocol.SettingsWarningMethod, settings)
	if err != nil {
		return err
	}
	var warning string
	if json.Unmarshal(answer, &warning) != nil {
		return fault.New(fault.InvalidResult,
			"The plugin %s answered %s with no string.", name, protocol.SettingsWarningMethod)
	}
	if warning == "" {
		return nil
	}
	return fault.New(fault.ConfirmationRequired, "%.1000s", warning)
}
