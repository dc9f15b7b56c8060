package call

import (
	"encoding/json"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/platform/memory"
	"github.com/nexusd/nexusd/broker/internal/routing/job"
	"github.com/nexusd/nexusd/broker/internal/routing/toolset"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

// maxCopyCalls bounds how often a copy calls a node that is interrupted each time.
const maxCopyCalls = 3

// callForCopy makes one of a copy's two calls, and decodes its structured result, which has a link for the caller.
// The calls only prepare, so one whose node was interrupted is made again.
func (p *Pipeline) callForCopy(c *state, end toolset.CopyEnd, args map[string]any, meta mcp.Raw, into any) error {
	for range maxCopyCalls {
		if err := p.callOnceForCopy(c, end, args, meta, into); !fault.Is(err, fault.OutcomeUnknown) {
			return err
		}
	}
	return fault.New(fault.Unavailable,
		"Nothing was copied. The node %q was interrupted %d times in a row.", end.Node.Record().Name, maxCopyCalls)
}

func (p *Pipeline) callOnceForCopy(c *state, end toolset.CopyEnd, args map[string]any, meta mcp.Raw, into any) error {
	var reserved memory.Reservation
	defer reserved.Release()
	request := Request{
		Tool: end.Tool.Name, Node: end.Node, Arguments: mcp.Encode(args), Via: c.Tool, Memory: &reserved,
		Job: p.Jobs.New(c.caller, job.Client{}),
	}
	defer request.Job.Leave(true)
	if meta != nil {
		request.Extra = mcp.Encode(map[string]map[string]mcp.Raw{"_meta": {wire.MetaCopy: meta}})
	}
	result, err := p.run(&state{Request: request, ctx: c.ctx, caller: c.caller, row: request.Job.First(), parent: c},
		time.Now())
	name := end.Node.Record().Name
	if fault.Is(err, fault.ResultWithheld) || fault.Is(err, fault.GuardUnavailable) { // its "ran" is not the copy's
		return fault.New(fault.CodeOf(err),
			"Nothing was copied. %s on %q: %s", end.Tool.Original, name, fault.Public(c.ctx, err).Message)
	} else if err != nil {
		return err
	}
	if result.Flag("isError") {
		var reason string
		if content := result.Array("content"); len(content) > 0 {
			reason = mcp.AsObject(content[0]).Text("text")
		}
		return fault.New(fault.Failed,
			"Nothing was copied. %s on %q: %s", end.Tool.Original, name, catalog.Clip(reason, 2000))
	}
	var link struct{ URL string } // decoded as into is, which takes "URL" for "url" too
	if described := result.Get("structuredContent"); json.Unmarshal(described, into) != nil ||
		json.Unmarshal(described, &link) != nil {
		return fault.New(fault.InvalidResult,
			"Nothing was copied. The result of %s on %q describes no file.", end.Tool.Original, name)
	}
	if !p.Transfers.Gave(link.URL, c.caller, end.Node) {
		return fault.New(fault.InvalidResult,
			"Nothing was copied. %s on %q describes a file that its link does not carry.", end.Tool.Original, name)
	}
	return nil
}
