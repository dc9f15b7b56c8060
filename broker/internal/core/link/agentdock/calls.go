package agentdock

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"net/url"
	"slices"
	"sync"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/core/link"
	"github.com/nexusd/nexusd/internal/bounds"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

const (
	readTimeout   = 8 * time.Second
	changeTimeout = time.Minute // a change may have to start a server
)

// Call implements fleet.Link. The node is presented as an MCP server whose resources are its views.
func (p *peer) Call(ctx context.Context, call wire.Call, caller fleet.Caller) (mcp.Raw, error) {
	params, holder := mcp.AsObject(call.Extra), cmp.Or(caller.Share, call.Credential)
	switch call.Method {
	case "":
		arguments := mcp.Object{{Name: "tool", Value: mcp.Quote(call.Tool)}, {Name: "arguments", Value: call.Arguments}}
		trace := slices.DeleteFunc(params.Object("_meta"), func(m mcp.Member) bool {
			return m.Name != "traceparent" && m.Name != "tracestate" || mcp.Kind(m.Value) != '"'
		})
		return p.invoke(ctx, &request{
			credential: holder, operation: callTool, arguments: arguments.JSON(), trace: trace, caller: caller,
		})
	case mcp.ReadResource:
		return p.readView(ctx, holder, params.Text("uri"), caller)
	case mcp.ListResources, mcp.ListTemplates:
		return catalog.ListViews(call.Method, p.node.Offer().Views), nil
	case mcp.Listen:
		return nil, p.listen(ctx, caller)
	}
	return nil, mcp.Errorf(mcp.CodeMethodNotFound, "An AgentDock has no method %.100q.", call.Method)
}

// listen reports only the link's end, after which the views may be others.
func (p *peer) listen(ctx context.Context, caller fleet.Caller) error {
	var there link.Term
	c, err := p.connected()
	if err != nil {
		if there = p.askAround(ctx); there.Broker == 0 {
			return err
		}
	}
	if caller.Notify != nil {
		caller.Notify(mcp.Acknowledged, mcp.Raw("{}"))
	}
	if c != nil {
		c.outlast(ctx)
	} else {
		// A lost broker ends it too.
		_, _ = outlastLink.Ask(ctx, p.hub.Cluster, there.Broker, linkName{p.node.ID, there})
	}
	return cmp.Or(context.Cause(ctx), p.offline())
}

// readView replaces the node's _meta, so that its page may load nothing from anywhere.
func (p *peer) readView(ctx context.Context, credential, uri string, caller fleet.Caller) (mcp.Raw, error) {
	views := p.node.Offer().Views
	at := slices.IndexFunc(views, func(view wire.View) bool { return view.URI == uri })
	if at < 0 {
		return nil, catalog.ErrNoView(uri)
	}
	result, err := p.invoke(ctx, &request{
		credential: credential, operation: readResource, arguments: mcp.Encode(map[string]string{"uri": uri}),
		timeout: readTimeout, caller: caller,
	})
	if err != nil {
		return nil, err
	}
	for _, raw := range mcp.AsObject(result).Array("contents") {
		content := mcp.AsObject(raw)
		if content.Text("uri") != uri || content.Text("mimeType") != views[at].MIMEType || content.Text("text") == "" {
			continue
		}
		csp := mcp.Raw(`{"connectDomains":[],"resourceDomains":[]}`)
		meta := map[string]any{"ui": map[string]any{"csp": csp, "prefersBorder": true, "domain": p.hub.PublicURL}}
		view := map[string]any{"uri": uri, "mimeType": views[at].MIMEType, "text": content.Get("text"), "_meta": meta}
		return mcp.Encode(map[string][]any{"contents": {view}}), nil
	}
	return nil, fault.New(fault.InvalidResult, "The node did not answer with the view that it had announced.")
}

