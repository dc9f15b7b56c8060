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
func (b *Broker) InstallHello(ctx context.Context) error {
	return b.Manage(ctx, new(json.RawMessage), "plugin", "install", b.env.Programs.HelloPlugin)
}

// Import brings a folder of that many notes into Recall.
func (b *Broker) Import(ctx context.Context, dir string, notes int) error {
	var report struct{ Created int }
	err := b.manageWithin(ctx, fleetTimeout, &report, "recall", "import", dir)
	if err == nil && report.Created != notes {
		err = fmt.Errorf("%d of %d notes were imported", report.Created, notes)
	}
	return err
}

// PluginPIDs returns each plugin's process by name, or zero for one that has none.
func (b *Broker) PluginPIDs(ctx context.Context) (map[string]int, error) {
	var plugins []struct {
		Name string
		PID  int
	}
	err := b.Manage(ctx, &plugins, "plugin", "list")
	pids := map[string]int{}
	for _, plugin := range plugins {
		pids[plugin.Name] = plugin.PID
	}
	return pids, err
}

// RestartWithoutCache stops a plugin, removes what it has cached, and starts it.
func (b *Broker) RestartWithoutCache(ctx context.Context, name string) error {
	if err := b.Manage(ctx, new(json.RawMessage), "plugin", "disable", name); err != nil {
		return err
	}
	if err := os.RemoveAll(filepath.Join(b.dataDir(), "cache", name)); err != nil {
		return err
	}
	return b.Manage(ctx, new(json.RawMessage), "plugin", "enable", name)
}
