package call

import (
	"context"

	"github.com/nexusd/nexusd/broker/internal/routing/approval"
	"github.com/nexusd/nexusd/broker/internal/routing/job"
	"github.com/nexusd/nexusd/broker/internal/routing/toolset"
	"github.com/nexusd/nexusd/internal/mcp"
)

// Builtin is a tool of the broker's own, such as fleet_call. It shows and does only what its caller's scope allows, so
// only an exclusion or hiding withholds it, and only the calls that it makes need approval.
type Builtin func(ctx context.Context, tools toolset.Set, request Request, args mcp.Object) (mcp.Raw, error)

// AddBuiltin serves a tool on /mcp. It must come before the first call.
func (p *Pipeline) AddBuiltin(name string, tool Builtin) { p.builtins[name] = tool }

func (Builtin) authorize(c *state) (Permit, error) {
	if !c.tools.MayUseBuiltin(c.Tool) {
		return nil, toolset.ErrUnknownTool(c.Tool)
	}
	return permitAlways, nil
}

func (Builtin) approval(*state) (*approval.Call, error) { return nil, nil }

func (tool Builtin) dispatch(p *Pipeline, c *state) (mcp.Object, error) {
	raw, err := tool(c.ctx, c.tools, c.Request, c.args)
	if err != nil {
		return nil, err
	}
	c.record.ResultBytes = int64(len(raw))
	return p.parseWrapped(raw, job.ReportOverhead, job.ReportDepth)
}
