//go:build linux

package stack

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/nexusd/nexusd/internal/clock"
	"github.com/nexusd/nexusd/internal/wire"
	"github.com/nexusd/nexusd/scripts/internal/client"
	"github.com/nexusd/nexusd/scripts/internal/load"
	"github.com/nexusd/nexusd/scripts/internal/proc"
	"github.com/nexusd/nexusd/scripts/internal/script"
)

const (
	apiTokenVariable = "NEXUS_AUTH_TOKEN"
	dataDir          = "data"
)

// Broker is a broker with TLS, an API token and an MCP token. It outlives restarts of its process.
type Broker struct {
	Env *Env
	// Process is the latest one.
	Process  *proc.Process
	APIToken string

	// dataDir is where its commands find it, and caFile has the certificate that its clients trust.
	dataDir, caFile string
	// plain is set for one that leaves TLS to a balancer.
	plain   bool
	flags   []string
	target  load.Target
	links   *linkLog
	clients [2]*client.Client // HTTP/1.1 and HTTP/2
}

// StartBroker starts a broker whose settings are the defaults, but for flags.
func (e *Env) StartBroker(ctx context.Context, flags ...string) (*Broker, error) {
	b, err := e.newBroker(dataDir, rand.Text()+rand.Text(), flags)
	if err != nil {
		return nil, err
	}
	if err := b.Start(); err != nil {
		return nil, err
	}
	token, err := b.createToken(ctx)
	return b, cmp.Or(err, b.makeClients(token))
}

func (e *Env) newBroker(name, apiToken string, flags []string) (*Broker, error) {
	address, err := e.Network.Edge.FreeAddress(e.Network.Edge.IP)
	e.dataDirs = append(e.dataDirs, e.Path(name))
	return &Broker{
		Env: e, APIToken: apiToken, dataDir: e.Path(name), caFile: filepath.Join(e.Path(name), "tls", "ca.pem"),
		flags: flags, target: e.target(address),
	}, err
}

// createToken waits for the broker.
func (b *Broker) createToken(ctx context.Context) (string, error) {
	var created struct{ Token string }
	create := func() error { return b.Manage(ctx, &created, "token", "create", "bench") }
	err := b.Env.Await(ctx, "the broker", startTimeout, create)
	return created.Token, err
}

func (b *Broker) makeClients(token string) (err error) {
	b.target.Token = token
	b.target.TLS, err = tlsTrusting(b.caFile)
	for i := range b.clients {
		b.clients[i] = client.New(client.Options{
			Endpoint: b.Endpoint(), APIToken: b.APIToken, MCPToken: token,
			TLS: b.target.TLS, HTTP2: i == 1, Dial: b.target.Dial,
		})
	}
	return err
}

// Client returns the HTTP/1.1 client for an even n, and the HTTP/2 client for an odd one.
func (b *Broker) Client(n int) *client.Client { return b.clients[n%len(b.clients)] }

// CloseIdleConnections closes those of both clients.
func (b *Broker) CloseIdleConnections() {
	for _, c := range b.clients {
		c.HTTP.CloseIdleConnections()
	}
}

// Endpoint is the broker's public URL.
func (b *Broker) Endpoint() string {
	if b.plain {
		return "http://" + b.target.Address
	}
	return "https://" + b.target.Address
}

// Target implements Stack.
func (b *Broker) Target() load.Target { return b.target }

// Start starts a process, after the last one has ended. It does not wait for it.
func (b *Broker) Start() (err error) {
	b.links = &linkLog{nodes: map[string]bool{}}
	b.Process, err = b.Env.Start(proc.Spec{
		Name: "nexusd", Enter: b.Env.Network.Edge.Enter, Env: []string{apiTokenVariable + "=" + b.APIToken},
		Watch: io.MultiWriter(b.links, cmp.Or(b.Env.Log, io.Discard)),
		Argv: append([]string{
			script.Path("nexusd"), "serve", fmt.Sprint("--self-signed=", !b.plain), "--data-dir", b.dataDir,
			"--listen", b.target.Address, "--public-url", b.Endpoint(),
		}, b.flags...),
	})
	return err
}

