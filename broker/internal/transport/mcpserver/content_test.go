package mcpserver

import (
	"testing"

	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/internal/mcp"
)

func TestAudioInPromptsAndSamplingFitsTheFirstRevision(t *testing.T) {
	const audio = `{"type":"audio","data":"AQID","mimeType":"audio/wav"}`
	holder := func(block string) string { return `{"messages":[{"role":"user","content":` + block + `}]}` }
	sent := mcp.Raw(holder(audio))
	check.Contains(t, string(adaptResult(mcp.AsObject(sent), mcp.GetPrompt, mcp.November2024).JSON()),
		`{"role":"user","content":{"type":"resource","resource":{"uri":`, `"mimeType":"audio/wav","blob":"AQID"}`)
	check.Equal(t, "sampling", string(adaptQuestion(sent, mcp.November2024)), holder(string(mcp.TextBlock(audio))))
	check.Equal(t, "the next revision", string(adaptQuestion(sent, mcp.March2025)), holder(audio))
}
