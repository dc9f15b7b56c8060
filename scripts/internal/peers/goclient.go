//go:build linux

package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"sync"
	"time"

	"github.com/modelcontextprotocol/go-sdk/jsonrpc"
	sdk "github.com/modelcontextprotocol/go-sdk/mcp"
	"golang.org/x/sync/errgroup"

	"github.com/nexusd/nexusd/internal/mcp"
)

// goClient runs a plan with the official Go client.
func goClient([]string) error {
	var p plan
	if err := json.NewDecoder(os.Stdin).Decode(&p); err != nil {
		return err
	}
	var (
		mu       sync.Mutex
		outcomes = map[string]outcome{}
		group    errgroup.Group
	)
	group.SetLimit(p.Parallel)
	for name, s := range p.Sessions {
		group.Go(func() error {
			result, err := runSession(s)
			if err != nil {
				result = outcome{Failure: err.Error()}
			}
			mu.Lock()
			defer mu.Unlock()
			outcomes[name] = result
			return nil
		})
	}
	return errors.Join(group.Wait(), json.NewEncoder(os.Stdout).Encode(outcomes))
}

func runSession(s session) (outcome, error) {
	ctx, cancel := context.WithTimeout(context.Background(), 2*time.Minute)
	defer cancel()
	handshake := ctx
	if s.MayHang {
		handshake, cancel = context.WithTimeout(ctx, 10*time.Second)
		defer cancel()
	}
	var options sdk.ClientSessionOptions
	if s.Legacy {
		options.ProtocolVersion = mcp.LatestLegacy
	}
	connection, err := newGoClient().Connect(handshake, transport(s), &options)
	if err != nil {
		return outcome{}, err
	}
	defer connection.Close()
	var done outcome
	for _, r := range s.Requests {
		result, err := send(ctx, connection, r)
		answer := object{"result": result}
		if refusal, ok := errors.AsType[*jsonrpc.Error](err); ok {
			answer = object{"error": refusal}
		} else if err != nil {
			return outcome{}, err
		}
		done.Answers = append(done.Answers, answer)
	}
	return done, nil
}

//nolint:staticcheck // sampling is deprecated, but real servers use it
func newGoClient() *sdk.Client {
	return sdk.NewClient(&sdk.Implementation{Name: "peers", Version: "1"}, &sdk.ClientOptions{
		Capabilities: &sdk.ClientCapabilities{Elicitation: &sdk.ElicitationCapabilities{
			Form: &sdk.FormElicitationCapabilities{}, URL: &sdk.URLElicitationCapabilities{},
		}},
		ElicitationHandler: func(context.Context, *sdk.ElicitRequest) (*sdk.ElicitResult, error) {
			return &sdk.ElicitResult{Action: "accept", Content: object{"name": "Ada"}}, nil
		},
		CreateMessageHandler: func(context.Context, *sdk.CreateMessageRequest) (*sdk.CreateMessageResult, error) {
			text := &sdk.TextContent{Text: "Hello."}
			return &sdk.CreateMessageResult{Role: "assistant", Model: "none", Content: text}, nil
		},
	})
}

func transport(s session) sdk.Transport {
	switch {
	case s.Entry.Command != "":
		cmd := exec.Command(s.Entry.Command, s.Entry.Args...)
		cmd.Env = os.Environ()
		for name, value := range s.Entry.Env {
			cmd.Env = append(cmd.Env, name+"="+value)
		}
		return &sdk.CommandTransport{Command: cmd}
	case s.Entry.Type == "sse":
		return &sdk.SSEClientTransport{Endpoint: s.Entry.URL}
	default:
		return &sdk.StreamableClientTransport{
			Endpoint:   s.Entry.URL,
			HTTPClient: &http.Client{Transport: bearer(s.Token)},
		}
	}
}

type bearer string

func (token bearer) RoundTrip(r *http.Request) (*http.Response, error) {
	if token != "" {
		r = r.Clone(r.Context())
		r.Header.Set("Authorization", "Bearer "+string(token))
	}
	return http.DefaultTransport.RoundTrip(r)
}

func send(ctx context.Context, connection *sdk.ClientSession, r request) (any, error) {
	switch r.Method {
	case "tools/list":
		return invoke(ctx, connection.ListTools, r)
	case "tools/call":
		return invoke(ctx, connection.CallTool, r)
	case "prompts/list":
		return invoke(ctx, connection.ListPrompts, r)
	case "prompts/get":
		return invoke(ctx, connection.GetPrompt, r)
	case "resources/list":
		return invoke(ctx, connection.ListResources, r)
	case "resources/templates/list":
		return invoke(ctx, connection.ListResourceTemplates, r)
	case "resources/read":
		return invoke(ctx, connection.ReadResource, r)
	}
	return nil, fmt.Errorf("unknown method %s", r.Method)
}

func invoke[P, R any](ctx context.Context, method func(context.Context, *P) (R, error), r request) (any, error) {
	var params P
	if err := json.Unmarshal(mcp.Encode(r.Params), &params); err != nil {
		return nil, err
	}
	return method(ctx, &params)
}
