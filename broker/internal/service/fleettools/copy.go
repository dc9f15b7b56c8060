package fleettools

import (
	"context"

	"github.com/nexusd/nexusd/broker/internal/routing/call"
	"github.com/nexusd/nexusd/broker/internal/routing/job"
	"github.com/nexusd/nexusd/broker/internal/routing/toolset"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

// copy is fleet_copy. The copy itself is its job's one row, so that it can outlast the response.
func (b builtins) copy(ctx context.Context, tools toolset.Set, request call.Request, args mcp.Object) (mcp.Raw, error) {
	if name, found := inputs[toolset.CopyTool].Unknown(args); found {
		return nil, fault.New(fault.InvalidArgument,
			"%s has no argument %.64q. Nothing was copied.", toolset.CopyTool, name)
	}
	in, err := decode[struct {
		call.CopyArguments
		waitInput
	}](toolset.CopyTool, args)
	if err != nil {
		return nil, err
	}
	if in.FromNode == "" || in.FromPath == "" || in.ToNode == "" || in.ToPath == "" {
		return nil, fault.New(fault.InvalidArgument, "from_node, from_path, to_node and to_path are all required.")
	}
	if request.Declares != nil && (!request.Declares(wire.PublishTool) || !request.Declares(wire.UploadTool)) {
		return nil, fault.New(fault.Forbidden, "The plugin %s does not declare in its Uses that it uses %s and %s.",
			request.Via, wire.PublishTool, wire.UploadTool)
	}
	from, to, err := tools.CopyEnds(in.FromNode, in.ToNode)
	if err != nil {
		return nil, err
	}
	in.FromNode, in.ToNode = from.Node.ID, to.Node.ID
	return b.runRows(ctx, tools, request, []*job.Row{rowOn(to.Node)}, in.wait(), job.Call{
		Tool: toolset.CopyTool, Single: true, WantProgress: request.WantProgress,
		Input: job.Input{Arguments: mcp.Encode(in.CopyArguments)},
	})
}
