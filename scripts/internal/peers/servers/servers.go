// Package servers says how to start each of the real MCP servers that scripts/internal/peers/install installs.
package servers

import (
	"cmp"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
)

// Transport is how a client reaches a server.
type Transport string

// The transports, as the table names them.
const (
	Stdio Transport = "stdio"
	HTTP  Transport = "Streamable HTTP"
	SSE   Transport = "SSE, declared"
	// BareSSE is SSE whose config entry has only a URL, so that agentlink has to find the transport.
	BareSSE Transport = "SSE, bare `url`"
)

// Server is one way to run one server.
type Server struct {
	// Name is its name in a config file.
	Name string
	// Package is what it is, or is built on, with the pinned version.
	Package   string
	Transport Transport
	// Argv starts it. Any transport but Stdio takes a port as one more argument.
	Argv []string
	Env  map[string]string
}

// Entry is a server's entry in an mcpServers file.
type Entry struct {
	Command string            `json:"command,omitempty"`
	Args    []string          `json:"args,omitempty"`
	Env     map[string]string `json:"env,omitempty"`
	Type    string            `json:"type,omitempty"`
	URL     string            `json:"url,omitempty"`
}

// Layout says where the servers are.
type Layout struct {
	// Installed is the folder that was given to the install script.
	Installed string
	// Data is a folder for what the servers read and write.
	Data string
}

// Files is the folder that the filesystem server offers.
func (l Layout) Files() string { return filepath.Join(l.Data, "files") }

// Repository is the git server's repository.
func (l Layout) Repository() string { return filepath.Join(l.Data, "repository") }

// Prepare fills l.Data, and returns the servers. None of them connects to anything unless a call asks it to.
func (l Layout) Prepare() ([]Server, error) {
	chromium, err := exec.LookPath(cmp.Or(os.Getenv("CHROMIUM"), "chromium"))
	if err != nil {
		return nil, err
	}
	if err := l.writeData(chromium); err != nil {
		return nil, err
	}
	pins, err := l.Pins()
	if err != nil {
		return nil, err
	}
	return l.servers(pins.Describe), nil
}

func (l Layout) servers(pin func(environment, name string) string) []Server {
	installed := func(path string) string { return filepath.Join(l.Installed, path) }
	data := func(path string) string { return filepath.Join(l.Data, path) }
	node := func(program string, args ...string) []string {
		return append([]string{"node", installed("js/node_modules/.bin/" + program)}, args...)
	}
	current := func(program string, args ...string) []string {
		return append([]string{installed("python/current/bin/" + program)}, args...)
	}
	oldPython := []string{installed("python/old/bin/python"), installed("python/server_old.py")}
	newPython := current("python", installed("python/server_current.py"))
	gateway := []string{
		"node", "--import", installed("js/loopback-only.js"), installed("js/node_modules/.bin/supergateway"),
		"--stdio", "node '" + strings.ReplaceAll(node("mcp-server-everything")[1], "'", `'\''`) + "'", "--port",
	}
	official := func(name string) string { return pin("js", "@modelcontextprotocol/"+name) }
	return []Server{
		{"filesystem", official("server-filesystem"), Stdio, node("mcp-server-filesystem", l.Files()), nil},
		{"memory", official("server-memory"), Stdio, node("mcp-server-memory"), map[string]string{
			"MEMORY_FILE_PATH": data("memory.jsonl"),
		}},
		{"everything", official("server-everything"), Stdio, node("mcp-server-everything"), nil},
		{"playwright", pin("js", "@playwright/mcp"), Stdio, node("playwright-mcp", "--config", data(browserFile)), nil},
		{"git", pin("current", "mcp-server-git"), Stdio, current("mcp-server-git", "-r", l.Repository()), nil},
		{"time", pin("current", "mcp-server-time"), Stdio, current("mcp-server-time", "--local-timezone=UTC"), nil},
		{"fetch", pin("current", "mcp-server-fetch"), Stdio, current("mcp-server-fetch", "--allow-private-ips"),
			// If its HTML reader finds Node.js, it runs `npm install` during the first call.
			map[string]string{"PATH": installed("python/current/bin"), "no_proxy": "*"}},
		{"sqlite", pin("old", "mcp-server-sqlite"), Stdio,
			[]string{installed("python/old/bin/mcp-server-sqlite"), "--db-path", data("sqlite.db")}, nil},
		{"markitdown", pin("current", "markitdown-mcp"), Stdio, current("markitdown-mcp"),
			// ONNX Runtime, which guesses file types for it, would report to its maker.
			map[string]string{"ORT_DISABLE_TELEMETRY": "1", "no_proxy": "*"}},
		{"python-old", pin("old", "mcp"), Stdio, oldPython, nil},
		{"python-old-http", pin("old", "mcp"), HTTP, oldPython, nil},
		{"python", pin("current", "mcp"), Stdio, newPython, nil},
		{"python-http", pin("current", "mcp"), HTTP, newPython, nil},
		{"fastmcp", pin("current", "fastmcp"), Stdio, current("python", installed("python/server_fastmcp.py")),
			map[string]string{"FASTMCP_CHECK_FOR_UPDATES": "off"}},
		{"typescript", official("server"), Stdio, []string{"node", installed("js/server.js")}, nil},
		{"rust", pin("rust", "rmcp"), Stdio, []string{installed("rust/peer")}, nil},
		{"sse", pin("js", "supergateway"), SSE, gateway, nil},
		{"sse-bare", pin("js", "supergateway"), BareSSE, gateway, nil},
	}
}
