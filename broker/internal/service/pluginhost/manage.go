package pluginhost

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/internal/clock"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/hostcore"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/sdk/protocol"
)

// manage runs one management change at a time. It is cancelled with ctx, when the host closes, or when this broker
// stops leading. When it returns, the change holds on every broker that answers.
func (h *Host) manage(ctx context.Context, change func(context.Context) error) error {
	h.changes.RLock()
	defer h.changes.RUnlock()
	term := h.term.Load()
	if term == nil {
		return errNotLeading
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(*term, cancel)()
	release, err := h.HoldFiles(ctx)
	if err == nil {
		defer h.share() // the change is stored, and the bulletin is tried again
		defer release()
	}
	if (*term).Err() != nil && h.opts.Cluster != nil {
		return errNotLeading
	} else if err := cmp.Or(err, h.ctx.Err()); err != nil {
		return err
	}
	err = change(ctx)
	h.sweepFiles()
	if h.sweepShared() != nil {
		clock.Wake(h.wake.files)
	}
	if errors.Is(err, context.Canceled) && (*term).Err() != nil && h.opts.Cluster != nil {
		return errLeaderLost
	}
	return err
}

// unlocked lets other plugins be managed during a long wait. Host.deploying keeps
// them from this one's name, claims and file.
func (h *Host) unlocked(wait func() error) error {
	<-h.managing
	defer func() { h.managing <- struct{}{} }()
	return wait()
}

func (h *Host) checkNotDeploying(name string) error {
	if h.deploying[name] != nil {
		return fault.New(fault.Conflict,
			"A new process of %s is starting, so nothing was changed. Try again when that command has ended.", name)
	}
	return nil
}

// HoldFiles blocks management changes until release, so the programs and their records stay as they are.
func (h *Host) HoldFiles(ctx context.Context) (release func(), err error) {
	select {
	case h.managing <- struct{}{}:
		return func() { <-h.managing }, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func (h *Host) manageOne(ctx context.Context, name string, do func(context.Context, *plugin, *version) error) error {
	return h.manage(ctx, func(ctx context.Context) error {
		p, err := h.find(name)
		if err := cmp.Or(h.checkNotDeploying(name), err); err != nil {
			return err
		}
		return do(ctx, p, p.version.Load())
	})
}

// Control takes one of three actions. "restart" swaps in a new process of the same program. "enable" starts a disabled
// plugin, which stays disabled if that fails. "disable" stops it at once, with its open calls; it keeps names and data.
func (h *Host) Control(ctx context.Context, by *authn.Principal, name, action string) error {
	if action != "restart" && action != "enable" && action != "disable" {
		return fault.New(fault.NotFound, "A plugin can be told to restart, enable or disable.")
	}
	return h.tell(ctx, "control", order{By: auditorOf(by), Name: name, Action: action})
}

func (h *Host) control(ctx context.Context, o order) (any, error) {
	name, action := o.Name, o.Action
	return nil, h.manageOne(ctx, name, func(ctx context.Context, p *plugin, v *version) error {
		entry := o.By.record("plugin."+action, name)
		switch {
		case action == "disable":
			disabled := &version{Declaration: v.Declaration, program: v.program}
			if err := p.save(disabled, entry, nil); err != nil {
				return err
			}
			p.activate(disabled)
			p.stopProcesses()
			return nil
		case action == "restart" && !v.enabled:
			return fault.New(fault.Conflict, `The plugin %s is disabled. "nexusd plugin enable" starts it.`, name)
		case action == "enable" && v.enabled:
			return h.opts.Audit.Commit(entry, nil)
		}
		_, err := h.deploy(ctx, v.program, name, entry)
		return err
	})
}

// Remove uninstalls a plugin. Its storage, settings and credentials wait for the
// next of that name, unless purge is set; purge also works on one already removed.
func (h *Host) Remove(ctx context.Context, by *authn.Principal, name string, purge bool) error {
	return h.tell(ctx, "remove", order{By: auditorOf(by), Name: name, Purge: purge})
}

func (h *Host) remove(ctx context.Context, o order) (any, error) {
	name, purge := o.Name, o.Purge
	return nil, h.manage(ctx, func(context.Context) error {
		p, err := h.find(name)
		if err == nil {
			err = p.checkNotBundled("removed")
		} else if purge && h.hasData(name) {
			err = nil
		}
		if err := cmp.Or(h.checkNotDeploying(name), err); err != nil {
			return err
		}
		action := "plugin.remove"
		change := func(tx store.Tx) error { return tx.Delete(keyPrefix + name) }
		if purge {
			action = "plugin.purge"
			change = func(tx store.Tx) error {
				tx.Raise(store.Vital) // one that was removed earlier has no record to replace
				return store.SetJSON(tx, keyPrefix+name, record{Purging: true})
			}
		}
		policies, dropPolicies := h.withoutGuardsOf(name)
		both := func(tx store.Tx) error { return errors.Join(change(tx), dropPolicies(tx)) }
		if err := h.opts.Audit.Commit(o.By.record(action, name), both); err != nil {
			return err
		}
		h.guardPolicies.Store(&policies)
		if p != nil {
			v := p.version.Load()
			p.activate(&version{Declaration: v.Declaration, program: v.program})
			p.stopProcesses()
			p.endGuarding()
			plugins := maps.Clone(*h.plugins.Load())
			delete(plugins, name)
			h.publish(plugins)
			err = os.RemoveAll(h.cacheDir(name))
			_ = h.share() // the others' guard processes end before their data does; manage shares again
		}
		return errors.Join(err, h.finishPurge(name))
	})
}

// finishPurge deletes a plugin's data if its record says so. That takes many transactions, and can be repeated.
func (h *Host) finishPurge(name string) error {
	stored, err := readRecord(h.opts.Store, name)
	if errors.Is(err, store.ErrNotFound) {
		return nil
	}
	if err != nil || !stored.Purging {
		return err
	}
	if err := hostcore.Purge(storageOf(h.opts.Store, name)); err != nil {
		return err
	}
	return h.opts.Store.Update(context.Background(), func(tx store.Tx) error { return tx.Delete(keyPrefix + name) })
}

func (h *Host) hasData(name string) (found bool) {
	return hostcore.ValidName(name) && storageOf(h.opts.Store, name).View(func(tx hostcore.Tx) error {
		return tx.Scan("", "", false, func(string) (bool, error) {
			found = true
			return false, nil
		})
	}) == nil && found
}

// Settings returns a plugin's settings, without the values of secrets.
func (h *Host) Settings(name string) (hostcore.Settings, error) {
	p, err := h.find(name)
	if err != nil {
		return hostcore.Settings{}, err
	}
	return p.state.Settings(p.version.Load().Declaration)
}

// CheckFirstUsers refuses another admin a change to the settings that concern the first user's private data.
func (h *Host) CheckFirstUsers(by *authn.Principal, name string, changes map[string]mcp.Raw) error {
	p, err := h.find(name)
	if err != nil {
		return err
	}
	for setting := range changes {
		if p.version.Load().IsFirstUsers(setting) && !by.Actor().Allows(authz.UsePrivate, authz.FirstUser) {
			return fault.At(setting, fault.New(fault.Forbidden,
				"The setting %s concerns the first user's private data, so only they can change it.", setting))
		}
	}
	return nil
}

// Configure changes settings. A running plugin applies or refuses them first; one
// that is not running gets them at its next start.
func (h *Host) Configure(ctx context.Context, by *authn.Principal, name string, changes map[string]mcp.Raw) error {
	return h.tell(ctx, "configure", order{By: auditorOf(by), Name: name, Changes: changes})
}

func (h *Host) configure(ctx context.Context, o order) (any, error) {
	name, changes := o.Name, o.Changes
	entry := o.By.record("plugin.config", settingsSubject(name, changes))
	save := func(change func(hostcore.Tx) error) error {
		return h.opts.Audit.Commit(entry, h.marking(settingsMark, storageOf(h.opts.Store, name).within(change)))
	}
	return nil, h.manageOne(ctx, name, func(ctx context.Context, p *plugin, v *version) error {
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
		h.publishGuards()          // their revisions have changed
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
	return h.tell(ctx, "check-settings", order{Name: name, Changes: changes})
}

func (h *Host) checkSettings(ctx context.Context, o order) (any, error) {
	return nil, h.manageOne(ctx, o.Name, func(ctx context.Context, p *plugin, v *version) error {
		if !slices.Contains(v.GetMethods(), protocol.SettingsWarningMethod) {
			return nil
		}
		warn := func(settings []byte) error { return p.settingsWarning(ctx, settings) }
		return p.state.Configure(v.Declaration, o.Changes, warn, saveNothing)
	})
}

func saveNothing(func(hostcore.Tx) error) error { return nil }

// TestsSettings reports whether TestSettings is of use.
func (h *Host) TestsSettings(name string) bool {
	p, err := h.find(name)
	return err == nil && slices.Contains(p.version.Load().GetMethods(), protocol.SettingsTestMethod)
}

// TestSettings has a plugin try its settings with these changes, which are not kept, and returns its report. It takes
// as long as the plugin does, so it holds up no other change.
func (h *Host) TestSettings(
	ctx context.Context, by *authn.Principal, name string, changes map[string]mcp.Raw,
) (report string, err error) {
	return give[string](ctx, h, "test-settings", order{By: auditorOf(by), Name: name, Changes: changes})
}

func (h *Host) testSettings(ctx context.Context, o order) (report any, err error) {
	name, changes := o.Name, o.Changes
	p, err := h.find(name)
	if err != nil {
		return "", err
	}
	process := p.running()
	if process == nil {
		return "", fault.New(fault.PluginUnavailable, "The plugin %s is not running, so it cannot test settings.", name)
	}
	err = p.state.Configure(p.version.Load().Declaration, changes, func(settings []byte) (err error) {
		h.opts.Audit.AddManagement(o.By.record("plugin.test", settingsSubject(name, changes)))
		report, err = p.askAboutSettings(ctx, process, protocol.SettingsTestMethod, settings)
		return err
	}, saveNothing)
	return report, err
}

func settingsSubject(name string, changes map[string]mcp.Raw) string {
	return strings.TrimSpace(name + " " + strings.Join(slices.Sorted(maps.Keys(changes)), ","))
}

func (p *plugin) askAboutSettings(
	ctx context.Context, process *process, method string, settings []byte,
) (string, error) {
	answer, err := process.instance.Invoke(ctx, p.state.Self, method, settings)
	if err != nil {
		return "", err
	}
	var sentence string
	if json.Unmarshal(answer, &sentence) != nil {
		return "", fault.New(fault.InvalidResult, "The plugin %s answered %s with no string.", p.name, method)
	}
	return fmt.Sprintf("%.1000s", sentence), nil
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
	warning, err := p.askAboutSettings(ctx, process, protocol.SettingsWarningMethod, settings)
	if err != nil || warning == "" {
		return err
	}
	return fault.New(fault.ConfirmationRequired, "%s", warning)
}
