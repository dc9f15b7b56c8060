package e2e

import (
	"bufio"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"strconv"
	"strings"
	"sync/atomic"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/nexusd/nexusd/agentlink"
	"github.com/nexusd/nexusd/agentlink/mcpconfig"
)

// roleVariable makes the test binary an MCP server on stdio.
const roleVariable = "E2E_SERVER"

// child describes a server in a process of its own. env is names and values in turn.
func child(name, role string, env ...string) mcpconfig.Server {
	server := mcpconfig.Server{Name: name, Command: value(os.Executable()), Env: map[string]string{
		roleVariable: role, "GORACE": "atexit_sleep_ms=0",
	}}
	for i := 0; i < len(env); i += 2 {
		server.Env[env[i]] = env[i+1]
	}
	return server
}

func attaching(servers ...mcpconfig.Server) agentlink.Config {
	return agentlink.Config{Servers: servers}
}

func playServer(role string) {
	switch role {
	case "sdk":
		_ = newSDKServer(os.Getenv("WHO")).Run(context.Background(), &sdk.StdioTransport{})
	case "rich", "rich-legacy":
		_ = newRichServer(role == "rich-legacy").Run(context.Background(), &sdk.StdioTransport{})
	case "puppet":
		playPuppet()
	case "broken":
		fmt.Fprintln(os.Stderr, "cannot log in with", os.Getenv("API_KEY"))
		os.Exit(3)
	default:
		playLegacyServer(role)
	}
}

func sdkResult(text string) *sdk.CallToolResult {
	return &sdk.CallToolResult{Content: []sdk.Content{&sdk.TextContent{Text: text}}}
}

// newSDKServer is the official SDK's server, with two tools to a page.
func newSDKServer(who string) *sdk.Server {
	server := sdk.NewServer(&sdk.Implementation{Name: "fixture", Version: "1"}, &sdk.ServerOptions{PageSize: 2})
	add := func(name, properties string, run func(context.Context, *sdk.CallToolRequest) string) {
		schema := json.RawMessage(`{"type":"object","properties":{` + properties + `}}`)
		server.AddTool(&sdk.Tool{Name: name, InputSchema: schema},
			func(ctx context.Context, r *sdk.CallToolRequest) (*sdk.CallToolResult, error) {
				return sdkResult(run(ctx, r)), nil
			})
	}
	var waiting, cancelled atomic.Int32
	add("whoami",
		`"region":{"type":"string","x-mcp-header":"Region"}`, func(_ context.Context, r *sdk.CallToolRequest) string {
			return who + " " + r.ProtocolVersion() + " " + string(r.Params.Arguments)
		})
	add("count", "", func(ctx context.Context, r *sdk.CallToolRequest) string {
		for i := 1.0; i <= 3; i++ {
			_ = r.Session.NotifyProgress(ctx,
				&sdk.ProgressNotificationParams{ProgressToken: r.Params.GetProgressToken(), Progress: i, Total: 3})
		}
		return "counted"
	})
	add("hang", "", func(ctx context.Context, _ *sdk.CallToolRequest) string {
		waiting.Add(1)
		<-ctx.Done()
		cancelled.Add(1)
		return "cancelled"
	})
	add("hangs", "", func(context.Context, *sdk.CallToolRequest) string {
		return fmt.Sprint(waiting.Load(), cancelled.Load())
	})
	add("grow", "", func(context.Context, *sdk.CallToolRequest) string {
		add("grown", "", func(context.Context, *sdk.CallToolRequest) string { return "new" })
		return "grew"
	})
	return server
}

const sdkTools = "agentdock_context count grow hang hangs whoami"

// playLegacyServer is written by hand, to misbehave as real servers do. TOOLS
// holds its definitions; what a call does depends on the argument "do".
func playLegacyServer(role string) {
	fmt.Println("Starting up... {not json")
	in := bufio.NewScanner(os.Stdin)
	in.Buffer(nil, 64<<20)
	for initialized := false; in.Scan(); {
		m := decode[struct {
			ID     json.RawMessage
			Method string
			Params json.RawMessage
		}](in.Text())
		fmt.Println("received:", in.Text())
		answer := func(member string) { fmt.Printf("{%s,\"jsonrpc\":\"2.0\",\"id\":%s}\r\n", member, m.ID) }
		switch {
		case m.ID == nil || m.Method == "":
		case m.Method == "initialize":
			initialized = true
			answer(`"result":{"protocolVersion":"2024-11-05","capabilities":{"tools":{}},"serverInfo":{"name":"old","version":"1"}}`)
		case !initialized && role == "touchy":
			os.Exit(1)
		case !initialized && role == "silent":
		case m.Method == "tools/list":
			// It means the empty cursor as the end, and starts over when given it.
			answer(`"result":{"nextCursor":"","tools":[` + os.Getenv("TOOLS") + `]}`)
		case m.Method == "tools/call":
			fmt.Print("\ndebug: handling a call\n{\"level\":\"info\"}\nno line break after {this: 1} {\"id\":2} ")
			fmt.Fprintln(os.Stderr, "arguments:", string(m.Params))
			member := legacyCall(m.Params)
			if strings.Contains(member, "oops") {
				fmt.Println() // a broken answer is known for one only at the start of a line
			}
			answer(member)
		default:
			answer(`"error":{"code":-32601,"message":"Method not found"}`)
		}
	}
}

func legacyCall(params json.RawMessage) string {
	text := func(s string) string { return `"result":{"content":[{"type":"text","text":` + encode(s) + `}]}` }
	args := decode[struct{ Arguments struct{ Do, With string } }](string(params)).Arguments
	switch args.Do {
	case "answer":
		return args.With
	case "pid":
		return text(strconv.Itoa(os.Getpid()))
	case "env":
		return text(strings.Join(os.Environ(), "\n"))
	case "flood":
		return text(strings.Repeat("x", value(strconv.Atoi(args.With))))
	case "crash":
		os.Exit(1)
	}
	return text(os.Getenv("WHO") + string(params))
}

func definition(name string) string {
	return `{"name":"` + name + `","inputSchema":{"type":"object"}}`
}

func legacy(name string, tools ...string) mcpconfig.Server {
	return child(name, "legacy", "TOOLS", strings.Join(tools, ","))
}
