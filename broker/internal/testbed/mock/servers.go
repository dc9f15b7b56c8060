// Package mock has what nodes and plugins talk to in the tests: tools, MCP servers and an embeddings endpoint.
package mock

import (
	"bufio"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"os"
	"strconv"
	"strings"
	"sync/atomic"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/nexusd/nexusd/agentlink/mcpconfig"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

// RoleVariable makes the test binary an MCP server on stdio.
const RoleVariable = "E2E_SERVER"

// StdioServer describes a server that is this test binary in one of the roles of Serve. env is names and values in
// turn. StdioServer describes a server that is this test binary in one of the roles of Serve. env is names and values
// in turn.
func StdioServer(name, role string, env ...string) mcpconfig.Server {
	server := mcpconfig.Server{Name: name, Command: must.Get(os.Executable()), Env: map[string]string{
		RoleVariable: role, "GORACE": "atexit_sleep_ms=0",
	}}
	for i := 0; i < len(env); i += 2 {
		server.Env[env[i]] = env[i+1]
	}
	return server
}

// Serve runs an MCP server on stdio. The roles are "sdk", "full", "full-legacy", "scripted", "broken", and those of
// serveLegacy: "legacy", "silent" and "strict".
func Serve(role string) {
	switch role {
	case "sdk":
		_ = NewSDKServer(os.Getenv("WHO")).Run(context.Background(), &sdk.StdioTransport{})
	case "full", "full-legacy":
		_ = NewFullServer(role == "full-legacy").Run(context.Background(), &sdk.StdioTransport{})
	case "scripted":
		serveScripted()
	case "broken":
		fmt.Fprintln(os.Stderr, "cannot log in with", os.Getenv("API_KEY"))
		os.Exit(3)
	default:
		serveLegacy(role)
	}
}

// TextResult is a result with one text.
func TextResult(text string) *sdk.CallToolResult {
	return &sdk.CallToolResult{Content: []sdk.Content{&sdk.TextContent{Text: text}}}
}

// NewSDKServer is the official SDK's server, with two tools to a page.
func NewSDKServer(who string) *sdk.Server {
	server := sdk.NewServer(&sdk.Implementation{Name: "fixture", Version: "1"}, &sdk.ServerOptions{PageSize: 2})
	add := func(name, properties string, run func(context.Context, *sdk.CallToolRequest) string) {
		schema := json.RawMessage(`{"type":"object","properties":{` + properties + `}}`)
		server.AddTool(&sdk.Tool{Name: name, InputSchema: schema},
			func(ctx context.Context, r *sdk.CallToolRequest) (*sdk.CallToolResult, error) {
				return TextResult(run(ctx, r)), nil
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

// SDKTools is the tool list of a broker whose only server is NewSDKServer.
const SDKTools = "agentdock_context count grow hang hangs whoami"

// serveLegacy is written without an SDK, to misbehave as real servers do. Before initialize, the role "silent" ignores
// requests and "strict" exits. TOOLS holds its definitions, and PROGRAM its name if that is not "old". What a call does
// depends on the argument "do".
func serveLegacy(role string) {
	fmt.Println("Starting up... {not json")
	in := bufio.NewScanner(os.Stdin)
	in.Buffer(nil, 64<<20)
	for initialized := false; in.Scan(); {
		m := must.Decode[struct {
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
			answer(`"result":{"protocolVersion":"2024-11-05","capabilities":{"tools":{}},` +
				`"serverInfo":{"name":"` + cmp.Or(os.Getenv("PROGRAM"), "old") + `","version":"1"}}`)
		case !initialized && role == "strict":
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
	text := func(s string) string { return `"result":{"content":[{"type":"text","text":` + must.Encode(s) + `}]}` }
	args := must.Decode[struct{ Arguments struct{ Do, With string } }](string(params)).Arguments
	switch args.Do {
	case "answer":
		return args.With
	case "pid":
		return text(strconv.Itoa(os.Getpid()))
	case "env":
		return text(strings.Join(os.Environ(), "\n"))
	case "flood":
		return text(strings.Repeat("x", must.Get(strconv.Atoi(args.With))))
	case "crash":
		os.Exit(1)
	}
	return text(os.Getenv("WHO") + string(params))
}

// Definition returns the least definition of a tool, as JSON.
func Definition(name string) string {
	return `{"name":"` + name + `","inputSchema":{"type":"object"}}`
}

// LegacyServer describes a legacy stdio server with these tool definitions.
func LegacyServer(name string, tools ...string) mcpconfig.Server {
	return StdioServer(name, "legacy", "TOOLS", strings.Join(tools, ","))
}

// ServerCommand is a command line that runs NewSDKServer on stdio.
func ServerCommand() string {
	return fmt.Sprintf("env %s=sdk GORACE=atexit_sleep_ms=0 %q", RoleVariable, must.Get(os.Executable()))
}

// serveScripted joins its stdio to the test, which speaks for it.
func serveScripted() {
	conn := must.Get(net.Dial("tcp", os.Getenv("TEST_ADDRESS")))
	go func() {
		_, _ = io.Copy(conn, os.Stdin)
		os.Exit(0)
	}()
	_, _ = io.Copy(os.Stdout, conn)
}
