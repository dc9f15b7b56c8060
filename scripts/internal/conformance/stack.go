package main

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"os/exec"
	"strings"
	"time"

	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/scripts/internal/script"
)

const nodeName = "fixtures"

// stack is a broker with its defaults, and a node that has the official fixture once for each era.
type stack struct {
	processes []*exec.Cmd
	proxy     *httptest.Server
}

func (s *stack) command(ctx context.Context, program string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, script.Path(program), args...)
	cmd.Env = append(os.Environ(), "NEXUS_DATA_DIR="+script.Path("broker"),
		"AGENTLINK_STATE_DIR="+script.Path("node"))
	return cmd
}

func (s *stack) launch(ctx context.Context, program string, args ...string) error {
	cmd := s.command(ctx, program, args...)
	err := cmd.Start()
	if err == nil {
		s.processes = append(s.processes, cmd)
	}
	return err
}

func (s *stack) manage(ctx context.Context, into any, args ...string) error {
	output, err := s.command(ctx, "nexusd", append(args, "--json")...).CombinedOutput()
	if err != nil {
		return fmt.Errorf("nexusd %s: %w: %s", strings.Join(args, " "), err, output)
	}
	return json.Unmarshal(output, into)
}

func await(ctx context.Context, try func() error) (err error) {
	for deadline := time.Now().Add(time.Minute); ; time.Sleep(50 * time.Millisecond) {
		if err = try(); err == nil || ctx.Err() != nil || time.Now().After(deadline) {
			return err
		}
	}
}

func (s *stack) startFixtures(ctx context.Context) error {
	servers := map[string]any{}
	for _, era := range []string{modern, legacy} {
		free, err := net.Listen("tcp", "127.0.0.1:0")
		if err != nil {
			return err
		}
		servers[era] = map[string]string{"url": "http://" + free.Addr().String() + "/mcp"}
		_ = free.Close() // it was never used
		stateless := fmt.Sprint("-stateless=", era == modern)
		if err := s.launch(ctx, "everything-server", "-http", free.Addr().String(), stateless); err != nil {
			return err
		}
	}
	return os.WriteFile(script.Path("mcp.json"), mcp.Encode(map[string]any{"mcpServers": servers}), 0o600)
}

func (s *stack) start(ctx context.Context) error {
	err := s.startFixtures(ctx)
	if err == nil {
		err = s.launch(ctx, "nexusd", "serve", "--listen", "127.0.0.1:0")
	}
	var pairing struct{ Endpoint, Code string }
	if err == nil {
		err = await(ctx, func() error { return s.manage(ctx, &pairing, "pair") })
	}
	if err == nil {
		args := []string{"pair", "--name", nodeName, "--endpoint", pairing.Endpoint, "--code", pairing.Code}
		err = s.command(ctx, "agentlink", args...).Run()
	}
	if err == nil {
		err = s.launch(ctx, "agentlink", "run", "--mcp-config", script.Path("mcp.json"))
	}
	if err == nil {
		err = await(ctx, func() error { return s.checkServers(ctx) })
	}
	if err != nil {
		return err
	}
	return s.startProxy(ctx, pairing.Endpoint)
}

func (s *stack) checkServers(ctx context.Context) error {
	var nodes []struct{ Servers []struct{ Status string } }
	err := s.manage(ctx, &nodes, "node", "list")
	if got := fmt.Sprint(nodes); err == nil && got != "[{[{ready} {ready}]}]" {
		err = fmt.Errorf("the fixtures are not both ready: %s", got)
	}
	return err
}

// startProxy adds the bearer token, which the suite cannot send, and changes nothing else.
func (s *stack) startProxy(ctx context.Context, endpoint string) error {
	var created struct{ Token string }
	if err := s.manage(ctx, &created, "token", "create", "conformance"); err != nil {
		return err
	}
	broker, err := url.Parse(endpoint)
	if err != nil {
		return err
	}
	s.proxy = httptest.NewServer(&httputil.ReverseProxy{
		Rewrite: func(r *httputil.ProxyRequest) {
			r.SetURL(broker)
			r.Out.Host = r.In.Host
			// net/http closes the request's body when the response starts, which could cut the stream short.
			if body, err := io.ReadAll(r.In.Body); err == nil && len(body) > 0 {
				r.Out.Body = io.NopCloser(bytes.NewReader(body))
			}
			r.Out.Header.Set("Authorization", "Bearer "+created.Token)
		},
		ErrorHandler: func(w http.ResponseWriter, _ *http.Request, _ error) { w.WriteHeader(http.StatusBadGateway) },
	})
	return nil
}

func (s *stack) stop() {
	if s.proxy != nil {
		s.proxy.CloseClientConnections()
		s.proxy.Close()
	}
	for _, cmd := range s.processes {
		_ = cmd.Process.Signal(os.Interrupt) // it may have ended
		_ = cmd.Wait()
	}
}
