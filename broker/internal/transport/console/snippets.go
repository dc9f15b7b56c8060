package console

import (
	"encoding/json"
	"fmt"
)

// snippet sets one client up.
type snippet struct{ Client, Where, Text string }

// snippets have the client sign in through OAuth, unless there is a token.
func snippets(endpoint, token string) []snippet {
	bearer := "Bearer " + token
	inFile := func(list, addressKey string, server map[string]any) string {
		server[addressKey] = endpoint
		if token != "" {
			server["headers"] = map[string]string{"Authorization": bearer}
		}
		return serversFile(list, server)
	}
	claudeCode := fmt.Sprintf("claude mcp add --transport http nexusd '%s'", endpoint)
	codex := fmt.Sprintf("[mcp_servers.nexusd]\nurl = %q", endpoint)
	hosted := snippet{
		"ChatGPT and Claude", "Add a custom connector with this URL. They need a public certificate on port 443.",
		endpoint,
	}
	if token != "" {
		claudeCode += fmt.Sprintf(" --header 'Authorization: %s'", bearer)
		codex += fmt.Sprintf("\nhttp_headers = { Authorization = %q }", bearer)
		bridge := map[string]any{
			"command": "npx", "args": []string{"-y", "mcp-remote", endpoint, "--header", "Authorization: " + bearer},
		}
		hosted = snippet{"Claude Desktop", "Add this to claude_desktop_config.json.", serversFile("mcpServers", bridge)}
	}
	return []snippet{
		{"Claude Code", "Run this in a terminal.", claudeCode},
		hosted,
		{"Codex", "Add this to ~/.codex/config.toml.", codex},
		{"Cursor", "Add this to ~/.cursor/mcp.json.", inFile("mcpServers", "url", map[string]any{})},
		{"Gemini CLI", "Add this to ~/.gemini/settings.json.", inFile("mcpServers", "httpUrl", map[string]any{})},
		{"VS Code", "Add this to your user's mcp.json.", inFile("servers", "url", map[string]any{"type": "http"})},
	}
}

func serversFile(list string, server map[string]any) string {
	// It holds only strings, so it cannot fail.
	text, _ := json.MarshalIndent(map[string]any{list: map[string]any{"nexusd": server}}, "", "  ")
	return string(text)
}
