// Package service has the system start agentlink, and keep it running: by
// systemd, launchd or the Windows service manager.
package service

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/user"
	"path/filepath"
	"strings"
	"time"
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
