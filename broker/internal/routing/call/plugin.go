package call

import (
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/platform/memory"
	"github.com/nexusd/nexusd/broker/internal/routing/approval"
	"github.com/nexusd/nexusd/broker/internal/routing/toolset"
	"github.com/nexusd/nexusd/internal/mcp"
)

// pluginTarget is a tool of a plugin. tool is nil if the plugin's endpoint has none of that name.
type pluginTarget struct {
	tool  *toolset.PluginTool
	level authz.Level
}

func (t *pluginTarget) authorize(c *state) (Permit, error) {
	if t.tool != nil && t.tool.Name == c.Tool {
		t.level = c.tools.PluginAccess(t.tool)
	}
	if t.level == authz.NoAccess {
		return nil, toolset.ErrUnknownTool(c.Tool)
	}
	return t.tool.Permit(c.caller, t.level), nil
}

// readLeniently converts the arguments of a bundled plugin's tool to the types that it declares.
func (t *pluginTarget) readLeniently(p *Pipeline, c *state) {
	if c.SharesArguments && !t.tool.Lenient.Declares(catalog.NodeID) {
		c.args.Take(catalog.NodeID) // a model may copy it into fleet_call's arguments
	}
	c.args = t.tool.Lenient.Read(c.args, p.MaxDepth)
}

func (t *pluginTarget) approval(c *state) (*approval.Call, error) {
	if t.level < authz.WriteAccess {
		return nil, nil
	}
	arguments := c.args.JSON()
	destroys, err := t.tool.Destroys(c.ctx, c.caller, arguments)
	if err != nil || !destroys {
		return nil, err
	}
	return &approval.Call{Tool: t.tool.Name, Arguments: arguments}, nil
}

func (t *pluginTarget) dispatch(p *Pipeline, c *state) (mcp.Object, error) {
	defer p.Audit.Begin(&c.record).End()
	var progress func(mcp.Raw)
	if c.WantProgress {
		progress = c.progress
	}
	span := c.span.startPlugin()
	raw, err := t.tool.Call(span.within(c.ctx), c.caller, t.level, c.args.JSON(), progress)
	if span.end(err); err != nil {
		return nil, err
	}
	// The result is in memory already, so it cannot wait.
	reserved, ok := p.Results.Try(c.caller.Share(), int64(len(raw)))
	c.Memory.Replace(&reserved)
	if !ok {
		return nil, memory.ErrResultLost
	}
	c.record.ResultBytes = int64(len(raw))
	return p.parseResult(raw)
}
