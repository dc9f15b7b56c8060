//go:build linux

package stack

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"net/http"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/nexusd/nexusd/internal/clock"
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

	flags   []string
	target  load.Target
	links   *linkLog
	clients [2]*client.Client // HTTP/1.1 and HTTP/2
}

// StartBroker starts a broker whose settings are the defaults, but for flags.
func (e *Env) StartBroker(ctx context.Context, flags ...string) (*Broker, error) {
	address, err := e.Network.Edge.FreeAddress(e.Network.Edge.IP)
	if err != nil {
		return nil, err
	}
	b := &Broker{Env: e, flags: flags, APIToken: rand.Text() + rand.Text(), target: e.target(address)}
	if err := b.Start(); err != nil {
		return nil, err
	}
	var created struct{ Token string }
	createToken := func() error { return b.Manage(ctx, &created, "token", "create", "bench") }
	if err := e.Await(ctx, "the broker", startTimeout, createToken); err != nil {
		return nil, err
	}
	b.target.Token = created.Token
	b.target.TLS, err = tlsTrusting(b.caFile())
	for i := range b.clients {
		b.clients[i] = client.New(client.Options{
			Endpoint: b.Endpoint(), APIToken: b.APIToken, MCPToken: created.Token,
			TLS: b.target.TLS, HTTP2: i == 1, Dial: b.target.Dial,
		})
	}
	return b, err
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
func (b *Broker) Endpoint() string { return "https://" + b.target.Address }

// Target implements Stack.
func (b *Broker) Target() load.Target { return b.target }

func (b *Broker) dataDir() string { return b.Env.Path(dataDir) }
func (b *Broker) caFile() string  { return filepath.Join(b.dataDir(), "tls", "ca.pem") }

// Start starts a process, after the last one has ended. It does not wait for it.
func (b *Broker) Start() (err error) {
	b.links = &linkLog{nodes: map[string]bool{}}
	b.Process, err = b.Env.Start(proc.Spec{
		Name: "nexusd", Enter: b.Env.Network.Edge.Enter, Env: []string{apiTokenVariable + "=" + b.APIToken},
		Watch: b.links,
		Argv: append([]string{
			script.Path("nexusd"), "serve", "--self-signed", "--data-dir", b.dataDir(), "--listen", b.target.Address,
			"--public-url", b.Endpoint(),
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

// linkLog reads a broker's log for the links that it makes. It times the lines
// as they arrive, because their own stamps are whole seconds.
type linkLog struct {
	mu       sync.Mutex
	partial  []byte
	times    []time.Time
	nodes    map[string]bool
	lastNode time.Time
}

func (l *linkLog) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	now := time.Now()
	l.partial = append(l.partial, p...)
	whole := bytes.LastIndexByte(l.partial, '\n') + 1
	for line := range bytes.Lines(l.partial[:whole]) {
		var entry struct{ Message, Node string }
		if json.Unmarshal(line, &entry) != nil || entry.Message != "node linked" {
			continue
		}
		l.times = append(l.times, now)
		if !l.nodes[entry.Node] {
			l.nodes[entry.Node] = true
			l.lastNode = now
		}
	}
	l.partial = l.partial[whole:]
	return len(p), nil
}

// nodesLinked returns how many different nodes have linked, and when the last of them first did.
func (l *linkLog) nodesLinked() (int, time.Time) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return len(l.nodes), l.lastNode
}

// peak returns the most links within any window of the given length.
func (l *linkLog) peak(window time.Duration) (most int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	first := 0
	for last, at := range l.times {
		for at.Sub(l.times[first]) >= window {
			first++
		}
		most = max(most, last-first+1)
	}
	return most
}
