package mock

import (
	"context"
	"encoding/json"
	"fmt"
	"sync/atomic"

	"github.com/modelcontextprotocol/go-sdk/jsonrpc"
	sdk "github.com/modelcontextprotocol/go-sdk/mcp"
)

const (
	// ModernRevision is the MCP revision without sessions.
	ModernRevision = "2026-07-28"
	// LegacyRevision is the last MCP revision with sessions.
	LegacyRevision = "2025-11-25"
	// NoteURI is the resource of NewFullServer.
	NoteURI = "memo://note"
)

// NameQuestion is an elicitation that asks for a name.
var NameQuestion = &sdk.ElicitParams{
	RequestedSchema: json.RawMessage(`{"type":"object","properties":{"name":{"type":"string"}}}`),
}

// NewFullServer is the official SDK's server with all that MCP has beside tools.
//
//nolint:staticcheck // sampling and logging are deprecated, and still valid MCP
func NewFullServer(onlyLegacy bool) *sdk.Server {
	var subscribed, held, released atomic.Int32
	server := sdk.NewServer(&sdk.Implementation{Name: "full", Version: "7"}, &sdk.ServerOptions{
		Instructions: "Mind the secret_tool.",
		SubscribeHandler: func(context.Context, *sdk.SubscribeRequest) error {
			subscribed.Add(1)
			return nil
		},
		UnsubscribeHandler: func(context.Context, *sdk.UnsubscribeRequest) error {
			subscribed.Add(-1)
			return nil
		},
		CompletionHandler: func(_ context.Context, r *sdk.CompleteRequest) (*sdk.CompleteResult, error) {
			return &sdk.CompleteResult{
				Completion: sdk.CompletionResultDetails{Values: []string{r.Params.Argument.Value + "da"}},
			}, nil
		},
	})
	server.AddReceivingMiddleware(func(next sdk.MethodHandler) sdk.MethodHandler {
		return func(ctx context.Context, method string, r sdk.Request) (sdk.Result, error) {
			if onlyLegacy && method == "server/discover" {
				return nil, &jsonrpc.Error{Code: jsonrpc.CodeMethodNotFound, Message: "no such method"}
			}
			return next(ctx, method, r)
		}
	})
	add := func(name string, readOnly bool, handler sdk.ToolHandler) {
		server.AddTool(&sdk.Tool{
			Name: name, InputSchema: json.RawMessage(`{"type":"object"}`),
			Annotations: &sdk.ToolAnnotations{ReadOnlyHint: readOnly},
		}, handler)
	}
	addPrompt := func(name string) {
		server.AddPrompt(
			&sdk.Prompt{Name: name}, func(_ context.Context, r *sdk.GetPromptRequest) (*sdk.GetPromptResult, error) {
				return &sdk.GetPromptResult{
					Messages: []*sdk.PromptMessage{
						{Role: "user", Content: &sdk.TextContent{Text: "Greet " + r.Params.Arguments["who"]}},
					},
				}, nil
			})
	}
	read := func(_ context.Context, r *sdk.ReadResourceRequest) (*sdk.ReadResourceResult, error) {
		return &sdk.ReadResourceResult{
			Contents: []*sdk.ResourceContents{{URI: r.Params.URI, Text: "text of " + r.Params.URI}},
		}, nil
	}
	addPrompt("greet")
	server.AddResource(&sdk.Resource{Name: "note", URI: NoteURI}, read)
	server.AddResourceTemplate(&sdk.ResourceTemplate{Name: "page", URITemplate: "page://{n}"}, read)

	add("ask", false, func(_ context.Context, r *sdk.CallToolRequest) (*sdk.CallToolResult, error) {
		if answer, ok := r.Params.InputResponses["who"].(*sdk.ElicitResult); ok {
			return TextResult(fmt.Sprint("Hello, ", answer.Content["name"], " in ", r.Params.RequestState)), nil
		}
		question := *NameQuestion
		question.Message = string(r.Params.Arguments)
		return &sdk.CallToolResult{InputRequests: sdk.InputRequestMap{"who": &question}, RequestState: "own-state"}, nil
	})
	add("sample", false, func(_ context.Context, r *sdk.CallToolRequest) (*sdk.CallToolResult, error) {
		if answer, ok := r.Params.InputResponses["s"].(*sdk.CreateMessageWithToolsResult); ok {
			return TextResult(answer.Content[0].(*sdk.TextContent).Text), nil
		}
		messages := []*sdk.SamplingMessage{{Role: "user", Content: &sdk.TextContent{Text: "?"}}}
		return &sdk.CallToolResult{
			InputRequests: sdk.InputRequestMap{"s": &sdk.CreateMessageParams{Messages: messages, MaxTokens: 1}},
		}, nil
	})
	add("hold", false, func(ctx context.Context, r *sdk.CallToolRequest) (*sdk.CallToolResult, error) {
		held.Add(1)
		defer released.Add(1)
		if string(r.Params.Arguments) != "{}" { // only a legacy server can ask so
			_, _ = r.Session.Elicit(ctx, NameQuestion)
		}
		<-ctx.Done()
		return nil, ctx.Err()
	})
	add("counts", true, func(context.Context, *sdk.CallToolRequest) (*sdk.CallToolResult, error) {
		return TextResult(fmt.Sprintf("subscribed %d, held %d, released %d", subscribed.Load(), held.Load(),
			released.Load())), nil
	})
	add("chatter", true, func(ctx context.Context, r *sdk.CallToolRequest) (*sdk.CallToolResult, error) {
		for _, level := range []sdk.LoggingLevel{"debug", "error"} {
			_ = r.Session.Log(ctx, &sdk.LoggingMessageParams{Level: level, Data: "said at " + level})
		}
		return TextResult("done"), nil
	})
	add("secret_tool", false, func(ctx context.Context, _ *sdk.CallToolRequest) (*sdk.CallToolResult, error) {
		addPrompt("another")
		add("another", false, func(context.Context, *sdk.CallToolRequest) (*sdk.CallToolResult, error) {
			return TextResult("new"), nil
		})
		return TextResult("changed"), server.ResourceUpdated(ctx, &sdk.ResourceUpdatedNotificationParams{URI: NoteURI})
	})
	return server
}
