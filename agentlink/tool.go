package agentlink

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/nexusd/nexusd/agentlink/internal/publish"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

// Tool is a tool served by a Go function.
type Tool struct {
	Name        string
	Description string
	// InputSchema is a JSON Schema of an object; empty means no arguments.
	// Checking arguments against it is the handler's job.
	InputSchema  json.RawMessage
	OutputSchema json.RawMessage
	// ReadOnly promises that the tool changes nothing, which lets read-only tokens call it.
	ReadOnly bool
	Handler  Handler

	// destructive spells out what MCP assumes of a tool that is not read-only.
	destructive bool
}

// Handler runs a tool and returns an MCP tool result, such as Text and Structured make. The text of an error reaches
// the caller as a failed result. Handlers run concurrently, and must return soon after ctx ends.
type Handler func(ctx context.Context, call *Call) (json.RawMessage, error)

// Text returns a result that holds text.
func Text(text string) json.RawMessage { return mcp.TextResult(text) }

// Structured returns a result that holds value, which must encode as a JSON object.
func Structured(value any) json.RawMessage { return mcp.StructuredResult(mcp.Encode(value)) }

// Call is one call of a Tool.
type Call struct {
	// Arguments is a JSON object.
	Arguments json.RawMessage

	notify     wire.Notify
	files      *publish.Store
	credential string
	extra      mcp.Raw
}

// Progress tells a caller who asked for it how far the call has come. done must
// rise each time; a total of zero means unknown.
func (c *Call) Progress(done, total float64, message string) {
	if c.notify != nil {
		c.notify(mcp.Progress, mcp.Encode(struct {
			Progress float64 `json:"progress"`
			Total    float64 `json:"total,omitempty"`
			Message  string  `json:"message,omitempty"`
		}{done, total, message}))
	}
}

// Publish keeps a snapshot of content for retention (zero means a day; at most
// a week), and returns a result to which the broker adds a download URL.
func (c *Call) Publish(
	ctx context.Context, filename string, content io.Reader, retention time.Duration,
) (json.RawMessage, error) {
	if filename == "" {
		return nil, errors.New("a published file needs a name")
	}
	write := func(w io.Writer) error {
		_, err := io.Copy(w, content)
		return err
	}
	file, err := c.files.Add(ctx, publish.Source{
		Name: filename, Retention: retention, Write: write, Credential: c.credential,
	})
	if err != nil {
		return nil, err
	}
	return Structured(file), nil
}

// builtinServer holds the tools that run inside the node's process.
type builtinServer struct {
	files    *publish.Store
	state    wire.Server // fixed before the first link
	handlers map[string]Handler
}

func (b *builtinServer) add(tools []Tool) error {
	for _, tool := range tools {
		if tool.Name == "" || tool.Handler == nil || b.handlers[tool.Name] != nil {
			return fmt.Errorf("tool %q needs a handler and a name of its own", tool.Name)
		}
		if len(tool.InputSchema) == 0 {
			tool.InputSchema = mcp.Raw(`{"type":"object","properties":{}}`)
		}
		hints := map[string]bool{"readOnlyHint": tool.ReadOnly}
		if tool.destructive {
			hints["destructiveHint"] = true
		}
		definition, err := json.Marshal(struct {
			Name         string          `json:"name"`
			Description  string          `json:"description,omitempty"`
			InputSchema  mcp.Raw         `json:"inputSchema"`
			OutputSchema mcp.Raw         `json:"outputSchema,omitempty"`
			Annotations  map[string]bool `json:"annotations"`
		}{tool.Name, tool.Description, tool.InputSchema, tool.OutputSchema, hints})
		if err != nil {
			return fmt.Errorf("a schema of tool %q is not valid JSON: %w", tool.Name, err)
		}
		b.handlers[tool.Name] = tool.Handler
		b.state.Tools = append(b.state.Tools, definition)
	}
	return nil
}

func (b *builtinServer) call(ctx context.Context, call wire.Call, notify wire.Notify) (mcp.Raw, error) {
	if call.Method != "" {
		return nil, mcp.Errorf(mcp.CodeMethodNotFound, "The node's own server has tools only.")
	}
	if !call.WantProgress {
		notify = nil
	}
	handler := b.handlers[call.Tool]
	if handler == nil {
		return nil, fault.New(fault.UnknownTool, "The node no longer has the tool %q. List the tools again.", call.Tool)
	}
	result, err := handler(ctx, &Call{
		Arguments: call.Arguments, notify: notify, files: b.files, credential: call.Credential, extra: call.Extra,
	})
	if err != nil {
		return mcp.ErrorResult(err.Error()), nil
	}
	return result, nil
}
