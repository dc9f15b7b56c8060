package pluginhost

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"maps"
	"os"
	"slices"
	"strings"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/hostcore"
)

func (h *Host) manageOne(
	ctx context.Context, name string, change func(context.Context, *plugin, *version) error,
) error {
	return h.manage(ctx, func(ctx context.Context) error {
		p, err := h.find(name)
		if err := cmp.Or(h.checkNotDeploying(name), err); err != nil {
			return err
		}
		return change(ctx, p, p.version.Load())
	})
}

// Restart swaps in a new process of the same program.
func (h *Host) Restart(ctx context.Context, by *authn.Principal, name string) error {
	return h.manageOne(ctx, name, func(ctx context.Context, _ *plugin, v *version) error {
		if !v.enabled {
			return fault.New(fault.Conflict, `The plugin %s is disabled. "nexusd plugin enable" starts it.`, name)
		}
		_, err := h.deploy(ctx, v.program, name, by.AuditRecord("plugin.restart", name))
		return err
	})
}

// Enable starts a disabled plugin. If that fails it stays disabled.
func (h *Host) Enable(ctx context.Context, by *authn.Principal, name string) error {
	return h.manageOne(ctx, name, func(ctx context.Context, _ *plugin, v *version) error {
		entry := by.AuditRecord("plugin.enable", name)
		if v.enabled {
			return h.opts.Audit.Commit(entry, nil)
		}
		_, err := h.deploy(ctx, v.program, name, entry)
		return err
	})
}

// Disable stops a plugin at once, with its open calls. It keeps its names and data.
func (h *Host) Disable(ctx context.Context, by *authn.Principal, name string) error {
	return h.manageOne(ctx, name, func(_ context.Context, p *plugin, v *version) error {
		disabled := &version{v.Declaration, v.program, false}
		if err := p.save(disabled, by.AuditRecord("plugin.disable", name), nil); err != nil {
			return err
		}
		p.shutDown(disabled)
		return nil
	})
}

func (p *plugin) shutDown(disabled *version) {
	p.activate(disabled)
	p.stopSupervising()
	p.stopProcesses()
}

// Remove uninstalls a plugin. Its storage, settings and credentials wait for the
// next of that name, unless purge is set; that also serves one already removed.
func (h *Host) Remove(ctx context.Context, by *authn.Principal, name string, purge bool) error {
	return h.manage(ctx, func(context.Context) error {
		if err := h.checkNotDeploying(name); err != nil {
			return err
		}
		p, err := h.find(name)
		if err == nil {
			err = p.checkNotBundled("removed")
		} else if purge && h.hasData(name) {
			err = nil
		}
		if err != nil {
			return err
		}
		action := "plugin.remove"
		change := func(tx store.Tx) error { return tx.Delete(recordKeyPrefix + name) }
		if purge {
			action = "plugin.purge"
			change = func(tx store.Tx) error {
				tx.Raise(store.Vital) // one that was removed earlier has no record to replace
				return store.SetJSON(tx, recordKeyPrefix+name, record{Purging: true})
			}
		}
		if err := h.opts.Audit.Commit(by.AuditRecord(action, name), change); err != nil {
			return err
		}
		if p != nil {
			err = p.remove()
		}
		return errors.Join(err, h.finishPurge(name))
	})
}

// finishPurge deletes a plugin's data if its record says so. That takes many transactions, and can be repeated.
func (h *Host) finishPurge(name string) error {
	var stored record
	err := h.opts.Store.View(context.Background(), func(tx store.Tx) (err error) {
		stored, err = store.GetJSON[record](tx, recordKeyPrefix+name)
		return err
	})
	if errors.Is(err, store.ErrNotFound) {
		return nil
	}
	if err != nil || !stored.Purging {
		return err
	}
	if err := hostcore.Purge(storageOf(h.opts.Store, name)); err != nil {
		return err
	}
	return h.opts.Store.Update(context.Background(), func(tx store.Tx) error {
		return tx.Delete(recordKeyPrefix + name)
	})
}

func (p *plugin) remove() error {
	h, v := p.host, p.version.Load()
	p.shutDown(&version{v.Declaration, v.program, false})
	p.uninstall()
	plugins := maps.Clone(*h.plugins.Load())
	delete(plugins, p.name)
	h.publish(plugins)
	return os.RemoveAll(h.cacheDir(p.name))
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

// Configure changes settings. A running plugin applies or refuses them first; one
// that is not running gets them at its next start.
func (h *Host) Configure(
	ctx context.Context, by *authn.Principal, name string, changes map[string]json.RawMessage,
) error {
	entry := by.AuditRecord("plugin.config", name+" "+strings.Join(slices.Sorted(maps.Keys(changes)), ","))
	save := func(change func(hostcore.Tx) error) error {
		return h.opts.Audit.Commit(entry, storageOf(h.opts.Store, name).within(change))
	}
	return h.manageOne(ctx, name, func(ctx context.Context, p *plugin, v *version) error {
		p.configuring.Lock()
		defer p.configuring.Unlock()
		process, applied := p.running(), false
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
