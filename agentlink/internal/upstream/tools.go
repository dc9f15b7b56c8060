package upstream

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

const maxPages = 10_000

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
		size += len(raw)
		if size > wire.MaxManifest || len(seen) > maxPages {
			return nil, fmt.Errorf("its tool list is over %d MiB or %d pages", wire.MaxManifest>>20, maxPages)
		}
		page := mcp.AsObject(raw)
		tools = append(tools, page.Array("tools")...)
		// An empty cursor is a cursor, but some servers mean it as the end and start
		// over when given it. Stopping at a repeat serves both.
		cursor := page.Get("nextCursor")
		if mcp.Absent(cursor) || seen[string(cursor)] {
			tools = deduplicate(tools)
			s.cacheParamHeaders(tools)
			return tools, nil
		}
		seen[string(cursor)] = true
		params = mcp.Object{{Name: "cursor", Value: cursor}}
	}
}

func deduplicate(tools []mcp.Raw) []mcp.Raw {
	seen := make(map[string]bool, len(tools))
	return slices.DeleteFunc(tools, func(tool mcp.Raw) bool {
		repeated := seen[string(tool)]
		seen[string(tool)] = true
		return repeated
	})
}

func (s *session) cacheParamHeaders(tools []mcp.Raw) {
	headers := map[string][]mcp.ParamHeader{}
	if s.overHTTP && s.version == mcp.Modern {
		for _, raw := range tools {
			tool := mcp.AsObject(raw)
			headers[tool.Text("name")] = mcp.ParamHeaders(tool.Object("inputSchema"))
		}
	}
	s.headers.Store(&headers)
}
