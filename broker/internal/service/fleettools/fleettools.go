// Package fleettools has the broker's built-in tools, which describe the fleet, search its tools and call many nodes.
package fleettools

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/routing/call"
	"github.com/nexusd/nexusd/broker/internal/routing/job"
	"github.com/nexusd/nexusd/broker/internal/routing/toolset"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/lenient"
	"github.com/nexusd/nexusd/internal/mcp"
)

type builtins struct {
	pipeline *call.Pipeline
	jobs     *job.Table
}

// inputs has each tool's input schema, which is the same for every caller.
var inputs = func() map[string]*lenient.Schema {
	byName := map[string]*lenient.Schema{}
	for _, tool := range definitions(false, 0) {
		byName[tool.Text("name")] = lenient.Compile(tool.Get("inputSchema"))
	}
	return byName
}()

// Register adds the built-in tools to a pipeline.
func Register(pipeline *call.Pipeline, jobs *job.Table) {
	b := builtins{pipeline, jobs}
	b.add(toolset.ContextTool, describeFleet)
	b.add(toolset.SearchTool, b.search)
	b.add(toolset.CallTool, b.call)
	b.add(toolset.ResultTool, b.result)
}

func (b builtins) add(name string, tool call.Builtin) {
	b.pipeline.AddBuiltin(name,
		func(ctx context.Context, tools toolset.Set, request call.Request, args mcp.Object) (mcp.Raw, error) {
			return tool(ctx, tools, request, inputs[name].Read(args, b.pipeline.MaxDepth))
		})
}

// Definitions describes the built-in tools to a caller. unlisted counts the tools that its list leaves out.
func Definitions(caller *authn.Principal, unlisted int) []mcp.Object {
	return definitions(caller.Scope().ReadOnly, unlisted)
}

func definitions(readOnly bool, unlisted int) []mcp.Object {
	search := "Search the tools of all nodes, and get each one's exact input schema and the nodes that have it. " +
		"Run what you find with " + toolset.CallTool + "."
	if unlisted > 0 {
		search = fmt.Sprintf("%d more tools exist than this list shows; find them here. %s", unlisted, search)
	}
	wait := property("wait_seconds", `"number","minimum":0`, "How long to wait for results. Default 45.")
	offset := property("offset", `"integer","minimum":0`, "The next_offset of a truncated answer.")
	return []mcp.Object{
		definition{
			name: toolset.ContextTool, title: "Fleet context", readOnly: true,
			description: "List the nodes (machines) that you can reach, with each one's node_id, state and tools. " +
				"Call this first. One answer holds up to " + strconv.Itoa(maxContextNodes) +
				" nodes; narrow it with filter, or page with offset.",
		}.with(
			property("filter", `"string"`,
				"Part of a node's name, its id, tag:NAME, or tool:NAME for nodes that have that tool."),
			property("online", `"boolean"`, "Only nodes that are online, or only those that are not."),
			offset,
		),
		definition{
			name: toolset.CallTool, title: "Run on many nodes", required: "tool",
			readOnly: readOnly, destructive: !readOnly, openWorld: true,
			description: "Run any tool, listed or not, on one node or on many side by side. " +
				"Each node gets a row with a status of ok, error or running. " +
				"Work that outlasts wait_seconds keeps running: pass the handle to " + toolset.ResultTool +
				". Use it for any call that may take over a minute.",
		}.with(
			property("tool", `"string"`, "The tool's name."),
			property("arguments", `"object","properties":{},"additionalProperties":true`,
				"The tool's own arguments, as "+toolset.SearchTool+" describes them."),
			property("nodes", `"array","items":{"type":"string"}`,
				"Node ids or names, tag:NAME, or * for all that have the tool. Leave it out for a central tool."),
			wait,
		),
		definition{
			name: toolset.ResultTool, title: "Await a fleet call", required: "handle", readOnly: readOnly,
			description: "Wait for the results of a " + toolset.CallTool + " that returned a handle, or cancel it.",
		}.with(
			mcp.Member{Name: "handle", Value: mcp.Raw(`{"type":"string"}`)},
			wait,
			property("cancel", `"boolean"`, "Stop the calls that still run."),
		),
		definition{name: toolset.SearchTool, title: "Find tools", description: search, readOnly: true}.with(
			property("query", `"string"`, "Words to look for in names and descriptions. Leave it out for all tools."),
			property("tool", `"string"`, "Only the tool of exactly this name."),
			property("node_id", `"string"`, "Only this node's tools: its id or name, or tag:NAME."),
			offset,
		),
	}
}

type definition struct {
	name, title, description, required string
	readOnly, destructive, openWorld   bool
}

func (d definition) with(properties ...mcp.Member) mcp.Object {
	schema := mcp.Object{{Name: "type", Value: mcp.Quote("object")}}
	schema.Set("properties", mcp.Object(properties).JSON())
	if d.required != "" {
		schema.Set("required", mcp.Encode([]string{d.required}))
	}
	const hints = `{"readOnlyHint":%t,"destructiveHint":%t,"openWorldHint":%t}`
	return mcp.Object{
		{Name: "name", Value: mcp.Quote(d.name)},
		{Name: "title", Value: mcp.Quote(d.title)},
		{Name: "description", Value: mcp.Quote(d.description)},
		{Name: "inputSchema", Value: schema.JSON()},
		{Name: "annotations", Value: fmt.Appendf(nil, hints, d.readOnly, d.destructive, d.openWorld)},
	}
}

// property describes an argument. schema is the JSON of its type, and of any further keywords.
func property(name, schema, description string) mcp.Member {
	value := fmt.Appendf(nil, `{"type":%s,"description":%s}`, schema, mcp.Quote(description))
	return mcp.Member{Name: name, Value: value}
}

func decode[T any](tool string, args mcp.Object) (input T, err error) {
	err = json.Unmarshal(args.JSON(), &input)
	if err == nil || fault.Is(err, fault.InvalidArgument) {
		return input, err
	}
	what := "An argument"
	if wrong, ok := errors.AsType[*json.UnmarshalTypeError](err); ok && wrong.Field != "" {
		what = "The argument " + wrong.Field[strings.LastIndexByte(wrong.Field, '.')+1:]
	}
	return input, fault.New(fault.InvalidArgument, "%s does not fit the schema of %s.", what, tool)
}
