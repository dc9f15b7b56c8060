//go:build linux

package stack

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
)

// InstallHello installs the example plugin.
func (n *Nexusd) InstallHello(ctx context.Context) error {
	return n.manage(ctx, new(json.RawMessage), "plugin", "install", n.site.Programs.HelloPlugin)
}

// Import brings a folder of that many notes into Recall.
func (n *Nexusd) Import(ctx context.Context, dir string, notes int) error {
	var report struct{ Created int }
	err := n.manageWithin(ctx, fleetPatience, &report, "recall", "import", dir)
	if err == nil && report.Created != notes {
		err = fmt.Errorf("%d of %d notes were imported", report.Created, notes)
	}
	return err
}

// PluginPID returns a plugin's process.
func (n *Nexusd) PluginPID(ctx context.Context, name string) (pid int, err error) {
	var plugins []struct {
		Name string
		PID  int
	}
	err = n.manage(ctx, &plugins, "plugin", "list")
	for _, plugin := range plugins {
		if plugin.Name == name {
			pid = plugin.PID
		}
	}
	return pid, err
}

// RestartWithoutCache stops a plugin, removes what it has cached, and starts it.
func (n *Nexusd) RestartWithoutCache(ctx context.Context, name string) error {
	if err := n.manage(ctx, new(json.RawMessage), "plugin", "disable", name); err != nil {
		return err
	}
	if err := os.RemoveAll(filepath.Join(n.dataDir(), "cache", name)); err != nil {
		return err
	}
	return n.manage(ctx, new(json.RawMessage), "plugin", "enable", name)
}
