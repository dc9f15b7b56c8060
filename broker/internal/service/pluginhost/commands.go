package pluginhost

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"syscall"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/internal/atomicfile"
	"github.com/nexusd/nexusd/internal/disk"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/hostcore"
	"github.com/nexusd/nexusd/internal/openapi"
	pb "github.com/nexusd/nexusd/sdk/pluginv1"
)

const (
	// commandsFile is a copy of the installed plugins' commands, which the command line can read without the store.
	commandsFile = "commands.json"
	// MaxCommandsSize is how much of Commands, as JSON, the command line reads.
	MaxCommandsSize = 16 << 20
)

// Commands has those of each installed plugin, by its name.
type Commands = map[string][]*pb.Command

// InstalledCommands reads a data directory's, whether or not the broker runs.
// They are unchecked: the reader may be root, while any plugin can write the file.
func InstalledCommands(dataDir string) (byPlugin Commands, err error) {
	file, err := os.OpenFile(filepath.Join(dataDir, commandsFile), os.O_RDONLY|disk.NoFollow|syscall.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	if info, err := file.Stat(); err != nil || !info.Mode().IsRegular() {
		return nil, errors.Join(err, fs.ErrInvalid)
	}
	if err := json.NewDecoder(io.LimitReader(file, MaxCommandsSize)).Decode(&byPlugin); err != nil {
		return nil, err
	}
	return byPlugin, nil
}

// Commands returns those of the installed plugins.
func (h *Host) Commands() Commands {
	byPlugin := Commands{}
	for _, p := range h.sorted() {
		if v := p.version.Load(); v.bundled == nil && len(v.GetCommands()) > 0 {
			byPlugin[p.name] = v.GetCommands()
		}
	}
	return byPlugin
}

func (h *Host) saveCommands() {
	byPlugin, path := h.Commands(), filepath.Join(h.opts.DataDir, commandsFile)
	encoded, err := json.Marshal(byPlugin)
	if len(byPlugin) == 0 {
		err = os.RemoveAll(path)
	} else if err == nil {
		err = atomicfile.WriteFile(path, encoded, 0o600)
	}
	if err != nil {
		h.opts.Log.Warn().Err(err).Msg("the list of plugins' commands was not saved; a restart tries again")
	}
}

// checkCommandsFree refuses an installed plugin that wants a command which is taken. Those of a bundled plugin are
// taken even while it is left out, since the command line always has them.
func (h *Host) checkCommandsFree(d *hostcore.Declaration) error {
	owners := map[string]string{}
	own := func(owner string, names []string) {
		for _, name := range names {
			owners[name] = owner
		}
	}
	for _, other := range h.versions() {
		if other.GetName() != d.GetName() {
			own("the plugin "+other.GetName(), hostcore.TopLevelNames(other.GetCommands()))
		}
	}
	for _, b := range h.leftOut {
		own("the bundled plugin "+b.GetName(), hostcore.TopLevelNames(b.GetCommands()))
	}
	own("the broker", h.opts.ReservedCommands)
	for _, name := range hostcore.TopLevelNames(d.GetCommands()) {
		if owners[name] != "" {
			return fault.New(fault.Conflict, "The plugin %s wants the command %s, which %s already has.", d.GetName(),
				name, owners[name])
		}
	}
	return nil
}

// checkNotLeftOut refuses the command of a bundled plugin that is left out.
func (h *Host) checkNotLeftOut(plugin, command string) error {
	for _, b := range h.leftOut {
		if b.GetName() == plugin &&
			slices.ContainsFunc(b.GetCommands(), func(c *pb.Command) bool { return c.GetName() == command }) {
			return fault.New(fault.PluginUnavailable, "The bundled plugin %s is left out, because the installed "+
				`plugin %s has its name, a route or a tool. To get it, run "nexusd plugin remove --purge %[2]s", `+
				"and restart the broker.", plugin, b.installed)
		}
	}
	return nil
}

var errCommandCancelled = fault.New(fault.PluginUnavailable,
	"The plugin was stopped or replaced during the command, which may have done part of its work.")

// RunCommand runs one of a plugin's commands for a person, and audits it first unless it only reads.
func (h *Host) RunCommand(
	ctx context.Context, by *authn.Principal, name string, start *pb.CommandStart, terminal hostcore.Terminal,
) error {
	p, err := h.find(name)
	if err := cmp.Or(h.checkNotLeftOut(name, start.GetCommand()), err); err != nil {
		return err
	}
	share := by.Share()
	if err := p.requests.begin(p.name, share); err != nil {
		return err
	}
	defer p.requests.end(share)
	ctx, unbind := by.Bind(ctx)
	defer unbind()
	h.commands.Add(1)
	defer h.commands.Add(-1)
	process, err := p.acquire(ctx, requestWork)
	if err != nil {
		return err
	}
	defer process.release()
	caller := routeCaller(by, process.instance.Declaration)
	command, err := process.instance.CommandFor(caller, start)
	if err == nil && !command.GetReadOnly() && start.GetComplete() == "" {
		record := by.AuditRecord("command."+p.name, command.GetName())
		record.Outcome = audit.Received
		err = h.commitFor(caller)(record, nil)
	}
	if err != nil {
		return err
	}
	ctx, release := bind(ctx, caller, process.instance.Declaration)
	defer release()
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer context.AfterFunc(process.requests, func() { cancel(errCommandCancelled) })()
	return process.instance.RunCommand(ctx, caller, start, terminal)
}

// OpenAPI returns what the plugins say of their routes. The bundled ones come first, so that their names stay.
func (h *Host) OpenAPI() []openapi.Part {
	var bundled, installed []openapi.Part
	for _, p := range h.sorted() {
		v := p.version.Load()
		part := openapi.Part{Plugin: p.name, Fragment: v.GetOpenapiJson()}
		if v.bundled != nil {
			bundled = append(bundled, part)
		} else {
			installed = append(installed, part)
		}
	}
	return slices.Concat(bundled, installed)
}
