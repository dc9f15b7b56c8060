// Package service has the system start agentlink, and keep it running: by
// systemd, launchd or the Windows service manager.
package service

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/user"
	"path/filepath"
	"strings"
	"time"

	"github.com/nexusd/nexusd/internal/private"
)

const (
	name        = "agentlink"
	description = "Connects this machine's MCP servers and folders to a Nexusd broker"
	// stopTimeout is how long a running service has to end.
	stopTimeout = 30 * time.Second
)

var errNotStopped = errors.New("the running service did not stop")

// Spec is what a service runs.
type Spec struct {
	// Command starts with the program's absolute path.
	Command  []string
	StateDir string
	Settings Settings
	// User is the account of a system service. A user's own service has none.
	User *user.User
	// Password asks for that account's, which only Windows needs.
	Password func() (string, error)
}

// Installed says where a service is, and how to look after it.
type Installed struct {
	Definition string `json:"definition"`
	Logs       string `json:"logs"`
	Note       string `json:"note,omitempty"`
}

// Manager is a system's way to run services.
type Manager interface {
	// Install replaces an earlier service, and starts the new one.
	Install(context.Context, Spec) (Installed, error)
	// Uninstall stops and removes the service.
	Uninstall(context.Context) error
}

// control runs a service manager's command.
func control(ctx context.Context, program string, args ...string) error {
	output, err := exec.CommandContext(ctx, program, args...).CombinedOutput() //nolint:gosec // our own commands
	if err != nil {
		return fmt.Errorf("%s %s: %s", program, strings.Join(args, " "),
			cmp.Or(strings.TrimSpace(string(output)), err.Error()))
	}
	return nil
}

func writeDefinition(spec Spec, path, text string) error {
	if err := spec.saveSettings(); err != nil {
		return err
	}
	//nolint:gosec // service managers want these readable, and they hold no variables
	return cmp.Or(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, []byte(text), 0o644))
}

func checkInstalled(path string, system bool) error {
	if _, err := os.Stat(path); !errors.Is(err, os.ErrNotExist) {
		return err
	}
	if system {
		return fmt.Errorf("there is no %s; a user's own service is removed without sudo", path)
	}
	return fmt.Errorf("there is no %s; a system service is removed with sudo", path)
}

const settingsFile = "service.json"

// Settings are what the service keeps of the shell that installed it. Variables may be keys, and every user can read a
// service's definition, so these are in the state directory.
type Settings struct {
	Dir string            `json:"dir"`
	Env map[string]string `json:"env"`
}

func (spec Spec) saveSettings() error {
	file, err := private.CreateTemp(spec.StateDir, ".service-*")
	if err != nil {
		return err
	}
	defer file.Discard()
	encoder := json.NewEncoder(file)
	encoder.SetIndent("", "  ")
	if spec.User != nil {
		err = private.Chown(file.File, spec.User)
	}
	if err := cmp.Or(err, encoder.Encode(spec.Settings)); err != nil {
		return err
	}
	return file.Commit(filepath.Join(spec.StateDir, settingsFile))
}

// LoadSettings reads those in stateDir.
func LoadSettings(stateDir string) (s Settings, err error) {
	data, err := private.ReadFile(filepath.Join(stateDir, settingsFile))
	if err = cmp.Or(err, json.Unmarshal(data, &s)); err != nil {
		return s, fmt.Errorf(`cannot read %s; run "agentlink service install" again: %w`, settingsFile, err)
	}
	return s, nil
}

// RemoveSettings removes those in stateDir, if it has any.
func RemoveSettings(stateDir string) error {
	if err := os.Remove(filepath.Join(stateDir, settingsFile)); !errors.Is(err, os.ErrNotExist) {
		return err
	}
	return nil
}
