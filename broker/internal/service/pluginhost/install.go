package pluginhost

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/internal/clock"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/hostcore"
	pb "github.com/nexusd/nexusd/sdk/pluginv1"
)

// maxDraining bounds the old processes of one plugin that are still finishing calls.
const maxDraining = 8

// Install copies a program, or the tar of a folder, and starts it. It replaces a plugin of the same name
// without failing a call, or fails and leaves that one running.
func (h *Host) Install(ctx context.Context, by *authn.Principal, file io.Reader) (Info, error) {
	return give[Info](ctx, h, "install", order{By: auditorOf(by), file: file})
}

func (h *Host) install(ctx context.Context, o order) (info any, err error) {
	err = h.manage(ctx, func(ctx context.Context) error {
		sum, err := h.storeFile(o.file)
		if err != nil {
			return err
		}
		p, err := h.deploy(ctx, program{sha256: sum}, "", o.By.record("plugin.install", ""))
		if err == nil {
			info = p.details()
		}
		return err
	})
	return info, err
}

// Inspect describes what Install would install, or fails as that would before the plugin's Start. It runs the program,
// which gets no storage and no calls.
func (h *Host) Inspect(ctx context.Context, by *authn.Principal, file io.Reader) (Info, error) {
	return give[Info](ctx, h, "inspect", order{By: auditorOf(by), file: file})
}

func (h *Host) inspect(ctx context.Context, o order) (any, error) {
	var info Info
	err := h.manage(ctx, func(ctx context.Context) error {
		sum, err := h.storeFile(o.file)
		if err != nil {
			return err
		}
		if err := h.opts.Audit.Commit(o.By.record("plugin.inspect", "sha256:"+sum), nil); err != nil {
			return err
		}
		process, declaration, err := h.launch(ctx, program{sha256: sum}, newOutput(h.opts.Log))
		if err != nil {
			return notStarted(process, err)
		}
		process.stopAndWait()
		info = (&version{Declaration: declaration, program: process.program}).info()
		info.State, info.Shadows = NotInstalled, h.shadowsOf(declaration)
		return h.checkFits(declaration, process.program)
	})
	return info, err
}

// checkFits refuses a program that may not take its place among the installed plugins.
func (h *Host) checkFits(d *hostcore.Declaration, prog program) error {
	var notBundled, commandsFree error
	if prog.bundled == nil {
		commandsFree = h.checkCommandsFree(d)
		if p := (*h.plugins.Load())[d.GetName()]; p != nil {
			notBundled = p.checkNotBundled("replaced")
		}
	}
	return cmp.Or(notBundled, h.checkNotDeploying(d.GetName()), h.checkConflicts(d), commandsFree)
}

// deploy starts a program, and makes it its plugin's enabled version.
// If want is set, that is the plugin which it must turn out to be. deploy sets the subject of entry.
func (h *Host) deploy(ctx context.Context, next program, want string, entry audit.Record) (*plugin, error) {
	process, declaration, err := h.launch(ctx, next, newOutput(h.opts.Log))
	if err != nil {
		return nil, notStarted(process, err)
	}
	name := declaration.GetName()
	p, known := (*h.plugins.Load())[name]
	err = h.checkFits(declaration, next)
	if want != "" && want != name {
		err = fault.New(fault.Conflict, "The program of %s now calls itself %s. Install it again.", want, name)
	}
	if err == nil && !known {
		err = h.finishPurge(name)
	}
	if err == nil && !known {
		p, err = h.newPlugin(name)
	}
	if err == nil && !known && h.opts.Cluster != nil {
		err = p.state.TakeOver()
	}
	if err == nil && want == "" {
		err = h.shareFile(ctx, next.sha256)
	}
	if err == nil {
		process.output.attach(p)
		h.deploying[p.name] = &version{Declaration: declaration, program: next, enabled: true}
		if h.opts.Cluster != nil {
			h.deploying[p.name].deployment = rand.Text()
		}
		defer delete(h.deploying, p.name)
		entry.Subject = cmp.Or(want, name+" sha256:"+next.sha256)
		err = p.swap(ctx, process, h.deploying[p.name], entry)
	}
	if err != nil {
		process.stopAndWait()
		if p != nil && !known {
			p.uninstall()
		}
		return nil, err
	}
	return p, nil
}

func notStarted(process *process, cause error) error {
	var lastOutput string
	if lines := process.lastLines(); len(lines) > 0 {
		lastOutput = " Its last output:\n" + strings.Join(lines[max(len(lines)-12, 0):], "\n")
	}
	return fault.New(fault.PluginUnavailable,
		"The plugin did not start, and nothing was changed: %s.%s", strings.TrimSuffix(cause.Error(), "."), lastOutput)
}

