//go:build linux

package main

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sync/errgroup"

	"github.com/nexusd/nexusd/agentlink"
	"github.com/nexusd/nexusd/agentlink/mcpconfig"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/scripts/internal/bench/corpus"
	"github.com/nexusd/nexusd/scripts/internal/origin"
	"github.com/nexusd/nexusd/scripts/internal/stack"
)

// A shop is the made-up MCP server that each node of these measures has attached. It has the tool "say", commonTools
// that all shops have, and ownTools that no other has; and as many prompts and resources of its own, beside one of each
// that all have.
const (
	shopNodesRole = "shop-nodes"
	commonTools   = 20
	ownTools      = 2
	// firstOwnTool is past the number of any common one.
	firstOwnTool = 2_000
)

// runShopNodes runs a group of nodes, whose shops are numbered. args[1] has the first number, and how many common tools
// each has.
func runShopNodes(args []string) error {
	var next, common int
	if _, err := fmt.Sscan(args[1], &next, &common); err != nil {
		return err
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return err
	}
	shared := []mcp.Raw{listedTool(agentlink.Tool{Name: "say", InputSchema: json.RawMessage(origin.Schema)})}
	for i := range common {
		shared = append(shared, listedTool(corpus.Tool(i)))
	}
	var running errgroup.Group
	running.Go(func() error { return http.Serve(listener, shops{shared}) })
	err = stack.RunNodes(args[0], func(string) agentlink.Config {
		shop := mcpconfig.Server{Name: "shop", URL: fmt.Sprintf("http://%s/%d", listener.Addr(), next)}
		next++
		return agentlink.Config{Tools: libraryTools(), Servers: []mcpconfig.Server{shop}}
	})
	_, _ = listener.Close(), running.Wait() // the nodes' failure is the one to report
	return err
}

func libraryTools() []agentlink.Tool {
	return append(stack.EchoTools(origin.Echo), agentlink.Tool{
		Name: "weigh", InputSchema: json.RawMessage(origin.Schema),
		Handler: func(_ context.Context, call *agentlink.Call) (json.RawMessage, error) {
			return mcp.TextResult(fmt.Sprint(len(call.Arguments), " bytes")), nil
		},
	}, agentlink.Tool{
		Name: "wait",
		Handler: func(ctx context.Context, _ *agentlink.Call) (json.RawMessage, error) {
			<-ctx.Done()
			return nil, ctx.Err()
		},
	})
}

func ownTool(shop, i int) agentlink.Tool { return corpus.Tool(firstOwnTool + shop*ownTools + i) }

// shops serves each under its number.
type shops struct{ common []mcp.Raw }

func (s shops) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	shop, _ := strconv.Atoi(strings.TrimPrefix(r.URL.Path, "/")) // runShopNodes wrote it
	body, _ := io.ReadAll(r.Body)                                // a cut message is no request
	switch message, _ := mcp.ParseMessage(body); {
	case r.Method != http.MethodPost:
		w.WriteHeader(http.StatusMethodNotAllowed)
	case !message.IsRequest():
		w.WriteHeader(http.StatusAccepted)
	default:
		answer := mcp.Message{ID: message.ID, Result: s.result(shop, message.Method, mcp.AsObject(message.Params))}
		if answer.Result == nil {
			answer.Error = mcp.Errorf(mcp.CodeMethodNotFound, "method not found")
		}
		w.Header().Set("Content-Type", "application/json")
		_, _ = w.Write(answer.JSON()) // the client checks what it gets
	}
}

func (s shops) result(shop int, method string, params mcp.Object) mcp.Raw {
	each := func(format string) []byte {
		list := fmt.Appendf(nil, format, "common")
		for i := range ownTools {
			list = fmt.Appendf(list, ","+format, fmt.Sprintf("own-%d-%d", shop, i))
		}
		return list
	}
	switch method {
	case "initialize":
		return fmt.Appendf(nil, `{"protocolVersion":%q,"capabilities":{"tools":{},"prompts":{},"resources":{}},`+
			`"serverInfo":{"name":"shop","version":"1"}}`, mcp.LatestLegacy)
	case "ping":
		return mcp.Raw("{}")
	case "tools/list":
		tools := slices.Clone(s.common)
		for i := range ownTools {
			tools = append(tools, listedTool(ownTool(shop, i)))
		}
		return fmt.Appendf(nil, `{"tools":%s}`, mcp.Array(tools))
	case mcp.CallTool:
		return mcp.TextResult(params.Object("arguments").Text("text"))
	case mcp.ListPrompts:
		return fmt.Appendf(nil, `{"prompts":[%s]}`, each(`{"name":%q,"description":"Writes a short note on a topic.",`+
			`"arguments":[{"name":"topic","description":"What the note is about","required":true}]}`))
	case mcp.GetPrompt:
		return fmt.Appendf(nil, `{"messages":[{"role":"user","content":{"type":"text","text":%s}}]}`,
			params.Object("arguments").Get("topic"))
	case mcp.ListResources:
		return fmt.Appendf(nil, `{"resources":[%s]}`, each(`{"uri":"shop:///%[1]s","name":%[1]q,`+
			`"description":"A page of the stock list.","mimeType":"text/plain"}`))
	case mcp.ReadResource:
		return fmt.Appendf(nil, `{"contents":[{"uri":%s,"text":"in stock"}]}`, params.Get("uri"))
	}
	return nil
}

func listedTool(tool agentlink.Tool) mcp.Raw {
	return fmt.Appendf(nil, `{"name":%q,"description":%q,"inputSchema":%s}`,
		tool.Name, tool.Description, tool.InputSchema)
}