// Stop signals the broker alone. It fails if a plugin outlives it, or if SIGTERM does not end it cleanly.
func (b *Broker) Stop(ctx context.Context, signal syscall.Signal) error {
	plugins := b.Process.Descendants()
	code, err := b.Env.Stop(ctx, b.Process, signal, time.Minute)
	if err == nil && signal == syscall.SIGTERM && code != 0 {
		err = fmt.Errorf("the broker exited with %d after SIGTERM", code)
	}
	if err != nil {
		return err
	}
	return b.Env.Await(ctx, "the plugins to follow the broker", 10*time.Second, func() error {
		for _, pid := range plugins {
			if _, err := proc.MemoryOf(pid); err == nil {
				return fmt.Errorf("process %d still runs", pid)
			}
		}
		return nil
	})
}

// AwaitReady waits until the broker and its plugins have started.
func (b *Broker) AwaitReady(ctx context.Context) error {
	return b.Env.Await(ctx, "the broker", time.Minute, func() error {
		return b.Client(0).Do(ctx, http.MethodGet, "/readyz", "").Err()
	})
}

// Metric reads one series of /metrics, over a connection that it does not keep.
func (b *Broker) Metric(ctx context.Context, series string) (float64, error) {
	result := b.Client(0).Do(ctx, http.MethodGet, "/metrics", "", "Connection", "close")
	for line := range strings.Lines(result.Text) {
		if value, found := strings.CutPrefix(line, series+" "); found {
			return strconv.ParseFloat(strings.TrimSpace(value), 64)
		}
	}
	return 0, fmt.Errorf("/metrics has no %s: %v", series, result)
}

// AwaitLinks waits until at least so many nodes are online over a transport.
func (b *Broker) AwaitLinks(ctx context.Context, transport string, count int) error {
	// A node that prefers QUIC may stay with TCP for two minutes.
	return b.Env.Await(ctx, "the nodes on "+transport, 5*time.Minute, func() error {
		linked, err := b.Metric(ctx, `nexusd_links{transport="`+transport+`"}`)
		if err == nil && int(linked) < count {
			err = fmt.Errorf("%v of %d are online", linked, count)
			clock.Sleep(ctx, 200*time.Millisecond) // each scrape costs the broker a handshake
		}
		return err
	})
}

// command returns a nexusd command for this broker, which prints JSON.
func (b *Broker) command(ctx context.Context, args ...string) *exec.Cmd {
	return proc.Command(ctx, append([]string{script.Path("nexusd"), "--json", "--data-dir", b.dataDir}, args...)...)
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
type pairingCode struct{ Code, Endpoint string }

// pinOf returns the pin of the first certificate in a file. Behind a balancer, the broker's own is not the one to use.
func pinOf(file string) (string, error) {
	text, err := os.ReadFile(file)
	block, _ := pem.Decode(text)
	if block == nil {
		return "", cmp.Or(err, errors.New("no certificate in "+file))
	}
	return wire.Pin(&x509.Certificate{Raw: block.Bytes}), nil
}

// pair has the agentlink command pair a node, which reaches the broker at endpoint. It returns the state directory.
func (b *Broker) pair(ctx context.Context, name, endpoint string) (string, error) {
	var pairing pairingCode
	pin, err := pinOf(b.caFile)
	if err := cmp.Or(err, b.Manage(ctx, &pairing, "pair")); err != nil {
		return "", err
	}
	stateDir := b.Env.Path(name)
	pair := proc.Command(ctx, script.Path("agentlink"), "pair", "--state-dir", stateDir, "--name", name,
		"--endpoint", endpoint, "--code", pairing.Code, "--ca-pin", pin)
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
	if err := os.RemoveAll(filepath.Join(b.dataDir, "cache", name)); err != nil {
		return err
	}
	return b.Manage(ctx, nil, "plugin", "enable", name)
}
