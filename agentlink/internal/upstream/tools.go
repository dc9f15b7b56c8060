package upstream

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"

	"golang.org/x/net/http/httpguts"

	"github.com/nexusd/nexusd/agentlink/fault"
	"github.com/nexusd/nexusd/agentlink/mcp"
	"github.com/nexusd/nexusd/agentlink/wire"
)

const (
	maxPages = 10_000
	// maxRounds bounds how often a modern server may hand a call back to be repeated.
	maxRounds = 10
	// maxHeaderDepth bounds the search for x-mcp-header in a schema.
	maxHeaderDepth = 16
)

// listTools reads every page of the server's tools.
func (s *session) listTools(ctx context.Context) ([]mcp.Raw, error) {
	tools := []mcp.Raw{}
	seen := map[string]bool{}
	var params mcp.Object
	for size := 0; ; {
		raw, err := s.request(ctx, request{version: s.version, method: "tools/list", params: params})
		if refusal, ok := errors.AsType[*mcp.Error](err); ok && refusal.Code == mcp.CodeMethodNotFound {
			return tools, nil // a server of prompts or resources only
		}
		if err != nil {
			return nil, fmt.Errorf("listing its tools: %w", err)
		}
		if size += len(raw); size > wire.MaxManifest || len(seen) > maxPages {
			return nil, fmt.Errorf("its tool list is over %d MiB or %d pages", wire.MaxManifest>>20, maxPages)
		}
		page := mcp.AsObject(raw)
		tools = append(tools, page.Array("tools")...)
		// An empty cursor is a cursor, but some servers mean it as the end and start
		// over when given it. Stopping at a repeat serves both.
		cursor := page.Get("nextCursor")
		if mcp.Absent(cursor) || seen[string(cursor)] {
			tools = withoutRepeats(tools)
			s.noteHeaders(tools)
			return tools, nil
		}
		seen[string(cursor)] = true
		params = mcp.Object{{Name: "cursor", Value: cursor}}
	}
}

func withoutRepeats(tools []mcp.Raw) []mcp.Raw {
	seen := make(map[string]bool, len(tools))
	return slices.DeleteFunc(tools, func(tool mcp.Raw) bool {
		repeated := seen[string(tool)]
		seen[string(tool)] = true
		return repeated
	})
}

// callTool returns a result that belongs to no revision.
func (s *session) callTool(ctx context.Context, call wire.Call, progress func(mcp.Raw)) (mcp.Raw, error) {
	params := append(mcp.Object{{Name: "name", Value: mcp.Quote(call.Tool)}, {Name: "arguments", Value: call.Arguments}},
		mcp.AsObject(call.Extra)...)
	for round := range maxRounds {
		raw, err := s.request(ctx, request{
			version: s.version, method: "tools/call", params: params, header: s.callHeader(call), progress: progress,
		})
		if unsent, ok := errors.AsType[notRunError](err); ok && round > 0 {
			err = unsent.error // an earlier round did run
		}
		if err != nil || s.version != mcp.Modern {
			return raw, err
		}
		result := mcp.AsObject(raw)
		if result == nil {
			return raw, nil // the broker names what is wrong with it
		}
		if mcp.Unquote(result.Take("resultType")) != "input_required" {
			return withoutServerInfo(result).JSON(), nil
		}
		if len(result.Object("inputRequests")) > 0 || result.Get("requestState") == nil {
			break
		}
		params.Set("requestState", result.Get("requestState"))
	}
	return nil, fault.New(fault.InvalidResult, "The tool stopped to ask the client for input, which this broker does not relay.")
}

func withoutServerInfo(result mcp.Object) mcp.Object {
	meta := result.Object("_meta")
	if meta.Take(mcp.MetaServerInfo) == nil {
		return result
	}
	result.Set("_meta", meta.JSON())
	if len(meta) == 0 {
		result.Take("_meta")
	}
	return result
}

// paramHeader is an argument that modern HTTP repeats in a header.
type paramHeader struct {
	path []string
	name string
}

func (s *session) noteHeaders(tools []mcp.Raw) {
	headers := map[string][]paramHeader{}
	if s.overHTTP && s.version == mcp.Modern {
		for _, raw := range tools {
			tool := mcp.AsObject(raw)
			headers[tool.Text("name")] = paramHeaders(tool.Object("inputSchema"), nil)
		}
	}
	s.headers.Store(&headers)
}

func paramHeaders(schema mcp.Object, path []string) []paramHeader {
	var found []paramHeader
	if name := schema.Text("x-mcp-header"); len(path) > 0 && httpguts.ValidHeaderFieldName(name) {
		found = append(found, paramHeader{path, mcp.HeaderParamPrefix + name})
	}
	if len(path) < maxHeaderDepth {
		for _, property := range schema.Object("properties") {
			found = append(found, paramHeaders(mcp.AsObject(property.Value), append(slices.Clip(path), property.Name))...)
		}
	}
	return found
}

func (s *session) callHeader(call wire.Call) http.Header {
	if !s.overHTTP || s.version != mcp.Modern {
		return nil
	}
	header := make(http.Header, 8)
	header.Set(mcp.HeaderName, mcp.EncodeHeader(call.Tool))
	for _, param := range (*s.headers.Load())[call.Tool] {
		value := call.Arguments
		for _, step := range param.path {
			value = mcp.AsObject(value).Get(step)
		}
		switch mcp.Kind(value) {
		case '"':
			header.Set(param.name, mcp.EncodeHeader(mcp.Unquote(value)))
		case '0', 't', 'f':
			header.Set(param.name, string(value))
		}
	}
	return header
}