// swap starts next beside the current process, unless it has data to migrate:
// then calls wait, and the two never run at once.
func (p *plugin) swap(ctx context.Context, next *process, v *version, entry audit.Record) error {
	p.retire(nil)
	migrating, err := p.state.NeedsMigration(v.GetStorageFormat())
	if err != nil {
		return err
	}
	if len(p.draining) >= maxDraining {
		return p.stillBusy()
	}
	defer func() {
		if current := p.version.Load(); current != nil && current.enabled {
			p.supervise()
		}
	}()
	if migrating {
		p.update(func() { p.migrating = true })
		defer p.update(func() { p.migrating = false })
		if err := p.pauseGuards(ctx); err != nil {
			return err
		}
		if err := p.stopWhenIdle(ctx); err != nil {
			return err
		}
		name, err := outdated(p.host.opts.Store, v.Manifest)
		if name != "" {
			err = p.host.opts.BackUp(name)
		}
		if err != nil {
			return err
		}
	}
	var saveErr error
	defer p.host.switching.Delete(p.name)
	commit := func(migration func(hostcore.Tx) error) error {
		p.host.switching.Store(p.name, true)
		saveErr = p.save(v, entry, migration)
		return saveErr
	}
	err = p.host.unlocked(func() error { return next.start(ctx, p, v.Declaration, commit) })
	if err != nil {
		return cmp.Or(saveErr, notStarted(next, err))
	}

	p.stopSupervising()
	old := p.running()
	p.update(func() {
		p.current = next
		p.failures = 0
		p.lastError = ""
		p.lastLines = nil
	})
	p.activate(v)
	p.retire(old)
	p.log.Info().Int("pid", next.child.pid()).Str("version", v.GetVersion()).Msg("plugin is running")
	p.noteRunning(next)
	return nil
}

// retire lets a process, if there is one, finish its calls. It forgets the earlier ones that have.
func (p *plugin) retire(old *process) {
	p.draining = slices.DeleteFunc(p.draining, func(older *process) bool { return older.ctx.Err() != nil })
	if old != nil {
		p.draining = append(p.draining, old)
		p.host.processes.Go(func() {
			old.drain()
			clock.Wake(p.host.wake.files)
		})
	}
}

// pauseGuards has every broker's verdicts wait for a migration, like other calls.
func (p *plugin) pauseGuards(ctx context.Context) error {
	if current := p.version.Load(); current == nil || len(current.GetGuards()) == 0 {
		return nil
	}
	err := p.host.share()
	ctx, cancel := context.WithTimeout(ctx, statusTimeout)
	defer cancel()
	p.host.awaitPausedGuards(ctx)
	return err
}

func (p *plugin) stillBusy() error {
	return fault.New(fault.Conflict,
		`Earlier calls of %s are still running, so nothing was changed. `+
			`Try again, or end them with "nexusd plugin disable".`, p.name)
}

// stopWhenIdle stops the plugin's processes once their calls have ended. If that takes too long it leaves them alone.
func (p *plugin) stopWhenIdle(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, 3*p.host.opts.Timeout)
	defer cancel()
	err := p.host.unlocked(func() error {
		if slices.ContainsFunc(p.processes(), func(old *process) bool { return !old.awaitIdle(ctx, callWork) }) {
			return p.stillBusy()
		}
		for _, old := range p.processes() {
			old.finishRequests()
		}
		return nil
	})
	if err == nil {
		p.stopProcesses()
	}
	return err
}

func (p *plugin) processes() []*process {
	if current := p.running(); current != nil {
		return append(slices.Clone(p.draining), current)
	}
	return p.draining
}

// stopProcesses stops the supervisor first, which would otherwise start another.
func (p *plugin) stopProcesses() {
	p.stopSupervising()
	all := p.processes()
	p.update(func() { p.current = nil })
	for _, old := range all {
		old.stopAndWait()
	}
	p.draining = nil
}

// save commits the plugin's record, the audit record, and the end of a migration unless that is nil.
func (p *plugin) save(v *version, entry audit.Record, migration func(hostcore.Tx) error) error {
	manifest, err := proto.Marshal(v.Manifest)
	if err != nil {
		return fmt.Errorf("encoding the manifest: %w", err)
	}
	return p.host.opts.Audit.Commit(entry, func(tx store.Tx) error {
		tx.Raise(store.Vital) // a bundled plugin gets its first record when it is disabled
		if migration != nil {
			if err := storageOf(p.host.opts.Store, p.name).within(migration)(tx); err != nil {
				return err
			}
		}
		return store.SetJSON(tx, keyPrefix+p.name,
			record{SHA256: v.sha256, Enabled: v.enabled, Manifest: manifest, Deployment: v.deployment})
	})
}

// activate makes v the version whose tools and routes the broker offers.
func (p *plugin) activate(v *version) {
	p.accepting.Lock()
	p.update(func() { p.version.Store(v) })
	p.accepting.Unlock()
	plugins := maps.Clone(*p.host.plugins.Load())
	plugins[p.name] = p
	p.host.publish(plugins)
}

// Outdated names the enabled bundled plugins that will migrate data when they start, each as -NAME-FORMAT.
func Outdated(db store.Store, bundled []Bundled) (names string, err error) {
	for _, b := range bundled {
		stored, err := readRecord(db, b.Manifest.GetName())
		var name string
		if errors.Is(err, store.ErrNotFound) || err == nil && stored.Enabled {
			name, err = outdated(db, b.Manifest)
		}
		if err != nil {
			return "", err
		}
		names += name
	}
	return names, nil
}

func outdated(db store.Store, manifest *pb.Manifest) (string, error) {
	format, hasData, err := hostcore.StoredFormat(storageOf(db, manifest.GetName()))
	if err != nil || !hasData || format >= manifest.GetStorageFormat() {
		return "", err
	}
	return fmt.Sprintf("-%s-%d", manifest.GetName(), format), nil
}
