package mcpserver

import (
	"bytes"
	"math"
	"strconv"
	"strings"

	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

// newNotifier returns a function that sends a call's progress, under the client's own token,
// and its log messages. It drops progress that is malformed or does not rise, as MCP demands.
func newNotifier(out *reply, token mcp.Raw, logLevel string) wire.Notify {
	last := math.Inf(-1)
	return func(method string, raw mcp.Raw) {
		params := mcp.AsObject(raw)
		progress, err := strconv.ParseFloat(string(params.Get("progress")), 64)
		switch {
		case method == mcp.Progress && !mcp.Absent(token) && err == nil && progress > last:
			last = progress
			params.Set("progressToken", token)
		case method != mcp.LogMessage || !isAtLevel(params, logLevel):
			return
		}
		out.notifyOf(method, params)
	}
}

func isAtLevel(message mcp.Object, level string) bool {
	return level != "" && mcp.Severity(message.Text("level")) >= mcp.Severity(level)
}

// markPrivate marks a modern result as the caller's own and, unless its server
// says otherwise, as one that can change at any time.
func markPrivate(result mcp.Object) mcp.Object {
	if mcp.Kind(result.Get("ttlMs")) != '0' {
		result.Set("ttlMs", mcp.Raw("0"))
	}
	result.Set("cacheScope", mcp.Raw(`"private"`))
	return result
}

// adaptResult adds what the client's revision demands, turns what it lacks into text, and changes nothing else.
func adaptResult(result mcp.Object, method, version string) mcp.Object {
	cacheable := method == mcp.ReadResource || strings.HasSuffix(method, "/list")
	switch {
	case version == mcp.Modern && cacheable && result.Get("resultType") == nil:
		return markPrivate(result)
	case version == mcp.Modern:
		return result
	case cacheable:
		result.Take("ttlMs")
		result.Take("cacheScope")
	case version == mcp.March2025 && bytes.Contains(result.Get("messages"), []byte(`"resource_link"`)):
		messages := result.Array("messages")
		for i := range messages {
			if message := mcp.AsObject(messages[i]); message.Get("content") != nil {
				message.Set("content", withoutLink(message.Get("content")))
				messages[i] = message.JSON()
			}
		}
		result.Set("messages", mcp.Array(messages))
	}
	if data := result.Get("structuredContent"); data != nil && mcp.Kind(data) != '{' {
		result.Take("structuredContent")
		content := result.Array("content")
		startsWithData := len(content) > 0 && mcp.AsObject(content[0]).Text("text") == string(data)
		if !mcp.Absent(data) && !startsWithData {
			result.Set("content", mcp.Array(append(content, mcp.TextBlock(string(data)))))
		}
	}
	if version == mcp.March2025 && bytes.Contains(result.Get("content"), []byte(`"resource_link"`)) {
		content := result.Array("content")
		for i, block := range content {
			content[i] = withoutLink(block)
		}
		result.Set("content", mcp.Array(content))
	}
	return result
}

func withoutLink(block mcp.Raw) mcp.Raw {
	if mcp.AsObject(block).Text("type") == "resource_link" {
		return mcp.TextBlock(string(block))
	}
	return block
}
