package console

import (
	"fmt"

	"github.com/nexusd/nexusd/internal/mcp"
)

// clientSetUp is the data of the part "snippets". CA is set if clients must first be made to trust the broker.
type clientSetUp struct {
	CA       string
	Snippets []snippet
}

func (r *request) clientSetUp(endpoint, token string) clientSetUp {
	ca := r.console.Edge.OwnCA
	return clientSetUp{ca, snippets(endpoint, token, ca != "")}
}

// caPath stands for where the user has saved the authority's certificate.
const caPath = "/path/to/ca.pem"

// snippet sets one client up. Program, if set, runs on Node.js, and needs a variable to trust a self-signed broker.
type snippet struct{ Client, Where, Text, Program string }

// Start is the command that starts the client with that variable.
func (s snippet) Start() string { return "NODE_EXTRA_CA_CERTS=" + caPath + " " + s.Program }

// snippets have the client sign in through OAuth, unless there is a token.
func snippets(endpoint, token string, selfSigned bool) []snippet {
	bearer := "Bearer " + token
	serversFile := func(list string, server map[string]any) string {
		return indented(mcp.Encode(map[string]any{list: map[string]any{"nexusd": server}}))
	}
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
		endpoint, "",
	}
	inCodex := "Add this to ~/.codex/config.toml."
	if selfSigned {
		hosted.Where = "They need a public certificate on port 443, so they cannot reach this self-signed broker yet."
		inCodex += " Add ca.pem to the certificates that the machine trusts."
	}
	if token != "" {
		claudeCode += fmt.Sprintf(" --header 'Authorization: %s'", bearer)
		codex += fmt.Sprintf("\nhttp_headers = { Authorization = %q }", bearer)
		bridge := map[string]any{
			"command": "npx", "args": []string{"-y", "mcp-remote", endpoint, "--header", "Authorization: " + bearer},
		}
		hosted = snippet{Client: "Claude Desktop", Where: "Add this to claude_desktop_config.json."}
		if selfSigned {
			bridge["env"] = map[string]string{"NODE_EXTRA_CA_CERTS": caPath}
			hosted.Where += " Put in the path of ca.pem."
		}
		hosted.Text = serversFile("mcpServers", bridge)
	}
	return []snippet{
		{"Claude Code", "Run this in a terminal.", claudeCode, "claude"},
		hosted,
		{"Codex", inCodex, codex, ""},
		{"Cursor", "Add this to ~/.cursor/mcp.json.", inFile("mcpServers", "url", map[string]any{}), "cursor"},
		{
			"Gemini CLI", "Add this to ~/.gemini/settings.json.", inFile("mcpServers", "httpUrl", map[string]any{}),
			"gemini",
		},
		{
			"VS Code", "Add this to your user's mcp.json.", inFile("servers", "url", map[string]any{"type": "http"}),
			"code",
		},
	}
}
