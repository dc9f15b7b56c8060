package agentdock

import (
	"context"
	"sync"

	"github.com/nexusd/nexusd/internal/bounds"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
)

// maxContext bounds the node's answer, which holds the context twice.
const maxContext = 1 << 20

// localContext is a node's last answer to readContext.
type localContext struct {
	mu      sync.Mutex
	pending chan struct{} // closed with the answer; nil if none is awaited
	last    mcp.Raw
	err     error
}

// LocalContext implements fleet.SelfDescribing. All callers share one request, which outlasts them.
func (p *peer) LocalContext(ctx context.Context) (mcp.Raw, error) {
	l := &p.local
	select {
	case <-p.startContextRequest():
	case <-ctx.Done():
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.pending != nil && l.last == nil {
		return nil, fault.New(fault.Unavailable,
			"The node has not yet described itself. Its tools may still be called.")
	}
	return l.last, l.err
}

func (p *peer) startContextRequest() <-chan struct{} {
	l := &p.local
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.pending != nil {
		return l.pending
	}
	answered := make(chan struct{})
	l.pending = answered
	if !p.hub.Workers.Go(func() {
		defer close(answered)
		described, err := p.fetchContext()
		l.mu.Lock()
		defer l.mu.Unlock()
		l.pending = nil
		l.last, l.err = described, err
	}) {
		close(answered)
	}
	return answered
}

func (p *peer) fetchContext() (_ mcp.Raw, err error) {
	ctx := p.hub.Log.WithContext(context.Background())
	defer fault.Recover(ctx, &err)
	raw, err := p.invoke(ctx, &request{operation: readContext, arguments: mcp.Raw("{}"), timeout: readTimeout})
	if fault.Is(err, fault.OutcomeUnknown) {
		err = fault.New(fault.Unavailable, "The node did not describe itself in time.")
	}
	if err != nil {
		return nil, err
	}
	if len(raw) > maxContext {
		return nil, fault.New(fault.ResultTooLarge, "The node's description of itself is too long.")
	}
	const maxDepth = 32
	result := mcp.AsObject(raw)
	local := result.Object("structuredContent")
	if local == nil || result.Flag("isError") || bounds.DeeperThan(result.Get("structuredContent"), maxDepth) {
		return nil, fault.New(fault.InvalidResult, "The node could not describe itself.")
	}
	local.Take("workflow_templates") // the broker supplies both for the whole fleet
	local.Take("recall")
	for _, name := range []string{"skills", "dynamic_mcp", "rules"} {
		local.Set(name, mcp.Array(local.Array(name)))
	}
	return local.JSON(), nil
}
