package gateway

import (
	"bytes"
	"math"
	"strconv"

	"github.com/nexusd/nexusd/agentlink/mcp"
)

// progressSender returns a function that sends progress under the client's own
// token. It drops what is malformed or does not rise, as MCP demands.
func progressSender(out *reply, token mcp.Raw) func(mcp.Raw) {
	last := math.Inf(-1)
	return func(raw mcp.Raw) {
		params := mcp.AsObject(raw)
		progress, err := strconv.ParseFloat(string(params.Get("progress")), 64)
		if err != nil || progress <= last {
			return
		}
		last = progress
		params.Set("progressToken", token)
		out.notify(mcp.Message{Method: "notifications/progress", Params: params.JSON()}.JSON())
	}
}

// fitResult turns what the client's revision lacks into text, and changes nothing else.
func fitResult(result mcp.Object, version string) mcp.Object {
	if version == mcp.Modern {
		return result
	}
	if data := result.Get("structuredContent"); data != nil && mcp.Kind(data) != '{' {
		result.Take("structuredContent")
		if content := result.Array("content"); !mcp.Absent(data) && !repeats(content, data) {
			result.Set("content", mcp.Array(append(content, mcp.TextBlock(string(data)))))
		}
	}
	if version == mcp.March2025 && bytes.Contains(result.Get("content"), []byte(`"resource_link"`)) {
		content := result.Array("content")
		for i, block := range content {
			if mcp.AsObject(block).Text("type") == "resource_link" {
				content[i] = mcp.TextBlock(string(block))
			}
		}
		result.Set("content", mcp.Array(content))
	}
	return result
}

func repeats(content []mcp.Raw, data mcp.Raw) bool {
	return len(content) > 0 && mcp.AsObject(content[0]).Text("text") == string(data)
}
