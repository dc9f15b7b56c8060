package tools

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
)

// The broker's own tools. Only an exclusion withholds one: each shows and does only what its caller's scope allows.
const (
	ContextTool = "agentdock_context"
	searchTool  = "fleet_tools"
	fanOutTool  = "fleet_call"
	resultTool  = "fleet_result"
)

// Own names them.
func Own() []string { return []string{ContextTool, fanOutTool, resultTool, searchTool} }

const instructions = "This server reaches several machines, called nodes. Call " + ContextTool +
	" first to see them, then pass a node's id or name as node_id to each tool that asks for one. " +
	"Your tool list may be incomplete: " + searchTool + " finds every tool, and " + fanOutTool +
	" runs any of them, on one node or many."

type ownTool func(ctx context.Context, caller *authn.Principal, request Request, arguments mcp.Object) (mcp.Raw, error)

func (s *Service) ownTool(name string) ownTool {
	switch name {
	case ContextTool:
		return s.fleetContext
	case searchTool:
		return s.searchFleet
	case fanOutTool:
		return s.fanOut
	case resultTool:
		return s.awaitFanOut
	}
	return nil
}

func define(name, title, description, annotations, schema string) mcp.Object {
	return mcp.Object{
		{Name: "name", Value: mcp.Quote(name)}, {Name: "title", Value: mcp.Quote(title)},
		{Name: "description", Value: mcp.Quote(description)},
		{Name: "inputSchema", Value: mcp.Raw(`{"type":"object",` + schema + `}`)},
		{Name: "annotations", Value: mcp.Raw(annotations)},
	}
}

const (
	onlyReads  = `{"readOnlyHint":true,"destructiveHint":false,"openWorldHint":false}`
	waitSchema = `"wait_seconds":{"type":"number","minimum":0,"description":"How long to wait for results. Default 45."}`
)

// ownDefinitions are in the order of Own. unlisted counts the tools that the list has no room for.
func ownDefinitions(caller *authn.Principal, unlisted int) []mcp.Object {
	search := "Search the tools of all nodes, and get each one's exact input schema and the nodes that have it. " +
		"Run what you find with " + fanOutTool + "."
	if unlisted > 0 {
		search = fmt.Sprintf("%d more tools exist than this list shows; find them here. %s", unlisted, search)
	}
	anything := `{"readOnlyHint":false,"destructiveHint":true,"openWorldHint":true}`
	if caller.Scope().ReadOnly {
		anything = `{"readOnlyHint":true,"destructiveHint":false,"openWorldHint":true}`
	}
	return withoutExcluded(caller, []mcp.Object{
		define(ContextTool, "Fleet context",
			fmt.Sprintf("List the nodes (machines) that you can reach, with each one's node_id, state and tools. "+
				"Call this first. "+
				"One answer holds up to %d nodes; narrow it with filter, or page with offset.", contextNodes),
			onlyReads,
			`"properties":{`+
				`"filter":{"type":"string","description":"Part of a node's name, its id, tag:NAME, or tool:NAME for nodes that have that tool."},`+
				`"online":{"type":"boolean","description":"Only nodes that are online, or only those that are not."},`+
				`"offset":{"type":"integer","minimum":0,"description":"The next_offset of a truncated answer."}}`),
		define(fanOutTool, "Run on many nodes",
			"Run any tool, listed or not, on one node or on many side by side. "+
				"Each node gets a row with a status of ok, error or running. "+
				"Work that outlasts wait_seconds keeps running: pass the handle to "+resultTool+
				". Use it for any call that may take over a minute.", anything, `"properties":{`+
				`"tool":{"type":"string","description":"The tool's name."},`+
				`"arguments":{"type":"object","properties":{},"additionalProperties":true,"description":"The tool's own arguments, as `+searchTool+` describes them."},`+
				`"nodes":{"type":"array","items":{"type":"string"},"description":"Node ids or names, tag:NAME, or * for all that have the tool. Leave it out for a central tool."},`+
				waitSchema+`},"required":["tool"]`),
		define(resultTool, "Await a fleet call",
			"Wait for the results of a "+fanOutTool+" that returned a handle, or cancel it.",
			`{"readOnlyHint":`+fmt.Sprint(caller.Scope().ReadOnly)+`,"destructiveHint":false,"openWorldHint":false}`,
			`"properties":{`+
				`"handle":{"type":"string"},`+waitSchema+
				`,"cancel":{"type":"boolean","description":"Stop the calls that still run."}},"required":["handle"]`),
		define(searchTool, "Find tools", search, onlyReads, `"properties":{`+
			`"query":{"type":"string","description":"Words to look for in names and descriptions. Leave it out for all tools."},`+
			`"tool":{"type":"string","description":"Only the tool of exactly this name."},`+
			`"node_id":{"type":"string","description":"Only this node's tools: its id or name, or tag:NAME."},`+
			`"offset":{"type":"integer","minimum":0,"description":"The next_offset of a truncated answer."}}`),
	})
}

// readOwn reads the arguments of one of our own tools.
func readOwn[T any](tool string, arguments mcp.Object) (input T, err error) {
	if err := json.Unmarshal(arguments.JSON(), &input); err != nil {
		if fault.Is(err, fault.InvalidArgument) {
			return input, err
		}
		what := "An argument"
		if wrong, ok := errors.AsType[*json.UnmarshalTypeError](err); ok && wrong.Field != "" {
			what = "The argument " + wrong.Field[strings.LastIndexByte(wrong.Field, '.')+1:]
		}
		return input, fault.New(fault.InvalidArgument, "%s does not fit the schema of %s.", what, tool)
	}
	return input, nil
}
