package pluginhost

import (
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
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/hostcore"
	"github.com/nexusd/nexusd/internal/openapi"
	pb "github.com/nexusd/nexusd/sdk/pluginv1"
)

const (
	// commandsFile is a copy of the installed plugins' commands, which the command line can read without the store.
	commandsFile    = "commands.json"
	maxCommandsFile = 16 << 20
)

// InstalledCommands returns the commands of each installed plugin, by its name, whether or not the broker runs.
// They are unchecked: the reader may be root, while any plugin can write the file.
func InstalledCommands(dataDir string) (byPlugin map[string][]*pb.Command, err error) {
	file, err := os.OpenFile(filepath.Join(dataDir, commandsFile), os.O_RDONLY|syscall.O_NOFOLLOW|syscall.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	if info, err := file.Stat(); err != nil || !info.Mode().IsRegular() {
		return nil, errors.Join(err, fs.ErrInvalid)
	}
	if err := json.NewDecoder(io.LimitReader(file, maxCommandsFile)).Decode(&byPlugin); err != nil {
		return nil, err
	}
	return byPlugin, nil
}

// saveCommands lists plugins without commands too, since one may have the name of a bundled plugin.
func (h *Host) saveCommands() {
	byPlugin := map[string][]*pb.Command{}
	for _, p := range h.sorted() {
		if v := p.version.Load(); v.bundled == nil {
			byPlugin[p.name] = v.GetCommands()
		}
	}
	path := filepath.Join(h.opts.DataDir, commandsFile)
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

var errCommandCancelled = fault.New(fault.PluginUnavailable,
	"The plugin was stopped or replaced during the command, which may have done part of its work.")

// RunCommand runs one of a plugin's commands for the owner, and audits it first unless it only reads.
func (h *Host) RunCommand(
	ctx context.Context, by *authn.Principal, name string, start *pb.CommandStart, terminal hostcore.Terminal,
) error {
	p, err := h.find(name)
	if err != nil {
		return err
	}
	if err := p.requests.begin(p.name, by.ID); err != nil {
		return err
	}
	defer p.requests.end(by.ID)
	ctx, unbind := by.Bind(ctx)
	defer unbind()
	process, err := p.acquire(ctx, requestWork)
	if err != nil {
		return err
	}
	defer process.release(requestWork)
	command, err := process.instance.Command(start)
	if err == nil && !command.GetReadOnly() && start.GetComplete() == "" {
		record := by.AuditRecord("command."+p.name, command.GetName())
		record.Outcome = audit.Received
		err = h.opts.Audit.Commit(record, nil)
	}
	if err != nil {
		return err
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer context.AfterFunc(process.requests, func() { cancel(errCommandCancelled) })()
	return process.instance.RunCommand(ctx, callerOf(by), start, terminal)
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
