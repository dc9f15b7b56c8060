//go:build unix

package service

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
)

const unitName = name + ".service"

// systemd installs into unitDir, for the system or for this user.
type systemd struct {
	system  bool
	unitDir string
	// packaged is where the .deb has its unit, which one in /etc would hide.
	packaged string
}

func (s systemd) path() string { return filepath.Join(s.unitDir, unitName) }

func (s systemd) scope() string {
	if s.system {
		return "--system"
	}
	return "--user"
}

func (s systemd) control(ctx context.Context, args ...string) error {
	return control(ctx, "systemctl", append([]string{s.scope()}, args...)...)
}

func (s systemd) Install(ctx context.Context, spec Spec) (Installed, error) {
	installed := Installed{Definition: s.path(), Logs: "sudo journalctl --unit " + name}
	if _, err := os.Stat(s.packaged); err == nil {
		return installed, fmt.Errorf(
			"the agentlink package has a system service already, which takes its settings from /etc/default/%s. "+
				"For one that runs as you, repeat this without sudo", name)
	}
	if strings.ContainsAny(spec.Command[0], "\"'\\\t\r\n") {
		return installed, fmt.Errorf("systemd runs no program that has a quote or backslash in its path; move %s",
			spec.Command[0])
	}
	if err := s.control(ctx, "daemon-reload"); err != nil {
		if s.system {
			return installed, fmt.Errorf(`%w. Without systemd, have your init system start "agentlink run"`, err)
		}
		return installed, fmt.Errorf("%w. Where a user has no systemd session, as after su, repeat this with sudo", err)
	}
	if err := writeDefinition(spec, s.path(), s.unit(spec)); err != nil {
		return installed, err
	}
	if !s.system {
		installed.Logs = "journalctl --user-unit " + name
		if control(ctx, "loginctl", "--no-ask-password", "enable-linger") != nil {
			installed.Note = `It runs only while you are logged in. ` +
				`To start it at boot, run: sudo loginctl enable-linger "$USER"`
		}
	}
	for _, step := range [][]string{{"daemon-reload"}, {"enable", unitName}, {"restart", unitName}} {
		if err := s.control(ctx, step...); err != nil {
			return installed, fmt.Errorf(
				`%s is written, but did not start; "agentlink service uninstall" removes it. %w`,
				s.path(), err)
		}
	}
	return installed, nil
}

func (s systemd) Uninstall(ctx context.Context) error {
	if err := checkInstalled(s.path(), s.system); err != nil {
		return err
	}
	if err := s.control(ctx, "disable", "--now", unitName); err != nil {
		return err
	}
	return cmp.Or(os.Remove(s.path()), s.control(ctx, "daemon-reload"))
}

// KillMode and OOMPolicy leave the servers to agentlink, which lets their calls finish, and restarts them.
const unitText = `# Written by "agentlink service install", which keeps PATH and other variables in
# ` + settingsFile + ` in the state directory. Run it again to change anything.
[Unit]
Description=` + description + `
StartLimitIntervalSec=0

[Service]
Type=exec
%sExecStart=%s
ExecReload=/bin/sh -c 'kill -HUP $MAINPID'
Restart=on-failure
RestartSec=5
KillMode=mixed
OOMPolicy=continue

[Install]
WantedBy=%s
`

func (s systemd) unit(spec Spec) string {
	// systemd fills in variables in the arguments, but not in the program's path.
	words := []string{unitWord(spec.Command[0])}
	for _, arg := range spec.Command[1:] {
		words = append(words, unitWord(strings.ReplaceAll(arg, "$", "$$")))
	}
	user, target := "", "default.target"
	if s.system {
		user, target = "User="+spec.User.Username+"\n", "multi-user.target"
	}
	return fmt.Sprintf(unitText, user, strings.Join(words, " "), target)
}

var unitEscapes = strings.NewReplacer(`\`, `\\`, `"`, `\"`, "%", "%%", "\n", `\n`, "\r", `\r`, "\t", `\t`)

func unitWord(text string) string { return `"` + unitEscapes.Replace(text) + `"` }
