package mcpserver

import (
	"bytes"
	"crypto/sha256"
	"fmt"

	"github.com/nexusd/nexusd/internal/mcp"
)

// addedIn has the revision that brought each type of content which the first one lacks.
var addedIn = map[string]string{"audio": mcp.March2025, "resource_link": mcp.June2025}

// mayLack is a quick test of whether a revision can lack any content in raw.
func mayLack(version string, raw mcp.Raw) bool {
	return version < mcp.June2025 &&
		(bytes.Contains(raw, []byte(`"resource_link"`)) || bytes.Contains(raw, []byte(`"audio"`)))
}

// asText turns a block that the revision lacks into text that holds its JSON.
func asText(block mcp.Raw, version string) mcp.Raw {
	if version < addedIn[mcp.AsObject(block).Text("type")] {
		return mcp.TextBlock(string(block))
	}
	return block
}

// asResourceOrText is asText, except that audio becomes an embedded resource, which keeps it out of a model's context.
func asResourceOrText(raw mcp.Raw, version string) mcp.Raw {
	block := mcp.AsObject(raw)
	if block.Text("type") != "audio" || version >= addedIn["audio"] || mcp.Kind(block.Get("data")) != '"' {
		return asText(raw, version)
	}
	data := block.Take("data")
	digest := sha256.Sum256(data) // clients tell resources apart by their URIs
	resource := mcp.Object{{Name: "uri", Value: mcp.Quote(fmt.Sprintf("nexusd://audio/%x", digest[:16]))}}
	if mimeType := block.Take("mimeType"); mimeType != nil {
		resource.Set("mimeType", mimeType)
	}
	resource.Set("blob", data)
	block.Set("type", mcp.Quote("resource"))
	block.Set("resource", resource.JSON())
	return block.JSON()
}

// adaptContent fits the content of a tool's result to a revision.
func adaptContent(result *mcp.Object, version string) {
	if !mayLack(version, result.Get("content")) {
		return
	}
	content := result.Array("content")
	for i, block := range content {
		content[i] = asResourceOrText(block, version)
	}
	if content != nil {
		result.Set("content", mcp.Array(content))
	}
}

// adaptMessages fits the messages of a prompt or a sampling request to a revision.
func adaptMessages(holder *mcp.Object, version string, adapt func(block mcp.Raw, version string) mcp.Raw) {
	if !mayLack(version, holder.Get("messages")) {
		return
	}
	messages := holder.Array("messages")
	for i := range messages {
		if message := mcp.AsObject(messages[i]); message.Get("content") != nil {
			message.Set("content", adapt(message.Get("content"), version))
			messages[i] = message.JSON()
		}
	}
	if messages != nil {
		holder.Set("messages", mcp.Array(messages))
	}
}

// adaptQuestion fits a server's request to a revision. Sampling has no embedded resources, so it gets text.
func adaptQuestion(raw mcp.Raw, version string) mcp.Raw {
	if !mayLack(version, raw) {
		return raw
	}
	params := mcp.AsObject(raw)
	if params.Get("messages") == nil {
		return raw
	}
	adaptMessages(&params, version, asText)
	return params.JSON()
}
