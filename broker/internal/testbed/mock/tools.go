package mock

import (
	"context"
	"encoding/json"

	"github.com/nexusd/nexusd/agentlink"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

// Echo answers with its arguments as it received them.
var Echo = agentlink.Tool{Name: "echo", ReadOnly: true,
	Handler: func(_ context.Context, call *agentlink.Call) (json.RawMessage, error) {
		return agentlink.Text(string(call.Arguments)), nil
	}}

// Mirror answers with the JSON in its argument "result".
var Mirror = agentlink.Tool{Name: "mirror",
	Handler: func(_ context.Context, call *agentlink.Call) (json.RawMessage, error) {
		return json.RawMessage(must.Decode[struct{ Result string }](string(call.Arguments)).Result), nil
	}}

// Renamed returns a copy of a tool.
func Renamed(tool agentlink.Tool, name string, readOnly bool) agentlink.Tool {
	tool.Name = name
	tool.ReadOnly = readOnly
	return tool
}

// Gate holds calls until it is released. Its channels get a value for each call that starts, finishes or is cancelled.
type Gate struct {
	Started, Finished, Cancelled chan struct{}
	Open                         chan struct{}
}

// NewGate returns a closed gate.
func NewGate() *Gate {
	const capacity = 1000
	return &Gate{
		Started:   make(chan struct{}, capacity),
		Finished:  make(chan struct{}, capacity),
		Cancelled: make(chan struct{}, capacity),
		Open:      make(chan struct{}),
	}
}

// Release lets all calls pass, now and later.
func (g *Gate) Release() { close(g.Open) }

// Tool returns the tool "wait", whose calls wait at the gate and then echo.
func (g *Gate) Tool() agentlink.Tool {
	return agentlink.Tool{Name: "wait",
		Handler: func(ctx context.Context, call *agentlink.Call) (json.RawMessage, error) {
			g.Started <- struct{}{}
			select {
			case <-g.Open:
				g.Finished <- struct{}{}
				return Echo.Handler(ctx, call)
			case <-ctx.Done():
				g.Cancelled <- struct{}{}
				return nil, ctx.Err()
			}
		}}
}
