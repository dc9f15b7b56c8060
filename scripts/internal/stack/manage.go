//go:build linux

package stack

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/cookiejar"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	"github.com/nexusd/nexusd/scripts/internal/load"
	"github.com/nexusd/nexusd/scripts/internal/proc"
	"github.com/nexusd/nexusd/scripts/internal/script"
)

// command returns a nexusd command for this broker, which prints JSON.
func (b *Broker) command(ctx context.Context, args ...string) *exec.Cmd {
	return proc.Command(ctx, append([]string{script.Path("nexusd"), "--json", "--data-dir", b.dataDir()}, args...)...)
}

// Manage runs a nexusd command and decodes what it prints, unless into is nil.
func (b *Broker) Manage(ctx context.Context, into any, args ...string) error {
	return b.manageWithin(ctx, startTimeout, into, args...)
}

func (b *Broker) manageWithin(ctx context.Context, timeout time.Duration, into any, args ...string) error {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	out, err := proc.Output(b.command(ctx, args...))
	if err != nil || into == nil {
		return err
	}
	return json.Unmarshal(out, into)
}

// pairingCode is what a node needs in order to pair.
type pairingCode struct {
	Code, Endpoint string
	CAPin          string `json:"ca_pin"`
}

// pair has the agentlink command pair a node, which reaches the broker at endpoint. It returns the state directory.
func (b *Broker) pair(ctx context.Context, name, endpoint string) (string, error) {
	var pairing pairingCode
	if err := b.Manage(ctx, &pairing, "pair"); err != nil {
		return "", err
	}
	stateDir := b.Env.Path(name)
	pair := proc.Command(ctx, script.Path("agentlink"), "pair", "--state-dir", stateDir, "--name", name,
		"--endpoint", endpoint, "--code", pairing.Code, "--ca-pin", pairing.CAPin)
	return stateDir, b.Env.Network.Node.Enter(func() error { return proc.Run(pair) })
}

// StartAgentlink pairs a node, and starts "agentlink run" for it with args.
func (b *Broker) StartAgentlink(ctx context.Context, name, endpoint string, args ...string) (*proc.Process, error) {
	stateDir, err := b.pair(ctx, name, endpoint)
	if err != nil {
		return nil, err
	}
	argv := append([]string{script.Path("agentlink"), "run", "--state-dir", stateDir}, args...)
	return b.Env.Start(proc.Spec{Name: "the node " + name, Argv: argv, Enter: b.Env.Network.Node.Enter})
}

// CreateOwner makes the console's account "admin", whose password is APIToken.
func (b *Broker) CreateOwner(ctx context.Context) error {
	cmd := b.command(ctx, "admin", "init", "admin", "--password-stdin")
	cmd.Stdin = strings.NewReader(b.APIToken)
	return proc.Run(cmd)
}

// InstallHello installs the example plugin.
func (b *Broker) InstallHello(ctx context.Context) error {
	return b.Manage(ctx, nil, "plugin", "install", script.Path("hello-plugin"))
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

// Plugin is a row of "nexusd plugin list". PID is zero for a plugin that has no process.
type Plugin struct {
	Name          string
	PID, Restarts int
}

// Plugins lists the broker's plugins.
func (b *Broker) Plugins(ctx context.Context) (plugins []Plugin, err error) {
	err = b.Manage(ctx, &plugins, "plugin", "list")
	return plugins, err
}

// PluginPIDs returns each plugin's PID by name.
func (b *Broker) PluginPIDs(ctx context.Context) (map[string]int, error) {
	plugins, err := b.Plugins(ctx)
	pids := map[string]int{}
	for _, plugin := range plugins {
		pids[plugin.Name] = plugin.PID
	}
	return pids, err
}

// RestartWithoutCache stops a plugin, removes what it has cached, and starts it.
func (b *Broker) RestartWithoutCache(ctx context.Context, name string) error {
	if err := b.Manage(ctx, nil, "plugin", "disable", name); err != nil {
		return err
	}
	if err := os.RemoveAll(filepath.Join(b.dataDir(), "cache", name)); err != nil {
		return err
	}
	return b.Manage(ctx, nil, "plugin", "enable", name)
}

// SlowestPage signs in to the console, and returns the longest of the pages' median times. Call it once.
func (b *Broker) SlowestPage(ctx context.Context, paths ...string) (slowest time.Duration, err error) {
	if err := b.CreateOwner(ctx); err != nil {
		return 0, err
	}
	browser := *b.Client(0).HTTP
	browser.Jar, _ = cookiejar.New(nil) // it never fails
	defer browser.CloseIdleConnections()
	form := url.Values{"user": {"admin"}, "password": {b.APIToken}}
	if err := readPage(browser.PostForm(b.Endpoint()+"/console/sign-in", form)); err != nil {
		return 0, err
	}
	for _, path := range paths {
		median, err := load.MedianTime(9, func() error { return readPage(browser.Get(b.Endpoint() + path)) })
		if err != nil {
			return 0, err
		}
		slowest = max(slowest, median)
	}
	return slowest, nil
}

func readPage(response *http.Response, err error) error {
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK || response.Request.URL.Path == "/console/sign-in" {
		return fmt.Errorf("the console answered %s at %s", response.Status, response.Request.URL.Path)
	}
	_, err = io.Copy(io.Discard, response.Body)
	return err
}
