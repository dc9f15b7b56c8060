//go:build linux

package limits

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/nexusd/nexusd/agentlink"
	"github.com/nexusd/nexusd/scripts/internal/script"
	"github.com/nexusd/nexusd/scripts/internal/stack"
)

const (
	nodeGroupRole = "limit-nodes"
	// The node groups. Each catalog node has different tools.
	plainNodes   = "plain"
	catalogNodes = "catalogue"

	fileSize = 512 * kib
)

// Roles returns the helper process that runs the nodes.
func Roles() script.Roles {
	return script.Roles{nodeGroupRole: func(args []string) error {
		return stack.RunNodeGroup(args[0], (&toolState{released: make(chan struct{})}).tools)
	}}
}

// toolState is what the nodes of one process share.
type toolState struct {
	held     atomic.Int32
	released chan struct{}
	// results are by size, so that the nodes need little memory themselves.
	results sync.Map
}

func (w *toolState) tools(node string) []agentlink.Tool {
	if rest, ok := strings.CutPrefix(node, catalogNodes+"-"); ok {
		return catalog(rest)
	}
	return []agentlink.Tool{
		{Name: "make", Handler: w.make},
		{Name: "hold", Handler: func(ctx context.Context, _ *agentlink.Call) (json.RawMessage, error) {
			w.held.Add(1)
			select {
			case <-w.released:
			case <-ctx.Done():
			}
			return agentlink.Text("released"), nil
		}},
		{Name: "held", Handler: func(context.Context, *agentlink.Call) (json.RawMessage, error) {
			return agentlink.Text(fmt.Sprint(w.held.Load())), nil
		}},
		{Name: "release", Handler: func(context.Context, *agentlink.Call) (json.RawMessage, error) {
			close(w.released)
			return agentlink.Text("done"), nil
		}},
		{Name: "publish", Handler: func(ctx context.Context, call *agentlink.Call) (json.RawMessage, error) {
			return call.Publish(ctx, "file", bytes.NewReader(make([]byte, fileSize)), 0)
		}},
	}
}

// make answers with a result of the size or depth that its first argument names.
func (w *toolState) make(_ context.Context, call *agentlink.Call) (json.RawMessage, error) {
	const head = `{"content":[{"type":"text","text":"made"}],"more":`
	var size, depth int
	first := string(call.Arguments[:min(len(call.Arguments), 30)])
	if _, err := fmt.Sscanf(first, `{"depth":%d`, &depth); err == nil {
		return json.RawMessage(head + nested(depth-1) + "}"), nil
	}
	_, _ = fmt.Sscanf(first, `{"size":%d`, &size) // without one, the result is small
	result, _ := w.results.LoadOrStore(size, sync.OnceValue(func() json.RawMessage {
		return json.RawMessage(padded(head+`"%s"}`, size))
	}))
	return result.(func() json.RawMessage)(), nil
}

func nested(levels int) string { return strings.Repeat("[", levels) + strings.Repeat("]", levels) }

// padded fills the %s of a form until it has size bytes.
func padded(form string, size int) string {
	return strings.Replace(form, "%s", strings.Repeat("x", max(size-len(form)+2, 0)), 1)
}

// catalog returns the tools of one node. Those whose names begin with "over" are past a limit.
func catalog(number string) (tools []agentlink.Tool) {
	add := func(name, schema string) {
		tools = append(tools, agentlink.Tool{Name: name, InputSchema: json.RawMessage(schema),
			Handler: func(context.Context, *agentlink.Call) (json.RawMessage, error) {
				return agentlink.Text("called"), nil
			}})
	}
	const (
		plain    = `{"type":"object"}`
		large    = `{"type":"object","description":"%s"}`
		deep     = `{"type":"object","examples":%s}`
		envelope = 100 // what a definition has besides its schema, at most
	)
	switch number {
	case "0":
		for i := range maxTools {
			add(fmt.Sprint("many", i+1), plain)
		}
		add("over_count", plain)
	case "1":
		add("large", padded(large, maxDefinition-envelope))
		add("over_size", padded(large, maxDefinition))
		add("deep", fmt.Sprintf(deep, nested(maxDefinitionDepth-2)))
		add("over_depth", fmt.Sprintf(deep, nested(maxDefinitionDepth-1)))
	case "2":
		for i := range maxManifest / maxDefinition {
			add(fmt.Sprint("bulk", i+1), padded(large, maxDefinition-envelope))
		}
	case "3":
		for i := range maxManifest/maxDefinition + 1 {
			add(fmt.Sprint("over_bulk", i+1), padded(large, maxDefinition-envelope))
		}
	}
	return tools
}
