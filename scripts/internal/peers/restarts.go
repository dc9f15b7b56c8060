//go:build linux

package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/scripts/internal/loopback"
	"github.com/nexusd/nexusd/scripts/internal/peers/servers"
	"github.com/nexusd/nexusd/scripts/internal/script"
)

// restartTrial has each official client wait for a call while the broker is replaced.
type restartTrial struct {
	stack loopback.Stack
	token string
	gate  gate
	tap   tap
}

func resumingClients() []client {
	return append(clients(), client{"TypeScript 1", []string{"node", script.Path("js/client-v1.js")}})
}

// checkRestarts kills the broker for as long as outage, and then stops it and starts it at once, as an upgrade does.
func checkRestarts(ctx context.Context, outage time.Duration) (err error) {
	t := &restartTrial{gate: gate{opened: make(chan struct{}, len(resumingClients()))}}
	server := httptest.NewServer(t.gate.handler())
	defer server.Close()
	defer close(t.gate.opened)
	defer t.stack.Stop()
	if err := t.stack.Start(ctx, nodeName, map[string]servers.Entry{"gate": {URL: server.URL}}); err != nil {
		return err
	}
	if t.token, err = t.stack.Token(ctx, "full"); err != nil {
		return err
	}
	if err := t.tap.open(strings.TrimPrefix(t.stack.Endpoint, "http://")); err != nil {
		return err
	}
	defer t.tap.close()
	if err := t.callAcross(ctx, syscall.SIGKILL, outage); err != nil {
		return err
	}
	return t.callAcross(ctx, syscall.SIGTERM, 0)
}

func (t *restartTrial) callAcross(ctx context.Context, signal syscall.Signal, outage time.Duration) error {
	if err := t.stack.AwaitReady(ctx, "gate"); err != nil {
		return err
	}
	t.gate.runs.Store(0)
	t.tap.recorded.Store(0)
	ctx, cancel := context.WithCancel(ctx)
	var running sync.WaitGroup
	defer running.Wait()
	defer cancel()
	all := resumingClients()
	failures := make([]error, len(all))
	for i, c := range all {
		running.Go(func() { failures[i] = t.call(ctx, c) })
	}
	err := loopback.Await(ctx, func() error {
		if recorded := int(t.tap.recorded.Load()); recorded < len(all) {
			return fmt.Errorf("only %d clients were told that their call is recorded", recorded)
		}
		return nil
	})
	if err == nil {
		err = t.stack.RestartBroker(context.WithoutCancel(ctx), signal, outage)
	}
	if err != nil {
		cancel()
	}
	for range all {
		t.gate.opened <- struct{}{}
	}
	running.Wait()
	if runs := int(t.gate.runs.Load()); runs != len(all) {
		err = errors.Join(err, fmt.Errorf("%d calls ran %d times", len(all), runs))
	}
	if err := errors.Join(err, errors.Join(failures...)); err != nil {
		return fmt.Errorf("after the broker was %v: %w", signal, err)
	}
	fmt.Printf("The broker was %v, and started after %v. Each client got its result.\n", signal, outage)
	return nil
}

func (t *restartTrial) call(ctx context.Context, c client) error {
	s := session{
		Entry: servers.Entry{URL: "http://" + t.tap.listener.Addr().String() + "/mcp"}, Token: t.token, Legacy: true,
		Requests: []request{call("wait", object{"node_id": nodeName, "text": "for " + c.name})},
	}
	got, err := c.run(ctx, map[string]session{"only": s})
	if err != nil {
		return err
	}
	if err := got["only"].check(s.Requests); err != nil {
		return fmt.Errorf("the %s client: %w", c.name, err)
	}
	if answer := mcp.Encode(got["only"].Answers[0]); !bytes.Contains(answer, []byte("for "+c.name)) {
		return fmt.Errorf("the %s client got another result: %s", c.name, answer)
	}
	return nil
}

// gate is an MCP server whose tool "wait" returns its arguments once it is let through.
type gate struct {
	runs   atomic.Int32
	opened chan struct{}
}

func (g *gate) handler() http.Handler {
	server := sdk.NewServer(&sdk.Implementation{Name: "gate", Version: "1"}, nil)
	tool := &sdk.Tool{Name: "wait", InputSchema: object{"type": "object"}}
	server.AddTool(tool, func(_ context.Context, r *sdk.CallToolRequest) (*sdk.CallToolResult, error) {
		g.runs.Add(1)
		<-g.opened
		return &sdk.CallToolResult{Content: []sdk.Content{&sdk.TextContent{Text: string(r.Params.Arguments)}}}, nil
	})
	return sdk.NewStreamableHTTPHandler(func(*http.Request) *sdk.Server { return server },
		&sdk.StreamableHTTPOptions{Stateless: true})
}

// tap passes the clients' connections to the broker unchanged. It counts the events that say that a call is recorded,
// which the SDKs do not show.
type tap struct {
	listener net.Listener
	recorded atomic.Int32
	copying  sync.WaitGroup
}

func (t *tap) open(broker string) (err error) {
	if t.listener, err = net.Listen("tcp", "127.0.0.1:0"); err != nil {
		return err
	}
	t.copying.Go(func() {
		for {
			client, err := t.listener.Accept()
			if err != nil {
				return
			}
			t.copying.Go(func() { t.pass(client, broker) })
		}
	})
	return nil
}

func (t *tap) pass(client net.Conn, address string) {
	defer client.Close()
	broker, err := net.Dial("tcp", address)
	if err != nil {
		return
	}
	t.copying.Go(func() {
		defer broker.Close()
		_, _ = io.Copy(broker, client) // either end may go
	})
	_, _ = io.Copy(io.MultiWriter(client, t), broker)
}

// Write gets each small event whole, as the broker sent it.
func (t *tap) Write(p []byte) (int, error) {
	t.recorded.Add(int32(bytes.Count(p, []byte("data: \n\n"))))
	return len(p), nil
}

// close needs the clients to have ended.
func (t *tap) close() {
	_ = t.listener.Close() // it is closed only here
	t.copying.Wait()
}
