//go:build linux

package stack

import (
	"context"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"

	"github.com/nexusd/nexusd/scripts/internal/netem"
	"github.com/nexusd/nexusd/scripts/internal/proc"
)

// MCPProxyVersion is the release that is compared.
const MCPProxyVersion = "6.11.8"

// InstallMCPProxy puts mcp-proxy in the user's cache, once, and returns its path.
func InstallMCPProxy(ctx context.Context) (string, error) {
	cache, err := os.UserCacheDir()
	if err != nil {
		return "", err
	}
	prefix := filepath.Join(cache, "nexusd-bench", "mcp-proxy-"+MCPProxyVersion)
	program := filepath.Join(prefix, "node_modules", ".bin", "mcp-proxy")
	if _, err := os.Stat(program); err == nil {
		return program, nil
	}
	install := exec.CommandContext(ctx, "npm", "install", "--prefix", prefix, "--ignore-scripts", "--no-audit",
		"--no-fund", "mcp-proxy@"+MCPProxyVersion)
	if err := proc.Run(install); err != nil {
		return "", fmt.Errorf("cannot install mcp-proxy: %w", err)
	}
	return program, nil
}

// StartMCPProxy starts mcp-proxy on the stdio origin. It has an easier job than
// Nexusd: plain HTTP, no authentication, no tunnel and no store of events to replay.
func (e *Env) StartMCPProxy(ctx context.Context, program string) (Stack, error) {
	address, err := e.Network.Edge.FreeAddress(netem.Loopback)
	if err != nil {
		return nil, err
	}
	host, port, err := net.SplitHostPort(address)
	if err != nil {
		return nil, err
	}
	return baseline{e.target(address)}, e.serve(ctx, e.Network.Edge, address, "mcp-proxy",
		program, "--host", host, "--port", port, "--server", "stream", "--no-eventStore", "--",
		os.Args[0], stdioOriginRole)
}