// Request implements fleet.Link. The node takes a path literally, and its query apart.
func (p *peer) Request(ctx context.Context, credential, method, target string, body mcp.Raw) (mcp.Raw, error) {
	parsed, err := url.ParseRequestURI(target)
	if err != nil {
		return nil, fault.New(fault.InvalidArgument, "A node request needs a path, with an optional query.")
	}
	if mcp.Absent(body) {
		body = nil
	} else if !json.Valid(body) {
		return nil, fault.New(fault.InvalidArgument, "The body of a node request must be JSON.")
	}
	r := &request{credential: credential, operation: requestRuntime, timeout: changeTimeout,
		arguments: mcp.Encode(struct {
			Method string     `json:"method"`
			Path   string     `json:"path"`
			Query  url.Values `json:"query,omitempty"`
			Body   mcp.Raw    `json:"body,omitempty"`
		}{method, parsed.Path, parsed.Query(), body})}
	if method != http.MethodGet {
		return p.invoke(ctx, r)
	}
	r.timeout = readTimeout
	answer, err := p.invoke(ctx, r)
	if fault.Is(err, fault.OutcomeUnknown) {
		err = fault.New(fault.Unavailable, "The node %q did not answer. Try again.", p.node.Record().Name)
	}
	return answer, err
}

const (
	chunkTimeout = time.Minute
	// minHashRate is in bytes a second. The node hashes the whole file before it answers a read at its start.
	minHashRate = 5 << 20
)

// QueueShare implements fleet.Queueing. The node encodes each chunk as a whole message before it sends any of it.
func (*peer) QueueShare() float64 { return 0.5 }

// ReadFile implements fleet.Link. A read of a download that is under way is sent again on the next link.
func (p *peer) ReadFile(ctx context.Context, read wire.FileRead, buffer []byte, underWay bool) error {
	chunk := link.Chunk{Read: read}
	var passing link.Passing
	for {
		err, linked := wire.ErrLinkLost, true
		if p.linkHere(ctx) != nil {
			err = p.MoveChunk(ctx, chunk, buffer)
		} else if broker := p.elsewhere(ctx); broker == 0 {
			linked = false
		} else if err = p.hub.PassChunk(ctx, broker, p.node, chunk, buffer); passing.GivesUp(p.hub.Host, err) {
			return p.offline()
		}
		switch {
		case !errors.Is(err, wire.ErrLinkLost):
			return err
		// Reads that were asked for before the first byte went out belong to the download too.
		case !underWay && (!linked || len(buffer) == 0):
			return p.offline()
		}
		if err := p.awaitLink(ctx); err != nil {
			return err
		}
	}
}

// MoveChunk implements link.ChunkMover.
func (p *peer) MoveChunk(ctx context.Context, chunk link.Chunk, buffer []byte) error {
	c, read := p.linkHere(ctx), chunk.Read
	if c == nil {
		return wire.ErrLinkLost
	}
	timeout := chunkTimeout
	if read.Offset == 0 && len(buffer) > 0 {
		timeout += time.Duration(min(read.Size/minHashRate, 3600)) * time.Second
	}
	limited, cancel := p.limit(ctx, timeout)
	defer cancel()
	arguments := mcp.Encode(map[string]any{"artifact_id": read.ID, "offset": read.Offset, "max_bytes": len(buffer)})
	result, err := c.invoke(limited, &request{operation: readArtifact, arguments: arguments})
	switch {
	case err == nil:
		return decodeChunk(result, read, buffer)
	case fault.Is(err, nodeFailure): // it gives every cause this code
		return fault.New(fault.Expired, "The node no longer has this file, or it has changed. Publish it again.")
	case c.ctx.Err() != nil && ctx.Err() == nil:
		return wire.ErrLinkLost
	}
	return err
}

func decodeChunk(result mcp.Raw, read wire.FileRead, buffer []byte) error {
	var chunk struct {
		ID     string `json:"artifact_id"`
		Size   int64  `json:"size_bytes"`
		Offset int64  `json:"offset"`
		Data   []byte `json:"data_base64"`
	}
	if json.Unmarshal(result, &chunk) != nil ||
		(wire.FileRead{ID: chunk.ID, Size: chunk.Size, Offset: chunk.Offset}) != read ||
		len(chunk.Data) != len(buffer) {
		return fault.New(fault.FileCorrupt,
			"The node answered with other bytes than those that were asked for. Publish the file again.")
	}
	copy(buffer, chunk.Data)
	return nil
}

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
