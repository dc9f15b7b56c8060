//go:build linux

package stack

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"os/exec"
	"path/filepath"
	"time"

	"github.com/nexusd/nexusd/scripts/internal/load"
	"github.com/nexusd/nexusd/scripts/internal/proc"
)

const (
	apiTokenVariable = "NEXUS_AUTH_TOKEN"
	dataDir          = "data"
)

// Broker is a broker with TLS, an API token and an MCP token, through all its processes.
type Broker struct {
	// Process is the latest one.
	Process  *proc.Process
	APIToken string

	env    *Env
	flags  []string
	target load.Target
	links  *linkLog
}

// StartBroker starts a broker whose settings are the defaults, but for flags.
func (s *Env) StartBroker(ctx context.Context, flags ...string) (*Broker, error) {
	address, err := s.Network.Edge.FreeAddress(s.Network.Edge.IP)
	if err != nil {
		return nil, err
	}
	b := &Broker{env: s, flags: flags, APIToken: rand.Text() + rand.Text(), target: s.target(address)}
	if err := b.Start(); err != nil {
		return nil, err
	}
	var created struct{ Token string }
	if err := s.Await(ctx, "the broker", startTimeout, func() error { return b.Manage(ctx, &created, "token", "create", "bench") }); err != nil {
		return nil, err
	}
	b.target.Token = created.Token
	b.target.TLS, err = tlsTrusting(b.caFile())
	return b, err
}

// Endpoint is the broker's public URL.
func (b *Broker) Endpoint() string { return "https://" + b.target.Address }

// Target implements Stack.
func (b *Broker) Target() load.Target { return b.target }

func (b *Broker) dataDir() string { return b.env.path(dataDir) }
func (b *Broker) caFile() string  { return filepath.Join(b.dataDir(), "tls", "ca.pem") }

// Start starts a process, after the last one has ended. It does not wait for it.
func (b *Broker) Start() (err error) {
	b.links = newLinkLog()
	b.Process, err = b.env.Start(proc.Spec{
		Name: "nexusd", Enter: b.env.Network.Edge.Enter, Env: []string{apiTokenVariable + "=" + b.APIToken},
		Watch: b.links,
		Argv: append([]string{
			b.env.Programs.Nexusd, "serve", "--self-signed", "--data-dir", b.dataDir(), "--listen", b.target.Address,
			"--public-url", b.Endpoint(),
		}, b.flags...),
	})
	return err
}

// Command returns a nexusd command for this broker, which prints JSON.
func (b *Broker) Command(ctx context.Context, args ...string) *exec.Cmd {
	return proc.Command(ctx, append([]string{b.env.Programs.Nexusd, "--json", "--data-dir", b.dataDir()}, args...)...)
}

// Manage runs a nexusd command and decodes what it prints.
func (b *Broker) Manage(ctx context.Context, into any, args ...string) error {
	return b.manageWithin(ctx, startTimeout, into, args...)
}

func (b *Broker) manageWithin(ctx context.Context, timeout time.Duration, into any, args ...string) error {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	out, err := proc.Output(b.Command(ctx, args...))
	if err != nil {
		return err
	}
	return json.Unmarshal(out, into)
}

// pairing is what a node needs in order to pair.
type pairing struct {
	Code, Endpoint string
	CAPin          string `json:"ca_pin"`
}

// Pair has the agentlink command pair a node, which reaches the broker at endpoint.
func (b *Broker) Pair(ctx context.Context, name, stateDir, endpoint string) error {
	var pairing pairing
	if err := b.Manage(ctx, &pairing, "pair"); err != nil {
		return err
	}
	pair := proc.Command(ctx, b.env.Programs.Agentlink, "pair", "--state-dir", stateDir, "--name", name,
		"--endpoint", endpoint, "--code", pairing.Code, "--ca-pin", pairing.CAPin)
	return b.env.Network.Node.Enter(func() error { _, err := proc.Output(pair); return err })
}
