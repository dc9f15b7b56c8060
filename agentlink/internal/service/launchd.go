//go:build unix

package service

import (
	"context"
	"encoding/xml"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/nexusd/nexusd/internal/clock"
)

const (
	label        = "nexusd." + name
	systemDomain = "system"
)

// launchd installs into plistDir: a daemon in the system's domain, or an agent in a user's.
type launchd struct{ domain, plistDir string }

func (l launchd) path() string   { return filepath.Join(l.plistDir, label+".plist") }
func (l launchd) target() string { return l.domain + "/" + label }

func (l launchd) Install(ctx context.Context, spec Spec) (Installed, error) {
	log := filepath.Join(spec.StateDir, "service.log")
	installed := Installed{Definition: l.path(), Logs: log}
	if l.domain != systemDomain {
		installed.Note = "It runs while you are logged in at the screen. " +
			"To start it at boot, install it with sudo instead."
		if err := control(ctx, "launchctl", "print", l.domain); err != nil {
			return installed, fmt.Errorf("%w. Where a user is not logged in at the screen, repeat this with sudo", err)
		}
	}
	if err := l.unload(ctx); err != nil {
		return installed, err
	}
	if err := writeDefinition(spec, l.path(), plist(spec, log)); err != nil {
		return installed, err
	}
	if err := control(ctx, "launchctl", "enable", l.target()); err != nil {
		return installed, err
	}
	return installed, control(ctx, "launchctl", "bootstrap", l.domain, l.path())
}

func (l launchd) Uninstall(ctx context.Context) error {
	if err := checkInstalled(l.path(), l.domain == systemDomain); err != nil {
		return err
	}
	if err := l.unload(ctx); err != nil {
		return err
	}
	return os.Remove(l.path())
}

// unload waits, because bootout may return, even with a failure, while the job is still ending.
func (l launchd) unload(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, stopTimeout)
	defer cancel()
	failure := control(ctx, "launchctl", "bootout", l.target())
	for control(ctx, "launchctl", "print", l.target()) == nil {
		clock.Sleep(ctx, 100*time.Millisecond)
	}
	if ctx.Err() != nil {
		return errors.Join(errNotStopped, failure)
	}
	return nil
}

const plistText = xml.Header +
	`<!DOCTYPE plist PUBLIC "-//Apple//DTD PLIST 1.0//EN" "http://www.apple.com/DTDs/PropertyList-1.0.dtd">
<plist version="1.0">
<dict>
	<key>Label</key><string>` + label + `</string>
	<key>ProgramArguments</key>
	<array>
%s	</array>
%s	<key>StandardErrorPath</key>%s
	<key>RunAtLoad</key><true/>
	<key>KeepAlive</key><true/>
</dict>
</plist>
`

func plist(spec Spec, log string) string {
	var command, user string
	for _, word := range spec.Command {
		command += "\t\t" + plistString(word) + "\n"
	}
	if spec.User != nil {
		user = "\t<key>UserName</key>" + plistString(spec.User.Username) + "\n"
	}
	return fmt.Sprintf(plistText, command, user, plistString(log))
}

func plistString(text string) string {
	var escaped strings.Builder
	_ = xml.EscapeText(&escaped, []byte(text)) // a Builder never fails
	return "<string>" + escaped.String() + "</string>"
}
