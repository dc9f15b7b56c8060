// Package fleettools has the broker's built-in tools, which describe the fleet, search its tools and call many nodes.
package fleettools

import (
	"context"
	"encoding/json"
	"errors"
	"strings"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/routing/call"
	"github.com/nexusd/nexusd/broker/internal/routing/toolset"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/lenient"
	"github.com/nexusd/nexusd/internal/mcp"
)

type builtins struct {
	pipeline *call.Pipeline
}

// inputs has each tool's input schema, which is the same for every caller.
var inputs = func() map[string]*lenient.Schema {
	byName := map[string]*lenient.Schema{}
	for _, tool := range definitions(false) {
		byName[tool.Text("name")] = lenient.Compile(tool.Get("inputSchema"))
	}
	return byName
}()

// Register adds the built-in tools to a pipeline.
func Register(pipeline *call.Pipeline) {
	b := builtins{pipeline}
	b.add(toolset.ContextTool, b.describeFleet)
	b.add(toolset.SearchTool, b.search)
	b.add(toolset.CallTool, b.call)
	b.add(toolset.CopyTool, b.copy)
	b.add(toolset.ResultTool, b.result)
}

func (b builtins) add(name string, tool call.Builtin) {
	b.pipeline.AddBuiltin(name,
		func(ctx context.Context, tools toolset.Set, request call.Request, args mcp.Object) (mcp.Raw, error) {
			return tool(ctx, tools, request, inputs[name].Read(args, b.pipeline.MaxDepth))
		})
}

// Definitions describes the built-in tools to a caller.
func Definitions(caller *authn.Principal) []mcp.Object {
	return definitions(caller.Scope().Widest().ReadOnly)
}

func definitions(readOnly bool) []mcp.Object {
	search := "Search all nodes' tools and get their input schemas. Run them with " + toolset.CallTool + "."
	wait := property("wait_seconds", `"number","minimum":0`, "")
	offset := property("offset", `"integer","minimum":0`, "")
	return []mcp.Object{
		definition{
			name: toolset.ContextTool, title: "Fleet context", readOnly: true,
			description: "List the nodes (machines) with their state and tools. Call this first.",
		}.with(
			property("filter", `"string"`, "Part of a name, an id, tag:NAME or tool:NAME"),
			property("online", `"boolean"`, ""),
			offset,
		),
		definition{
			name: toolset.CallTool, title: "Run on many nodes", required: "tool",
			readOnly: readOnly, destructive: !readOnly, openWorld: true,
			description: "Run any tool, listed or not, on one or many nodes. Use it for slow calls too: " +
				"after wait_seconds (45) it returns a handle for " + toolset.ResultTool + ".",
		}.with(
			property("tool", `"string"`, ""),
			property("arguments", `"object","properties":{},"additionalProperties":true`, "The tool's own"),
			property("nodes", `"array","items":{"type":"string"}`,
				"Ids, names, tag:NAME or *. Omit if the tool is central or on only one node"),
			wait,
		),
		definition{
			name: toolset.CopyTool, title: "Copy between nodes", required: "from_node from_path to_node to_path",
			destructive: true,
			description: "Copy a file or folder from one node to another. A long copy returns a handle for " +
				toolset.ResultTool + ".",
		}.with(
			property("from_node", `"string"`, ""), property("from_path", `"string"`, ""),
			property("to_node", `"string"`, ""),
			property("to_path", `"string"`, "The copy's own path, or a folder's with / at its end"),
			property("overwrite", `"boolean"`, ""), wait,
		),
		definition{
			name: toolset.ResultTool, title: "Await a long call", readOnly: readOnly,
			description: "Wait for a handle's results, or cancel it. With no handle, list your long or cut-off calls.",
		}.with(property("handle", `"string"`, ""), wait, property("cancel", `"boolean"`, ""), offset),
		definition{name: toolset.SearchTool, title: "Find tools", description: search, readOnly: true}.with(
			property("query", `"string"`, "A request in everyday words. Omit for all"),
			property("tool", `"string"`, "An exact name"),
			property("node_id", `"string"`, "Id, name or tag:NAME"),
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
		schema.Set("required", mcp.Encode(strings.Fields(d.required)))
	}
	hints := mcp.Object{{Name: "readOnlyHint", Value: mcp.Encode(d.readOnly)}}
	if !d.readOnly { // or else it has no meaning
		hints.Set("destructiveHint", mcp.Encode(d.destructive))
	}
	if !d.openWorld { // MCP assumes true
		hints.Set("openWorldHint", mcp.Raw("false"))
	}
	return mcp.Object{
		{Name: "name", Value: mcp.Quote(d.name)},
		{Name: "title", Value: mcp.Quote(d.title)},
		{Name: "description", Value: mcp.Quote(d.description)},
		{Name: "inputSchema", Value: schema.JSON()},
		{Name: "annotations", Value: hints.JSON()},
	}
}

// property describes an argument. schema is the JSON of its type, and of any further keywords. One whose name
// says enough has no description.
func property(name, schema, description string) mcp.Member {
	if description != "" {
		schema += `,"description":` + string(mcp.Quote(description))
	}
	return mcp.Member{Name: name, Value: mcp.Raw(`{"type":` + schema + `}`)}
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
