//go:build linux

// Package client is the broker under test, and a client that tells its failures apart by their codes.
package client

import (
	"context"
	"fmt"
	"net/http"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/nexusd/nexusd/scripts/internal/proc"
	"github.com/nexusd/nexusd/scripts/internal/stack"
)

// Rig is a broker on its site. One goroutine starts and stops processes; any may use the clients.
type Rig struct {
	Env    *stack.Env
	Broker *stack.Broker
	// Clients speak HTTP/1.1 and HTTP/2.
	Clients [2]*Client
}

// Start starts a broker with flags, and waits until it is ready.
func Start(ctx context.Context, env *stack.Env, flags ...string) (*Rig, error) {
	broker, err := env.StartBroker(ctx, flags...)
	if err != nil {
		return nil, err
	}
	r := &Rig{env, broker, [...]*Client{newClient(broker, false), newClient(broker, true)}}
	return r, r.awaitReady(ctx)
}

// Client returns one of the clients, for any number.
func (r *Rig) Client(n int) *Client { return r.Clients[n%len(r.Clients)] }

// CloseIdleConnections closes the connections that are idle.
func (r *Rig) CloseIdleConnections() {
	for _, client := range r.Clients {
		client.http.CloseIdleConnections()
	}
}

// Stop signals the broker alone. It fails if a plugin outlives it, or if SIGTERM does not end it cleanly.
func (r *Rig) Stop(ctx context.Context, signal syscall.Signal) error {
	plugins := r.Broker.Process.Descendants()
	code, err := r.Env.Stop(ctx, r.Broker.Process, signal, time.Minute)
	if err == nil && signal == syscall.SIGTERM && code != 0 {
		err = fmt.Errorf("the broker exited with %d after SIGTERM", code)
	}
	if err != nil {
		return err
	}
	return r.Env.Await(ctx, "the plugins to follow the broker", 10*time.Second, func() error {
		for _, pid := range plugins {
			if _, err := proc.MemoryOf(pid); err == nil {
				return fmt.Errorf("process %d still runs", pid)
			}
		}
		return nil
	})
}

// Resume starts the broker again, and waits until it is ready.
func (r *Rig) Resume(ctx context.Context) error {
	if err := r.Broker.Start(); err != nil {
		return err
	}
	return r.awaitReady(ctx)
}

func (r *Rig) awaitReady(ctx context.Context) error {
	return r.Env.Await(ctx, "the broker", time.Minute, func() error {
		return r.Client(0).Do(ctx, http.MethodGet, "/readyz", "").Err()
	})
}

// Metric reads one series of /metrics, over a connection that it does not keep.
func (r *Rig) Metric(ctx context.Context, series string) (float64, error) {
	result := r.Client(0).Do(ctx, http.MethodGet, "/metrics", "", "Connection", "close")
	for line := range strings.Lines(result.Text) {
		if value, found := strings.CutPrefix(line, series+" "); found {
			return strconv.ParseFloat(strings.TrimSpace(value), 64)
		}
	}
	return 0, fmt.Errorf("/metrics has no %s: %v", series, result)
}

// AwaitLinks waits until at least so many nodes are online over a transport.
func (r *Rig) AwaitLinks(ctx context.Context, transport string, count int) error {
	// A node that prefers QUIC may stay with TCP for two minutes.
	return r.Env.Await(ctx, "the nodes on "+transport, 5*time.Minute, func() error {
		linked, err := r.Metric(ctx, `nexusd_links{transport="`+transport+`"}`)
		if err == nil && int(linked) < count {
			err = fmt.Errorf("%v of %d are online", linked, count)
			_ = proc.Sleep(ctx, 200*time.Millisecond) // each scrape costs the broker a handshake
		}
		return err
	})
}
